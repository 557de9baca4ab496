"""How matrices are stored, and what is made from stored ones.

Each is a recipe for `Backend.make`, which calls it again if a worker is lost. So it takes its
splits from the workers of the moment.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.contract.csr import run_of
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.jobs import algebra, matrices

from ..engine.backend import shares
from ..engine.data import Entries, Resident, Stored
from ..engine.engine import current_backend
from ..split import MatrixSplit, of_rows


def stored_split(shape: Shape, split: MatrixSplit | None = None) -> Split:
    """Where a new matrix's rows are stored. Its products may have them elsewhere."""
    backend = current_backend()
    for length in shape:
        Split.even(length, backend.ranks).require_within_limit()
    if split is None:
        return Split.even(shape[0], backend.ranks)
    return backend.resolved(of_rows(split), shape[0]).contiguous


def whole(matrix: csr_array, split: MatrixSplit | None = None) -> Stored:
    """Stores a canonical matrix, which nothing else may change."""
    rows = stored_split(matrix.shape, split)
    blocks = [run_of(matrix, run) for run in rows.runs()]
    return current_backend().store(matrices.store, rows, each=blocks)


def from_device(arrays: Sequence[Any], shape: Shape, split: MatrixSplit | None = None) -> Stored:
    """Stores CSR arrays that are on the GPU of an in-process engine."""
    rows = stored_split(shape, split)
    return current_backend().store(matrices.copy_from_device, rows, shape[1], arrays)


def generated(
    rows: Callable[[int, int], csr_array], shape: Shape, split: MatrixSplit | None = None
) -> Stored:
    return current_backend().store(matrices.generate, stored_split(shape, split), rows)


def _of_transpose(of: Stored) -> Split:
    return of.rows if of.shape[0] == of.shape[1] else stored_split(of.shape[::-1])


def transposed(of: Stored) -> Stored:
    return current_backend().store(algebra.transpose, _of_transpose(of), of.key)


def transposed_entries(of: Stored) -> Resident:
    job, args = algebra.transposed_entries, (of.key, _of_transpose(of), of.entries)
    return current_backend().index_map(job, of.entries.total, *args)


def _coordinates(*source: Any) -> tuple[list[tuple[Any, ...]], Any]:
    """Each rank's share of a stored matrix's coordinates, or of some vectors.

    Also returns what the caller must hold while they are used.
    """
    backend = current_backend()
    if len(source) == 1:
        return [(Entries(*source, "rows").key, Entries(*source, "indices").key)] * backend.ranks, ()
    split = Split.even(source[0].shape[0], backend.ranks)
    held = [backend.laid_out(x, split) for x in source]
    return list(zip(*(shares(x, split) for x in held), strict=True)), held


def of_coordinates(
    shape: Shape, rows: Any, columns: Any, split: MatrixSplit | None = None
) -> Stored:
    own, _held = _coordinates(rows, columns)
    each = [(share,) for share in own]
    return current_backend().store(algebra.unite, stored_split(shape, split), shape[1], each=each)


def of_triples(shape: Shape, *vectors: Any, split: MatrixSplit | None = None) -> Stored:
    """Stores a matrix from vectors of rows, columns and values."""
    each, _held = _coordinates(*vectors)
    return current_backend().store(
        algebra.assemble, stored_split(shape, split), shape[1], each=each
    )


def of_slots(shape: Shape, slots: int, *vectors: Any) -> Stored:
    """Stores a matrix from vectors of columns and values, with `slots` of each to a row."""
    backend, rows = current_backend(), stored_split(shape)
    split = Split(tuple(slots * size for size in rows.sizes))
    held = [backend.laid_out(x, split) for x in vectors]
    each = zip(*(shares(x, split) for x in held), strict=True)
    return backend.store(algebra.compress, rows, shape[1], slots, each=each)


def union(*parts: Stored) -> Stored:
    each = zip(*(_coordinates(part)[0] for part in parts), strict=True)
    width = parts[0].shape[1]
    return current_backend().store(algebra.unite, parts[0].rows, width, each=each)


def located(pattern: Stored, *source: Any) -> Resident:
    """The number of the entry at each of some coordinates, or -1."""
    own, _held = _coordinates(*source)
    backend, entries = current_backend(), pattern.entries
    return backend.index_map(algebra.locate, entries.total, pattern.key, entries, each=own)


def with_values(of: Stored, values: Any, drops_zeros: bool) -> Stored:
    backend = current_backend()
    each = shares(values := backend.laid_out(values, of.entries), of.entries)
    return backend.store(algebra.restore_values, of.rows, of.key, drops_zeros, each=each)


def numbered(of: Stored) -> Stored:
    return current_backend().store(algebra.numbered, of.key, of.entries)


def filtered(of: Stored, mask: Any) -> Stored:
    backend = current_backend()
    each = shares(mask := backend.laid_out(mask, of.entries), of.entries)
    return backend.store(algebra.filter_entries, of.key, each=each)


def index_split(of: Stored, axis: int, index: Any) -> Split:
    """The split in which `selected` needs its mask or ids."""
    is_of_rows = index.dtype.kind == "b" and not axis
    return of.rows if is_of_rows else Split.even(index.shape[0], len(of.rows.sizes))


def selected(of: Stored, axis: int, index: Any) -> Stored:
    """Selects rows or columns by a rising range, a mask, or ids."""
    backend, job = current_backend(), algebra.select_columns if axis else algebra.select_rows
    if isinstance(index, range):
        return backend.store(job, of.key, index)
    index = backend.laid_out(index, split := index_split(of, axis, index))
    return backend.store(job, of.key, each=shares(index, split))


def product(
    left: Stored,
    right: Stored,
    mask: Stored | None,
    dtype: np.dtype | None,
    is_checked: bool = True,
) -> Stored:
    return current_backend().store(
        algebra.product, left.key, right.key, mask and mask.key, dtype, is_checked
    )


def inverse_blocks(of: Stored, size: int, dtype: np.dtype) -> Stored:
    """The inverses of the diagonal blocks, split so that each block is on one rank."""
    rows = of.shape[0]
    split = Split.between([min(-(-bound // size) * size, rows) for bound in of.rows.bounds])
    return current_backend().store(matrices.inverse_blocks, split, of.key, size, dtype)
