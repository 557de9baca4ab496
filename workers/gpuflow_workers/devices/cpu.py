"""The CPU: generated C, on a team of threads. Its own stream is the calling thread."""

import ctypes
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike

from ..codegen.ctext.dialects import render_c
from ..codegen.ctext.source import Buffer, Code, Grid, Routine
from ..contract.ir import MOST_BLOCKS
from ..contract.metrics import Metrics
from ..support.host_memory import memory_limit
from ..support.settings import MOST_THREADS, setting
from .base import Device
from .batches import symbol
from .blas import Gemm, on_the_host
from .compilers import c_compiler
from .cpu_team import RUN_LAUNCHES
from .kernel_cache import binaries
from .lanes import Inline, Lane, LaneEvent

_ROWS_PER_BLOCK = 4096
_MFD_CLOEXEC = 1


class _Recording:
    """Launches that a loop in C replays, with no Python between them."""

    def __init__(self, replay: Any, launches: list[int]) -> None:
        self._replay = replay
        self._launches = _words([*launches, 0])
        self._arguments = _words([1, 1, 0, 0, ctypes.addressof(self._launches)])

    def launch(self, stream: Any) -> None:
        self._replay(self._arguments, 0, 1)


class _Capture(threading.local):
    launches: list[int] | None = None


class CPUDevice(Device):
    is_host = True
    xp = np
    # Only the GPU's formats read these. The CPU runs those formats in tests, on small matrices.
    processors, shared_bytes = 6, 2048

    def __init__(self, metrics: Metrics, threads: int) -> None:
        super().__init__(metrics, c_compiler())
        self.slice_height = setting("gpuflow.cpu.slice-height")
        self.stream = Inline()
        self.capacity = memory_limit()
        self.threads = min(threads, MOST_THREADS)
        self._capture = _Capture()

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def active(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def current_stream(self) -> Any:
        return self.stream

    def free_bytes(self) -> int:
        unused = max(0, self.capacity - psutil.Process().memory_info().rss)
        return min(unused, psutil.virtual_memory().available)

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def to_device(self, host: np.ndarray) -> np.ndarray:
        # C assumes that values are aligned, and an array that Dask has received may not be.
        return np.require(np.atleast_1d(host), requirements=["C", "A", "E"])

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def copy(self, target: int, source: int, nbytes: int, stream: Any = None) -> None:
        (stream or self.stream).submit(ctypes.memmove, target, source, nbytes)

    def is_pageable(self, address: int) -> bool:
        return False

    def submit(self, stream: Any, function: Callable[..., Any], *args: Any) -> None:
        stream.submit(function, *args)

    def pinned(self, size: int, dtype: DTypeLike) -> np.ndarray:
        return np.empty(size, dtype)

    def new_stream(self) -> Lane:
        return Lane()

    def new_event(self) -> LaneEvent:
        return LaneEvent()

    def blocks_for(self, rows: int) -> int:
        """The number of blocks, which is independent of the threads so that reductions are too."""
        return max(1, min(-(-rows // _ROWS_PER_BLOCK), MOST_BLOCKS))

    def gemm(self, gemm: Gemm, scratch: Callable[[Any], Buffer]) -> Routine:
        return on_the_host(gemm)

    def launch(self, routine: Routine, arguments: Sequence[int], stream: Any) -> None:
        function = self._functions[routine.code]
        threads = 1 if routine.is_light else min(self.threads, routine.blocks)
        arguments = [routine.blocks, threads, *arguments]
        if self._capture.launches is None and threads == 1:
            stream.submit(function, _words(arguments), 0, routine.blocks)
            return
        is_uneven = routine.code.grid in (Grid.UNEVEN, Grid.MERGED)
        launch = [len(arguments) + 3, function.address, is_uneven, *arguments]
        if self._capture.launches is not None:
            self._capture.launches += launch
        else:  # it takes every core anyway
            stream.synchronize()
            _Recording(self._run_launches, launch).launch(stream)

    def record(self, launches: Callable[[], None]) -> _Recording:
        self._capture.launches = []
        try:
            launches()
            return _Recording(self._run_launches, self._capture.launches)
        finally:
            self._capture.launches = None

    @cached_property
    def _run_launches(self) -> Any:
        """The C function that runs launches. All devices of a process share it, and so its team."""
        return self._load(RUN_LAUNCHES, binaries(self._compiler, [RUN_LAUNCHES])[0].contents)

    def _load(self, code: Code, binary: bytes) -> Any:
        function: Any = _linked(binary)[symbol(render_c(code))]
        function.restype = None
        function.address = ctypes.cast(function, ctypes.c_void_p).value
        return function


@cache  # libraries are never unloaded
def _linked(binary: bytes) -> ctypes.CDLL:
    """Loads a kernel from memory, since a process dies if a file that it maps is cut short."""
    # Conda's Python lacks `os.memfd_create`, because it is built for an old C library.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"kernel", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb") as memory, tempfile.TemporaryDirectory() as folder:
        memory.write(binary)
        memory.flush()
        # The loader reuses a library whose name it has seen, and descriptors recur, so use a hash.
        name = Path(folder, hashlib.sha256(binary).hexdigest())
        name.symlink_to(f"/proc/self/fd/{memory.fileno()}")
        return ctypes.CDLL(str(name))


def _words(values: list[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)
