"""Matrices from Dask's futures and collections. Dask brings each worker its rows."""

import operator
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from numpy.typing import DTypeLike
from scipy import sparse

from gpuflow_workers.contract.canonical import require_finite
from gpuflow_workers.contract.csr import assembled, by_owner, from_triples
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.splits import Split, overlap
from gpuflow_workers.jobs import matrices

from ..array.dask_arrays import dask_arrays
from ..array.hosts import is_future, snapshot
from ..engine.data import Stored
from ..engine.engine import current_backend
from ..split import Explicit
from .recipes import stored_split
from .sources import canonical_csr, index_array

Triples = tuple[np.ndarray, np.ndarray, np.ndarray]


def store_lazy(source: Any, shape: Shape | None, split: Explicit | None = None) -> Stored:
    match source:
        case tuple((data, (row, column))):
            return _store_columns(data, row, column, shape, split)
        case list() | tuple():
            return _store_blocks(source, shape, split)
        case _ if isinstance(source, Delayed) or is_future(source):
            return _store_blocks([source], shape, split)
    (array,) = dask_arrays(source)
    if array.ndim != 2 or shape not in (None, array.shape):
        raise InputError(f"its shape is {array.shape}, not {shape or 'two-dimensional'}")
    blocks = [dask.delayed(_side_by_side)(*row) for row in array.to_delayed()]
    return _store_blocks(blocks, array.shape, split)


def _side_by_side(*chunks: Any) -> sparse.csr_array:
    return sparse.hstack([canonical_csr(chunk, None) for chunk in chunks], "csr")


def _store_blocks(blocks: Sequence[Any], shape: Shape | None, split: Explicit | None) -> Stored:
    backend = current_backend()
    blocks = [backend.ready(block) if is_future(block) else block for block in blocks]
    checked = backend.persist(*(dask.delayed(_checked_block)(b, at) for at, b in enumerate(blocks)))
    types = backend.compute(*map(dask.delayed(operator.attrgetter("shape", "dtype")), checked))
    shapes, dtypes = zip(*types, strict=True)
    heights, widths = zip(*shapes, strict=True)
    given, dtype = Split(heights), np.result_type(*dtypes)
    for at, width in enumerate(widths):
        if width != widths[0]:
            raise InputError(f"row block {at} has {width} columns, but block 0 has {widths[0]}")
    if shape not in (None, (given.total, widths[0])):
        raise InputError(f"the row blocks have shape {(given.total, widths[0])}, not {shape}")

    stored = stored_split((given.total, widths[0]), split)
    own = []
    for run in stored.runs():
        cuts = zip(checked, (overlap(rows, run) for rows in given.runs()), strict=True)
        pieces = [block[cut] for block, cut in cuts if cut.start < cut.stop]
        own.append((widths[0], dtype, *pieces))
    return backend.store(matrices.take, stored, each=backend.for_ranks(_stacked, own))


def _checked_block(block: Any, number: int) -> sparse.csr_array:
    try:
        return canonical_csr(block, None)
    except InputError as error:
        raise InputError(f"row block {number}: {error}") from error


def _stacked(columns: int, dtype: np.dtype, *pieces: sparse.csr_array) -> sparse.csr_array:
    rows = sparse.vstack([sparse.csr_array((0, columns), dtype=dtype), *pieces], "csr")
    return assembled(rows.data, rows.indices, rows.indptr, columns)


def _store_columns(
    data: Any, row: Any, column: Any, shape: Shape | None, split: Explicit | None
) -> Stored:
    backend, arrays = current_backend(), dask_arrays(data, row, column)
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(f"data, row and col must be vectors of one length, not of shapes {shapes}")
    finest = max((array.chunks for array in arrays), key=lambda chunks: len(chunks[0]))
    parts = zip(*(da.rechunk(array, finest).to_delayed() for array in arrays), strict=True)
    chunks = [dask.delayed(_checked_triples)(*part) for part in parts]
    if shape is None:
        extents = backend.compute(*map(dask.delayed(_extent), chunks))
        shape = tuple(map(max, zip(*extents, strict=True)))
    return store_triples(chunks, shape, split)


def _checked_triples(data: Any, row: Any, column: Any) -> Triples:
    return snapshot(data), index_array(row), index_array(column)


def _extent(triples: Triples) -> tuple[int, ...]:
    return tuple(int(index.max()) + 1 if len(index) else 0 for index in triples[1:])


def store_triples(
    chunks: Sequence[Delayed],
    shape: Shape,
    split: Explicit | None = None,
    dtype: DTypeLike | None = None,
    keeps_least: bool = False,
) -> Stored:
    """Stores a matrix from chunks that each give `(data, row, col)`.

    Duplicates are summed before the cast to `dtype`, or with `keeps_least` the least of them is
    kept.
    """
    backend, stored = current_backend(), stored_split(shape, split)
    dealt = backend.persist(*(dask.delayed(_dealt)(chunk, stored.sizes, shape) for chunk in chunks))
    own = [
        (run.start, (run.stop - run.start, shape[1]), dtype, *(pieces[rank] for pieces in dealt))
        for rank, run in enumerate(stored.runs())
    ]
    return backend.store(
        matrices.take, stored, each=backend.for_ranks(_least if keeps_least else _summed, own)
    )


def _dealt(triples: Triples, sizes: tuple[int, ...], shape: Shape) -> list[Triples]:
    data, row, column = triples
    for name, index, length in (("row", row, shape[0]), ("column", column, shape[1])):
        for outside in index[(index < 0) | (index >= length)][:1]:
            raise InputError(f"{name} index {outside} is outside a matrix of shape {shape}")
    narrow = sparse.get_index_dtype(maxval=max(shape))
    row, column = row.astype(narrow, copy=False), column.astype(narrow, copy=False)
    return [(data[own], row[own], column[own]) for own in by_owner(row, Split(sizes))]


def _summed(first: int, shape: Shape, dtype: Any, *pieces: Triples) -> sparse.csr_array:
    data, row, column = map(np.concatenate, zip(*pieces, strict=True))
    rows = from_triples(data, row - first, column, (shape[0], shape[1]))
    require_finite(rows, first)
    return rows.astype(dtype or rows.dtype, copy=False)


def _least(first: int, shape: Shape, dtype: Any, *pieces: Triples) -> sparse.csr_array:
    data, row, column = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(data)
    places = (row[order] - first).astype(np.int64) * shape[1] + column[order]
    order = order[np.unique(places, return_index=True)[1]]
    return _summed(first, shape, dtype, (data[order], row[order], column[order]))
