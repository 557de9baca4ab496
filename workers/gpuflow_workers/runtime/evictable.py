"""What only borrows room on a device: the results of analyses, and arrays that can be spilled.

When room is short, those that were used longest ago go first.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from ..codegen.ctext.stand_ins import HasStandIn, signature_of
from ..contract.splits import Split
from ..devices.base import Device
from ..parts.cache import CSRCache
from ..primitives.exchange import ExchangePlan
from ..sparse.block import Spillable

_serials = count()
_MOST_OWNERLESS = 16
"""The most analyses to keep of cyclic splits, which no value's release would free."""


class Facts(NamedTuple):
    """All that an executable keeps of an analysis. It holds no memory."""

    exchange: ExchangePlan | None
    sent: Split
    received: Split
    made: Split | None
    interior: range
    read_bytes: int
    words: list[int]


@dataclass(eq=False)
class Analysed:
    rows: Any = None
    """`PlainRows`, or `ProductRows`."""
    caches: dict[str, CSRCache] = field(default_factory=dict)
    tables: dict[str, Any] = field(default_factory=dict)
    exchange: ExchangePlan | None = None
    interior: range = range(0)
    entries: int = 0
    made: Split | None = None
    used: int = 0
    serial: int = field(default_factory=_serials.__next__)

    @property
    def parts(self) -> dict[str, Any]:
        return (
            {"rows": self.rows} if self.rows else {n: c.descriptor for n, c in self.caches.items()}
        )

    @property
    def arrays(self) -> list[Any]:
        of_caches = (array for cache in self.caches.values() for array in cache.buffer)
        return [*self.tables.values(), *(self.rows.read_arrays if self.rows else of_caches)]

    def finish(self, device: Device, rank: int, ranks: int) -> None:
        """Works out its `signature` and its `facts`."""
        words: list[int] = []
        parts = (named := self.parts).values()
        is_generic = all(isinstance(part, HasStandIn) for part in parts)
        self.signature = signature_of([named, self.tables], device.address, words)
        self.signature = self.signature if is_generic else self.serial
        sent = _only_on(rank, ranks, len(self.tables.get("pack", ())))
        received = _only_on(rank, ranks, self.exchange.receives.total if self.exchange else 0)
        read = sum([a.nbytes for part in parts for a in part.read_arrays if a is not None])
        self.facts = Facts(self.exchange, sent, received, self.made, self.interior, read, words)


@lru_cache
def _only_on(rank: int, ranks: int, rows: int) -> Split:
    return Split(tuple(rows * (peer == rank) for peer in range(ranks)))


class _Pinning(NamedTuple):
    pinned: list[Any]
    before: int

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        del self.pinned[self.before :]


