"""Turns what `gf.csr` is given into a canonical CSR matrix of our own, or says what is wrong."""

import os
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow_workers.blocks.block import assembled
from gpuflow_workers.devices.local import is_cupy
from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Shape
from gpuflow_workers.jobs.matrices import require_finite
from gpuflow_workers.splits import MOST_ROWS

from ..io.matrices import check_indices, read_matrix
from .hosts import snapshot, supported


def canonical_csr(source: Any, shape: Shape | None, first_row: int = 0) -> sparse.csr_array:
    """Sorted, with duplicates summed, and sharing no memory with `source`."""
    try:
        matrix = _own_copy(source, shape)
        if matrix.ndim != 2 or (shape is not None and matrix.shape != tuple(shape)):
            raise ValueError(f"its shape is {matrix.shape}, not {shape or 'two-dimensional'}")
        if matrix.shape[0] > MOST_ROWS:
            raise ValueError(f"its shape {matrix.shape} is past the limit of {MOST_ROWS:,} rows")
        check_indices(matrix)
        matrix = sparse.csr_array(matrix, dtype=supported(matrix.dtype))
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(
            f"cannot make a matrix of this {type(source).__name__}: {error}"
        ) from error
    matrix.sum_duplicates()
    require_finite(matrix, first_row)
    return assembled(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])


def _own_copy(source: Any, shape: Shape | None) -> Any:
    if isinstance(source, str | os.PathLike):
        return read_matrix(source)
    if is_cupy(source):
        source = source.get()
    if sparse.issparse(source):
        return source.copy()
    match source:
        case tuple((data, (row, column))) if np.ndim(row):
            indices = index_array(row), index_array(column)
            return sparse.coo_array((snapshot(data), indices), shape=shape)
    return sparse.coo_array(snapshot(source))


def index_array(given: Any) -> np.ndarray:
    index = np.array(given.get() if is_cupy(given) else given)
    if index.size and index.dtype.kind not in "iu":
        raise InputError(f"the row and column indices are not integers, but {index.dtype}")
    return index
