"""How much of the host's memory this process may use, and how it is given back."""

import ctypes
import gc
import os
import platform
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USUAL_MMAP_BYTES, _MOST_MMAP_BYTES = 1 << 17, 1 << 25


@cache
def memory_limit() -> int:
    """Dask's `MEMORY_LIMIT`: the least of the host's memory, a container's limit and Slurm's.

    Its module is run by itself, because importing all of `distributed` takes half a second.
    """
    package = find_spec("distributed")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("system.py")))["MEMORY_LIMIT"]


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Dask's nanny has glibc return memory at once, so each new array pays for its pages again.

    Inside, glibc has the thresholds that it would reach by itself.
    """
    trimmed_at = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trimmed_at.isdecimal() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MOST_MMAP_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MOST_MMAP_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, int(trimmed_at))
        libc.malloc_trim(0)


@contextmanager
def without_collecting() -> Iterator[None]:
    """For brief work that makes many objects and no cycles, where Python would search in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
