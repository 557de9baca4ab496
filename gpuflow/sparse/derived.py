"""Caches what is derived from a matrix, for as long as the matrix lives."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from .matrix import CacheKey, Matrix, cache_key

T = TypeVar("T")
_derived: WeakKeyDictionary[CacheKey, dict[Hashable, Any]] = WeakKeyDictionary()


def derived(matrix: Matrix, name: Hashable, make: Callable[[], T]) -> T:
    """The result of `make`, which is called once for each matrix and name.

    The result must not refer to the matrix, or neither would ever be freed.
    """
    known = _derived.setdefault(cache_key(matrix), {})
    if name not in known:
        known[name] = make()
    return known[name]
