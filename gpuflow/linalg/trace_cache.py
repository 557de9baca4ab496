"""Traces one of gpuflow's functions once for each kind of arguments, since that is slow."""

from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any

import numpy as np

from gpuflow_workers.support.arrays import is_cupy
from gpuflow_workers.support.lru import LRUCache

from ..array.array import Array, as_array, as_value, hold
from ..ir.subprograms import Subprogram
from ..sparse.matrix import Matrix, as_plain, of_sparse
from ..trace.tracing import current_trace, deferred
from ..trace.values import Value, ancestry, apply, flatten, input_var, leaf

_KEPT_TRACES = 128
_SETTINGS = type(None), int, float, complex, np.number, np.bool_

_traced: LRUCache[tuple[Subprogram, list[bool]]] = LRUCache(_KEPT_TRACES)
_tracing = Lock()


class OfOneArray:
    """Something that calling its class on its `_array` makes again, so that a trace serves all."""

    def __init__(self, array: Any) -> None:
        self._array = array


def traced_once(
    function: Callable[..., Sequence[Any]], *args: Any, **vectors: Any
) -> Sequence[Array]:
    """Calls a function that is pure, has no sync point, and returns a flat tuple of arrays.

    It is traced anew unless its arguments are gpuflow's arrays or made of one, numbers, None and
    at most one stored matrix, and it must use no other matrix. Only `vectors` may also be NumPy's
    or CuPy's: elsewhere such an array is the function's to check and to convert.
    """
    with deferred():
        if current_trace() or not (_are_plain(args) and all(map(_is_vector, vectors.values()))):
            return function(*args, **vectors)
        given = [*args, *[x if x is None else as_array(x) for x in vectors.values()]]
        key = function, *vectors, *map(_signature, given)
        with _tracing:
            op, firsts = _traced.get(key, lambda: _trace(function, given, list(vectors)))
        types = [(var.shape, var.dtype) for var in op.body.outputs]
        for value, goes_first in zip(values := _values(given), firsts, strict=True):
            value.goes_first |= goes_first
        return hold(apply(op, values, types))


def _are_plain(args: Sequence[Any]) -> bool:
    plain = _SETTINGS, OfOneArray
    match [arg for arg in args if type(arg) is not Array and not isinstance(arg, plain)]:
        case []:
            return True
        case [Matrix() as matrix]:
            return as_plain(matrix) is not None
    return False


def _is_vector(x: Any) -> bool:
    return x is None or type(x) in (Array, np.ndarray) or (is_cupy(x) and hasattr(x, "flags"))


def _signature(arg: Any) -> tuple[Any, ...]:
    if isinstance(arg, Array):
        return arg._value.shape, arg._value.dtype, arg._weak
    if isinstance(arg, Matrix) and (own := as_plain(arg)):
        return arg.dtype, arg.shape, own.pattern.nnz, own.values.dtype, own.format
    return type(arg), _signature(arg._array) if isinstance(arg, OfOneArray) else arg


def _values(args: Sequence[Any]) -> list[Value]:
    return [value for arg in args for value in _values_of(arg)]


def _values_of(arg: Any) -> list[Value]:
    if isinstance(arg, Array | OfOneArray):
        return [(arg if isinstance(arg, Array) else arg._array)._value]
    own = as_plain(arg) if isinstance(arg, Matrix) else None
    return [own.pattern.value, own.values._value] if own else []


def _stand_in(arg: Any) -> Any:
    if isinstance(arg, Matrix) and (own := as_plain(arg)):
        return of_sparse(own.with_values(_stand_in(own.values)))
    if isinstance(arg, OfOneArray):
        return type(arg)(_stand_in(arg._array))
    return Array(leaf(None, arg.shape, arg.dtype), arg._weak) if isinstance(arg, Array) else arg


def _trace(
    function: Callable[..., Sequence[Any]], args: Sequence[Any], names: Sequence[str]
) -> tuple[Subprogram, list[bool]]:
    """Over stand-ins for the arrays, or operations would look through to what made those.

    The last arguments go by `names`. It also says which of its inputs go first.
    """
    args = list(map(_stand_in, args))
    first = len(args) - len(names)
    results = function(*args[:first], **dict(zip(names, args[first:], strict=True)))
    outputs, given = list(map(as_value, results)), _values(args)
    used = ancestry(outputs)
    constants = [value for value in used if not value.node and value not in given]
    assert not any(value.shape for value in constants), "it has captured an array or a matrix"
    kinds = {value: _kind(value) for value in constants}
    distinct = {kind: value for value, kind in kinds.items()}
    inputs = {value: input_var(i, value) for i, value in enumerate([*given, *distinct.values()])}
    aliases = {value: inputs[distinct[kind]] for value, kind in kinds.items()}
    body = flatten(inputs, (value.node for value in used if value.node), outputs, aliases)
    op = Subprogram(body, tuple(value.data for value in distinct.values()))
    return op, [value.goes_first for value in given]


def _kind(constant: Value) -> Hashable:
    """Equal numbers share an input, since each costs time at every call."""
    data = constant.data
    return (data.dtype, data.tobytes()) if isinstance(data, np.ndarray) else constant
