"""Where a GPU's arrays get their memory, and when they give it back."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy

Allocator = Callable[[int], Any]


class Lender:
    """Keeps frees out of a capture, although any thread can drop an array at any time.

    RMM frees by queueing work on the stream that allocated. While that stream is capturing, the
    work would join the graph: a pool's event becomes unusable, and an asynchronous free fails.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._turn = threading.Lock()
        """Held for a capture, and for freeing."""
        self._returned: list[Any] = []

    def allocator(self) -> Allocator:
        """The current GPU's allocator. CuPy's pool is used as it is: it frees without CUDA."""
        allocate = _rmm_pool() or cupy.cuda.get_allocator()
        if isinstance(getattr(allocate, "__self__", None), cupy.cuda.MemoryPool):
            return allocate
        return partial(self._lend, allocate)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        try:
            with self._turn:
                yield
        finally:
            self._free()

    def _lend(self, allocate: Allocator, nbytes: int) -> Any:
        pointer = allocate(nbytes)
        loan = _Loan([pointer], self._take_back)
        memory = cupy.cuda.UnownedMemory(pointer.ptr, nbytes, loan, self._gpu)
        return cupy.cuda.MemoryPointer(memory, 0)

    def _take_back(self, held: list[Any]) -> None:
        self._returned.append(held.pop())
        self._free()

    def _free(self) -> None:
        """Frees what was returned. It never waits, since a capturing thread may be the caller."""
        while self._returned and self._turn.acquire(blocking=False):
            try:
                self._returned.clear()
            finally:
                self._turn.release()


class _Loan:
    """Owns an allocation. The pointer is in a list, so the lender can take its only reference."""

    def __init__(self, held: list[Any], give_back: Callable[[list[Any]], None]) -> None:
        self._give_back = partial(give_back, held)

    def __del__(self) -> None:
        self._give_back()


def _rmm_pool() -> Allocator | None:
    """RMM's allocator, if dask-cuda has made a pool, with which CuPy's own would compete."""
    rmm = sys.modules.get("rmm")
    resource = rmm and rmm.mr.get_current_device_resource()
    while rmm and resource:
        if isinstance(resource, rmm.mr.PoolMemoryResource | rmm.mr.CudaAsyncMemoryResource):
            from rmm.allocators.cupy import rmm_cupy_allocator

            return rmm_cupy_allocator
        resource = getattr(resource, "upstream_mr", None)
    return None
