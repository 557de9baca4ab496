"""Reads a sparse matrix from Matrix Market, a SuiteSparse archive or SciPy's .npz."""

import io
import math
import zipfile

import numpy as np
from scipy import sparse

from gpuflow.io import archives, arrays, listing, market
from gpuflow.io.contents import read_whole
from gpuflow.io.files import Location, cause, naming
from gpuflow.io.limits import require_shape
from gpuflow_workers.blocks.canonical import check_indices


def read_matrix(path: Location) -> sparse.csr_array:
    """The matrix at a path or URL, with explicit zeros kept and repeated entries summed."""
    with naming(path):
        file = listing.absolute(path, on_cluster=False).within(archives.main_matrix)
    with naming(file.name):
        data = read_whole(file, _most_bytes)
        return to_csr(_load_npz(data) if arrays.is_npz(data) else market.parse(data)[1])


def to_csr(matrix: np.ndarray | sparse.sparray) -> sparse.csr_array:
    """Canonical CSR with finite values."""
    require_shape(matrix.shape)
    result = sparse.csr_array(matrix)
    result.sum_duplicates()
    for k in np.flatnonzero(~np.isfinite(result.data))[:1]:
        row, column = np.searchsorted(result.indptr, k, "right"), result.indices[k] + 1
        raise ValueError(f"row {row}, column {column} (counted from 1) is {result.data[k]}")
    return result


def _most_bytes(start: bytes) -> float:
    return math.inf if arrays.is_npz(start) else market.most_bytes(start)


def _load_npz(data: bytes) -> sparse.sparray:
    damaged = "not an intact file from scipy.sparse.save_npz"
    try:
        arrays.check_npz(data)
    except zipfile.BadZipFile as error:
        raise ValueError(f"truncated, or otherwise {damaged}: {error}") from error
    try:
        matrix = sparse.load_npz(io.BytesIO(data))
        check_indices(matrix)
    except Exception as error:
        raise ValueError(f"{damaged}: {cause(error)}") from error
    if matrix.ndim != 2:
        raise ValueError(f"holds an array of shape {matrix.shape}, not a matrix")
    return matrix
