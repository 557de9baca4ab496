"""A loop's state may be nested tuples, named tuples, lists and dicts. Its leaves are arrays."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, Self


class Composite:
    """An object whose arrays are the leaves of its `_parts`. The rest of it never changes."""

    _parts: Any

    def _with_parts(self, parts: Any) -> Self:
        other = copy(self)
        other._parts = parts
        return other

    def __eq__(self, other: object) -> bool:
        """Compares two outlines, whose leaves are `...`."""
        return type(other) is type(self) and vars(other) == vars(self)


def leaves(tree: Any) -> list[Any]:
    """A tree's leaves. A dict's come in the order of its keys' names, however it was built."""
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree, key=repr)])
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    if isinstance(tree, Composite):
        return leaves(tree._parts)
    return [] if tree is None else [tree]


def rebuild(like: Any, new_leaves: Iterable[Any]) -> Any:
    return _rebuild(like, iter(new_leaves))


def _rebuild(like: Any, supply: Iterator[Any]) -> Any:
    if isinstance(like, dict):
        built = {key: _rebuild(like[key], supply) for key in sorted(like, key=repr)}
        return {key: built[key] for key in like}
    if isinstance(like, tuple | list):
        branches = [_rebuild(branch, supply) for branch in like]
        return type(like)(*branches) if hasattr(like, "_fields") else type(like)(branches)
    if isinstance(like, Composite):
        return like._with_parts(_rebuild(like._parts, supply))
    return None if like is None else next(supply)


def outline(tree: Any) -> Any:
    """The tree with `...` for each leaf. Two trees match if their outlines are equal."""
    return rebuild(tree, [...] * len(leaves(tree)))
