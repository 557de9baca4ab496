"""A store with a device: its streams, its compiled plans and its memory budget."""

import gc
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..contract.activity import DOINGS, Activity
from ..contract.errors import OutOfMemory
from ..contract.plan import KEPT_PLANS
from ..devices import open_device
from ..devices.base import Device
from ..parts.streams import pool_led_by
from ..parts.transfers import Transfers
from ..sparse.block import Spillable, StoredBlock
from ..support.lru import LRUCache
from ..transports.base import Transport
from ..transports.gang import Gang
from .backups import Backups, bytes_of
from .emitted import Emitted
from .evictable import Evictable
from .executable import Executable
from .persistent_frames import IdleFrames
from .store import Job, Kept, Rank, Store

T = TypeVar("T")
_COUNTERS = {"moved": "bytes_moved", **{doing: f"{doing}_seconds" for doing in DOINGS}}
_USABLE = 0.9
"""The rest of a device is left for its context, NCCL and the graphs."""


class Runtime(Store):
    def __init__(self, kind: str, threads: int) -> None:
        super().__init__()
        self.device: Device = open_device(kind, threads, self.metrics)
        self.streams = pool_led_by(self.device)
        self.transfers = Transfers(self.device)
        self.evictable = Evictable(self.device, self.transfers.to_host)
        self.emitted: LRUCache[list[Emitted]] = LRUCache(KEPT_PLANS)
        self.executables: LRUCache[Executable] = LRUCache(KEPT_PLANS)
        self.snapshots: Kept[Spillable] = Kept()
        """Arrays that `sync_in` copied straight to the device, and that no plan has placed."""
        self.frames = IdleFrames()
        self.to_drop: set[str] = set()
        """Blocks that a CPU frees by the end of the job, if it can make them again."""
        self._fixed: Kept[None] = Kept()
        self.backups: Kept[Backups] = Kept()
        self.host_limit = 0
        """The most that this process may hold in the host's memory, once it has added a backup."""
        self._kinds += self.snapshots, self._fixed, self.backups
        self._name = "this process"
        self._running: Activity | None = None
        self._counted: dict[str, float] = {}
        """How much of the running gang's activity has been added to the metrics so far."""
        self._counting = threading.Lock()

    def set_budget(self, nbytes: int | None, sharers: int = 1) -> None:
        """Sets the budget. By default, the ranks that share a device get equal parts."""
        self.metrics.budget_bytes = nbytes or int(_USABLE * self.device.capacity / sharers)

    def perform(self, job: Job, gang: Gang, transport: Transport) -> Any:
        with self.device.lock, self.device.active():
            self.metrics.gangs += gang.is_counted
            self._name = f"worker {gang.members[gang.rank]}" if gang.post else "this process"
            before, working = self.held() if gang.post else set(), self.metrics.working_bytes
            if not working:  # otherwise a running plan has called it, and counts the time itself
                self._follow(gang.activity)
            try:
                with self.device.named(gang.title), self.evictable.pinning():
                    return job.perform(Rank(self, gang, transport))
            finally:
                self.metrics.working_bytes = working
                self.drop_blocks()
                gang.activity.end()
                if not working:
                    self._follow(None)
                if gang.post and gang.inbox.is_aborted:  # its client may have released these keys
                    for key in self.held() - before - gang.lasting:
                        self.release(key)

    def perform_step(self, job: Job, rank: Rank["Runtime"]) -> Any:
        """Performs a job as a step of a driver's own job."""
        gang, working = rank.gang, self.metrics.working_bytes
        gang.inbox.raise_if_aborted()
        step = replace(gang, activity=Activity())  # so that its loops do not show as the job's
        try:
            with self.evictable.pinning():
                return job.perform(Rank(self, step, rank.transport))
        finally:
            self.metrics.working_bytes = working
            self.drop_blocks()
            step.activity.end()
            gang.activity.include(step.activity)

    def drop_blocks(self) -> list[str]:
        dropped = []
        while self.to_drop:
            key = self.to_drop.pop()
            if (block := self.blocks.get(key)) and block.drop():
                for of, analysed in self.evictable.items():
                    if analysed.rows and key in of:
                        self.evictable.drop(of)
                dropped.append(key)
        return dropped

    def keep(self, key: str, vector: Any) -> None:
        if isinstance(vector, np.ndarray):
            self.metrics.bytes_in += vector.nbytes
            vector = self.allocate(
                "a vector", vector.nbytes, partial(self.transfers.to_device, vector)
            )
        self.arrays[key] = vector

    def keep_block(self, key: str, block: StoredBlock) -> None:
        super().keep_block(key, block)
        for array in block.arrays.values():
            if array.device is not None:
                self.evictable.track(array)

    def block(self, key: str) -> StoredBlock:
        if (block := self.blocks[key]).was_dropped:
            self.to_drop.add(key)
        return block

    def take_in(self, key: str, given: Any) -> bool:
        """Copies a contiguous NumPy or CuPy array, unless the device is busy or full."""
        device = self.device
        if not self.has_room(given.nbytes):
            self.frames.clear()
        is_possible = self.has_room(given.nbytes) and device.can_read(given)
        if not (is_possible and device.lock.acquire(blocking=False)):
            return False
        try:
            with device.borrowed():
                array = device.xp.empty(
                    given.shape, given.dtype, "CF"[not given.flags.c_contiguous]
                )
                self.transfers.send(array, given)
        except MemoryError:
            return False
        finally:
            device.lock.release()
        self.snapshots[key] = snapshot = Spillable(array)
        if not device.is_host:
            self.evictable.track(snapshot)
            self.metrics.bytes_in += array.nbytes * isinstance(given, np.ndarray)
        return True

    def held_as(self, key: str, rank: int) -> Any:
        return self.snapshots.get(key) or super().held_as(key, rank)

    def let_spill(self, key: str) -> None:
        """Lets a matrix's values spill to the host, once products read its format instead."""
        array = self.arrays.get(key)
        if not (array is None or isinstance(array, Spillable) or key in self._fixed):
            self.arrays[key] = spillable = Spillable(array)
            spillable.device = array
            self.evictable.track(spillable)

    def fix_in_place(self, key: str) -> Any:
        """Pins an array on the device for good, since a user is to be told its address."""
        self.arrays[key] = array = self.on_device(self.arrays[key])
        self._fixed[key] = None
        self.evictable.changed()
        return array

    def on_device(self, held: Any) -> Any:
        if not isinstance(held, Spillable):
            return held
        was_there = held.used
        self.evictable.use(held)
        if held.device is None:
            nbytes, upload = held.host.nbytes, partial(self.transfers.to_device, held.host)
            held.device = self.allocate(
                "loading the matrix", nbytes * (not self.device.is_host), upload
            )
            self.evictable.track(held)
            vars(self.metrics)["bytes_rebuilt" if was_there else "bytes_prepared"] += nbytes
        return held.device

    def to_host(self, array: Any) -> np.ndarray:
        self.metrics.bytes_out += array.nbytes
        return self.transfers.to_host(array)

    def release(self, key: str) -> None:
        if key in self.blocks or key in self.snapshots or type(self.arrays.get(key)) is Spillable:
            self.evictable.changed()
        super().release(key)
        self.evictable.release(key)

    def held(self) -> set[str]:
        return super().held().union(self.evictable.owners())

    def release_all(self, prefix: str) -> None:
        super().release_all(prefix)
        self.evictable.trim_ownerless(0)
        self.frames.clear()

    def has_room(self, needed: int) -> bool:
        """Whether this many more bytes fit in the budget, with no eviction."""
        held = self._fixed_bytes() + self.frames.nbytes() + self._backup_bytes()
        return self.evictable.fits(self.metrics.budget_bytes - held - needed)

    def has_room_for_backup(self, needed: int) -> bool:
        import psutil  # it comes with Dask's workers

        fits_host = psutil.Process().memory_info().rss + needed <= self.host_limit
        return fits_host and (not self.device.is_host or self.has_room(needed))

    def _backup_bytes(self) -> int:
        """The bytes of the backups that count against the budget."""
        return bytes_of(list(self.backups.values())) if self.backups and self.device.is_host else 0

    def free(self) -> int:
        return self.metrics.budget_bytes - self._fixed_bytes() - self.evictable.pinned_bytes()

    def allocate(self, what: str, needed: int, make: Callable[[], T]) -> T:
        """Calls `make` once there is room."""
        if not self.has_room(needed):
            self._make_room(what, needed)
        return self.obtain(what, needed, make)

    def _make_room(self, what: str, needed: int) -> None:
        """Frees memory or raises `OutOfMemory`. Idle frames go first, and backups last."""
        self.frames.clear()
        self.evictable.changed()
        budget, pinned = self.metrics.budget_bytes, self.evictable.pinned_bytes()
        if self._fixed_bytes() + pinned + needed > budget:
            gc.collect()  # the traceback of a failed run holds its arrays in a cycle
        if (free := budget - self._fixed_bytes() - pinned) < needed:
            raise OutOfMemory(
                f"{what} needs {needed:,} bytes on {self._name}, and {max(free, 0):,} are free of "
                f"its budget of {budget:,}; drop arrays, add workers or raise gpuflow.memory-limit"
            )
        for kept in list(self.backups.values()):
            if free - self._backup_bytes() < needed:
                kept.clear()
        self.evictable.shrink(free + pinned - self._backup_bytes() - needed)

    def obtain(self, what: str, needed: int, make: Callable[[], T]) -> T:
        """Calls `make`, for which the budget has room."""
        for last_try in (False, True):  # others may hold some of the device
            try:
                return make()
            except OutOfMemory:
                raise
            except MemoryError as error:
                cause = str(error)
            if not last_try:
                self.frames.clear()
                gc.collect()
                self.evictable.shrink(0)
        raise OutOfMemory(
            f"{what} needs {needed:,} bytes on {self._name}, and its device has "
            f"{self.device.free_bytes():,} free ({cause})"
        )

    def _array_bytes(self) -> int:
        arrays = list(self.arrays.values())
        return sum({id(a): a.nbytes for a in arrays if type(a) is not Spillable}.values())

    def _fixed_bytes(self) -> int:
        return self._array_bytes() + self.metrics.working_bytes

    def _follow(self, activity: Activity | None) -> None:
        with self._counting:
            self._count()
            self._running, self._counted = activity, {}

    def _count(self) -> None:
        """Adds the running gang's activity to the metrics.

        A counter never falls, even if an estimate of waiting takes time back from computing.
        """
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
        self.evictable.changed()
        taken_in = sum(
            s.device.nbytes for s in list(self.snapshots.values()) if s.device is not None
        )
        self.metrics.array_bytes = self._array_bytes() + taken_in
        self.metrics.matrix_bytes = self.evictable.nbytes() - taken_in
        self.metrics.backup_bytes = bytes_of(list(self.backups.values()))
        return dict(vars(self.metrics))
