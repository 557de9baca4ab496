"""The bounded cache keeps what was used last, and frees the rest at once."""

import weakref

import pytest

from gpuflow_workers.support.lru import LRUCache


class Value:
    pass


def test_the_least_recently_used_value_is_freed():
    cache = LRUCache(2)
    a, b, again, c = (weakref.ref(cache.get(key, Value)) for key in "abac")
    assert a is again and b() is None
    assert set(cache.values()) == {a(), c()}
    del cache
    assert a() is None


def test_a_discarded_value_is_freed_and_built_anew():
    cache = LRUCache(2)
    a, b = (weakref.ref(cache.get(key, Value)) for key in "ab")
    cache.discard(lambda key: key == "a")
    assert a() is None and cache.values() == [b()]
    assert cache.get("a", list) == []


def test_a_failed_build_is_tried_again():
    cache = LRUCache(2)
    with pytest.raises(ZeroDivisionError):
        cache.get("a", lambda: 1 / 0)
    assert len(cache) == 0
    assert cache.get("a", lambda: 1) == cache.get("a", lambda: 2) == 1


def test_an_entry_may_be_added_while_others_are_being_dropped():
    """Another thread may do so."""
    cache = LRUCache(8)
    cache.get("old", lambda: 1)
    cache.discard(lambda key: cache.get("new", lambda: 2) and key == "old")
    assert cache.values() == [2]
