"""One rank's rows of a matrix, in the user's numbering."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array, get_index_dtype

from ..contract.errors import InputError
from ..contract.splits import Split
from ..support.threaded import converted

_WORTH_DROPPING = 1 << 28
_HASHED_AT_ONCE = 1 << 16
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Block:
    """Canonical CSR that nothing changes. `home` is natural, and is the same on all ranks."""

    def __init__(
        self,
        rows: csr_array,
        home: Split,
        structure: str,
        remake: Callable[[], csr_array] | None = None,
    ) -> None:
        self.home = home
        self.columns: int = rows.shape[1]
        self.structure = structure
        """The same for matrices that differ only in their values."""
        self.uploaded: Any = None
        """The rows on the device, from their check there until they are prepared."""
        self._rows: csr_array | None = rows
        self._remake = remake
        self._fingerprint = 0

    @property
    def kept_rows(self) -> csr_array | None:
        return self._rows

    def rows(self) -> csr_array:
        if self._rows is not None:
            return self._rows
        assert self._remake
        rows = self._remake()
        if fingerprint(rows) != self._fingerprint:
            raise InputError(
                "the function of gf.csr_from_rows gave other rows when it was called again; "
                "make it pure, and seed any random numbers"
            )
        return rows

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Dropped rows are made once for the whole of this."""
        before, self._rows = self._rows, self.rows()
        try:
            yield
        finally:
            self._rows = before

    def drop(self) -> None:
        """Frees rows that are large and can be made again."""
        if self._remake and self._rows is not None and nbytes(self._rows) > _WORTH_DROPPING:
            self._fingerprint, self._rows = fingerprint(self._rows), None


def nbytes(rows: csr_array) -> int:
    return rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes


def assembled(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, columns: int, copy: bool = False
) -> csr_array:
    """With the narrowest indices. SciPy would widen one array to match the other."""
    narrow = get_index_dtype(maxval=max(len(data), len(indptr), columns))
    typed = (data, data.dtype), (indices, narrow), (indptr, narrow)
    arrays = tuple(converted(array, dtype, copy) for array, dtype in typed)
    return csr_array(arrays, shape=(len(indptr) - 1, columns))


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
    """A sum over the entries, so that those of a matrix's blocks add up alike on any split."""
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
