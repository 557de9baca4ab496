"""Takes the arguments of a traced function apart, and builds stand-ins for them."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gpuflow_workers.contract.ir import PATTERN, REGISTER_WIDTH, Shape

from ..array.array import Array
from ..ir.subprograms import stand_in_size
from ..sparse.matrix import Matrix, terms_of
from ..sparse.patterns import Pattern
from ..sparse.valued import Sparse
from ..trace.values import Value, leaf

_SETTINGS = int, float, complex, str, np.number, np.bool_, np.dtype
_MOST_STOOD_FOR = 1 << 30
"""Indices widen a little beyond it, so a larger size stands for itself."""


class Opaque(Exception):
    """An argument is of no kind that has a stand-in."""


class Parts:
    """Of arrays, matrices, settings, tuples of them, and what has a recipe as its `_made_of`.

    A recipe is a function and its arguments. The `signature` is all that a trace may depend on.
    """

    def __init__(self, args: tuple[Any, ...], is_for_any_size: bool) -> None:
        self.values: dict[Value, int] = {}
        self.sizes: dict[int, int] = {}
        """Both with their positions."""
        self._is_for_any_size = is_for_any_size
        self._seen: dict[int, tuple[Any, int]] = {}
        self._nodes: list[tuple[Any, ...]] = [(_setting, type(None), None, ())]
        self._shapes: dict[Shape, Shape] = {(): ()}
        self._place(args)
        self.signature: Hashable = tuple(self._nodes)

    def _place(self, thing: Any) -> int:
        """Each is a node once, after its parts: a function, its settings, and the parts' places."""
        if thing is None:
            return 0
        if seen := self._seen.get(id(thing)):
            return seen[1]
        kind = type(thing)
        node: tuple[Any, ...]
        parts: Sequence[Any] = ()
        if kind is Array:
            node, parts = (_array, thing._weak), (thing._value,)
        elif kind is Value:
            self.values[thing] = len(self.values)
            node = _value, self._shape(thing.shape), thing.dtype
        elif kind is Matrix:
            node, parts = (_matrix, self._shape(thing.shape), thing.dtype), terms_of(thing)
        elif kind is Sparse:
            node, parts = (_sparse, thing.format), (thing.pattern, thing.values)
        elif kind is Pattern:
            node, parts = (_PatternStandIn, self._shape((thing.nnz,))), (thing.value,)
        elif isinstance(thing, tuple):
            node, parts = (_tuple, kind), thing
        elif isinstance(thing, _SETTINGS):
            self._nodes.append((_setting, kind, thing, ()))
            return len(self._nodes) - 1
        elif recipe := getattr(thing, "_made_of", None):
            node, parts = recipe[:1], recipe[1:]
        else:
            raise Opaque
        self._nodes.append((*node, tuple(map(self._place, parts))))
        self._seen[id(thing)] = thing, len(self._nodes) - 1
        return len(self._nodes) - 1

    def _shape(self, shape: Shape) -> Shape:
        if (known := self._shapes.get(shape)) is None:
            known = self._shapes[shape] = tuple(map(self._size, shape))
        return known

    def _size(self, size: int) -> int:
        if self._is_for_any_size and REGISTER_WIDTH < size < _MOST_STOOD_FOR:
            return stand_in_size(self.sizes.setdefault(size, len(self.sizes)))
        return size

    def stand_ins(self) -> tuple[tuple[Any, ...], list[Value]]:
        """For the arguments, and for the `values`."""
        made: list[Any] = []
        for make, *settings, places in self._nodes:
            made.append(make(*settings, *[made[at] for at in places]))
        return made[-1], [thing for thing in made if type(thing) is Value]


class _PatternStandIn:
    """It can be multiplied and walked, and has no entries to make other patterns from."""

    def __init__(self, entries: Shape, value: Value) -> None:
        assert value.dtype == PATTERN
        (self.nnz,), self.shape, self.value, self.stored_values = entries, value.shape, value, None


def _value(shape: Shape, dtype: np.dtype) -> Value:
    return leaf(None, shape, dtype)


def _array(is_weak: bool, value: Value) -> Array:
    return Array(value, is_weak)


def _sparse(format: str, pattern: Any, values: Array) -> Sparse:
    return Sparse(pattern, values, format)


def _matrix(shape: Shape, dtype: np.dtype, *terms: Any) -> Matrix:
    return Matrix(terms, shape, dtype)


def _tuple(kind: Any, *items: Any) -> tuple[Any, ...]:
    return items if kind is tuple else kind(*items)


def _setting(kind: type, setting: Any) -> Any:
    """Its kind tells 1 from 1.0 in a signature."""
    return setting
