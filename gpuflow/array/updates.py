"""`x.at[...].set(v)`, `.add`, `.min` and `.max`, for the graph's values.

The new values are spread over the whole array, by the inverse of each slice or by a segment
reduce, and a mask then chooses between them and the old ones.
"""

from math import prod
from typing import Any

import numpy as np

from gpuflow_workers.contract.csr import index_dtype
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import REGISTER_WIDTH
from gpuflow_workers.contract.ops.gathers import Put, SegmentReduce

from ..engine.engine import current_backend
from ..trace import build
from ..trace.values import Value, leaf
from .indexing import (
    Positions,
    broadcast_indices,
    first_array,
    positions,
    range_of,
    sliced,
    spelled_out,
    take,
)

_SHORT = 2
"""From this many items per result row and rank, ranks exchange their results and not the items."""


def segment_reduce(values: Value, ids: Value, length: int, combine: str) -> Value:
    """Combines the values that share an id. The ids must be below `length`."""
    is_short = _SHORT * length * current_backend().ranks <= ids.shape[0]
    is_analysed = _is_analysed(ids, values) and bool(values.trace or not is_short)
    ids.goes_first |= is_analysed
    shape = (length, *values.shape[1:])
    return build.node(
        SegmentReduce(combine, is_analysed, is_short), [values, ids], shape, values.dtype
    )


def _is_analysed(ids: Any, values: Value) -> bool:
    """Whether to sort the ids first, which pays for constant ids in a loop or on several ranks."""
    return not getattr(ids, "trace", None) and bool(values.trace or current_backend().ranks > 1)


def update(x: Value, key: tuple[Any, ...], value: Value, combine: str | None = None) -> Value:
    """Returns x with the cells at `key` updated.

    `combine` names the ufunc that merges old and new. Without it they are set, and the last of
    equal ids wins.
    """
    if len(key) == 1 and _is_whole_mask(key[0], x, value):
        return _under_mask(x, key[0], value, combine)
    key, is_apart = spelled_out(key, x.shape)
    items = [item for item in key if item is not None]
    if is_apart or sum(len(np.shape(item)) for item in items) > 1:
        return _at_flat_ids(x, key, is_apart, value, combine)
    places = [_place(item, length, value) for item, length in zip(items, x.shape, strict=True)]
    extents = iter(map(_extent, places))
    wanted = [1 if item is None else next(extents) for item in key]
    wanted, own = [n for n in wanted if n is not None], value.shape
    while len(own) > len(wanted) and own[0] == 1:
        own = own[1:]
    if len(own) > len(wanted) or any(
        a not in (1, b) for a, b in zip(own[::-1], wanted[::-1], strict=False)
    ):
        raise InputError(f"shape {value.shape} cannot be broadcast to {tuple(wanted)}")
    if 0 in wanted:
        return x
    # Give the value an axis for each axis of x that no scalar indexes, of length 1 if it has none.
    is_real = [
        item is not None
        for item in key
        if item is None or isinstance(item, slice) or np.shape(item)
    ]
    own = (1,) * (len(wanted) - len(own)) + own
    labels = [sum(is_real[:at]) if is_real[at] else None for at in range(len(wanted))]
    axes = ([None] * len(value.shape) + labels)[len(labels) :]
    if (shape := tuple(n for n, real in zip(own, is_real, strict=True) if real)) != value.shape:
        value = build.view(value, tuple(axes), shape)
    result = _updated(x, places, value, combine)
    for place in places:
        result = place.guarding(result) if isinstance(place, Positions) else result
    return result


def _is_whole_mask(item: Any, x: Value, value: Value) -> bool:
    """Whether `item` masks several leading axes of x, and `value` does not vary along them."""
    is_mask = isinstance(item, Value | np.ndarray) and item.dtype == bool and len(item.shape) > 1
    is_alike = is_mask and len(value.shape) <= len(x.shape) - len(item.shape)
    return is_alike and item.shape == x.shape[: len(item.shape)]


def _under_mask(x: Value, mask: Any, value: Value, combine: str | None) -> Value:
    mask = mask if isinstance(mask, Value) else leaf(mask.copy(), mask.shape, mask.dtype)
    mask, value = (
        build.view(mask, tuple(range(len(mask.shape))), x.shape),
        build.broadcast(value, x.shape),
    )
    new = build.elementwise(combine, [x, value], x.dtype) if combine else value
    return build.elementwise("where", [mask, new, x], x.dtype)


def _at_flat_ids(
    x: Value, key: tuple[Any, ...], is_apart: bool, value: Value, combine: str | None
) -> Value:
    """Updates through several index arrays, by flattening their axes into one leading axis."""
    items = [item for item in key if item is not None]
    picked = [axis for axis, item in enumerate(items) if not isinstance(item, slice)]
    order = picked + [axis for axis in range(len(items)) if axis not in picked]
    block = broadcast_indices(items[axis] for axis in picked)
    found, ids = [positions(items[a], x.shape[a]) for a in picked], build.scalar(0, np.int64)
    for at in found:
        ids = build.elementwise("multiply", [ids, build.scalar(at.length, np.int64)], np.int64)
        ids = build.elementwise("add", [ids, build.cast(at.ids, np.int64)], np.int64)
    rest = [item for item in key if item is None or isinstance(item, slice)]
    if value.shape:
        lengths = iter(x.shape[axis] for axis in order[len(picked) :])
        others = [1 if item is None else len(range_of(item, next(lengths))) for item in rest]
        first = 0 if is_apart else first_array(key)
        value = build.broadcast(value, (*others[:first], *block, *others[first:]))
        moved = range(first, first + len(block))
        value = build.transpose(
            value, [*moved, *range(first), *range(moved.stop, len(value.shape))]
        )
        value = build.reshape(value, (prod(block), *others))
    turned = build.transpose(x, order)
    flat = build.reshape(turned, (prod(at.length for at in found), *turned.shape[len(picked) :]))
    result = update(flat, (build.reshape(ids, (prod(block),)), *rest), value, combine)
    result = build.transpose(build.reshape(result, turned.shape), np.argsort(order).tolist())
    for at in found:
        result = at.guarding(result)
    return result


