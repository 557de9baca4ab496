"""`x[...]` for the graph's values. A traced index in a key is a `Value` too."""

from collections.abc import Iterable, Sequence
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.csr import index_dtype
from gpuflow_workers.contract.ir import Axes, Shape
from gpuflow_workers.contract.ops.gathers import Gather, Take
from gpuflow_workers.contract.ops.index_maps import AxisMap

from ..compiler.infer_splits import LONG_AXIS
from ..engine.engine import current_backend
from ..lines import user_line
from ..trace import build
from ..trace.values import Value, leaf

ALL = slice(None)


class Positions(NamedTuple):
    """Indices along an axis, none of them negative."""

    ids: Value
    are_inside: Value | None
    """Whether all ids are in range, or None if the host has already checked them."""
    length: int

    def guarding(self, result: Value) -> Value:
        """Attaches the range check to a result.

        On the ids, it would pull constant ids into a loop.
        """
        if self.are_inside is None:
            return result
        where = f"the index at {user_line()} is out of range for an axis of length {self.length}"
        return build.check(self.are_inside, result, IndexError(where))


def get(x: Value, key: tuple[Any, ...]) -> Value:
    key, is_apart = spelled_out(key, x.shape)
    items = [item for item in key if item is not None]
    for axis in reversed(range(len(items))):  # last axis first, since those cost no exchange
        if is_scalar(items[axis]):
            at = positions(items.pop(axis), x.shape[axis])
            x = at.guarding(take(x, at.ids, axis))
    arrays = {axis: item for axis, item in enumerate(items) if not isinstance(item, slice)}
    slices = [item for item in items if isinstance(item, slice)]
    first = 0 if is_apart else min(arrays, default=0)
    x = _gathered(x, arrays, first) if arrays else x
    block = len(x.shape) - len(slices)
    slices[first:first] = [ALL] * block
    x = sliced(x, list(map(range_of, slices, x.shape)))
    is_new = [item is None for item in key if item is None or isinstance(item, slice)]
    is_new[(start := 0 if is_apart else first_array(key)) : start] = [False] * block
    if not any(is_new):
        return x
    extents, labels = iter(x.shape), tuple(at for at, new in enumerate(is_new) if not new)
    return build.view(x, labels, tuple(1 if new else next(extents) for new in is_new))


def is_scalar(item: Any) -> bool:
    return not (item is None or isinstance(item, slice) or np.shape(item))


def first_array(key: tuple[Any, ...]) -> int:
    """The number of the result's axes that come before the first array of indices."""
    kept = [item for item in key if not is_scalar(item)]
    return next((at for at, item in enumerate(kept) if np.shape(item)), 0)


def broadcast_indices(arrays: Iterable[Any]) -> Shape:
    shapes = list(map(np.shape, arrays))
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"indices of shapes {shapes} cannot be broadcast together") from None


def _gathered(x: Value, arrays: dict[int, Any], first: int) -> Value:
    """Indexes x by an array for each of some axes.

    Their common shape starts at the `first` axis of the result.
    """
    block = broadcast_indices(arrays.values())
    others = [axis for axis in range(len(x.shape)) if axis not in arrays]
    shape = [x.shape[axis] for axis in others]
    shape[first:first] = block
    (axis, item), *more = arrays.items()
    if not more and (len(block) == 1 or moves_rows(x.shape[axis])):
        at = positions(item, x.shape[axis], moves_rows(x.shape[axis]))
        taken = take(x, build.reshape(at.ids, (prod(block),)), axis)
        order = [*others[:first], axis, *others[first:]]
        taken = taken if first == axis else build.transpose(taken, order)
        return at.guarding(build.reshape(taken, tuple(shape)))
    labels: dict[int, int | None] = {
        a: at + len(block) * (at >= first) for at, a in enumerate(others)
    }
    found = []
    for axis, item in arrays.items():
        own = np.shape(item)
        pairs = enumerate(
            zip(own, block[len(block) - len(own) :], strict=True), len(block) - len(own)
        )
        axes = tuple(first + at if n == whole else None for at, (n, whole) in pairs)
        if _counts_up(item, x.shape[axis]) and axes[-1] not in (None, *labels.values()):
            labels[axis] = axes[-1]  # as in `p[np.arange(n), classes]`, whose rows need not move
        else:
            found.append((positions(item, x.shape[axis]), axes))
    of_x = tuple(map(labels.get, range(len(x.shape))))
    result = gather(x, of_x, [(at.ids, axes) for at, axes in found], tuple(shape))
    for at, _ in found:
        result = at.guarding(result)
    return result


def _counts_up(item: Any, length: int) -> bool:
    return isinstance(item, np.ndarray) and np.array_equal(item, np.arange(length))


def gather(x: Value, axes: Axes, ids: Sequence[tuple[Value, Axes]], shape: Shape) -> Value:
    """Adds a `Gather` node. The indices must be in range."""
    if not prod(x.shape):
        return build.full(shape, 0, x.dtype)
    op = Gather((axes, *(own for _, own in ids)))
    return build.node(op, [x, *(value for value, _ in ids)], shape, x.dtype)


def range_of(item: slice, length: int) -> range:
    if any(isinstance(end, Value) for end in (item.start, item.stop, item.step)):
        raise TypeError("shapes are static, so the only traced slice is X[:, :j], in a product")
    own = range(*item.indices(length))
    return own if len(own) > 1 else range(own[0], own[0] + 1) if own else range(0)


