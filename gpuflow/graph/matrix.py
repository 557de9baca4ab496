"""`gf.Matrix`: an immutable sparse matrix, split by rows."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Shape, Split

from ..engine.data import HostMatrix
from ..engine.engine import current_engine
from ..split import Block, GBlock
from . import build
from .array import Array, as_value
from .sources import canonical_csr
from .sync import sync_in
from .values import engine_of, leaf

_ROW_COST = 6
"""A row costs as much as this many entries: a solver also passes over its vectors."""
_TOLERABLE_IMBALANCE = 1.1


def csr(
    source: Any, *, shape: Shape | None = None, split: Block | GBlock | None = None
) -> "Matrix":
    """A matrix split by rows over the current engine's workers. `source` is not changed or kept.

    It is a SciPy or CuPy sparse matrix, a dense array, a file's path or URL, or
    `(data, (row, col))` in any order. Duplicates are summed. The default split balances cost.
    """
    if isinstance(source, Matrix):
        if split is None and shape in (None, source.shape):
            return source
        source = source._host.csr
    return adopt(canonical_csr(source, shape), split)


def adopt(matrix: csr_array, split: Block | GBlock | None = None) -> "Matrix":
    """For a canonical matrix that nothing else will change."""
    ranks, (rows, columns) = current_engine().workers, matrix.shape
    by_rows = _balanced(matrix, ranks) if split is None else split.resolve(rows, ranks)
    return Matrix(
        HostMatrix(matrix, by_rows, by_rows if rows == columns else Split.even(columns, ranks))
    )


def _balanced(matrix: csr_array, ranks: int) -> Split:
    rows = matrix.shape[0]
    if ranks == 1:
        return Split((rows,))
    cost = matrix.indptr + _ROW_COST * np.arange(rows + 1)
    cuts = np.searchsorted(cost, cost[-1] * np.arange(1, ranks) / ranks)
    return Split(tuple(np.diff([0, *cuts, rows]).tolist()))


def _heaviest(matrix: csr_array, split: Split) -> int:
    bounds = np.array(split.bounds)
    return int(np.diff(matrix.indptr[bounds] + _ROW_COST * bounds).max())


class Matrix:
    """Made by `gf.csr`. It is prepared on the devices at its first product, and only once."""

    __array_ufunc__ = None
    ndim = 2

    def __init__(self, host: HostMatrix) -> None:
        self._host = host
        self._value = leaf(host, host.csr.shape, host.csr.dtype)

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def nnz(self) -> int:
        return int(self._host.csr.nnz)

    def __repr__(self) -> str:
        return (
            f"<gpuflow.Matrix {self.dtype}{list(self.shape)}, {self.nnz:,} entries, "
            f"rows split {self._host.rows.sizes}>"
        )

    def __matmul__(self, x: Any) -> Array:
        if isinstance(x, Matrix):
            raise TypeError("gpuflow does not multiply two sparse matrices; write A @ (B @ x)")
        return Array(build.product(self._value, as_value(x)))

    def __rmatmul__(self, x: Any) -> Array:
        return Array(build.transpose(build.product(self.T._value, build.transpose(as_value(x)))))

    @cached_property
    def T(self) -> "Matrix":
        """The transpose, stored as a matrix of its own."""
        return self._transposed(self._host.csr.T.tocsr())

    @cached_property
    def H(self) -> "Matrix":
        """The conjugate transpose."""
        return (
            self._transposed(self._host.csr.conj().T.tocsr()) if self.dtype.kind == "c" else self.T
        )

    def _transposed(self, matrix: csr_array) -> "Matrix":
        """It keeps our splits, so that vectors pass between the two, unless they are lopsided."""
        ranks = engine_of([self._value]).workers
        rows, columns = self._host.columns, self._host.rows
        balanced = _balanced(matrix, ranks)
        if rows == columns and _heaviest(matrix, rows) > _TOLERABLE_IMBALANCE * _heaviest(
            matrix, balanced
        ):
            rows = columns = balanced
        return Matrix(HostMatrix(matrix, rows, columns))

    def diagonal(self) -> Array:
        return sync_in(self._host.csr.diagonal())

    def sum(self, axis: int | None = None) -> Array:
        if axis not in (None, 0, 1, -1, -2):
            raise InputError(f"a matrix has no axis {axis!r}")
        return sync_in(self._host.csr.sum(axis=axis))

    def to_scipy(self) -> csr_array:
        return self._host.csr.copy()


def host_csr(matrix: Matrix) -> csr_array:
    """The matrix's own copy, for reading only."""
    return matrix._host.csr
