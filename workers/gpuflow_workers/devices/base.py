"""What the executor and the formats need of a device."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..codegen.ctext.source import Buffer, Code, LibraryCall, Routine, Source
from ..codegen.ctext.stand_ins import LateArray
from ..contract.metrics import Metrics
from ..contract.sizes import late
from .blas import Gemm
from .kernel_cache import Compiler, binaries


class Event(Protocol):
    @property
    def done(self) -> bool: ...
    def record(self, stream: Any) -> None: ...
    def synchronize(self) -> None: ...


class Recording(Protocol):
    def launch(self, stream: Any) -> None: ...


class Device(ABC):
    is_host: bool
    """Whether its memory is the host's."""
    capacity: int
    xp: Any
    """NumPy or CuPy."""
    slice_height: int
    threads: int
    """How many threads it runs at once."""
    processors: int
    shared_bytes: int
    """The fast memory that a block has if it has a processor to itself."""
    stream: Any
    """The stream that is current inside `active`, and on which copies run."""

    def __init__(self, metrics: Metrics, compiler: Compiler) -> None:
        self.metrics = metrics
        self._compiler = compiler
        self._functions: dict[Code, Any] = {}
        self.lock = threading.RLock()
        """Held by the thread that is queueing work on `stream`."""

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Takes `stream` for work that follows the caller's own, and waits for it on leaving."""
        with self.selected():  # each GPU has a current stream of its own
            earlier = self.mark(self.current_stream())
        with self.lock, self.active():
            self.stream.wait_event(earlier)
            try:
                yield
            finally:
                self.stream.synchronize()

    def outlast(self, streams: Iterable[Any]) -> None:
        """Waits for streams before their memory is freed, as the allocator knows only its own."""
        for stream in list(streams):
            if self.is_host or not stream.is_capturing():
                stream.synchronize()

    def can_read(self, array: Any) -> bool:
        """Whether an array is on the host or on this device."""
        return isinstance(array, np.ndarray)

    def render(self, code: Code) -> str:
        return self._compiler.render(code)

    def mark(self, stream: Any) -> Event:
        """An event that completes with the work that a stream holds now."""
        event = self.new_event()
        event.record(stream)
        return event

    def load(self, codes: Iterable[Code]) -> None:
        """Makes kernels ready to launch. Those that are not on disk are compiled in parallel."""
        missing = [code for code in dict.fromkeys(codes) if code not in self._functions]
        if not missing:
            return
        for code, binary in zip(missing, binaries(self._compiler, missing), strict=True):
            self._functions[code] = self._load(code, binary.contents)
            self.metrics.kernels_compiled += not binary.from_disk
            self.metrics.kernels_from_disk += binary.from_disk

    def run(self, source: Source, rows: int) -> None:
        """Launches a kernel whose arguments are all known."""
        self.start(self.routine(source, rows))

    def routine(self, source: Source, rows: Any, name: str = "kernel") -> Routine:
        return source.finish(late(self.blocks_for, rows), name=name)

    def start(self, *routines: Routine) -> None:
        for routine in routines:
            if routine.code not in self._functions:
                self.load(each.code for each in routines)
            self.launch(routine, [0, 0, *routine.arguments], self.stream)

    def locate(self, array: Any) -> Any:
        """The address of an array, or of a stand-in."""
        return array.address if isinstance(array, LateArray) else self.address(array)

    def argument(self, source: Source, array: Any) -> str:
        return source.pointer(array.dtype, self.locate(array))

    def empty(self, size: int, dtype: DTypeLike) -> Any:
        return self.xp.empty(size, dtype)

    def copied(self, array: Any) -> Any:
        """A copy of a contiguous vector."""
        copy = self.empty(len(array), array.dtype)
        self.copy(self.address(copy), self.address(array), array.nbytes)
        return copy

    def accumulated(self, integers: Any) -> Any:
        """Turns a contiguous vector into its running sum."""
        return np.cumsum(integers, out=integers)

    def named(self, name: str) -> AbstractContextManager[Any]:
        """Names, for a profiler, what this thread launches inside."""
        return nullcontext()

    @abstractmethod
    def selected(self) -> AbstractContextManager[Any]:
        """Makes this device current in the calling thread."""

    @abstractmethod
    def active(self) -> AbstractContextManager[Any]:
        """Makes this device and its stream current in the calling thread."""

    @abstractmethod
    def current_stream(self) -> Any:
        """The stream on which the calling thread's own array operations run."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def to_device(self, host: np.ndarray) -> Any:
        """A contiguous array on the device. On the CPU it may share the host's memory."""

    @abstractmethod
    def to_host(self, array: Any) -> np.ndarray: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: Any = None) -> None:
        """Queues a copy between any two addresses. A pageable source has been read on return."""

    @abstractmethod
    def is_pageable(self, address: int) -> bool:
        """Whether an address is in host memory that the device cannot reach."""

    @abstractmethod
    def submit(self, stream: Any, function: Callable[..., Any], *args: Any) -> None:
        """Has a function's work on arrays run on a stream."""

    @abstractmethod
    def pinned(self, size: int, dtype: DTypeLike) -> np.ndarray:
        """Host memory that `copy` can fill while the host goes on."""

    @abstractmethod
    def new_stream(self) -> Any: ...

    @abstractmethod
    def new_event(self) -> Event: ...

    @abstractmethod
    def blocks_for(self, rows: int) -> int: ...

    @abstractmethod
    def gemm(self, gemm: Gemm, scratch: Callable[[Any], Buffer]) -> Routine | LibraryCall: ...

    @abstractmethod
    def launch(self, routine: Routine, arguments: Sequence[int], stream: Any) -> None: ...

    @abstractmethod
    def record(self, launches: Callable[[], None]) -> Recording:
        """Captures what `launches` queues, without running it."""

    @abstractmethod
    def _load(self, code: Code, binary: bytes) -> Any: ...
