"""An NVIDIA GPU, through CuPy: its allocator, NVRTC, streams and CUDA graphs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import cub, nvtx, runtime
from numpy.typing import DTypeLike

from ..codegen.ctext.dialects import CUDA_THREADS, WARP
from ..codegen.ctext.source import Buffer, Code, LibraryCall, Routine
from ..contract.ir import MOST_BLOCKS
from ..contract.metrics import Metrics
from .base import Device, Event, Recording
from .blas import Gemm
from .compilers import CUDACompiler
from .cublas import on_a_gpu
from .cuda_kernels import CUDAKernel, bindings
from .cuda_memory import Lender

_MOST_SHARED_BYTES = 192 * 1024
"""The rest stays L1 cache, through which loads in flight must pass."""
_EARLY_CAPABILITY, _EARLY_DRIVER = 90, 12030
"""The first compute capability and driver with which a graph's kernels can start early."""


class _Range(str):
    """An NVTX range. A generator-based context would take longer than the launch that it names."""

    def __enter__(self) -> None:
        nvtx.RangePush(str(self))

    def __exit__(self, *details: object) -> None:
        nvtx.RangePop()


class CUDADevice(Device):
    is_host = False
    xp = cupy
    slice_height = WARP

    def __init__(self, metrics: Metrics) -> None:
        self._device = cupy.cuda.Device()
        super().__init__(metrics, CUDACompiler(self._device.compute_capability))
        attributes = self._device.attributes
        self.processors = attributes["MultiProcessorCount"]
        self.shared_bytes = min(attributes["MaxSharedMemoryPerBlockOptin"], _MOST_SHARED_BYTES)
        self.threads = self.processors * attributes["MaxThreadsPerMultiProcessor"]
        self._most_blocks = min(self.threads // CUDA_THREADS, MOST_BLOCKS)
        self.capacity = self._device.mem_info[1]
        self.stream = self.new_stream()
        self._lender = Lender(self._device.id)
        self._starts_early = (
            bindings is not None
            and int(self._device.compute_capability) >= _EARLY_CAPABILITY
            and runtime.driverGetVersion() >= _EARLY_DRIVER
        )
        self._reads_in_place = attributes.get("PageableMemoryAccessUsesHostPageTables")
        """True beside a Grace CPU, where CUDA may read pageable memory after a copy returns."""
        self._recorder: int | None = None
        """The thread that is capturing a graph."""

    def can_read(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) or array.device == self._device

    def selected(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self._device.id)

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            self.selected(),
            self.stream,
            cupy.cuda.using_allocator(self._lender.allocator()),
        ):
            yield

    def named(self, name: str) -> AbstractContextManager[Any]:
        return _Range(name)

    def accumulated(self, integers: Any) -> Any:
        """Calls CUB's scan directly. CuPy's `cumsum` would first compile a kernel for a copy."""
        sums = cub.cub_scan(integers, cub.CUPY_CUB_CUMSUM) if len(integers) else integers
        return cupy.cumsum(integers, out=integers) if sums is None else sums

    def current_stream(self) -> Any:
        return cupy.cuda.get_current_stream()

    def free_bytes(self) -> int:
        return self._device.mem_info[0]

    def address(self, array: Any) -> int:
        return array.data.ptr

    def empty(self, size: int, dtype: DTypeLike) -> Any:
        return cupy.ndarray((size,), dtype)

    def to_device(self, host: np.ndarray) -> Any:
        host = np.ascontiguousarray(host)
        array = cupy.empty(host.shape, host.dtype)
        self.copy(array.data.ptr, host.ctypes.data, host.nbytes)
        return array

    def to_host(self, array: Any) -> np.ndarray:
        return array.get(self.stream)

    def copy(self, target: int, source: int, nbytes: int, stream: Any = None) -> None:
        if nbytes:
            on = self.stream if stream is None else stream
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, on.ptr)
            if self._reads_in_place and self.is_pageable(source):
                on.synchronize()

    def is_pageable(self, address: int) -> bool:
        if not address:  # an empty array's
            return False
        return runtime.pointerGetAttributes(address).type == runtime.memoryTypeUnregistered

    def submit(self, stream: Any, function: Callable[..., Any], *args: Any) -> None:
        with self.selected(), stream:
            function(*args)

    def pinned(self, size: int, dtype: DTypeLike) -> np.ndarray:
        return cupyx.empty_pinned(size, dtype)

    def new_stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def new_event(self) -> Event:
        return cupy.cuda.Event(disable_timing=True)

    def blocks_for(self, rows: int) -> int:
        return max(1, min(-(-rows // CUDA_THREADS), self._most_blocks))

    def gemm(self, gemm: Gemm, scratch: Callable[[Any], Buffer]) -> LibraryCall:
        return on_a_gpu(gemm, self._device.id, scratch)

    def launch(self, routine: Routine, arguments: Sequence[int], stream: Any) -> None:
        kernel = self._functions[routine.code]
        blocks = min(routine.blocks, kernel.most_blocks)
        if self._recorder and self._starts_early and self._recorder == threading.get_ident():
            kernel.launch_early(blocks, arguments, stream)
        else:
            kernel.launch(blocks, arguments, stream)

    def record(self, launches: Callable[[], None]) -> Recording:
        with self._lender.capturing():
            return self._capture(launches)

    def _capture(self, launches: Callable[[], None]) -> Recording:
        """Captures in the relaxed mode, where other threads' CUDA calls cannot spoil the graph."""
        self.stream.begin_capture(runtime.streamCaptureModeRelaxed)
        self._recorder = threading.get_ident()
        try:
            launches()
        except BaseException:
            with suppress(runtime.CUDARuntimeError):
                self.stream.end_capture()
            raise
        finally:
            self._recorder = None
        return self.stream.end_capture()

    def _load(self, code: Code, binary: bytes) -> CUDAKernel:
        return CUDAKernel(code, binary, self.shared_bytes, self.processors)
