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
from gpuflow_workers.jobs import matrices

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
    """For a canonical matrix that nothing else will change."""
    rows = stored_split(matrix.shape, split)
    blocks = [run_of(matrix, run) for run in rows.runs()]
    return current_backend().store(matrices.store, rows, matrix.shape[1], each=blocks)


def from_device(arrays: Sequence[Any], shape: Shape, split: MatrixSplit | None = None) -> Stored:
    """For an engine in this process."""
    rows = stored_split(shape, split)
    return current_backend().store(matrices.copy_from_device, rows, shape[1], shape[1], arrays)


def generated(
    rows: Callable[[int, int], csr_array], shape: Shape, split: MatrixSplit | None = None
) -> Stored:
    return current_backend().store(matrices.generate, stored_split(shape, split), shape[1], rows)


def _of_transpose(of: Stored) -> Split:
    return of.rows if of.shape[0] == of.shape[1] else stored_split(of.shape[::-1])


def transposed(of: Stored) -> Stored:
    return current_backend().store(matrices.transpose, _of_transpose(of), of.shape[0], of.key)


def transposed_entries(of: Stored) -> Resident:
    job, args = matrices.transposed_entries, (of.key, _of_transpose(of), of.entries)
    return current_backend().index_map(job, of.entries.total, *args)


def _coordinates(*source: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Each rank's share of a stored matrix's, or of two vectors; and what to hold meanwhile."""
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
    return current_backend().store(
        matrices.unite, stored_split(shape, split), shape[1], shape[1], each=each
    )


def union(*parts: Stored) -> Stored:
    each = zip(*(_coordinates(part)[0] for part in parts), strict=True)
    width = parts[0].shape[1]
    return current_backend().store(matrices.unite, parts[0].rows, width, width, each=each)


def located(pattern: Stored, *source: Any) -> Resident:
    """The number of the entry at each of some coordinates."""
    own, _held = _coordinates(*source)
    backend, entries = current_backend(), pattern.entries
    return backend.index_map(matrices.locate, entries.total, pattern.key, entries, each=own)


def with_values(of: Stored, values: Any, drops_zeros: bool) -> Stored:
    backend = current_backend()
    each = shares(values := backend.laid_out(values, of.entries), of.entries)
    return backend.store(
        matrices.restore_values, of.rows, of.shape[1], of.key, drops_zeros, each=each
    )


def inverse_blocks(of: Stored, size: int, dtype: np.dtype) -> Stored:
    """Each block is stored on one rank."""
    rows = of.shape[0]
    split = Split.between([min(-(-bound // size) * size, rows) for bound in of.rows.bounds])
    return current_backend().store(matrices.inverse_blocks, split, rows, of.key, size, dtype)
