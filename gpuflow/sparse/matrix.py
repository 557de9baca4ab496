"""`gf.Matrix`: an immutable sparse matrix, split by rows, and its lazy algebra."""

import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import reduce
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array, csr_matrix

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.splits import Split

from ..array.array import Array, as_array, as_operand, as_value
from ..array.hosts import is_lazy
from ..array.promotion import Operand, result_type
from ..array.sync import check, known, sync_in
from ..lazy import cached_property
from ..lines import user_line
from ..trace.tracing import back_in, current_condition, current_trace, forbid_traced
from ..trace.values import engine_of
from . import entrywise, linear_operator, products, reductions, selection
from .intake import taken_in
from .sources import is_sparse
from .terms import Term, merged
from .valued import Sparse, finite

_IN_PLACE_OF = {
    "eliminate_zeros": "write A = A.without_zeros()",
    "setdiag": "write A = A + gf.diags(v - A.diagonal())",
    "sum_duplicates": "its duplicates are summed already",
    "sort_indices": "its indices are sorted already",
    "todense": "write A.toarray()",
}


def _entrywise(function: np.ufunc) -> Callable[["Matrix"], "Matrix"]:
    def method(self: "Matrix") -> "Matrix":
        return self._mapped(function)

    method.__doc__ = f"`np.{function.__name__}` of each entry."
    return method


def _comparison(function: np.ufunc) -> Callable[["Matrix", Any], Any]:
    def method(self: "Matrix", other: Any) -> Any:
        if _is_foreign(other):
            return NotImplemented
        is_equality = function in (np.equal, np.not_equal)
        if is_equality and isinstance(other, Matrix) and other.shape != self.shape:
            return function is np.not_equal
        return self._combined(function, other)

    return method


class CacheKey:
    """Stands for a matrix in a `WeakKeyDictionary`, which would compare matrices with `==`."""


