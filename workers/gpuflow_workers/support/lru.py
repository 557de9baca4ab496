"""A bounded cache whose values are built by the caller."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class _Entry(Generic[T]):
    value: T
    used: int


class LRUCache(Generic[T]):
    """A hit looks its key up only once, since comparing two keys may take long."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._clock = count()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        if entry := self._entries.get(key):
            entry.used = next(self._clock)
            return entry.value
        entry = self._entries[key] = _Entry(build(), next(self._clock))
        if len(self._entries) > self._capacity:
            oldest, _ = min(self._entries.copy().items(), key=lambda item: item[1].used)
            self._entries.pop(oldest, None)
        return entry.value

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        for key in filter(is_stale, self._entries.copy()):
            self._entries.pop(key, None)

    def values(self) -> list[T]:
        return [entry.value for entry in self._entries.copy().values()]

    def __len__(self) -> int:
        return len(self._entries)