def sliced(x: Value, ranges: Sequence[range]) -> Value:
    """Slices x by a range for each axis.

    A step below -1 is taken forwards and then reversed, so that only the chosen rows move.
    """
    if all(own == range(length) for own, length in zip(ranges, x.shape, strict=True)):
        return x
    if any(own.step < -1 for own in ranges):
        x = sliced(x, [own[::-1] if own.step < 0 else own for own in ranges])
        ranges = [range(len(own))[:: -1 if own.step < 0 else 1] for own in ranges]
    maps = [AxisMap(((axis, own.step),), own.start) for axis, own in enumerate(ranges)]
    return build.reindex(x, maps, tuple(map(len, ranges)))


def moves_rows(length: int) -> bool:
    """Whether a gather along an axis of this length may cross between workers."""
    return length > LONG_AXIS and current_backend().ranks > 1


def take(x: Value, index: Value, axis: int, steps: bool = False) -> Value:
    """Adds a `Take` node. The indices must be in range."""
    if index.shape and not index.trace and moves_rows(x.shape[axis]):
        index.goes_first = True
    shape = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
    if not x.shape[axis]:
        return build.full(shape, 0, x.dtype)
    return build.node(Take(axis, steps), [x, index], shape, x.dtype)


def traced_stop(key: tuple[Any, ...]) -> Value | None:
    """The `j` of a key `[:, :j]`, if it is traced."""
    match key:
        case (rows, slice(start=None, stop=Value(shape=()) as stop, step=None)) if is_all(rows):
            return stop
    return None


def from_the_end(index: Value, length: int) -> Value:
    """A traced index as int64, with a negative one counted from the end."""
    if index.dtype.kind != "i":
        raise TypeError(
            f"{user_line()}: shapes are static, so a gf.Array that indexes holds integers, not "
            f"{index.dtype}; for a mask, use np.where, or sync the mask out"
        )
    index = build.cast(index, np.int64)
    negative = build.elementwise("less", [index, build.scalar(0, np.int64)], bool)
    wrapped = build.elementwise("add", [index, build.scalar(length, np.int64)], np.int64)
    return build.elementwise("where", [negative, wrapped, index], np.int64)


def is_all(item: Any) -> bool:
    return isinstance(item, slice) and item == ALL


def spelled_out(key: tuple[Any, ...], shape: Shape) -> tuple[tuple[Any, ...], bool]:
    """Expands a key to one item for each axis, with host masks turned into indices.

    Also returns whether its arrays of indices are separated, in which case NumPy puts their axes
    first.
    """
    key = tuple(map(_as_array, key))
    taken = [0 if x is None or x is ... else np.ndim(x) if _is_host_mask(x) else 1 for x in key]
    if sum(taken) > len(shape):
        raise IndexError(f"too many indices for an array of {len(shape)} dimension(s)")
    picks = [at for at, item in enumerate(key) if not isinstance(item, slice | EllipsisType | None)]
    is_apart = any(np.shape(key[at]) for at in picks) and picks[-1] - picks[0] >= len(picks)
    items: list[Any] = []
    for item in key if any(x is ... for x in key) else (*key, ...):
        axis = sum(x is not None for x in items)
        if item is ...:
            items += [ALL] * (len(shape) - sum(taken))
        elif not _is_host_mask(item):
            items.append(item)
        elif item.shape == shape[axis : axis + item.ndim]:
            items += np.nonzero(item)
        else:
            raise IndexError(
                f"a mask of shape {item.shape} does not fit {shape} from axis {axis} on"
            )
    if sum(item is not None for item in items) != len(shape):
        raise IndexError("an index can have only one ellipsis")
    return tuple(items), is_apart


def _as_array(item: Any) -> Any:
    if type(item) is range:
        return np.arange(item.start, item.stop, item.step)
    return item if isinstance(item, Value) or not np.shape(item) else np.asarray(item)


def _is_host_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool and item.ndim > 0


def positions(item: Any, length: int, is_analysed: bool = False) -> Positions:
    """Makes indices non-negative and checks their range.

    With `is_analysed` the result is kept on the index array, so that every use shares one analysis.
    """
    if not isinstance(item, Value):
        host = _host_positions(item, length)
        host = host.astype(index_dtype(length)) if host.shape else host
        return Positions(leaf(host, host.shape, host.dtype), None, length)
    if item.as_index and item.as_index.length == length:
        return item.as_index
    if not length and 0 not in item.shape:
        raise IndexError("an axis of length 0 has no element to index")
    ids = from_the_end(item, length)
    low = build.elementwise("greater_equal", [ids, build.scalar(0, np.int64)], bool)
    high = build.elementwise("less", [ids, build.scalar(length, np.int64)], bool)
    are_inside = build.all_of(build.elementwise("logical_and", [low, high], bool))
    found = Positions(
        build.cast(ids, index_dtype(length)) if ids.shape else ids, are_inside, length
    )
    if is_analysed and not item.trace:
        item.as_index, are_inside.goes_first = found, True
    return found


def _host_positions(item: Any, length: int) -> np.ndarray:
    indices = np.asarray(item)
    if indices.size and indices.dtype.kind not in "iu":
        raise IndexError(f"indices are integers or masks, not {item!r}")
    for outside in indices[(indices < -length) | (indices >= length)].flat:
        raise IndexError(f"index {outside} is out of range for an axis of length {length}")
    return np.asarray(indices.astype(np.int64) % max(length, 1))
