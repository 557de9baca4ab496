"""A store with a device: its streams, its prepared matrices and its memory budget."""

import gc
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import numpy as np

from ..contract.activity import DOINGS, Activity
from ..contract.errors import OutOfMemory
from ..devices import open_device
from ..parts.streams import pool_led_by
from ..parts.transfers import Transfers
from ..support.lru import LRUCache
from ..transports.base import Transport
from ..transports.gang import Gang
from .executable import Executable
from .persistent_frames import IdleFrames
from .prepared import PreparedMatrices, PreparedMatrix
from .snapshots import Snapshots
from .store import Job, Rank, Store

T = TypeVar("T")
_KEPT_PLANS = 128
_COUNTERS = {"moved": "bytes_moved", **{doing: f"{doing}_seconds" for doing in DOINGS}}
_USABLE = 0.9
"""The rest of a device is left for its context, NCCL and the graphs."""


class Runtime(Store):
    def __init__(self, kind: str, threads: int) -> None:
        super().__init__()
        self.device = open_device(kind, threads, self.metrics)
        self.streams = pool_led_by(self.device)
        self.transfers = Transfers(self.device)
        self.cache = PreparedMatrices(self.device)
        self.executables: LRUCache[Executable] = LRUCache(_KEPT_PLANS)
        self.snapshots = Snapshots(self.device, self.transfers)
        self.frames = IdleFrames()
        self._kinds += [self.cache.matrices, self.snapshots]
        self._name = "this process"
        self._running: Activity | None = None
        self._counted: dict[str, float] = {}
        """What the metrics have taken so far of the running gang's activity."""
        self._counting = threading.Lock()
        self._in_use: list[PreparedMatrix] = []

    def set_budget(self, nbytes: int | None, sharers: int = 1) -> None:
        """By default, an equal part of the device for each rank that shares it."""
        self.metrics.budget_bytes = nbytes or int(_USABLE * self.device.capacity / sharers)

    def perform(self, job: Job, gang: Gang, transport: Transport) -> Any:
        with self.device.lock, self.device.active():
            self.metrics.gangs += 1
            self._name = f"worker {gang.members[gang.rank]}" if gang.post else "this process"
            before, in_use, working = self.held(), self._in_use, self.metrics.working_bytes
            if not working:  # or else a plan has called it, and counts the time as its own
                self._follow(gang.activity)
            try:
                with self.device.named(gang.title):
                    return job.perform(Rank(self, gang, transport))
            finally:
                self._in_use, self.metrics.working_bytes = in_use, working
                gang.activity.end()
                if not working:
                    self._follow(None)
                if gang.post and gang.inbox.is_aborted:  # its client may have released these keys
                    for key in self.held() - before:
                        self.release(key)

    def reserve(self, matrices: Iterable[PreparedMatrix], nbytes: int) -> None:
        """For a plan, until its job ends, since its host calls may use this engine too."""
        self._in_use = [*self._in_use, *matrices]
        self.metrics.working_bytes += nbytes

    def keep(self, key: str, vector: np.ndarray) -> None:
        upload = self.transfers.to_device
        self.arrays[key] = self.allocate("a vector", vector.nbytes, lambda: upload(vector), ())
        self.metrics.bytes_in += vector.nbytes

    def take_in(self, key: str, given: Any) -> bool:
        if not self.has_room(given.nbytes):
            self.frames.clear()
        return self.has_room(given.nbytes) and self.snapshots.take(key, given)

    def release_all(self, prefix: str) -> None:
        super().release_all(prefix)
        self.frames.clear()

    def on_host(self, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        host = self.transfers.to_host(self.arrays[given])
        self.metrics.bytes_out += host.nbytes
        return host

    def has_room(self, needed: int) -> bool:
        """Whether so many more bytes fit in the budget as things are."""
        held = self._fixed_bytes() + self.cache.nbytes() + self.snapshots.nbytes()
        return held + self.frames.nbytes() + needed <= self.metrics.budget_bytes

    def allocate(
        self, what: str, needed: int, make: Callable[[], T], pinned: Collection[PreparedMatrix]
    ) -> T:
        """Calls `make` once there is room."""
        if not self.has_room(needed):
            self._make_room(what, needed, pinned)
        return self.obtain(what, needed, make, pinned)

    def _make_room(self, what: str, needed: int, pinned: Collection[PreparedMatrix]) -> None:
        """Idle frames give up theirs, then snapshots, and then unpinned matrices."""
        self.frames.clear()
        budget, pinned = self.metrics.budget_bytes, [*pinned, *self._in_use]
        if self._fixed_bytes() + self.cache.nbytes(pinned) + needed > budget:
            gc.collect()  # the traceback of a failed run holds its arrays in a cycle
        room = budget - self._fixed_bytes() - needed
        if (free := room + needed - self.cache.nbytes(pinned)) < needed:
            raise OutOfMemory(
                f"{what} needs {needed:,} bytes on {self._name}, and {max(free, 0):,} are free of "
                f"its budget of {budget:,}; drop arrays, add workers or raise gpuflow.memory-limit"
            )
        if self.snapshots.nbytes() + self.cache.nbytes() > room:
            self.snapshots.spill()
        self.cache.shrink(room, pinned)

    def obtain(
        self, what: str, needed: int, make: Callable[[], T], pinned: Collection[PreparedMatrix]
    ) -> T:
        """Calls `make`, for which the budget has room."""
        for last_try in (False, True):  # others may hold some of the device
            try:
                return make()
            except MemoryError as error:
                cause = str(error)
            if not last_try:
                self.frames.clear()
                gc.collect()
                self.snapshots.spill()
                self.cache.shrink(0, [*pinned, *self._in_use])
        raise OutOfMemory(
            f"{what} needs {needed:,} bytes on {self._name}, and its device has "
            f"{self.device.free_bytes():,} free ({cause})"
        )

    def _array_bytes(self) -> int:
        return sum({id(array): array.nbytes for array in list(self.arrays.values())}.values())

    def _fixed_bytes(self) -> int:
        return self._array_bytes() + self.metrics.working_bytes

    def _follow(self, activity: Activity | None) -> None:
        with self._counting:
            self._count()
            self._running, self._counted = activity, {}

    def _count(self) -> None:
        """An estimate of waiting can take time back from computing, but a counter must not fall."""
        if self._running:
            totals = self._running.seconds()
            totals["moved"] = self._running.reading.bytes_moved
            for what, total in totals.items():
                if total and (more := total - self._counted.get(what, 0)) > 0:
                    self._counted[what] = total
                    vars(self.metrics)[_COUNTERS[what]] += more

    def stats(self) -> dict[str, float]:
        with self._counting:
            self._count()
        self.metrics.array_bytes = self._array_bytes() + self.snapshots.nbytes()
        self.metrics.matrix_bytes = self.cache.nbytes()
        return dict(vars(self.metrics))
