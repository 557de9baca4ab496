"""Passes over large host arrays. One core cannot fill the memory bus, and NumPy frees the GIL."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..contract.splits import Split
from .settings import setting

T = TypeVar("T")
RUN_BYTES = 1 << 23
"""With shorter runs, or more of them, the threads spend their time waiting for the GIL."""
_RUNS_A_THREAD = 2
_INT32_MAX = np.iinfo(np.int32).max


def in_runs(work: Callable[[slice], T], length: int, nbytes: int) -> list[T]:
    """Calls `work` on runs that cover `range(length)`, over which it reads `nbytes` in all."""
    if (count := min(length, nbytes // RUN_BYTES)) <= 1:
        return [work(slice(0, length))]
    threads = setting("gpuflow.cpu.threads")
    runs = Split.even(length, min(count, _RUNS_A_THREAD * threads)).runs()
    with ThreadPoolExecutor(threads, "gpuflow-pass") as pool:
        return list(pool.map(work, runs))


def converted(vector: np.ndarray, dtype: DTypeLike, copy: bool = False) -> np.ndarray:
    """Contiguous and aligned. Unless `copy` is set, that may be the vector itself."""
    if not copy and vector.dtype == dtype and vector.flags.c_contiguous and vector.flags.aligned:
        return vector
    result = np.empty(len(vector), dtype)
    in_runs(lambda run: np.copyto(result[run], vector[run], "unsafe"), len(vector), vector.nbytes)
    return result


def saturated(indices: np.ndarray) -> np.ndarray:
    """In 32 bits. An index that does not fit stays out of range, where a cast would wrap it."""
    if indices.dtype == np.int32:
        return indices
    result = np.empty(len(indices), np.int32)

    def clip(run: slice) -> None:
        np.clip(indices[run], -1, _INT32_MAX, out=result[run], casting="unsafe")

    in_runs(clip, len(indices), indices.nbytes)
    return result
