"""What every solver does first and last: take the user's system in, and hand the answer back."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from gpuflow_workers.devices.local import is_cupy
from gpuflow_workers.errors import InputError

from ..graph.array import Array
from ..graph.constructors import csr
from ..graph.hosts import is_lazy
from ..graph.loops import MOST_STEPS
from ..graph.matrix import Matrix, share_splits
from ..graph.sync import check, on_host, persist, sync_in, sync_out
from ..graph.tracing import current_trace
from .info import Info, TracedInfo
from .jacobi import jacobi

Operator = Callable[[Any], Any]
PRECONDITIONERS = {"jacobi": jacobi}


class System:
    """`A x = b`, with the operators as functions and the vectors in one inexact dtype."""

    def __init__(self, A: Any, b: Any, x0: Any, M: Any) -> None:
        A = _as_matrix_or_function(A)
        if isinstance(M, str):
            if M not in PRECONDITIONERS:
                raise InputError(f"M is {M!r}; by name there is: {', '.join(PRECONDITIONERS)}")
            M = PRECONDITIONERS[M](A)
        b = _vector(b, "b")
        x0 = None if x0 is None else _vector(x0, "x0")
        if x0 is not None and x0.shape != b.shape:
            raise InputError(f"x0 has {len(x0)} rows, but b has {len(b)}")
        self.A = _operator(A, "A", len(b))
        M = None if M is None else _as_matrix_or_function(M)
        self.M = (lambda r: r) if M is None else _operator(M, "M", len(b))
        share_splits(*(operator for operator in (A, M) if isinstance(operator, Matrix)))
        b = b if b.dtype.kind in "fc" else b.astype(np.float64)
        dtype = np.result_type(self.A(b).dtype, b.dtype, *([] if x0 is None else [x0.dtype]))
        if self.M(b).dtype.kind == "c":
            dtype = np.result_type(dtype, np.complex64)
        self.b = b.astype(dtype)
        self.x0 = None if x0 is None else x0.astype(dtype)


def _as_matrix_or_function(operator: Any) -> Any:
    acts = callable(operator) or hasattr(operator, "matvec")
    return operator if acts and not is_lazy(operator) else csr(operator)


def _vector(given: Any, name: str) -> Array:
    vector = sync_in(given)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise InputError(f"{name} must be a vector, but has shape {vector.shape}")
    return check(np.isfinite(vector), vector, InputError(f"{name} has a NaN or an infinity"))


def _operator(operator: Any, name: str, n: int) -> Operator:
    if getattr(operator, "shape", (n, n)) != (n, n):
        raise InputError(
            f"{name} has shape {operator.shape}, but b has {n} rows: it must be {n} x {n}"
        )

    def applied(x: Array) -> Array:
        if isinstance(operator, Matrix):
            return operator @ x
        if hasattr(operator, "matvec"):
            dtype = np.result_type(getattr(operator, "dtype", None) or x.dtype, x.dtype)
            return on_host(operator.matvec, x, like=np.zeros_like(x, dtype))
        y = sync_in(operator(x))
        if y.shape != x.shape:
            raise InputError(f"{name} turns shape {x.shape} into {y.shape}")
        return y

    return applied


def require_at_least_zero(**settings: Any) -> None:
    for name, value in settings.items():
        if not isinstance(value, Array) and (value is None or not value >= 0):
            raise InputError(f"{name} must be 0 or more, not {value!r}")


def step_limit(maxiter: Any) -> Any:
    if isinstance(maxiter, Array):
        return maxiter
    if not isinstance(maxiter, Integral) or maxiter < 0:
        raise InputError(f"maxiter must be a whole number of 0 or more, not {maxiter!r}")
    return min(int(maxiter), MOST_STEPS)


def deliver(
    x: Array, reason: Array, iterations: Array, residual: Array, like: Any
) -> tuple[Any, Any]:
    """The result in the kind of `like`, and its info. Inside a loop, both stay traced."""
    if current_trace():
        return x, TracedInfo(reason, iterations, residual)
    if isinstance(like, Array | Matrix) or is_lazy(like):
        persist(x, reason, iterations, residual)
        return x.to_dask() if is_lazy(like) else x, Info(*sync_out(reason, iterations, residual))
    host, *ending = sync_out(x, reason, iterations, residual)
    if is_cupy(like):
        import cupy

        host = cupy.asarray(host)
    return host, Info(*ending)
