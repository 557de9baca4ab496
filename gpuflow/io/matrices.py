"""Reads a sparse matrix, in any of the formats that hold one."""

import io
import math
import zipfile
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpuflow_workers.contract.canonical import check_indices

from . import archives, arrays, harwell_boeing, market, matlab
from .contents import read_whole
from .files import Location, cause, naming
from .formats import FileFormat, format_of
from .limits import require_shape
from .storage import File, locate


class Loaded(NamedTuple):
    matrix: np.ndarray | sparse.sparray
    has_values: bool = True
    """False if the file holds only a pattern."""
    mirrored: bool = False
    """Whether the file declares that one triangle stands for both."""


def read_matrix(path: Location) -> sparse.csr_array:
    """The matrix at a path or URL, with explicit zeros kept and repeated entries summed."""
    file = locate(path)
    with naming(path):
        file = file.examined(archives.main_matrix)
    with naming(file.name):
        return to_csr(load(*contents_of(file)).matrix)


def contents_of(file: File) -> tuple[FileFormat, bytes]:
    def most_bytes(start: bytes) -> float:
        is_market = _matrix_format(file, start) == FileFormat.MARKET
        return market.most_bytes(start) if is_market else math.inf

    data = read_whole(file, most_bytes)
    return _matrix_format(file, data), data


def _matrix_format(file: File, start: bytes) -> FileFormat:
    format_ = format_of(file.own_name, start)
    if format_ == FileFormat.NPY:
        raise ValueError(f"is {format_}, which is dense; save it with scipy.sparse.save_npz")
    if format_ == FileFormat.PARQUET:
        raise ValueError(f"is {format_}, which is read as an edge list; use gf.read_edges")
    return (
        FileFormat.MARKET if format_ == FileFormat.TEXT else format_
    )  # Its banner is found missing.


def load(format_: FileFormat, data: bytes) -> Loaded:
    if format_ == FileFormat.NPZ:
        return Loaded(_load_npz(data))
    if format_ == FileFormat.MATLAB:
        return Loaded(matlab.matrix_in(data))
    if format_ == FileFormat.HARWELL_BOEING:
        kind, matrix = harwell_boeing.parse(data)
        return Loaded(matrix, has_values=kind[0] != "P", mirrored=kind[1] not in "UR")
    header, matrix = market.parse(data)
    return Loaded(matrix, header.field != "pattern", mirrored=header.symmetry != "general")


def to_csr(matrix: np.ndarray | sparse.sparray) -> sparse.csr_array:
    """Canonical CSR with finite values."""
    require_shape(matrix.shape)
    result = sparse.csr_array(matrix)
    result.sum_duplicates()
    for k in np.flatnonzero(~np.isfinite(result.data))[:1]:
        row, column = np.searchsorted(result.indptr, k, "right"), result.indices[k] + 1
        raise ValueError(f"row {row}, column {column} (counted from 1) is {result.data[k]}")
    return result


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
