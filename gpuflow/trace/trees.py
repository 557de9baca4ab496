"""A loop's state may be nested tuples, named tuples, lists and dicts. Its leaves are arrays."""

from collections.abc import Iterable, Iterator
from typing import Any


def leaves(tree: Any) -> list[Any]:
    """A dict's leaves come in the order of its keys' names, whatever order it was built in."""
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree, key=repr)])
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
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
    return None if like is None else next(supply)


def outline(tree: Any) -> Any:
    """The tree with `...` for each leaf. Two trees match if their outlines are equal."""
    return rebuild(tree, [...] * len(leaves(tree)))
