"""`A[...]`, as SciPy's sparse arrays read a key. What would be 1-D there is a dense vector here."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.csr import index_dtype
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape

from ..array import indexing
from ..array.array import Array, as_array, as_value
from ..array.creation import arange, zeros
from ..array.sync import computed, known_ends
from ..lines import user_line
from ..trace import build
from . import recipes
from .intake import assemble
from .valued import Sparse

Index = range | Array
"""An index along one axis. An array is a mask, or ids of any shape."""


def get(own: Sparse, key: Any) -> Sparse | Array:
    shape, key = own.pattern.shape, key if isinstance(key, tuple) else (key,)
    if any(item is None for item in key):
        return _with_new_axes(own, key)
    rows, columns = _indices(key, shape)
    if isinstance(rows, range) or isinstance(columns, range):
        for index in (rows, columns):
            if isinstance(index, Array) and index.ndim > 1:
                raise IndexError(f"{user_line()}: beside a slice, an index has one dimension")
        result = submatrix(own, rows, columns)
        is_vector = any(isinstance(x, Array) and not x.ndim for x in (rows, columns))
        return dense(result).ravel() if is_vector else result
    rows, columns = _ids(rows), _ids(columns)
    if rows.ndim == 2 and rows.shape[1] == 1 and columns.shape[:-1] in ((), (1,)):
        return submatrix(own, rows, columns)
    lengths = zip(rows.shape[::-1], columns.shape[::-1], strict=False)
    if max(rows.ndim, columns.ndim) > 2 or any(len({*pair} - {1}) > 1 for pair in lengths):
        raise IndexError(
            f"{user_line()}: indices of shapes {rows.shape} and {columns.shape} do not pair up; "
            "for a submatrix, write A[rows][:, columns]"
        )
    rows, columns = map(_inside, (rows, columns), shape, ("row", "column"))
    shape = build.common_shape(rows.shape, columns.shape)
    pairs = (Array(build.broadcast(as_value(x), shape or (1,))).ravel() for x in (rows, columns))
    return _shaped(values_at(own, *pairs), shape)


def _with_new_axes(own: Sparse, key: tuple[Any, ...]) -> Sparse | Array:
    """Indexes by a key with None, as in `A[i, :, None]`, where it replaces a dropped axis."""
    others = tuple(item for item in key if item is not None)
    if all(item is ... or isinstance(item, slice | int | np.integer) for item in others):
        found = get(own, others)
        shape = np.broadcast_to(False, own.pattern.shape)[key].shape
        if isinstance(found, Array) and len(shape) <= 2:
            return _shaped(found.ravel(), shape)
    raise IndexError(
        f"{user_line()}: a matrix has two axes, and takes a new one only for one that an integer "
        "drops, as in A[i, :, None]"
    )


def _shaped(values: Array, shape: Shape) -> Sparse | Array:
    """Gives values a shape. With two axes, the result is sparse."""
    if len(shape) < 2:
        return values if shape else values[0]
    places, width = arange(len(values), dtype=index_dtype(len(values))), max(shape[1], 1)
    return assemble(values, places // width, places % width, shape, None).dropping_zeros()


def values_at(own: Sparse, rows: Array, columns: Array) -> Array:
    """The values at some coordinates, or zero where there is no entry."""
    if not (len(rows) and own.pattern.nnz):
        return zeros(len(rows), own.values.dtype)
    return own.at(own.pattern.places(rows, columns))


def submatrix(own: Sparse, *indices: Index) -> Sparse:
    for axis, index in enumerate(indices):
        if isinstance(index, range):
            if index == range(own.pattern.shape[axis]):
                continue
            if index.step > 0:
                own = own.rearranged(recipes.selected, axis, index)
                continue
            index = arange(index.start, index.stop, index.step)
        vector = index if index.ndim == 1 else index.ravel()
        given = computed(vector, recipes.index_split(own.pattern.stored, axis, vector))
        try:
            own = own.rearranged(recipes.selected, axis, given)
        except IndexError as error:
            raise IndexError(f"{user_line()}: {error}") from None
    return own


def dense(own: Sparse) -> Array:
    (rows, columns), shape = own.pattern.coords, own.pattern.shape
    flat = zeros(shape[0] * shape[1], own.values.dtype)
    if own.pattern.nnz:
        flat = flat.at[rows.astype(np.int64) * shape[1] + columns].set(own.values)
    return flat.reshape(shape)


def _indices(key: tuple[Any, ...], shape: Shape) -> tuple[Index, Index]:
    """A key's indices of rows and of columns. A mask of the matrix's shape gives both."""
    key = tuple(item if item is ... or isinstance(item, slice) else _array(item) for item in key)
    dots = [at for at, item in enumerate(key) if item is ...]
    if len(dots) > 1 or len(key) - len(dots) > 2:
        raise IndexError(f"{user_line()}: too many indices for a matrix")
    match [item for item in key if item is not ...]:
        case [Array() as mask] if (mask.shape, mask.dtype) == (shape, bool):
            places, width = _ids(mask.ravel()), max(shape[1], 1)
            return places // width, places % width
    at = dots[0] if dots else len(key)
    rows, columns = key[:at] + (indexing.ALL,) * (2 - len(key) + len(dots)) + key[at + 1 :]
    return _index(rows, shape[0], "row"), _index(columns, shape[1], "column")


def _array(item: Any) -> Array:
    try:
        index = as_array(np.array(item, int) if isinstance(item, range) else item)
    except (InputError, TypeError) as error:
        raise IndexError(
            f"{user_line()}: rows and columns are given by integers, a slice or a mask, "
            f"not by this {type(item).__name__}"
        ) from error
    if as_value(index).trace:
        raise IndexError(
            f"{user_line()}: the indices change in a loop, but a pattern is fixed; keep them all, "
            "and make the values of the others zero with A.multiply"
        )
    return index.astype(int) if isinstance(item, list | tuple) and not index.size else index


def _index(index: slice | Array, length: int, name: str) -> Index:
    if isinstance(index, slice):
        return indexing.range_of(index, length)
    if index.dtype.kind == "b" and index.shape == (length,):
        return index
    if index.dtype.kind != "i":
        raise IndexError(
            f"{user_line()}: {name}s are given by integers, a slice or a mask of length {length}, "
            f"not by {index.dtype}{list(index.shape)}"
        )
    return index


def _inside(index: Array, length: int, name: str) -> Array:
    """Checks that indices are in range, and makes them non-negative."""
    low, high = (index.size and known_ends(index)) or (0, -1)
    if index.size and (low < -length or high >= length):
        outside = high if high >= length else low
        raise IndexError(f"{user_line()}: index {outside} is out of range for {length} {name}s")
    if low < 0:
        wide = index.astype(np.int64)
        return as_array(np.where(wide < 0, wide + length, wide))
    return index


def _ids(index: Array) -> Array:
    """An index as ids. A mask's are found as the columns that it keeps of a full row."""
    if index.dtype.kind != "b":
        return index
    every = arange(len(index), dtype=index_dtype(len(index)))
    row = assemble(index, 0 * every, every, (1, len(index)), None)
    return row.dropping_zeros().pruned.pattern.coords[1].copy()
