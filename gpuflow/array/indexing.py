"""`x[...]`, on values. In a key, traced indices are values too."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.csr import index_dtype
from gpuflow_workers.contract.ops.gathers import Take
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
    """Unless the host has checked them."""
    length: int

    def guarding(self, result: Value) -> Value:
        """The check is on the result, so that constant ids stay outside their loop."""
        if self.are_inside is None:
            return result
        where = f"the index at {user_line()} is out of range for an axis of length {self.length}"
        return build.check(self.are_inside, result, IndexError(where))


def get(x: Value, key: tuple[Any, ...]) -> Value:
    key = spelled_out(key, len(x.shape))
    axis, ranges = 0, []
    for item in (item for item in key if item is not None):
        if isinstance(item, slice):
            ranges.append(range_of(item, x.shape[axis]))
        else:
            x = _picked(x, axis, item)
            ranges += [range(x.shape[axis])] if np.shape(item) else []
        axis = len(ranges)
    x = sliced(x, ranges)
    kept = [item for item in key if item is None or isinstance(item, slice) or np.shape(item)]
    if len(kept) == len(x.shape):
        return x
    extents, labels = iter(x.shape), tuple(at for at, item in enumerate(kept) if item is not None)
    return build.view(x, labels, tuple(1 if item is None else next(extents) for item in kept))


def range_of(item: slice, length: int) -> range:
    if any(isinstance(end, Value) for end in (item.start, item.stop, item.step)):
        raise TypeError("shapes are static, so the only traced slice is X[:, :j], in a product")
    own = range(*item.indices(length))
    return own if len(own) > 1 else range(own[0], own[0] + 1) if own else range(0)


def sliced(x: Value, ranges: Sequence[range]) -> Value:
    """A long step backwards is taken forwards and then reversed, so that only its rows move."""
    if all(own == range(length) for own, length in zip(ranges, x.shape, strict=True)):
        return x
    if any(own.step < -1 for own in ranges):
        x = sliced(x, [own[::-1] if own.step < 0 else own for own in ranges])
        ranges = [range(len(own))[:: -1 if own.step < 0 else 1] for own in ranges]
    maps = [AxisMap(((axis, own.step),), own.start) for axis, own in enumerate(ranges)]
    return build.reindex(x, maps, tuple(map(len, ranges)))


def _picked(x: Value, axis: int, item: Any) -> Value:
    is_analysed = bool(np.shape(item)) and moves_rows(x.shape[axis])
    at = positions(item, x.shape[axis], is_analysed)
    return at.guarding(take(x, at.ids, axis))


def moves_rows(length: int) -> bool:
    """Whether a gather along an axis of this length may cross between workers."""
    return length > LONG_AXIS and current_backend().ranks > 1


def take(x: Value, index: Value, axis: int, steps: bool = False) -> Value:
    """For indices that are known to be inside."""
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
    if index.dtype.kind != "i" or len(index.shape) > 1:
        raise TypeError(
            f"a traced index holds integers, not {index.dtype}{list(index.shape)};"
            " for a mask, use np.where"
        )
    index = build.cast(index, np.int64)
    negative = build.elementwise("less", [index, build.scalar(0, np.int64)], bool)
    wrapped = build.elementwise("add", [index, build.scalar(length, np.int64)], np.int64)
    return build.elementwise("where", [negative, wrapped, index], np.int64)


def is_all(item: Any) -> bool:
    return isinstance(item, slice) and item == ALL


def spelled_out(key: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    missing = ndim - sum(item is not None and item is not ... for item in key)
    if missing < 0:
        raise IndexError(f"too many indices for an array of {ndim} dimension(s)")
    picks = [at for at, item in enumerate(key) if not isinstance(item, slice | EllipsisType | None)]
    arrays = sum(bool(np.shape(key[at])) for at in picks)
    at = next((at for at, item in enumerate(key) if item is ...), len(key))
    key = key[:at] + (ALL,) * missing + key[at + 1 :]
    # NumPy moves the array's axis to the front if something lies between it and an integer.
    if arrays > 1 or (arrays and len(picks) < len(key) and picks[-1] - picks[0] >= len(picks)):
        raise TypeError("with an array of indices, index a gpuflow array one axis at a time")
    return key


def positions(item: Any, length: int, is_analysed: bool = False) -> Positions:
    """If they are to be analysed, an array's are made once, however often it is used."""
    if not isinstance(item, Value):
        host = _host_positions(item, length)
        host = host.astype(index_dtype(length)) if host.shape else host
        return Positions(leaf(host, host.shape, host.dtype), None, length)
    if item.as_index and item.as_index.length == length:
        return item.as_index
    if not length and item.shape != (0,):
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
    indices = (
        np.arange(item.start, item.stop, item.step) if type(item) is range else np.asarray(item)
    )
    if indices.dtype.kind == "b" and indices.shape == (length,):
        return np.flatnonzero(indices)
    if indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise IndexError(f"indices are integers, or a mask of length {length}, not {item!r}")
    for outside in indices[(indices < -length) | (indices >= length)].flat:
        raise IndexError(f"index {outside} is out of range for an axis of length {length}")
    return np.asarray(indices.astype(np.int64) % max(length, 1))
