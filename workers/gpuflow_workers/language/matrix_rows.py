"""A sparse matrix as a kernel's Python function sees it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..contract.canonical import canonical
from ..contract.dtypes import DTYPES


@dataclass(frozen=True)
class MatrixRows:
    shape: tuple[int, int]
    _indptr: np.ndarray
    _indices: np.ndarray
    _data: np.ndarray

    @classmethod
    def of(cls, matrix: Any) -> "MatrixRows":
        """With the entries that `gf.csr` would give a SciPy matrix."""
        if not (matrix.format == "csr" and matrix.dtype in DTYPES and matrix.has_canonical_format):
            matrix = canonical(matrix)
        return cls(matrix.shape, matrix.indptr, matrix.indices, matrix.data)

    def row(self, i: int) -> Iterator[tuple[int, Any]]:
        """The column and the value of each entry, by rising column."""
        own = slice(self._indptr[i], self._indptr[i + 1])
        return zip(self._indices[own].tolist(), self._data[own], strict=True)
