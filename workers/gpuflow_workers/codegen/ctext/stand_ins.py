"""Stand-ins for what lies on a device, so that a kernel's text serves all matrices of one kind.

A stand-in has the attributes of its original, with every array and size replaced by a late one.
Code cannot test those, so the text depends only on the rest, which is the *signature*.
"""

from collections.abc import Callable, Hashable
from copy import copy
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...support.arrays import is_cupy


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


def stand_in(
    thing: Any, address: Callable[[Any], int], word: Callable[[int], Any]
) -> tuple[Hashable, Any]:
    """Its signature and its stand-in. `word` is given each number in turn, and replaces it."""

    def walk(thing: Any, is_size: bool = False) -> tuple[Hashable, Any]:
        if isinstance(thing, np.ndarray) or is_cupy(thing):
            return thing.dtype, LateArray(thing.dtype, word(address(thing)), word(len(thing)))
        if type(thing) is list:
            pairs = [walk(item, is_size) for item in thing]
            return tuple(signature for signature, _ in pairs), [item for _, item in pairs]
        if type(thing) is dict:
            signature, items = walk(list(thing.values()))
            return (*thing, signature), dict(zip(thing, items, strict=True))
        if isinstance(thing, HasStandIn):
            replica, signatures = copy(thing), []
            for name, value in vars(thing).items():
                signature, vars(replica)[name] = walk(value, name in thing.sizes)
                signatures.append(signature)
            return (type(thing), *signatures), replica
        return (None, word(thing)) if is_size else (thing, thing)

    return walk(thing)
