"""Turns what `gf.csr` is given into a canonical CSR matrix, or says what is wrong."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow_workers.contract.canonical import canonical
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.support.arrays import is_cupy

from ..array.hosts import snapshot


def canonical_csr(
    source: Any,
    shape: Shape | None,
    first_row: int = 0,
    copy: bool = True,
    on_reordering: Callable[[], object] = tuple,
) -> sparse.csr_array:
    """Sorted, with duplicates summed. With `copy`, it shares no memory with `source`."""
    return canonical(source, shape, first_row, partial(_as_scipy, shape=shape), copy, on_reordering)


def is_sparse(source: Any) -> bool:
    """Whether it is a sparse matrix of SciPy, of CuPy or of the `sparse` package."""
    # In this order, since asking a `gf.Matrix` for its `nnz` would compute it.
    return sparse.issparse(source) or (hasattr(source, "asformat") and hasattr(source, "nnz"))


def _as_scipy(source: Any, shape: Shape | None) -> Any:
    if isinstance(source, str | os.PathLike):
        from ..io.matrices import read_matrix

        return read_matrix(source)
    if is_cupy(source):
        source = source.get()
    if sparse.issparse(source):
        return source
    if is_sparse(source):
        return source.asformat("coo").to_scipy_sparse().copy()
    match source:
        case tuple((data, (row, column))) if np.ndim(row):
            indices = index_array(row), index_array(column)
            return sparse.coo_array((snapshot(data), indices), shape=shape)
        case tuple((data, column, starts)) if _are_compressed_rows(data, column, starts):
            raise InputError(
                "gf.csr takes (data, (row, col)); give it (data, indices, indptr) "
                "as scipy.sparse.csr_array((data, indices, indptr), shape)"
            )
        case tuple((_, _, _)) if all(getattr(part, "ndim", None) == 1 for part in source):
            raise InputError(
                "gf.csr takes triples as (data, (row, col)); give three dense rows as a list"
            )
    return sparse.coo_array(snapshot(source))


def _are_compressed_rows(*parts: Any) -> bool:
    """Whether these are CSR's three arrays, which could pass for a dense matrix of three rows."""
    data, column, starts = parts
    if any(isinstance(part, tuple) or np.ndim(part) != 1 for part in parts) or not len(starts):
        return False
    return len(data) == len(column) and snapshot(starts)[[0, -1]].tolist() == [0, len(data)]


def index_array(given: Any) -> np.ndarray:
    index = np.array(given.get() if is_cupy(given) else given)
    if index.size and index.dtype.kind not in "iu":
        raise InputError(f"the row and column indices are not integers, but {index.dtype}")
    return index
