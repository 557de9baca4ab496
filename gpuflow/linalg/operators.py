"""Whatever acts as a matrix, in the one form that the solvers use."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import issparse

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape

from ..array.array import Array
from ..array.creation import random, zeros
from ..array.hosts import is_lazy
from ..array.sync import on_host, sync_in
from ..lazy import cached_property
from ..lines import user_line
from ..sparse import linear_operator
from ..sparse.constructors import borrowed_csr, csr
from ..sparse.matrix import Matrix
from ..trace.tracing import current_trace, deferred, tracing

Function = Callable[[Any], Any]


class Operator:
    """A linear map, given as a function from `gf.Array` to `gf.Array` that is traced.

    `rmatvec` applies the conjugate transpose. With `blocks`, both take an `(n, k)` array too, and
    otherwise they are called for each column. `dtype` is found by tracing if it is not given.

    >>> difference = gf.linalg.Operator((3, 3), lambda x: x - gf.shift(x, 1))
    >>> (difference @ np.array([1, 4, 9])).compute()
    array([1, 3, 5])
    """

    __array_ufunc__ = None
    _matrix: Matrix | None = None
    """The one that it multiplies by, if it was made from one."""
    _made_of: tuple[Any, ...] | None = None
    """A function and arguments that make its like, so that one trace can serve all of its kind."""

    def __init__(
        self,
        shape: Shape,
        matvec: Function,
        rmatvec: Function | None = None,
        *,
        blocks: bool = False,
        dtype: DTypeLike | None = None,
        name: str = "the operator",
    ) -> None:
        if np.shape(shape) != (2,) or not all(isinstance(n, Integral) and n >= 0 for n in shape):
            raise InputError(f"{name} needs a shape of two whole numbers, not {shape!r}")
        if not callable(matvec):
            raise InputError(f"{name} needs a function as its matvec, not {matvec!r}")
        self.shape = tuple(map(int, shape))
        self.name = name
        self._matvec, self._rmatvec, self._blocks, self._dtype = matvec, rmatvec, blocks, dtype

    def __repr__(self) -> str:
        return f"<gpuflow.linalg.Operator {list(self.shape)}: {self.name}>"

    def __matmul__(self, x: Any) -> Any:
        x = sync_in(x)
        if x.shape[:1] != self.shape[1:] or x.ndim > 2:
            raise InputError(f"{self.name} has shape {self.shape}, and cannot multiply {x.shape}")
        with deferred():
            if x.ndim == 2 and not self._blocks:
                return np.column_stack([self @ x[:, j] for j in range(x.shape[1])])
            y = sync_in(self._matvec(x))
        if y.shape != self.shape[:1] + x.shape[1:]:
            raise InputError(f"{self.name} turns shape {x.shape} into {y.shape}")
        return y

    matvec = matmat = __call__ = linear_operator.matvec
    rmatvec = rmatmat = linear_operator.rmatvec
    trace = linear_operator.NoTrace()

    def __sub__(self, other: Any) -> Any:
        raise TypeError(
            f"{user_line()}: nothing subtracts from {self.name}; write a function, such as "
            f"lambda x: A @ x - B @ x. {linear_operator.EXPM_MULTIPLY}"
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError(
            f"{user_line()}: {self.name} is a function and has no entries for NumPy or SciPy to "
            "read; multiply by it with @"
        )

    @cached_property
    def H(self) -> "Operator":
        """The conjugate transpose."""
        if self._rmatvec is None:
            raise InputError(
                f"the conjugate transpose of {self.name} is needed: "
                "give it as gf.linalg.Operator(shape, matvec, rmatvec)"
            )
        name, shape = f"the conjugate transpose of {self.name}", self.shape[::-1]
        return Operator(
            shape, self._rmatvec, self._matvec, blocks=self._blocks, dtype=self._dtype, name=name
        )

    @property
    def dtype(self) -> np.dtype:
        """If none was given, that of its product with a float64 vector."""
        return product_dtype(self, float) if self._dtype is None else np.dtype(self._dtype)


def product_dtype(A: Operator, dtype: DTypeLike) -> np.dtype:
    """That of its product with a vector of `dtype`."""
    if A._dtype is not None:
        return np.result_type(A._dtype, dtype)
    # A trace of its own takes the operator's checks and taps, so that the probe fires none.
    with tracing():
        return np.result_type((A @ zeros(A.shape[1], dtype)).dtype, dtype)


def as_operator(given: Any, name: str, rows: int | None = None, blocks: bool = False) -> Operator:
    """A plain function is square, with `rows` rows, and is given `blocks` if that is set."""
    require_two_axes(given, name)
    given = linear_operator.unwrapped(given)
    if isinstance(given, Operator):
        return given
    if _is_function(given):
        if hasattr(given, "matvec") and hasattr(given, "shape"):
            return _on_the_host(given, name)
        if rows is None:
            raise InputError(
                f"{name} is a function, so its shape is unknown: "
                "give it as gf.linalg.Operator(shape, matvec)"
            )
        return Operator((rows, rows), given, blocks=blocks, name=name)
    # A dense array of ours may be traced, so it is multiplied where it lies.
    A = given if isinstance(given, Array) else csr(given)

    def adjoint(y: Array) -> Array:
        return (A.H if isinstance(A, Matrix) else A.conj().T) @ y

    operator = Operator(A.shape, A.__matmul__, adjoint, blocks=True, dtype=A.dtype, name=name)
    operator._matrix = A if isinstance(A, Matrix) else None
    operator._made_of = as_operator, A, name
    return operator


def _is_function(given: Any) -> bool:
    """Whether it gives only products, and no entries."""
    is_applied = hasattr(given, "matvec") or callable(given)
    return is_applied and not (isinstance(given, Matrix) or is_lazy(given))


def may_vary(given: Any) -> bool:
    """Whether it is traced code that is not known to be linear."""
    if isinstance(given, Operator):
        return given._made_of is None
    return _is_function(given) and not hasattr(given, "matvec")


def for_one_solve(A: Any, callback: Any) -> Any:
    """A SciPy matrix as a `gf.Matrix`, for a solver that keeps nothing of it. Else A as it is.

    It is copied only if the caller could change it before the solve has ended: in a callback, or
    once a solver inside a loop has been traced.
    """
    if not (issparse(A) and A.ndim == 2):
        return A
    return borrowed_csr(A) if callback is None and not current_trace() else csr(A)


def require_two_axes(given: Any, name: str) -> None:
    if len(shape := getattr(given, "shape", (0, 0))) != 2:
        raise InputError(f"expected 2-D {name}, but it has shape {shape}")


def as_square(given: Any, name: str, rows: int | None = None, blocks: bool = False) -> Operator:
    operator = as_operator(given, name, rows, blocks)
    if rows is not None and operator.shape != (rows, rows):
        raise InputError(
            f"{name} has shape {operator.shape}, but it must be {rows} x {rows} "
            f"for vectors of {rows} values"
        )
    if operator.shape[0] != operator.shape[1]:
        raise InputError(f"{name} has shape {operator.shape}, but it must be square")
    return operator


def matrix_of(given: Any, purpose: str) -> Matrix:
    """The square matrix behind A, for what needs its entries."""
    given = linear_operator.unwrapped(given)
    if isinstance(given, Operator) and given._matrix is not None:
        given = given._matrix
    if _is_function(given):
        raise InputError(f"{purpose} needs the entries of a matrix, and A is a function")
    matrix = csr(given)
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"{purpose} needs a square matrix, but A has shape {matrix.shape}")
    return matrix


def inexact(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def is_hermitian(A: Operator, dtype: DTypeLike = float, least: float = 1e-11) -> Array:
    """Whether `A - A^H` is no larger than rounding makes it, or `least` of A, in Frobenius norm."""
    return probe_symmetry(A, dtype, least)[0]


def probe_symmetry(A: Operator, dtype: DTypeLike = float, least: float = 1e-11) -> tuple[Any, Any]:
    """`is_hermitian`, and roughly A's largest entry.

    Two products with random vectors estimate both, so A need not be transposed or gathered.
    """
    own = inexact(A.dtype)
    real = np.finfo(product_dtype(A, dtype)).dtype
    x, y = (2 * random(A.shape[0], seed, real) - 1 for seed in (1, 2))
    Ax, Ay = A @ x, A @ y
    largest = np.maximum(abs(Ax), abs(Ay)).max() if A.shape[0] else sync_in(real.type(0))
    scale = np.maximum(largest, np.finfo(real).tiny)
    Ax, Ay = Ax / scale, Ay / scale
    tolerance = max(least, 100 * np.finfo(own).eps, 100 * np.finfo(real).eps)
    return ~(abs(np.vdot(y, Ax) - np.vdot(Ay, x)) > tolerance * np.linalg.norm(Ax)), largest


def _on_the_host(foreign: Any, name: str) -> Operator:
    """SciPy's operators are NumPy code, and CuPy's cannot be traced either."""
    own = getattr(foreign, "dtype", None)

    def through(rows: int, of_vector: str, of_block: str) -> Function:
        def apply(x: Array) -> Array:
            dtype = np.result_type(own or x.dtype, x.dtype)
            call = partial(_call_foreign, foreign, of_vector if x.ndim == 1 else of_block)
            call.__name__ = f"{name}.{of_vector}"  # type: ignore[attr-defined]
            return on_host(call, x, like=np.zeros_like(x, dtype, shape=(rows, *x.shape[1:])))

        return apply

    rows, columns = foreign.shape
    return Operator(
        foreign.shape,
        through(rows, "matvec", "matmat"),
        through(columns, "rmatvec", "rmatmat") if hasattr(foreign, "rmatvec") else None,
        blocks=hasattr(foreign, "matmat"),
        dtype=own,
        name=name,
    )


def _call_foreign(foreign: Any, method: str, x: np.ndarray) -> Any:
    if any(kind.__module__.startswith("cupyx.") for kind in type(foreign).__mro__):
        import cupy

        x = cupy.asarray(x)
    return getattr(foreign, method)(x)