class Matrix:
    """An immutable sparse matrix, made by `gf.csr`: a pattern on the devices, and its values.

    It multiplies arrays by `@` on either side. A real matrix stays real against a complex vector,
    and `A @ X` reads the matrix once for each 16 columns of X.

    `a * A`, `A / a`, `A + B`, `A - B` and products with `gf.diags(v)` store nothing: their product
    with a vector is that of their terms.

    `A @ B` is formed when it is first used. Each entry adds its terms by rising column of A, so its
    bits are the same on any split. A worker fetches the rows of B that it needs, in batches if they
    do not fit at once; inside a loop they must fit. A product raises `gf.OutOfMemory` as soon as
    the count of its entries passes the budget. One worker holds at most 2,130,706,432 entries of a
    product, of its factors, or of a selection.

    Rows and columns are selected by slices, masks or ids, from the host or as `gf.Array`s.
    `A[i, j]` takes pairs of ids, and `A[mask]` takes a matrix of booleans.

    As in SciPy, sums, products and comparisons of matrices drop their zeros, while multiples,
    functions and selections keep them. A matrix that depends on a loop's state drops none, since a
    pattern cannot change in a loop. A value that is not finite raises `gf.InputError`, at once or
    at the sync point that computes it.

    >>> A = gf.csr([[1, 2], [0, 3]])
    >>> ((2 * A + A.T) @ np.array([1, 1])).compute()
    array([ 7, 11])
    """

    __array_ufunc__ = None
    ndim = 2

    def __init__(
        self,
        terms: Iterable[Term],
        shape: Shape,
        dtype: np.dtype,
        factors: tuple[Sparse, Sparse] | None = None,
    ) -> None:
        self._own_terms = sorted(terms, key=lambda term: -term.entries)
        self._shape = shape
        self._dtype = dtype
        self._cache_key = CacheKey()
        self._factors = factors
        """The factors of a product that has not been formed yet, in place of the terms."""
        self._scope = current_trace(), current_condition()

    def _where_made(self) -> AbstractContextManager[None]:
        """Returns to the matrix's own trace, so that what it caches outlives an inner loop."""
        trace, condition = self._scope
        return back_in(None, None) if trace and not trace.is_open else back_in(trace, condition)

    @property
    def _terms(self) -> list[Term]:
        if factors := self._factors:
            with self._where_made():
                self._own_terms, self._factors = [Term(products.product(*factors))], None
        return self._own_terms

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def nnz(self) -> int:
        """The number of entries. As in SciPy, untraced sums and products drop their zeros."""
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
        """Its one term's matrix, or None if it has several terms or any factors."""
        (first, *others) = self._terms
        return first.sparse if first.is_plain and not others else None

    @cached_property
    def _merged(self) -> Sparse:
        """The terms added up.

        Zeros may not have been dropped yet, which is harmless in a product.
        """
        if stored := self._stored:
            return stored
        with self._where_made():
            return merged(self._terms, self.shape, self.dtype)

    @property
    def _sparse(self) -> Sparse:
        return self._merged.pruned

    def _row_split(self) -> Split:
        """The split of its rows, for `gf.split.Like`."""
        return (self._terms[0].sparse or self._sparse).pattern.row_split()

    def __repr__(self) -> str:
        if self._factors:
            return f"<gpuflow.Matrix {self.dtype}{list(self.shape)}, a pending product>"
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

    def copy(self) -> "Matrix":
        """The matrix itself, since it is immutable."""
        return self

    def __bool__(self) -> bool:
        if self.shape == (1, 1):
            return self.nnz > 0
        raise InputError("a matrix has no one truth value; test A.nnz, or A is None")

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Matrix):
            if (key.shape, key.dtype) != (self.shape, bool):
                raise IndexError(f"a matrix as an index is a mask of shape {self.shape}")
            return selection.values_at(self._merged, *key.without_zeros().coords)
        found = selection.get(self._sparse, key)
        return of_sparse(found) if isinstance(found, Sparse) else found

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a gf.Matrix is immutable; use with_values, or add another matrix to it")

    __iter__ = None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in vars(Matrix):  # its own error says more
                return object.__getattribute__(self, name)
            is_scipys = hasattr(csr_matrix, name) or name in ("indptr", "indices", "row", "col")
            advice = _IN_PLACE_OF.get(name, "A.to_scipy() gives SciPy's matrix")
            raise AttributeError(
                f"a gf.Matrix has no attribute {name!r}" + f": {advice}" * is_scipys,
                name=name,
                obj=self,
            )

    def __matmul__(self, x: Any) -> Any:
        if type(x) is not Array:
            if isinstance(_operand(x), Matrix):
                return self._times_matrix(x)
            if _is_foreign(x):
                return NotImplemented
            x = as_array(x)
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise InputError(f"a matrix of shape {self.shape} cannot multiply shape {x.shape}")
        if x.dtype != self._dtype:
            x = x.astype(np.result_type(self.dtype, x.dtype))
        return _total([term.times(x) for term in self._terms])

    def __rmatmul__(self, x: Any) -> Array:
        return (self.T @ as_array(x).T).T

    def dot(self, x: Any) -> Any:
        """`A @ x`, as SciPy also spells it, or `A * x` for a number."""
        return self * x if np.isscalar(x) else self @ x

    def _times_matrix(self, other: "Matrix") -> "Matrix":
        if self.shape[1] != other.shape[0]:
            raise InputError(f"shapes {self.shape} and {other.shape} do not fit a matrix product")
        dtype = np.result_type(self.dtype, other.dtype)
        if self._is_diagonal:
            terms = [term.scaled(left=self.diagonal().astype(dtype)) for term in other._terms]
        elif other._is_diagonal:
            terms = [term.scaled(right=other.diagonal().astype(dtype)) for term in self._terms]
        else:
            factors = self._merged, other._merged
            engine_of([factor.pattern.value for factor in factors])
            return Matrix([], (self.shape[0], other.shape[1]), dtype, factors)
        return Matrix(terms, (self.shape[0], other.shape[1]), dtype)

    @property
    def _is_diagonal(self) -> bool:
        return not (self._factors or any(term.sparse for term in self._terms))

    def __mul__(self, scale: Any) -> "Matrix":
        if _is_foreign(scale):
            return NotImplemented
        scale = self._promoted(scale)
        return Matrix([term.scaled(scale) for term in self._terms], self.shape, scale.dtype)

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> "Matrix":
        if _is_dense(scale) and np.ndim(scale):
            return of_sparse(entrywise.scaled(np.divide, self._sparse, scale))
        return self * (1 / self._promoted(scale))

    def _promoted(self, scale: Any) -> Array:
        """A scale in the result's dtype, so that two scales are not combined in a narrower one."""
        if isinstance(scale, Matrix) or np.ndim(scale):
            raise TypeError("a matrix is scaled by a scalar; write A.multiply(x) or A @ x for more")
        return Array(as_value(scale, result_type(Operand(None, self.dtype), as_operand(scale))))

    def __neg__(self) -> "Matrix":
        if self.dtype.kind == "b":
            raise TypeError("a boolean matrix has no negative; use -A.astype(int)")
        return self * -1

    def __add__(self, other: Any) -> "Matrix":
        if _is_foreign(other):
            return NotImplemented
        if isinstance(other, Number | np.bool_) and other == 0:  # `sum` starts from 0
            return self
        if not isinstance(other, Matrix):
            cure = f"give this {type(other).__name__} to gf.csr"
            if np.ndim(other) < 2:
                cure = "add to its diagonal with gf.diags(v)"
            elif isinstance(other, np.ndarray):
                cure += f". {linear_operator.EXPM_MULTIPLY}"
            raise TypeError(f"a matrix adds to a matrix; {cure}")
        if other.shape != self.shape:
            raise InputError(f"matrices of shapes {self.shape} and {other.shape} cannot be added")
        dtype = np.result_type(self.dtype, other.dtype)
        result = Matrix([*self._terms, *other._terms], self.shape, dtype)
        # True + True is True, which a sum of products would count twice.
        return of_sparse(result._sparse) if dtype.kind == "b" else result

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Matrix":
        if not isinstance(other, Matrix) or other.shape != self.shape:
            return self.__add__(other)  # it accepts only a zero, and explains the rest
        dtype = np.result_type(self.dtype, other.dtype)
        return self != other if dtype.kind == "b" else self + other * dtype.type(-1)

    def __rsub__(self, other: Any) -> "Matrix":
        return (-self).__add__(other)

    def multiply(self, other: Any) -> "Matrix":
        """The product entry by entry, with a matrix, or with an array that broadcasts.

        `(A @ B).multiply(C)` sums only at the entries of C, and never forms `A @ B`.

        >>> A = gf.csr([[1, 3], [0, 2]])
        >>> A.multiply(1 / A.sum(axis=1)[:, None]).toarray().compute()
        array([[0.25, 0.75],
               [0.  , 1.  ]])
        """
        if not isinstance(other := _operand(other), Matrix):
            return of_sparse(entrywise.scaled(np.multiply, self._sparse, other))
        for product, mask in ((self, other), (other, self)) if self.shape == other.shape else ():
            if (factors := product._factors) and mask is not product:
                return of_sparse(products.masked(*factors, mask._merged))
        return of_sparse(entrywise.multiplied(self._merged, other._merged))

    def _combined(self, function: np.ufunc, other: Any) -> "Matrix":
        other = other._merged if isinstance(_operand(other), Matrix) else other
        return of_sparse(entrywise.combined(function, self._merged, other))

    def maximum(self, other: Any) -> "Matrix":
        """`np.maximum` with a matrix, or with numbers that are not positive."""
        return self._combined(np.maximum, other)

    def minimum(self, other: Any) -> "Matrix":
        """`np.minimum` with a matrix, or with numbers that are not negative."""
        return self._combined(np.minimum, other)

    __lt__, __gt__ = _comparison(np.less), _comparison(np.greater)
    __le__, __ge__ = _comparison(np.less_equal), _comparison(np.greater_equal)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __hash__ = object.__hash__

    def _mapped(self, function: Callable[[Array], Any]) -> "Matrix":
        return of_sparse(entrywise.mapped(function, self._sparse))

    def power(self, n: Any, dtype: DTypeLike | None = None) -> "Matrix":
        """Each entry to the power of a scalar."""
        refusal = InputError(
            f"{user_line()}: the power must be a scalar, and not zero, which would fill the matrix"
        )
        if np.ndim(n) or (not isinstance(n, Array) and n == 0):
            raise refusal
        if isinstance(n, Array):
            n = check(n != 0, n, refusal)
        if (
            isinstance(n, int | np.integer)
            and n < 0
            and np.dtype(dtype or self.dtype).kind in "biu"
        ):
            raise InputError("integers have no negative integer powers; use A.power(n, float)")
        return self._mapped(lambda values: values.astype(dtype or self.dtype) ** n)

    def __pow__(self, n: Any) -> "Matrix":
        return self.power(n)

    __abs__, sqrt, sign = map(_entrywise, (np.absolute, np.sqrt, np.sign))
    expm1, log1p, deg2rad, rad2deg = map(_entrywise, (np.expm1, np.log1p, np.deg2rad, np.rad2deg))
    sin, tan, arcsin, arctan = map(_entrywise, (np.sin, np.tan, np.arcsin, np.arctan))
    sinh, tanh, arcsinh, arctanh = map(_entrywise, (np.sinh, np.tanh, np.arcsinh, np.arctanh))
    rint, floor, ceil, trunc = map(_entrywise, (np.rint, np.floor, np.ceil, np.trunc))

    @property
    def real(self) -> "Matrix":
        return self._mapped(np.real) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "Matrix":
        return self._mapped(np.imag)

    def conj(self) -> "Matrix":
        """The complex conjugate."""
        if self.dtype.kind != "c":
            return self
        return Matrix([term.conjugated() for term in self._terms], self.shape, self.dtype)

    conjugate = conj

    def without_zeros(self) -> "Matrix":
        """The matrix without its explicit zeros, as after SciPy's `eliminate_zeros`."""
        forbid_traced([as_value(self._merged.values)])
        return of_sparse(self._merged.dropping_zeros().pruned)

    def transpose(self, axes: Any = None, copy: bool = False) -> "Matrix":
        """As `A.T`."""
        if axes is not None and not np.array_equal(axes, (1, 0)):
            raise InputError(f"a transpose has the axes (1, 0), not {axes!r}")
        return self.T

    @cached_property
    def T(self) -> "Matrix":
        """The transpose. The workers make its pattern once, and its values follow lazily."""
        with self._where_made():
            terms = [term.transposed() for term in self._terms]
            return Matrix(terms, self.shape[::-1], self.dtype)

    @property
    def mT(self) -> "Matrix":
        """As `A.T`."""
        return self.T

    @cached_property
    def H(self) -> "Matrix":
        """The conjugate transpose."""
        with self._where_made():
            return self.T.conj()

    def diagonal(self, k: int = 0) -> Array:
        """Diagonal `k`, as a vector."""
        if k:
            return (self[:, k:] if k > 0 else self[-k:]).diagonal()
        return _total(term.diagonal(min(self.shape), self.dtype) for term in self._terms)

    def sum(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Array:
        """The sum of all entries, or with `axis` 0 of each column, or with 1 of each row."""
        axis = reductions.checked_axis(axis, out)
        dtype = supported(dtype or (np.int64 if self.dtype.kind in "bi" else self.dtype))
        wide, along = np.result_type(dtype, self.dtype), 1 if axis is None else axis
        sums = _total(term.sums(along, wide) for term in self._terms)
        return (sums.sum() if axis is None else sums).astype(dtype)

    def mean(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Array:
        """The mean, in all or along an axis. Positions with no entry count as zero."""
        axis, inexact = reductions.checked_axis(axis, out), np.result_type(self.dtype, 0.0)
        count = self.shape[0] * self.shape[1] if axis is None else self.shape[axis]
        return (self.sum(axis, inexact) / count).astype(supported(dtype or inexact))

    def max(self, axis: int | None = None, out: None = None, *, explicit: bool = False) -> Array:
        """The largest value, in all or along an axis. With `explicit`, of the entries alone."""
        axis = reductions.checked_axis(axis, out)
        return reductions.extreme(np.maximum, self._sparse, axis, explicit)

    def min(self, axis: int | None = None, out: None = None, *, explicit: bool = False) -> Array:
        """The smallest value, in all or along an axis. With `explicit`, of the entries alone."""
        axis = reductions.checked_axis(axis, out)
        return reductions.extreme(np.minimum, self._sparse, axis, explicit)

    def count_nonzero(self, axis: int | None = None) -> Array:
        """The number of entries that are not zero, in all or along an axis."""
        own = self._merged
        return reductions.count(own, own.values != 0, reductions.checked_axis(axis))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "Matrix":
        """The matrix with its values in another of gpuflow's dtypes."""
        if dtype == self.dtype:
            return self
        values = self._sparse.values.astype(dtype)
        is_safe = np.can_cast(self.dtype, values.dtype)
        return of_sparse(self._sparse.with_values(values if is_safe else finite(values)))

    def with_values(self, values: Any) -> "Matrix":
        """A matrix of this pattern with other values, which may be traced.

        It shares this matrix's pattern, split and halo, as the result of `astype` does.

        `values` is a sparse matrix of the same pattern, or a vector in the order of `data`. If this
        matrix's source held its values in another order, as CSC, unsorted CSR or a transpose does,
        a host vector could be in either order, and is refused. `gf.sync_in(values)` says that it is
        in the order of `data`.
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
            result.stored()  # this raises, and names the entry
        return of_sparse(result)

    def persist(self) -> "Matrix":
        """The matrix with its sums, factors and values computed now, and kept on the devices."""
        return of_sparse(self._sparse.stored())

    def toarray(self) -> Array:
        """The matrix as a dense, lazy array on the devices."""
        return selection.dense(self._merged)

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


def _is_foreign(other: Any) -> bool:
    """Whether an operand is of an unknown kind, whose own operator Python should try."""
    is_array = isinstance(getattr(other, "shape", None), tuple) or hasattr(other, "__array__")
    return not (is_array or is_lazy(other) or isinstance(other, Number | list | tuple | range))


def _is_dense(other: Any) -> bool:
    return not (isinstance(other, Matrix) or is_sparse(other))


def _operand(other: Any) -> Any:
    if is_sparse(other):
        raise TypeError(
            f"the two kinds of matrix do not mix; give this {type(other).__name__} to gf.csr"
        )
    return other


def _is_constant(values: Array) -> bool:
    """Whether all the values are equal, so that their order does not matter."""
    return len(values) < 2 or bool((known((values == values[0]).all()) or [False])[0])


def _total(arrays: Iterable[Array]) -> Array:
    return reduce(operator.add, arrays)


def of_sparse(sparse: Sparse) -> Matrix:
    return Matrix([Term(sparse)], sparse.pattern.shape, sparse.values.dtype)


def as_sparse(matrix: Matrix) -> Sparse:
    """A matrix as one pattern with values. Several terms, or factors, are worked out."""
    return matrix._sparse


def plain(matrix: Matrix) -> Matrix:
    """An equal matrix of one term, with no factors."""
    return of_sparse(matrix._sparse)


def unchecked_product(left: Matrix, right: Matrix) -> Matrix:
    """`left @ right` at once, keeping any zeros, which would take a sync point to find."""
    return of_sparse(products.unchecked(left._merged, right._merged))


def passing_transpose(matrix: Matrix) -> Matrix:
    """`matrix.T`, without caching it on the matrix."""
    own = matrix._sparse.stored()
    return of_sparse(Sparse(own.pattern.new_transpose(), None, own.format, keeps_order=False))


def terms_of(matrix: Matrix) -> list[Term]:
    return matrix._terms


def cache_key(matrix: Matrix) -> CacheKey:
    """A key that lives exactly as long as the matrix."""
    return matrix._cache_key


def is_traced(matrix: Matrix) -> bool:
    """Whether it depends on a loop's state."""
    return any(term.is_traced for term in matrix._terms)


def reformatted(matrix: Matrix, format: str) -> Matrix:
    """The matrix in another format, term by term so that a sum stays lazy."""
    terms = [
        term._replace(sparse=Sparse(own.pattern, own.values, format, own.keeps_order))
        if (own := term.sparse and term.sparse.pruned)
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
