"""Traces one of gpuflow's functions once for each kind of arguments, since that is slow."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.ir import PATTERN
from gpuflow_workers.support.arrays import is_cupy
from gpuflow_workers.support.lru import LRUCache

from ..array.array import Array, as_array, as_value, hold
from ..ir.subprograms import Subprogram
from ..sparse.matrix import Matrix, as_plain, of_sparse
from ..trace.tracing import current_trace, deferred
from ..trace.values import Value, ancestry, apply, flatten, input_var, leaf, next_order

_KEPT_TRACES, _KEPT_OWN_TRACES = 128, 8
_SETTINGS = type(None), int, float, complex, np.number, np.bool_


class _Trace(NamedTuple):
    op: Subprogram
    firsts: list[bool]
    """Which of the arguments' values go first."""
    captured: list[Value]
    """The values of a `KeepsTraces`, which follow those."""


_traced: LRUCache[_Trace] = LRUCache(_KEPT_TRACES)
_tracing = Lock()


class OfOneArray:
    """Something that calling its class on its `_array` makes again, so that a trace serves all."""

    def __init__(self, array: Any) -> None:
        self._array = array


class KeepsTraces:
    """Something that never changes. It keeps the traces that use it, which hold its arrays."""

    def __init__(self) -> None:
        self._traces: LRUCache[_Trace] = LRUCache(_KEPT_OWN_TRACES)


def traced_once(
    function: Callable[..., Sequence[Any]], *args: Any, **vectors: Any
) -> Sequence[Array]:
    """Calls a function that is pure, has no sync point, and returns a flat tuple of arrays.

    It is traced anew unless its arguments are gpuflow's arrays or made of one, numbers, None,
    at most one stored matrix and one `KeepsTraces`, and it must use no other matrix. Only `vectors`
    may also be NumPy's or CuPy's: elsewhere such an array is the function's to check and convert.
    """
    with deferred():
        if current_trace() or not (_are_plain(args) and all(map(_is_vector, vectors.values()))):
            return function(*args, **vectors)
        given = [*args, *[x if x is None else as_array(x) for x in vectors.values()]]
        key, traces = (function, *vectors, *map(_signature, given)), _traced
        for constant in (arg for arg in args if isinstance(arg, KeepsTraces)):
            # It may hold the matrix's pattern, which a trace cannot tell from the argument's.
            patterns = (value for value in _values(given) if value.dtype == PATTERN)
            key, traces = (*key, *map(weakref.ref, patterns)), constant._traces
        with _tracing:
            op, firsts, captured = traces.get(key, lambda: _trace(function, given, list(vectors)))
        types = [(var.shape, var.dtype) for var in op.body.outputs]
        for value, goes_first in zip(values := _values(given), firsts, strict=True):
            value.goes_first |= goes_first
        return hold(apply(op, values + captured, types))


def _are_plain(args: Sequence[Any]) -> bool:
    plain = _SETTINGS, OfOneArray
    match [arg for arg in args if type(arg) is not Array and not isinstance(arg, plain)]:
        case []:
            return True
        case [Matrix() as matrix] | [Matrix() as matrix, KeepsTraces()]:
            return as_plain(matrix) is not None
    return False


def _is_vector(x: Any) -> bool:
    return x is None or type(x) in (Array, np.ndarray) or (is_cupy(x) and hasattr(x, "flags"))


def _signature(arg: Any) -> tuple[Any, ...]:
    if isinstance(arg, Array):
        return arg._value.shape, arg._value.dtype, arg._weak
    if isinstance(arg, Matrix) and (own := as_plain(arg)):
        return arg.dtype, arg.shape, own.pattern.nnz, own.values.dtype, own.format
    if isinstance(arg, KeepsTraces):
        return (KeepsTraces,)
    return type(arg), _signature(arg._array) if isinstance(arg, OfOneArray) else arg


def _values(args: Sequence[Any]) -> list[Value]:
    return [value for arg in args for value in _values_of(arg)]


def _values_of(arg: Any) -> list[Value]:
    if isinstance(arg, (Array, OfOneArray)):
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
) -> _Trace:
    """Over stand-ins for the arrays, or operations would look through to what made those.

    The last arguments go by `names`.
    """
    args = list(map(_stand_in, args))
    first, start = len(args) - len(names), next_order()
    results = function(*args[:first], **dict(zip(names, args[first:], strict=True)))
    outputs, given = list(map(as_value, results)), _values(args)

    def is_new(value: Value) -> bool:
        return bool(value.node and value.node.order > start)

    used = ancestry(outputs, is_new)
    others = [value for value in used if not is_new(value) and value not in given]
    captured = [value for value in others if value.shape or value.node]
    constants = [value for value in others if not (value.shape or value.node)]
    assert not captured or any(isinstance(arg, KeepsTraces) for arg in args), (
        "it has captured arrays"
    )
    kinds = {value: _kind(value) for value in constants}
    distinct = {kind: value for value, kind in kinds.items()}
    every = [*given, *captured, *distinct.values()]
    inputs = {value: input_var(i, value) for i, value in enumerate(every)}
    aliases = {value: inputs[distinct[kind]] for value, kind in kinds.items()}
    body = flatten(
        inputs, (value.node for value in used if value.node and is_new(value)), outputs, aliases
    )
    op = Subprogram(body, tuple(value.data for value in distinct.values()))
    return _Trace(op, [value.goes_first for value in given], captured)


def _kind(constant: Value) -> Hashable:
    """Equal numbers share an input, since each costs time at every call."""
    data = constant.data
    return (data.dtype, data.tobytes()) if isinstance(data, np.ndarray) else constant
