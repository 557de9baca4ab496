"""`gf.Matrix`: an immutable sparse matrix, split by rows, and its lazy algebra."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.splits import Split

from ..array.array import Array, as_array, as_operand, as_value
from ..array.promotion import Operand, result_type
from ..array.sync import known, sync_in
from ..lazy import cached_property
from ..lines import user_line
from ..trace.values import engine_of
from . import linear_operator
from .intake import taken_in
from .sources import is_sparse
from .terms import Term, merged
from .valued import Sparse, finite


class Matrix:
    """An immutable sparse matrix, made by `gf.csr`: a pattern on the devices, and its values.

    `a * A`, `A + B`, `A - B` and products with `gf.diags(v)` store nothing: their product with
    a vector is that of their terms.

    >>> A = gf.csr([[1, 2], [0, 3]])
    >>> ((2 * A + A.T) @ np.array([1, 1])).compute()
    array([ 7, 11])
    """

    __array_ufunc__ = None
    ndim = 2

    def __init__(self, terms: Iterable[Term], shape: Shape, dtype: np.dtype) -> None:
        self._terms = sorted(terms, key=lambda term: -term.entries)
        self._shape = shape
        self._dtype = dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def nnz(self) -> int:
        """As in SciPy, sums and products drop their zeros. A traced factor drops none."""
        return self._sparse.pattern.nnz

    @property
    def data(self) -> Array:
        """The values of the entries, by row and then by column. They may be traced."""
        values = self._sparse.values
        return Array(as_value(values)) if self._sparse.is_stored else values.copy()

    @property
    def coords(self) -> tuple[Array, Array]:
        """The row and the column of each item of `data`."""
        rows, columns = (Array(as_value(x)) for x in self._sparse.pattern.coords)
        return rows, columns

    @property
    def _stored(self) -> Sparse | None:
        """Unless it has several terms, or factors."""
        (first, *others) = self._terms
        return first.sparse if first.is_plain and not others else None

    @cached_property
    def _sparse(self) -> Sparse:
        return self._stored or merged(self._terms, self.shape, self.dtype)

    def _row_split(self) -> Split:
        """For `gf.split.Like`."""
        return (self._terms[0].sparse or self._sparse).pattern.row_split()

    def __repr__(self) -> str:
        (first, *others) = self._terms
        size = (
            f"{len(self._terms)} terms" if others else f"{first.entries or self.shape[0]:,} entries"
        )
        return f"<gpuflow.Matrix {self.dtype}{list(self.shape)}, {size}>"

    def _repr_html_(self) -> str:
        from ..observe.matrix import matrix_html

        return matrix_html(self)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a gpuflow matrix lives on its engine and cannot be pickled; use to_scipy()"
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError(
            f"{user_line()}: a gf.Matrix is sparse and lies on its engine, so NumPy and SciPy "
            "cannot read it; use A.to_scipy(), or give the other operand to gf.csr"
        )

    def __copy__(self, memo: Any = None) -> "Matrix":
        return self

    __deepcopy__ = __copy__

    def __matmul__(self, x: Any) -> Any:
        if isinstance(x, Matrix):
            return self._times_matrix(x)
        x = as_array(x)
        if not x.shape or x.shape[0] != self.shape[1]:
            raise InputError(f"a matrix of shape {self.shape} cannot multiply shape {x.shape}")
        x = x.astype(np.result_type(self.dtype, x.dtype))
        return _total(term.times(x) for term in self._terms)

    def __rmatmul__(self, x: Any) -> Array:
        return (self.T @ as_array(x).T).T

    def dot(self, x: Any) -> Any:
        """`A @ x`, as SciPy also spells it."""
        return self @ x

    def _times_matrix(self, other: "Matrix") -> "Matrix":
        if self.shape[1] != other.shape[0]:
            raise InputError(f"shapes {self.shape} and {other.shape} do not fit a matrix product")
        dtype = np.result_type(self.dtype, other.dtype)
        if self._is_diagonal:
            terms = [term.scaled(left=self.diagonal().astype(dtype)) for term in other._terms]
        elif other._is_diagonal:
            terms = [term.scaled(right=other.diagonal().astype(dtype)) for term in self._terms]
        else:
            raise TypeError("gpuflow does not multiply two sparse matrices; write A @ (B @ x)")
        return Matrix(terms, (self.shape[0], other.shape[1]), dtype)

    @property
    def _is_diagonal(self) -> bool:
        return not any(term.sparse for term in self._terms)

    def __mul__(self, scale: Any) -> "Matrix":
        scale = self._promoted(scale)
        return Matrix([term.scaled(scale) for term in self._terms], self.shape, scale.dtype)

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> "Matrix":
        return self * (1 / self._promoted(scale))

    def _promoted(self, scale: Any) -> Array:
        """In the result's dtype, so that two scales are not combined in a narrower one."""
        if isinstance(scale, Matrix) or np.ndim(scale):
            raise TypeError("a matrix is scaled by a scalar; scale its rows with gf.diags(v) @ A")
        return Array(as_value(scale, result_type(Operand(None, self.dtype), as_operand(scale))))

    def __neg__(self) -> "Matrix":
        return self * -1

    def __add__(self, other: Any) -> "Matrix":
        if not isinstance(other, Matrix):
            cure = f"give this {type(other).__name__} to gf.csr"
            if np.ndim(other) < 2:
                cure = "add to its diagonal with gf.diags(v)"
            raise TypeError(f"a matrix adds to a matrix; {cure}")
        if other.shape != self.shape:
            raise InputError(f"matrices of shapes {self.shape} and {other.shape} cannot be added")
        dtype = np.result_type(self.dtype, other.dtype)
        result = Matrix([*self._terms, *other._terms], self.shape, dtype)
        # True + True is True, which a sum of products would count twice.
        return of_sparse(result._sparse) if dtype.kind == "b" else result

    def __radd__(self, other: Any) -> "Matrix":
        return self if type(other) is int and other == 0 else self + other  # as `sum` starts

    def __sub__(self, other: Any) -> "Matrix":
        return self + (-other if isinstance(other, Matrix) else other)

    def __rsub__(self, other: Any) -> "Matrix":
        return -self + other

    @cached_property
    def T(self) -> "Matrix":
        """The transpose. The workers make its pattern once, and its values follow lazily."""
        return Matrix([term.transposed() for term in self._terms], self.shape[::-1], self.dtype)

    @cached_property
    def H(self) -> "Matrix":
        """The conjugate transpose."""
        if self.dtype.kind != "c":
            return self.T
        return Matrix([term.conjugated() for term in self.T._terms], self.shape[::-1], self.dtype)

    def diagonal(self) -> Array:
        """The main diagonal, as a vector."""
        return _total(term.diagonal(min(self.shape), self.dtype) for term in self._terms)

    def sum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
        """The sum of all entries, or with `axis` 0 of each column, or with 1 of each row."""
        if axis not in (None, 0, 1, -1, -2):
            raise InputError(f"a matrix has no axis {axis!r}")
        dtype = supported(dtype or (np.int64 if self.dtype.kind in "bi" else self.dtype))
        wide, along = np.result_type(dtype, self.dtype), 1 if axis is None else axis % 2
        sums = _total(term.sums(along, wide) for term in self._terms)
        return (sums.sum() if axis is None else sums).astype(dtype)

    def astype(self, dtype: DTypeLike) -> "Matrix":
        """The matrix with its values in another of gpuflow's dtypes."""
        if dtype == self.dtype:
            return self
        values = self._sparse.values.astype(dtype)
        is_safe = np.can_cast(self.dtype, values.dtype)
        return of_sparse(self._sparse.with_values(values if is_safe else finite(values)))

    def with_values(self, values: Any) -> "Matrix":
        """A matrix of this structure with other values, which may be traced. It shares the pattern.

        `values` is a sparse matrix of the same structure, or a vector in the order of `data`. If
        this matrix came from a source in another order, such as CSC, a host vector is refused,
        since it may be in that order; `gf.sync_in(values)` says that it is not.
        """
        if isinstance(values, Matrix) or is_sparse(values):
            if values.shape != self.shape:
                raise InputError(f"the matrix has shape {self.shape}, not {values.shape}")
            other = values._sparse if isinstance(values, Matrix) else taken_in(values)
            self._sparse.pattern.require_same(other.pattern)
            return of_sparse(self._sparse.with_values(other.values))
        is_bare, values = not isinstance(values, Array), sync_in(values)
        engine_of([as_value(values), self._sparse.pattern.value])
        if values.shape != (self.nnz,):
            raise InputError(f"the matrix has {self.nnz:,} entries, but values has {values.shape}")
        if is_bare and not self._sparse.keeps_order and not _is_constant(values):
            raise InputError(
                f"{user_line()}: this matrix keeps its values by row and then by column, but its "
                "source had another order, so a bare array of values is ambiguous. Give "
                "with_values a sparse matrix, as in A.with_values(2 * S); or gf.sync_in(values), "
                "if they are in the order of A.data"
            )
        if not is_bare:
            return of_sparse(self._sparse.with_values(finite(Array(as_value(values)))))
        result = self._sparse.with_values(values)
        if not all(known(np.isfinite(values).all()) or ()):
            result.stored()  # which says where
        return of_sparse(result)

    def to_scipy(self) -> csr_array:
        """The whole matrix, in this process."""
        return self._sparse.to_scipy()

    def to_dask(self) -> Any:
        """Computes the matrix, as a Dask array with a `csr_array` of rows on each worker."""
        from .dask_results import to_dask

        return to_dask(self._sparse)

    # SciPy's lobpcg calls what is callable, and needs NumPy's arrays back.
    matvec = matmat = __call__ = linear_operator.matvec
    rmatvec = rmatmat = linear_operator.rmatvec
    trace = linear_operator.NoTrace()


