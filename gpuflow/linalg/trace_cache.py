"""Traces one of gpuflow's functions once for each kind of arguments, since that is slow."""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from threading import Lock
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from gpuflow_workers.support.arrays import is_cupy
from gpuflow_workers.support.lru import LRUCache

from ..array.array import Array, as_array, as_value, hold
from ..engine.engine import current_backend
from ..ir.subprograms import Template
from ..trace import trees
from ..trace.evaluate import use_formats
from ..trace.tracing import current_trace, deferred, making_template
from ..trace.values import Value, ancestry, apply, flatten, input_var
from .stand_ins import Opaque, Parts

F = TypeVar("F", bound=Callable[..., Any])
_KEPT_TRACES = 128


class _Trace(NamedTuple):
    template: Template
    firsts: list[int]
    """The positions of the arguments' values that go first."""
    results: Any
    """With whether each is weak in its place."""


_traced: LRUCache[_Trace] = LRUCache(_KEPT_TRACES)
_turn = Lock()


def traced_once(function: F) -> F:
    """For a function that is pure, has no sync point, and returns arrays, or tuples of them.

    It is traced anew unless its arguments have `Parts`. It must use no other array or matrix, and
    make no pattern. Only keywords may be NumPy's or CuPy's arrays: elsewhere such an array, a name
    or a plain tuple is the function's to check and convert.
    """
    return _cached(function, False)


def traced_for_any_size(function: F) -> F:
    """As `traced_once`. It must not test a size over 16, nor use one except in a product."""
    return _cached(function, True)


def _cached(function: F, is_for_any_size: bool) -> F:
    @wraps(function)
    def call(*args: Any, **vectors: Any) -> Any:
        with deferred():
            if not (parts := _parts(args, vectors, is_for_any_size)):
                return function(*args, **vectors)
            key = function, current_backend().device, *vectors, parts.signature
            with _turn:
                trace = _traced.get(key, lambda: _trace(function, parts, list(vectors)))
            return _applied(trace, parts)

    return cast(F, call)


def _parts(args: tuple[Any, ...], vectors: dict[str, Any], is_for_any_size: bool) -> Parts | None:
    if current_trace() or making_template.get() or {str, tuple} & set(map(type, args)):
        return None
    if not all(map(_is_vector, vectors.values())):
        return None
    arrays = [x if x is None else as_array(x) for x in vectors.values()]
    try:
        return Parts((*args, *arrays), is_for_any_size)
    except Opaque:
        return None


def _is_vector(x: Any) -> bool:
    return x is None or type(x) in (Array, np.ndarray) or (is_cupy(x) and hasattr(x, "flags"))


def _applied(trace: _Trace, parts: Parts) -> Any:
    (template, firsts, results), values = trace, list(parts.values)
    for at in firsts:
        values[at].goes_first = True
    op = template.at(list(parts.sizes))
    sized = dict(zip(template.numbers, op.numbers, strict=True))
    types = [(tuple([sized.get(n, n) for n in v.shape]), v.dtype) for v in template.body.outputs]
    return trees.rebuild(results, hold(apply(op, values, types), trees.leaves(results)))


def _trace(function: Callable[..., Any], parts: Parts, names: Sequence[str]) -> _Trace:
    """Over stand-ins for the arrays, or operations would look through to what made those.

    The last arguments go by `names`.
    """
    args, given = parts.stand_ins()
    first, token = len(args) - len(names), making_template.set(True)
    try:
        results = function(*args[:first], **dict(zip(names, args[first:], strict=True)))
    finally:
        making_template.reset(token)
    arrays = list(map(as_array, trees.leaves(results)))
    used = ancestry(outputs := list(map(as_value, arrays)))
    use_formats(nodes := [value.node for value in used if value.node])
    kinds = {value: _kind(value) for value in used if not value.node and value not in given}
    distinct = {kind: value for value, kind in kinds.items()}
    inputs = {value: input_var(i, value) for i, value in enumerate([*given, *distinct.values()])}
    body = flatten(inputs, nodes, outputs, {v: inputs[distinct[kind]] for v, kind in kinds.items()})
    template = Template(body, [value.data for value in distinct.values()], len(parts.sizes))
    firsts = [at for at, value in enumerate(given) if value.goes_first]
    return _Trace(template, firsts, trees.rebuild(results, [array._weak for array in arrays]))


def _kind(constant: Value) -> Hashable:
    """Equal numbers share an input, since each costs time at every call."""
    if not isinstance(data := constant.data, np.ndarray):
        assert not constant.shape, "it has captured an array"
        return constant
    return data.dtype, data.shape, data.tobytes()