Place = range | Positions | Value
"""What is updated along one axis. A `Value` is a mask."""


def _place(item: Any, length: int, value: Value) -> Place:
    if isinstance(item, slice):
        return range_of(item, length)
    if isinstance(item, Value) and (item.dtype.kind, item.shape) == ("b", (length,)):
        return item
    return positions(item, length, bool(np.shape(item)) and _is_analysed(item, value))


def _extent(place: Place) -> int | None:
    """The length that the new values have along a place's axis, or None for a scalar index.

    A traced mask's count is unknown, so it gives 1, and the values must broadcast.
    """
    if isinstance(place, Positions):
        return place.ids.shape[0] if place.ids.shape else None
    return len(place) if isinstance(place, range) else 1


def _updated(x: Value, places: list[Place], value: Value, combine: str | None) -> Value:
    scalars = [axis for axis, place in enumerate(places) if _extent(place) is None]
    if not scalars:
        return _masked(x, places, value, combine)
    axis, at = scalars[-1], places[scalars[-1]]
    assert isinstance(at, Positions)
    rest, shape = places[:axis] + places[axis + 1 :], x.shape[:axis] + x.shape[axis + 1 :]
    is_fixed, is_set = at.are_inside is None, not combine and rest == list(map(range, shape))
    is_grid = prod(x.shape[1:]) > REGISTER_WIDTH and (is_fixed or len(x.shape) > 2)
    # On a grid, a mask fuses with the work that made the grid, unless the values are read from it.
    if is_set and not (is_grid and (prod(value.shape) == 1 or (x.trace and not value.trace))):
        part = build.broadcast(value, shape)
    elif axis and not is_grid:
        part = _updated(take(x, at.ids, axis), rest, value, combine)
    else:  # taking one row of a split axis would cost an exchange
        mask = build.elementwise("equal", [build.iota(x.shape[axis]), at.ids], bool)
        own = axis + 1 - len(scalars)
        value = build.reshape(value, (*value.shape[:own], 1, *value.shape[own:]))
        return _updated(x, [*places[:axis], mask, *places[axis + 1 :]], value, combine)
    return build.node(Put(axis, is_fixed=is_fixed), [x, at.ids, part], x.shape, x.dtype)


def _masked(x: Value, places: list[Place], value: Value, combine: str | None) -> Value:
    masks = []
    # An array of ids goes first, while the other axes are still short.
    for axis, place in sorted(enumerate(places), key=lambda pair: type(pair[1]) is not Positions):
        mask: Value | None
        if isinstance(place, Positions):
            value, mask = _scattered(value, axis, place, combine)
        elif isinstance(place, range):
            value, mask = _spread(value, axis, place, x.shape[axis])
        else:
            mask = place
        if mask:
            shape = tuple(n if own == axis else 1 for own, n in enumerate(x.shape))
            masks.append(build.view(mask, (axis,), shape))
    new = build.elementwise(combine, [x, value], x.dtype) if combine else value
    for mask in masks:  # one mask for them all would be as large as the array
        new = build.elementwise("where", [mask, new, x], x.dtype)
    return build.broadcast(new, x.shape)


def _both(a: Value, b: Value) -> Value:
    return build.elementwise("logical_and", [a, b], bool)


def _compared(function: str, value: Value, number: int) -> Value:
    return build.elementwise(function, [value, build.scalar(number, value.dtype)], bool)


def _spread(value: Value, axis: int, own: range, length: int) -> tuple[Value, Value | None]:
    """Spreads values to the positions of a slice. Also returns the mask of those positions."""
    if own.step < 0:
        ranges = [
            range(n)[:: -1 if at == axis and n > 1 else 1] for at, n in enumerate(value.shape)
        ]
        return _spread(sliced(value, ranges), axis, own[::-1], length)
    if own == range(length):
        return value, None
    value = build.stretched(value, axis, own.start, length, own.step)
    index = build.iota(length)
    mask = _both(
        _compared("greater_equal", index, own.start), _compared("less_equal", index, own[-1])
    )
    if own.step > 1:
        rest = build.elementwise("remainder", [index, build.scalar(own.step, np.int64)], np.int64)
        mask = _both(mask, _compared("equal", rest, own.start % own.step))
    return value, mask


def _scattered(
    value: Value, axis: int, at: Positions, combine: str | None
) -> tuple[Value, Value | None]:
    """Scatters values to their ids, and returns them with the mask of the rows that were hit.

    With `combine`, the other rows get its identity, so the mask is None.
    """
    (count,) = at.ids.shape
    if not combine:
        last = build.cast(build.iota(count), index_dtype(count))
        last = segment_reduce(last, at.ids, at.length, "maximum")
        mask = _compared("greater_equal", last, 0)
        return take(value, last, axis) if value.shape[axis] > 1 else value, mask
    value = build.broadcast(value, (*value.shape[:axis], count, *value.shape[axis + 1 :]))
    folded = segment_reduce(build.swap_axes(value, 0, axis), at.ids, at.length, combine)
    return build.swap_axes(folded, 0, axis), None