def _is_constant(values: Array) -> bool:
    """Then their order does not matter."""
    return len(values) < 2 or bool((known((values == values[0]).all()) or [False])[0])


def _total(arrays: Iterable[Array]) -> Array:
    return reduce(operator.add, arrays)


def of_sparse(sparse: Sparse) -> Matrix:
    return Matrix([Term(sparse)], sparse.pattern.shape, sparse.values.dtype)


def as_sparse(matrix: Matrix) -> Sparse:
    """A matrix that has several terms or factors is added up."""
    return matrix._sparse


def as_plain(matrix: Matrix) -> Sparse | None:
    """Unless it has several terms, or factors."""
    return matrix._stored


def is_traced(matrix: Matrix) -> bool:
    """Whether it depends on a loop's state."""
    return any(term.is_traced for term in matrix._terms)


def reformatted(matrix: Matrix, format: str) -> Matrix:
    """Term by term, so that a sum stays lazy."""
    terms = [
        term._replace(sparse=Sparse(own.pattern, own.values, format, own.keeps_order))
        if (own := term.sparse)
        else term
        for term in matrix._terms
    ]
    return Matrix(terms, matrix.shape, matrix.dtype)


def diags(v: Any) -> Matrix:
    """The square matrix with the vector `v`, which may be traced, on its diagonal.

    >>> (gf.diags([2, 3]) @ gf.csr([[1, 1], [0, 1]])).to_scipy().toarray()
    array([[2, 2],
           [0, 3]])
    """
    v = sync_in(v)
    if v.ndim != 1:
        raise InputError(f"gf.diags needs a vector, not shape {v.shape}")
    return Matrix([Term(left=v)], v.shape * 2, v.dtype)