class Evictable:
    def __init__(self, device: Device, to_host: Callable[[Any], np.ndarray]) -> None:
        self._device, self._to_host = device, to_host
        self._analysed: dict[Hashable, Analysed] = {}
        self._spillable: WeakSet[Spillable] = WeakSet()
        self._owned: dict[str, set[Hashable]] = {}
        """By an input's key, the keys of the analyses that are freed with it."""
        self._owners: dict[Hashable, tuple[str, ...]] = {}
        self._evicted: set[Hashable] = set()
        self._pinned: list[Analysed | Spillable] = []
        self._clock = count(1)
        self._nbytes: int | None = None
        self._most_bytes: float = 0
        """An upper bound that ignores sharing and frees, and so needs no recount."""
        self.has_lost_some = False

    def pinning(self) -> "_Pinning":
        """A context in which whatever is used cannot be evicted."""
        return _Pinning(self._pinned, len(self._pinned))

    def use(self, item: Analysed | Spillable) -> None:
        item.used = next(self._clock)
        self._pinned.append(item)

    def get(self, key: Hashable) -> Analysed | None:
        if analysed := self._analysed.get(key):
            self.use(analysed)
        return analysed

    def was_evicted(self, key: Hashable) -> bool:
        return key in self._evicted

    def items(self) -> list[tuple[Any, Analysed]]:
        return list(self._analysed.copy().items())

    def put(self, key: Hashable, owners: tuple[str, ...], analysed: Analysed) -> None:
        self._analysed[key], self._owners[key] = analysed, owners
        self._evicted.discard(key)
        for owner in owners:
            self._owned.setdefault(owner, set()).add(key)
        self.use(analysed)
        if not owners:
            self.trim_ownerless(_MOST_OWNERLESS)
        self.changed(_gross_bytes([analysed]))

    def trim_ownerless(self, most: int) -> None:
        """Forgets the analyses that have no owner, except for the `most` latest."""
        keys = [key for key, owners in self._owners.copy().items() if not owners]
        for key in keys[::-1][most:]:
            self._forget(key)

    def track(self, spillable: Spillable) -> None:
        self._spillable.add(spillable)
        self.changed(spillable.device.nbytes)

    def changed(self, most_growth: float = 0) -> None:
        self._nbytes = None
        self._most_bytes += most_growth

    def fits(self, nbytes: int) -> bool:
        if self._most_bytes > nbytes and self._nbytes is None:
            self._most_bytes = _gross_bytes(self._items())
        return self._most_bytes <= nbytes or self.nbytes() <= nbytes

    def owners(self) -> list[str]:
        return list(self._owned)

    def release(self, owner: str) -> None:
        """Frees the analyses that belong to an input. Any thread may call it."""
        for key in self._owned.pop(owner, set()).copy():
            self._forget(key)

    def _forget(self, key: Hashable) -> None:
        self.drop(key)
        for owner in self._owners.pop(key, ()):
            self._owned.get(owner, set()).discard(key)

    def drop(self, key: Hashable) -> None:
        self._analysed.pop(key, None)
        self._evicted.discard(key)
        self._nbytes, self.has_lost_some = None, True

    def nbytes(self) -> int:
        if (nbytes := self._nbytes) is None:
            nbytes = self._nbytes = self._bytes_of(self._items())
        return nbytes

    def _items(self) -> list[Any]:
        return [*self._analysed.copy().values(), *self._spillable]

    def pinned_bytes(self) -> int:
        return self._bytes_of(self._pinned)

    def _bytes_of(self, items: list[Any]) -> int:
        """The items' bytes. On a CPU, spillable arrays are host memory, and do not count."""
        arrays = (a for item in items for a in _arrays_of(item) if a is not None)
        sizes = {id(array): array.nbytes for array in arrays}
        for spillable in list(self._spillable) if self._device.is_host else ():
            sizes.pop(id(spillable.device), None)
        return sum(sizes.values())

    def shrink(self, nbytes: int) -> None:
        while self.nbytes() > nbytes:
            analysed, pinned = self.items(), set(self._pinned)
            shared = {id(array) for _, item in analysed for array in item.arrays}
            loose = [(None, s) for s in list(self._spillable) if id(s.device) not in shared]
            candidates: list[Any] = [pair for pair in (*analysed, *loose) if pair[1] not in pinned]
            if not candidates:
                return
            self._evict(*min(candidates, key=lambda pair: pair[1].used))

    def _evict(self, key: Hashable, item: Analysed | Spillable) -> None:
        if isinstance(item, Spillable):
            item.host = self._to_host(item.device) if item.host is None else item.host
            item.device = None
            self._spillable.discard(item)
            self.changed()
        else:
            self.drop(key)
            self._evicted.add(key)
            self._device.metrics.matrix_evictions += bool(item.caches)


def _arrays_of(item: Analysed | Spillable) -> list[Any]:
    return item.arrays if isinstance(item, Analysed) else [item.device]


def _gross_bytes(items: list[Any]) -> int:
    return sum([a.nbytes for item in items for a in _arrays_of(item) if a is not None])
