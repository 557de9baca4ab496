"""Turns what `gf.csr` is given into a canonical CSR matrix of our own, or says what is wrong."""

import os
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Shape

from ..io.matrices import MOST_ROWS, check_indices, read_matrix
from .hosts import is_cupy, snapshot, supported


def canonical_csr(source: Any, shape: Shape | None) -> sparse.csr_array:
    """Sorted, with duplicates summed, and sharing no memory with `source`."""
    try:
        matrix = _own_copy(source, shape)
        if matrix.ndim != 2 or (shape is not None and matrix.shape != tuple(shape)):
            raise ValueError(f"its shape is {matrix.shape}, not {shape or 'two-dimensional'}")
        if max(matrix.shape) > MOST_ROWS:
            raise ValueError(f"its shape {matrix.shape} is past the limit of {MOST_ROWS:,} a side")
        check_indices(matrix)
        matrix = sparse.csr_array(matrix, dtype=supported(matrix.dtype))
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(
            f"cannot make a matrix of this {type(source).__name__}: {error}"
        ) from error
    matrix.sum_duplicates()
    _require_finite(matrix)
    return matrix


def _own_copy(source: Any, shape: Shape | None) -> Any:
    if isinstance(source, str | os.PathLike):
        return read_matrix(source)
    if is_cupy(source):
        source = source.get()
    if sparse.issparse(source):
        return source.copy()
    match source:
        case tuple((data, (row, column))) if np.ndim(row):
            indices = tuple(np.array(i.get() if is_cupy(i) else i) for i in (row, column))
            if any(index.size and index.dtype.kind not in "iu" for index in indices):
                raise ValueError("its row and column indices are not integers")
            return sparse.coo_array((snapshot(data), indices), shape=shape)
    return sparse.coo_array(snapshot(source))


def _require_finite(matrix: sparse.csr_array) -> None:
    if not np.isfinite(matrix.data).all():
        entry = int(np.argmin(np.isfinite(matrix.data)))
        row = np.searchsorted(matrix.indptr, entry, side="right") - 1
        place = f"row {row}, column {matrix.indices[entry]}"
        raise InputError(f"the matrix has {matrix.data[entry]} at {place}")
