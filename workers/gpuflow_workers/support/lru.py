"""`functools.lru_cache` for values that the caller builds.

It suits a sync point, whose keys are slow to hash and compare: a hit does each once. It is written
in C, so neither another thread nor Ctrl-C can leave it half updated.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


@dataclass(eq=False)
class _Slot:
    key: Hashable
    value: Any = None


class LRUCache(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._slot_of = lru_cache(capacity)(_Slot)
        self._slots: WeakValueDictionary[int, _Slot] = WeakValueDictionary()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        slot = self._slot_of(key)
        if (value := slot.value) is None:
            self._slots[id(slot)] = slot
            value = slot.value = build()
        return value

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        for slot in self._snapshot():
            if is_stale(slot.key):
                slot.value = None

    def values(self) -> list[T]:
        return [slot.value for slot in self._snapshot() if slot.value is not None]

    def __len__(self) -> int:
        return len(self.values())

    def _snapshot(self) -> list[_Slot]:
        """Another thread may add a slot meanwhile, and `valuerefs` copies in one step."""
        return [slot for ref in self._slots.valuerefs() if (slot := ref())]
