"""A bounded cache whose values are built by the caller."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from zict import LRU

T = TypeVar("T")


class Recent(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._values: LRU[Hashable, T] = LRU(capacity, {})

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        value = self._values.get(key)
        if value is None:
            value = self._values[key] = build()
        return value

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        for key in list(filter(is_stale, self._values)):
            del self._values[key]

    def __len__(self) -> int:
        return len(self._values)
