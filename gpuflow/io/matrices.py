"""Reads a sparse matrix from Matrix Market or SciPy's .npz."""

import io

import numpy as np
from scipy import sparse

from gpuflow.io import market
from gpuflow.io.files import Location, naming, read_bytes
from gpuflow_workers.blocks.canonical import check_indices
from gpuflow_workers.splits import MOST_ROWS


def read_matrix(path: Location) -> sparse.csr_array:
    """The matrix at a path or URL, with explicit zeros kept and repeated entries summed."""
    with naming(path):
        data = read_bytes(path)
        return to_csr(_load_npz(data) if data.startswith(b"PK") else market.parse(data)[1])


def to_csr(matrix: np.ndarray | sparse.sparray) -> sparse.csr_array:
    """Canonical CSR with finite values."""
    # Row pointers take memory that the size of the file does not bound.
    if matrix.shape[0] > MOST_ROWS:
        raise ValueError(f"declares {matrix.shape[0]:,} rows; the limit is {MOST_ROWS:,}")
    result = sparse.csr_array(matrix)
    result.sum_duplicates()
    for k in np.flatnonzero(~np.isfinite(result.data))[:1]:
        row, column = np.searchsorted(result.indptr, k, "right"), result.indices[k] + 1
        raise ValueError(f"row {row}, column {column} (counted from 1) is {result.data[k]}")
    return result


def _load_npz(data: bytes) -> sparse.sparray:
    try:
        matrix = sparse.load_npz(io.BytesIO(data))
        check_indices(matrix)
    except Exception as error:
        raise ValueError(f"not an intact file from scipy.sparse.save_npz: {error}") from error
    if matrix.ndim != 2:
        raise ValueError(f"holds an array of shape {matrix.shape}, not a matrix")
    return matrix
