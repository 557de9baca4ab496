"""NumPy's operations on values: their shapes and dtypes, and the nodes that they add."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, count, pairwise
from math import prod
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Axes, Layout, Op, Shape
from gpuflow_workers.contract.ops.elementwise import Iota, Map
from gpuflow_workers.contract.ops.index_maps import AxisMap, Reindex
from gpuflow_workers.contract.ops.reductions import Reduce
from gpuflow_workers.contract.ops.transfers import Resplit
from gpuflow_workers.contract.splits import Split

from ..ir.program import Check
from .evaluate import Raises
from .tracing import current_condition, current_trace
from .values import Value, apply, leaf

MOST_DIMENSIONS = 32
"""The most dimensions that NumPy can broadcast."""
_MOST_WASTED = 3


def node(op: Op, args: Sequence[Value], shape: Shape, dtype: DTypeLike) -> Value:
    if len(shape) > MOST_DIMENSIONS:
        raise InputError(f"an array has at most {MOST_DIMENSIONS} dimensions, not shape {shape}")
    return apply(op, args, [(shape, np.dtype(dtype))])[0]


def scalar(number: Any, dtype: DTypeLike) -> Value:
    """A number as an argument of the plan, so that a new number compiles nothing."""
    host = np.asarray(number, dtype)
    return leaf(host, (), host.dtype)


def iota(length: int) -> Value:
    return node(Iota(), [], (length,), np.int64)


def resplit(value: Value, split: Split) -> Value:
    if value.layout == Layout(0, split):
        return value
    return node(Resplit(split), [value], value.shape, value.dtype)


def _look_through(
    function: str, value: Value, axes: Axes, widened: bool = False
) -> tuple[Value, Axes] | None:
    """If `value` is `function` of one operand of its dtype, that operand and its labels.

    With `widened`, an inexact operand may be of a narrower dtype.
    """
    made = value.node
    if made and isinstance(made.op, Map) and made.op.function == function:
        (operand,), (inner,) = made.args, made.op.axes
        narrower = operand.dtype.kind in "fc" and np.can_cast(operand.dtype, value.dtype)
        if operand.dtype == value.dtype or (widened and narrower):
            return operand, tuple(None if label is None else axes[label] for label in inner)
    return None


def _unview(value: Value, axes: Axes, widened: bool = False) -> tuple[Value, Axes]:
    """Looks through a transpose or a broadcast, so that it is never stored."""
    return _look_through("copy", value, axes, widened) or (value, axes)


def _read_directly(
    operands: list[tuple[Value, Axes]], widened: bool = False
) -> list[tuple[Value, Axes]]:
    """A reduction's operands without their views, unless that would leave it no rows to split."""
    direct = [_unview(value, axes, widened) for value, axes in operands]
    longest = [max([n for x, _ in each for n in x.shape], default=0) for each in (direct, operands)]
    return direct if longest[0] >= longest[1] else operands


def _map(
    function: str, operands: list[tuple[Value, Axes]], shape: Shape, dtype: DTypeLike
) -> Value:
    args, axes = zip(*[_unview(*operand) for operand in operands], strict=True)
    return node(Map(function, axes), args, shape, dtype)


def view(value: Value, axes: Axes, shape: Shape) -> Value:
    return _map("copy", [(value, axes)], shape, value.dtype)


def transpose(value: Value, order: Sequence[int]) -> Value:
    labels = tuple(map(order.index, range(len(order))))
    return view(value, labels, tuple(value.shape[axis] for axis in order))


def swap_axes(value: Value, first: int, second: int) -> Value:
    order = list(range(len(value.shape)))
    order[first], order[second] = second, first
    return value if first == second else transpose(value, order)


@lru_cache
def _broadcast_axes(own: Shape, shape: Shape) -> Axes:
    first = len(shape) - len(own)
    return tuple(label if n == shape[label] else None for label, n in enumerate(own, first))


def broadcast(value: Value, shape: Shape) -> Value:
    if common_shape(value.shape, shape) != shape:
        raise InputError(f"shape {value.shape} cannot be broadcast to {shape}")
    return (
        value if value.shape == shape else view(value, _broadcast_axes(value.shape, shape), shape)
    )


def common_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes) if len({(), *shapes}) > 2 else max(shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise InputError(f"shapes {listed} cannot be broadcast together") from None


def full(shape: Shape, number: Any, dtype: DTypeLike) -> Value:
    return broadcast(scalar(number, dtype), shape)


def filling(value: Value) -> Value:
    """The scalar that a value repeats, or else the value itself."""
    source, _ = _unview(value, tuple(range(len(value.shape))))
    return value if source.shape else source


def elementwise(function: str, operands: Sequence[Value], dtype: DTypeLike) -> Value:
    shape = common_shape(*[value.shape for value in operands])
    return _map(function, [(v, _broadcast_axes(v.shape, shape)) for v in operands], shape, dtype)


def cast(value: Value, dtype: DTypeLike) -> Value:
    dtype = np.dtype(dtype)
    if value.dtype.kind == "c" and dtype.kind in "if":
        value = elementwise("real", [value], np.finfo(value.dtype).dtype)
    return value if value.dtype == dtype else elementwise("copy", [value], dtype)


def reduce(combine: str, value: Value, axes: Sequence[int], keepdims: bool) -> Value:
    kept = [axis for axis in range(len(value.shape)) if axis not in axes]
    order = [*kept, *axes]
    ((operand, labels),) = _read_directly([(value, tuple(map(order.index, range(len(order)))))])
    op = Reduce(combine, "copy", (labels,), tuple(value.shape[axis] for axis in axes))
    result = node(op, [operand], tuple(value.shape[axis] for axis in kept), value.dtype)
    if keepdims:
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(value.shape))
        return view(result, tuple(kept), shape)
    return result


