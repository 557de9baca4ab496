"""A bounded cache whose values are built by the caller."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class _Entry(Generic[T]):
    value: T


class LRUCache(Generic[T]):
    """A hit looks its key up only once, since comparing two keys may take long."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._keys: OrderedDict[_Entry[T], Hashable] = OrderedDict()
        """From the one that was used longest ago."""

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        if entry := self._entries.get(key):
            try:
                self._keys.move_to_end(entry)
            except KeyError:  # another thread has just evicted it
                self._entries.pop(key, None)
            return entry.value
        entry = self._entries[key] = _Entry(build())
        self._keys[entry] = key
        if len(self._keys) > self._capacity:
            self._entries.pop(self._keys.popitem(last=False)[1], None)
        return entry.value

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        for key in filter(is_stale, self._entries.copy()):
            if entry := self._entries.pop(key, None):
                self._keys.pop(entry, None)

    def values(self) -> list[T]:
        return [entry.value for entry in self._entries.copy().values()]

    def __len__(self) -> int:
        return len(self._entries)
