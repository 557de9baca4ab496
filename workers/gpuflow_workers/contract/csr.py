"""Canonical CSR on the host, which is how rows from outside reach a worker."""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array, get_index_dtype

from ..support.threaded import converted
from .splits import Split

_HASHED_AT_ONCE = 1 << 16
_ODD = np.uint64(0x9E3779B97F4A7C15)


def index_dtype(length: int) -> np.dtype:
    """The dtype for positions along an axis of this length."""
    return np.dtype(np.int32 if length < 2**31 else np.int64)


def nbytes(rows: csr_array) -> int:
    return rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes


def assembled(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, columns: int, copy: bool = False
) -> csr_array:
    """A CSR matrix of these arrays, with the narrowest indices. SciPy would choose the wider."""
    narrow = get_index_dtype(maxval=max(len(data), len(indptr), columns))
    typed = (data, data.dtype), (indices, narrow), (indptr, narrow)
    arrays = tuple(converted(array, dtype, copy) for array, dtype in typed)
    return csr_array(arrays, shape=(len(indptr) - 1, columns))


def from_triples(
    data: np.ndarray, row: np.ndarray, column: np.ndarray, shape: tuple[int, int]
) -> csr_array:
    """A canonical CSR matrix of triples. Duplicates are summed, and zeros are kept."""
    rows = csr_array((data, (row, column)), shape=shape)
    rows.sum_duplicates()
    return assembled(rows.data, rows.indices, rows.indptr, shape[1])


def product_pattern(a: csr_array, b: csr_array) -> csr_array:
    """The pattern of `a @ b`, with every position that has a term, even if the terms cancel."""
    a, b = (csr_array((np.ones(x.nnz, bool), x.indices, x.indptr), x.shape) for x in (a, b))
    return (a @ b).sorted_indices()


def product_at(a: csr_array, b: csr_array, pattern: csr_array) -> np.ndarray:
    """The values of `a @ b` at the entries of a pattern."""
    if not pattern.nnz:
        return np.zeros(0, np.result_type(a.dtype, b.dtype))
    return (a @ b).sorted_indices()[row_of_entries(pattern), pattern.indices]


def by_owner(positions: np.ndarray, split: Split) -> list[np.ndarray]:
    """For each rank, the indices of the `positions` that it owns."""
    ranks = len(split.sizes)
    owners = split.owners(positions).astype(np.min_scalar_type(ranks))
    stops = np.cumsum(np.bincount(owners, minlength=ranks))
    return np.split(np.argsort(owners, kind="stable"), stops[:-1])


def run_of(rows: csr_array, run: slice) -> csr_array:
    """`rows[run]`, without SciPy's test of every entry's column. It may share their memory."""
    if run.stop - run.start == rows.shape[0]:
        return rows
    bounds = rows.indptr[run.start : run.stop + 1]
    own = slice(bounds[0], bounds[-1])
    return assembled(rows.data[own], rows.indices[own], bounds - bounds[0], rows.shape[1])


def row_of(rows: csr_array, entry: int) -> int:
    return int(np.searchsorted(rows.indptr, entry, side="right")) - 1


def row_of_entries(rows: csr_array) -> np.ndarray:
    return np.repeat(np.arange(rows.shape[0], dtype=np.int32), np.diff(rows.indptr))


def fingerprint(rows: csr_array, first: int = 0) -> int:
    """Hashes rows as a sum over entries, so that blocks' hashes add up alike for any split."""
    total, words = 0, f"u{min(rows.dtype.itemsize, 8)}"
    cuts = np.searchsorted(rows.indptr, np.arange(0, rows.nnz, _HASHED_AT_ONCE), side="right") - 1
    for start, stop in pairwise([*np.unique(cuts), rows.shape[0]]):
        bounds = rows.indptr[start : stop + 1]
        own = slice(bounds[0], bounds[-1])
        ids = np.arange(first + start, first + stop, dtype=np.uint64)
        hashes = np.repeat(ids * _ODD, np.diff(bounds)) + rows.indices[own].astype(np.uint64)
        for bits in np.ascontiguousarray(rows.data[own]).view(words).reshape(len(hashes), -1).T:
            hashes *= _ODD
            hashes ^= bits
            hashes ^= hashes >> np.uint64(29)
        total += int((hashes * _ODD).sum())
    return total % 2**64