def contract(
    operands: Sequence[tuple[Value, Axes]],
    shape: Shape,
    over: Shape,
    limits: dict[Any, Value] | None = None,
) -> Value:
    """A sum of products of two operands. Each is widened, and conjugated, as it is read."""
    dtype, limits = np.result_type(*(value.dtype for value, _ in operands)), limits or {}
    first, second = _read_directly([(cast(value, dtype), axes) for value, axes in operands], True)
    function = "multiply"
    if plain := _look_through("conjugate", *first):
        function, first = "vdot", plain
    op = Reduce("add", function, (first[1], second[1]), over, tuple(limits))
    return node(op, [first[0], second[0], *limits.values()], shape, dtype)


def matmul(a: Value, b: Value, limit: tuple[int, Value] | None = None) -> Value:
    """`a @ b`. `limit` is an axis of `a`, and where to stop along it."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise InputError(f"shapes {a.shape} and {b.shape} do not fit a matrix product")
    stack = common_shape(a.shape[:-2], b.shape[:-2])
    shape = stack + a.shape[-2:-1] + b.shape[-2:][1:]
    summed = len(shape)
    a_axes = _broadcast_axes(a.shape[:-2], stack) + (len(stack), summed)[-len(a.shape) :]
    b_axes = _broadcast_axes(b.shape[:-2], stack) + (summed, summed - 1)[: len(b.shape)]
    limits = {a_axes[limit[0]]: limit[1]} if limit else None
    return contract([(a, a_axes), (b, b_axes)], shape, a.shape[-1:], limits)


def reindex(value: Value, maps: Sequence[AxisMap], shape: Shape) -> Value:
    """Reads a value through index maps. A slice of a pending slice becomes one slice."""
    made = value.node
    if made and isinstance(made.op, Reindex) and all(map(_is_slice, (*maps, *made.op.maps))):
        both = [
            AxisMap(
                ((outer.label, inner.step * outer.step),), inner.start + inner.step * outer.start
            )
            for inner in made.op.maps
            for outer in [maps[inner.label]]
        ]
        if all(by.step >= -1 for by in both):
            value, maps = made.args[0], both
    return node(Reindex(tuple(maps)), [value], shape, value.dtype)


def _is_slice(by: AxisMap) -> bool:
    return (len(by.steps), by.divisor, by.beyond) == (1, 1, "never")


def reshape(value: Value, shape: Shape) -> Value:
    """Reshapes in C order. An axis that keeps its place is read as it is."""
    if value.shape == shape or not prod(shape):
        return value if value.shape == shape else full(shape, 0, value.dtype)
    old, new = (tuple(n for n in each if n != 1) for each in (value.shape, shape))
    if old != value.shape:
        labels = count()
        value = view(value, tuple(None if n == 1 else next(labels) for n in value.shape), old)
    if old != new:
        value = reindex(value, list(_regrouped(old, new)), new)
    kept = tuple(axis for axis, n in enumerate(shape) if n != 1)
    return value if new == shape else view(value, kept, shape)


def _regrouped(old: Shape, new: Shape) -> Iterator[AxisMap]:
    """The maps of a reshape. Both shapes are cut wherever their leading products are equal."""
    sizes = [list(accumulate(each, mul)) for each in (old, new)]
    ends = [(at + 1, sizes[1].index(n) + 1) for at, n in enumerate(sizes[0]) if n in sizes[1]]
    for (first, start), (last, stop) in pairwise([(0, 0), *ends]):
        steps = tuple((label, prod(new[label + 1 : stop])) for label in range(start, stop))
        for axis in range(first, last):
            yield AxisMap(
                steps, 0, prod(old[axis + 1 : last]), "modulo" if axis > first else "never"
            )


def along(value: Value, axis: int, by: AxisMap, length: int) -> Value:
    """Reads one axis by a map, which gives it a new length."""
    maps = list(map(AxisMap.plain, range(len(value.shape))))
    maps[axis] = by
    return reindex(value, maps, (*value.shape[:axis], length, *value.shape[axis + 1 :]))


def stretched(value: Value, axis: int, start: int, length: int, step: int = 1) -> Value:
    """Lengthens an axis, with the items every `step` from `start` on, and any of them between."""
    if value.shape[axis] == 1:
        return value
    # The compiler may compute an "unused" value where it is read, which pays if little is wasted.
    beyond: Any = "unused" if _MOST_WASTED * value.shape[axis] >= length else "edge"
    return along(value, axis, AxisMap(((axis, 1),), -start, step, beyond), length)


def check(ok: Value, value: Value, error: BaseException, is_in_step: bool = True) -> Value:
    """Guards a value with a check.

    If `is_in_step`, the check stays in its loop, so that a loop of no steps checks nothing.
    """
    ok = all_of(ok)
    if is_in_step and (condition := current_condition()):
        ok = elementwise("greater_equal", [ok, condition], bool)
    code, within = leaf(Raises(error), (), np.dtype(np.int32)), is_in_step and current_trace()
    return apply(Check(), [ok, value, code], [(value.shape, value.dtype)], within or None)[0]


def all_of(value: Value) -> Value:
    value = cast(value, bool)
    return (
        reduce("minimum", value, range(len(value.shape)), keepdims=False) if value.shape else value
    )
