"""Stand-ins for what lies on a device, so that a kernel's text serves all matrices of one kind.

A stand-in has the attributes of its original, with every array and size replaced by a late one.
Code cannot test those, so the text depends only on the rest, which is the *signature*.
"""

from collections.abc import Callable, Hashable
from copy import copy
from typing import Any, ClassVar, NamedTuple

import numpy as np

_PLAIN = frozenset([bool, int, str, type(None)])


class LateArray(NamedTuple):
    """An array whose contents the host does not know."""

    dtype: np.dtype
    address: Any = None
    length: Any = None

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


def length_of(array: Any) -> Any:
    return array.length if isinstance(array, LateArray) else len(array)


class HasStandIn:
    sizes: ClassVar[tuple[str, ...]] = ()
    """The attributes that are numbers, or lists of them, on which no text depends."""


def signature_of(thing: Any, address: Callable[[Any], int], words: list[int]) -> Hashable:
    """It adds the addresses and the sizes to `words`, in the order in which `stand_in` has them."""

    def walk(thing: Any, is_size: bool = False) -> Hashable:
        if (kind := type(thing)) is list:
            return tuple([walk(item, is_size) for item in thing])
        if kind is dict:
            return *thing, *map(walk, thing.values())
        if is_size:
            words.append(thing)
            return None
        if isinstance(thing, HasStandIn):
            return kind, *[walk(x, name in thing.sizes) for name, x in vars(thing).items()]
        if kind not in _PLAIN and _is_array(thing):
            words.extend((address(thing), len(thing)))
            return thing.dtype
        return thing

    return walk(thing)


def stand_in(thing: Any, word: Callable[[], Any], is_size: bool = False) -> Any:
    """`word` gives what replaces each address and size in turn."""
    if _is_array(thing):
        return LateArray(thing.dtype, word(), word())
    if type(thing) is list:
        return [stand_in(item, word, is_size) for item in thing]
    if type(thing) is dict:
        return {name: stand_in(item, word) for name, item in thing.items()}
    if isinstance(thing, HasStandIn):
        replica = copy(thing)
        vars(replica).update(
            {n: stand_in(x, word, n in thing.sizes) for n, x in vars(thing).items()}
        )
        return replica
    return word() if is_size else thing


def _is_array(thing: Any) -> bool:
    return getattr(thing, "ndim", 0) > 0
