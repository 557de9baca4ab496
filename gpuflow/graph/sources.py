"""Turns what `gf.csr` is given into a canonical CSR matrix of our own, or says what is wrong."""

import os
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow_workers.blocks.canonical import canonical
from gpuflow_workers.devices.local import is_cupy
from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Shape

from ..io.matrices import read_matrix
from .hosts import snapshot


def canonical_csr(source: Any, shape: Shape | None, first_row: int = 0) -> sparse.csr_array:
    """Sorted, with duplicates summed, and sharing no memory with `source`."""
    return canonical(source, shape, first_row, partial(_own_copy, shape=shape))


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
