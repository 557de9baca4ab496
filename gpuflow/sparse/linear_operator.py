"""The products that SciPy and CuPy ask of a `LinearOperator`, for our matrices and operators."""

from typing import Any

import numpy as np

from gpuflow_workers.support.arrays import is_cupy

from ..array.array import Array, as_array, as_value
from ..array.hosts import is_lazy
from ..engine.engine import current_backend
from ..trace.tracing import current_trace

EXPM_MULTIPLY = (
    "Give SciPy's expm_multiply scipy.sparse.linalg.aslinearoperator(A), "
    "or use gf.linalg.expm_multiply"
)


def matvec(self: Any, x: Any) -> Any:
    """The product with `x`, computed at once and in the kind of `x`: NumPy, CuPy or Dask.

    For a `gf.Array`, and inside a loop, it is `self @ x`.
    """
    if isinstance(x, Array) or current_trace():
        return self @ x
    operand = as_array(x)
    y = (self @ operand[:, 0])[:, None] if operand.shape[1:] == (1,) else self @ operand
    if not is_cupy(x):
        return y.to_dask() if is_lazy(x) else np.asarray(y)
    backend = current_backend()
    if backend.device == "cuda" and not backend.client:
        return backend.copy_on_device(as_value(y.persist()).data)
    import cupy

    return cupy.asarray(y.compute())


def rmatvec(self: Any, x: Any) -> Any:
    """As `matvec`, with the conjugate transpose."""
    return matvec(self.H, x)


class NoTrace:
    """An absent `trace` whose error has advice, since SciPy's `expm_multiply` asks for it."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError(
            f"gpuflow's {owner.__name__} has no trace; that of a matrix is A.diagonal().sum(). "
            f"{EXPM_MULTIPLY}"
        )


def unwrapped(given: Any) -> Any:
    """The matrix or operator of ours that `aslinearoperator` made this from, or else `given`.

    Called as host code, its products would start a sync point inside another.
    """
    forward, adjoint = (
        getattr(given, f"_CustomLinearOperator__{name}_impl", None)
        for name in ("matvec", "rmatvec")
    )
    if getattr(forward, "__func__", None) is matvec:
        own = forward.__self__  # type: ignore[union-attr]
        return own if adjoint in (None, own.rmatvec) else given
    return given
