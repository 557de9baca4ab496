"""Checks the numbers that users give as settings."""

from numbers import Integral
from typing import Any

import dask.config
from dask.system import CPU_COUNT

from ..contract.errors import InputError

_LARGEST = 2**63 - 1
MOST_THREADS = 4096


def whole_number(name: str, value: Any, least: int = 1, most: int = _LARGEST) -> int:
    is_whole = isinstance(value, Integral)
    if is_whole and least <= value <= most:
        return int(value)
    open_ended = most == _LARGEST and not (is_whole and value > most)
    bounds = f"of {least} or more" if open_ended else f"from {least} to {most:,}"
    raise InputError(f"{name} must be a whole number {bounds}, not {value!r}")


def cpu_threads() -> int:
    threads = dask.config.get("gpuflow.cpu.threads", None)
    if threads is None:
        return CPU_COUNT
    return whole_number("gpuflow.cpu.threads", threads, most=MOST_THREADS)
