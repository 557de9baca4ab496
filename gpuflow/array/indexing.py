"""`x[...]` and `x.at[...].set(v)`, on values. In a key, traced indices are values too."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.contract.ir import Put, Take
from gpuflow_workers.sparse.block import assembled
from gpuflow_workers.support.lru import LRUCache

from ..compiler.infer_splits import LONG_AXIS
from ..engine.data import MatrixData
from ..engine.engine import Engine, current_backend
from ..lines import user_line
from ..sparse import recipes
from ..sparse.patterns import placed
from ..split import Block
from ..trace import build
from ..trace.values import Value, engine_of, leaf

_ALL = slice(None)
_KEPT_SLICES = 8
_slices: WeakKeyDictionary[Engine, LRUCache[MatrixData]] = WeakKeyDictionary()
"""A program tends to take the same slices again and again."""


def get(x: Value, key: tuple[Any, ...]) -> Value:
    key = _spelled_out(key, len(x.shape))
    picks = [item for item in key if item is not None and not isinstance(item, slice)]
    arrays = sum(bool(np.shape(item)) for item in picks)
    if arrays > 1 or (arrays and 1 < len(picks) < len(key)):
        raise TypeError("with an array of indices, index a gpuflow array one axis at a time")
    axis, labels = 0, []
    shape: list[int] = []
    for item in key:
        if item is None:
            shape.append(1)
            continue
        ndim = len(x.shape)
        x = _select(x, axis, item)
        if len(x.shape) == ndim:
            labels.append(len(shape))
            shape.append(x.shape[axis])
            axis += 1
    return x if len(shape) == len(x.shape) else build.view(x, tuple(labels), tuple(shape))


def put(x: Value, key: tuple[Any, ...], value: Value) -> Value:
    key = _spelled_out(key, len(x.shape))
    axes = [axis for axis, item in enumerate(key) if not _is_all(item)]
    if any(key[a] is None or isinstance(key[a], slice) or np.shape(key[a]) for a in axes):
        raise TypeError("at[...] takes single indices and ':', as in X.at[:, j] or H.at[i, j]")
    if not axes:
        return build.broadcast(value, x.shape)
    axis = axes[-1]
    index = _position(key[axis], x.shape[axis])
    part = put(take(x, index, axis), key[:axis], value) if len(axes) > 1 else value
    part = build.broadcast(part, x.shape[:axis] + x.shape[axis + 1 :])
    return build.node(Put(axis), [x, index, part], x.shape, x.dtype)


def take(x: Value, index: Value, axis: int, steps: bool = False) -> Value:
    shape = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
    return build.node(Take(axis, steps), [x, index], shape, x.dtype)


def traced_stop(key: tuple[Any, ...]) -> Value | None:
    """The `j` of a key `[:, :j]`, if it is traced."""
    match key:
        case (rows, slice(start=None, stop=Value(shape=()) as stop, step=None)) if _is_all(rows):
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


def _is_all(item: Any) -> bool:
    return isinstance(item, slice) and item == _ALL


def _spelled_out(key: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    missing = ndim - sum(item is not None and item is not ... for item in key)
    if missing < 0:
        raise IndexError(f"too many indices for an array of {ndim} dimension(s)")
    at = next((at for at, item in enumerate(key) if item is ...), len(key))
    return key[:at] + (_ALL,) * missing + key[at + 1 :]


def _select(x: Value, axis: int, item: Any) -> Value:
    length = x.shape[axis]
    if _is_all(item):
        return x
    if isinstance(item, slice):
        if any(isinstance(end, Value) for end in (item.start, item.stop, item.step)):
            raise TypeError("shapes are static, so the only traced slice is X[:, :j], in a product")
        item = range(*item.indices(length))
    elif isinstance(item, Value) or not np.ndim(item):
        return take(x, _position(item, length), axis)
    if axis == 0 and length > LONG_AXIS:
        select = partial(_selection, item, length)
        slices = _slices.setdefault(engine_of([x]), LRUCache(_KEPT_SLICES))
        matrix = slices.get((item, length), select) if isinstance(item, range) else select()
        return build.product(leaf(matrix, matrix.stored.shape, matrix.stored.dtype), x)
    indices = _host_positions(item, length)
    return take(x, leaf(indices, indices.shape, indices.dtype), axis)


def _position(item: Any, length: int) -> Value:
    if not isinstance(item, Value):
        return build.scalar(_host_positions(item, length), np.int64)
    if not length:
        raise IndexError("an axis of length 0 has no element to index")
    index = from_the_end(item, length)
    low = build.elementwise("greater_equal", [index, build.scalar(0, np.int64)], bool)
    high = build.elementwise("less", [index, build.scalar(length, np.int64)], bool)
    error = IndexError(f"the index at {user_line()} is out of range for an axis of length {length}")
    return build.check(build.elementwise("logical_and", [low, high], bool), index, error)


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


def _selection(item: Any, length: int) -> MatrixData:
    """As a sparse product, picking rows moves only the rows picked."""
    if isinstance(item, range):
        rows = partial(_selecting_rows, item, length)
        return placed(current_backend().make(recipes.generated, rows, (len(item), length)), Block())
    indices = _host_positions(item, length)
    selecting = _selecting_rows(indices, length, 0, len(indices))
    return placed(current_backend().make(recipes.whole, selecting), Block())


def _selecting_rows(item: Any, length: int, start: int, stop: int) -> csr_array:
    indices, count = _host_positions(item[start:stop], length), stop - start
    return assembled(np.ones(count, bool), indices, np.arange(count + 1), length)
