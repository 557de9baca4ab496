"""How matrices are stored, and what is made from stored ones.

Each is a recipe for `Backend.make`, which calls it again if a worker is lost. So it takes its
splits from the workers of the moment.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.contract.ir import Layout, Shape
from gpuflow_workers.contract.splits import Split, overlap
from gpuflow_workers.jobs import matrices
from gpuflow_workers.sparse.block import run_of

from ..engine.backend import shares
from ..engine.data import Resident, Stored
from ..engine.engine import current_backend
from ..split import MatrixSplit, of_rows


def home_split(shape: Shape, split: MatrixSplit | None = None) -> Split:
    """Where a new matrix's rows are stored. Preparing it may move them."""
    backend = current_backend()
    for length in shape:
        Split.even(length, backend.ranks).require_within_limit()
    if split is None:
        return Split.even(shape[0], backend.ranks)
    return backend.resolved(of_rows(split), shape[0]).natural


def whole(matrix: csr_array, split: MatrixSplit | None = None) -> Stored:
    """For a canonical matrix that nothing else will change."""
    home = home_split(matrix.shape, split)
    blocks = [run_of(matrix, run) for run in home.runs()]
    return current_backend().store(matrices.store, home, matrix.shape[1], each=blocks)


def generated(
    rows: Callable[[int, int], csr_array], shape: Shape, split: MatrixSplit | None = None
) -> Stored:
    return current_backend().store(matrices.generate, home_split(shape, split), shape[1], rows)


def transposed(of: Stored) -> Stored:
    rows, columns = of.shape
    home = of.home if rows == columns else home_split((columns, rows))
    return current_backend().store(matrices.transpose, home, rows, of.key)


def mapped(of: Stored, function: Callable[[np.ndarray], np.ndarray]) -> Stored:
    return current_backend().store(matrices.map_values, of.home, of.shape[1], of.key, function)


def revalued(of: Stored, values: Any) -> Stored:
    backend = current_backend()
    values = backend.laid_out(values, of.entries)
    each = shares(values, of.entries)
    return backend.store(matrices.with_values, of.home, of.shape[1], of.key, each=each)


def revalued_as(of: Stored, other: Stored) -> Stored:
    return current_backend().store(matrices.with_values_of, of.home, of.shape[1], of.key, other.key)


def combined(shape: Shape, dtype: np.dtype, *factors: Any) -> Stored:
    """Each term has three: a left one, a matrix and a right one. Any may be None."""
    backend, first = current_backend(), factors[1]
    home, columns = first.home if first else home_split(shape), home_split(shape[::-1])
    lefts = [backend.laid_out(x, home) for x in factors[0::3]]
    rights = [backend.laid_out(x, columns) for x in factors[2::3]]
    by_term = [
        zip(
            shares(left, home), [of and of.key] * backend.ranks, shares(right, columns), strict=True
        )
        for left, of, right in zip(lefts, factors[1::3], rights, strict=True)
    ]
    each = zip(*by_term, strict=True)
    return backend.store(matrices.combine, home, shape[1], columns, dtype, each=each)


def inverse_blocks(of: Stored, size: int, dtype: np.dtype) -> Stored:
    """Each block is stored on one rank."""
    rows = of.shape[0]
    cuts = [min(-(-bound // size) * size, rows) for bound in of.home.bounds]
    home = Split(tuple(np.diff(cuts).tolist()))
    return current_backend().store(matrices.inverse_blocks, home, rows, of.key, size, dtype)


def diagonal(of: Stored) -> Resident:
    on_it = (overlap(run, slice(0, of.shape[1])) for run in of.home.runs())
    split = Split(tuple(run.stop - run.start for run in on_it))
    return _vector(matrices.diagonal, of, split, of.dtype)


def row_sums(of: Stored, dtype: np.dtype) -> Resident:
    return _vector(matrices.row_sums, of, of.home, dtype, dtype)


def column_sums(of: Stored, dtype: np.dtype) -> Resident:
    split = home_split(of.shape[::-1])
    return _vector(matrices.column_sums, of, split, dtype, dtype, split)


def _vector(
    job: Callable[..., Any], of: Stored, split: Split, dtype: np.dtype, *args: Any
) -> Resident:
    backend = current_backend()
    vector = backend.resident((split.total,), dtype, Layout(0, split))
    backend.ask(job, vector.key, of.key, *args)
    return vector
