"""The last level's dense inverse. Each worker computes all of it, and keeps its own rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.arrays import is_cupy

from ....array.creation import zeros
from ....kernels.kernel import kernel
from ....row_wise import launch, map_ids
from ....sparse.matrix import Matrix
from ...trace_cache import traced_for_any_size
from .grids import Kind


class Dense(NamedTuple):
    """A dense matrix as a linear map of the cycle."""

    entries: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries.shape

    def __matmul__(self, residual: Any) -> Any:
        return self.entries @ residual

    @property
    def H(self) -> "Dense":
        return Dense(self.entries.conj().T)


@traced_for_any_size
def inverse(A: Matrix, kind: Kind, scale: Any, weights: Any) -> tuple[Any, Any]:
    """Returns a pseudo-inverse, and an estimate of the finest level's condition number.

    It acts as Jacobi's method on the null space, so that it is definite.
    """
    # A scale that has overflowed gives NaN, and so an error.
    units = np.where(scale > 0, np.sqrt(scale) / scale, 0)
    sign = np.where(np.sign(weights.real).sum() < 0, -1.0, 1.0)
    out = zeros(A.shape, np.result_type(A.dtype, np.float64))
    scaled, identity = launch(_scaled_row, A, units, sign, out=(out, out))
    inverted, norms = map_ids(partial(_rows_of_inverse, kind), scaled, identity, like=(out, units))
    if kind.is_hermitian:
        inverted = (inverted + inverted.conj().T) / 2
    condition = norms.max() if len(norms) else norms.sum()
    return (sign * (inverted * (units[:, None] * units))).astype(kind.dtype), condition


@kernel(checked=False)
def _scaled_row(i: int, A: Any, units: Any, sign: Any, out: Any, identity: Any) -> None:
    for j, a in A.row(i):
        out[i, j] = sign * units[i] * a * units[j]
    if units[i] == 0:
        out[i, i] += 1
    identity[i, i] = 1


def _rows_of_inverse(kind: Kind, ids: Any, matrix: Any, identity: Any) -> Any:
    """Returns the rows with these `ids`, and for each the norm of the whole inverse."""
    inverted, norm = _inverse_and_norm(matrix, identity, kind.is_hermitian)
    if not norm * kind.rounding < 1:
        if not np.isfinite(matrix).all():
            raise InputError("AMG's coarse levels overflow; scale the matrix down")
        if kind.is_hermitian:
            values, right = np.linalg.eigh(matrix)
            left = right
        else:
            left, values, adjoint = np.linalg.svd(matrix)
            right = adjoint.conj().T
        inverted = (right / np.where(abs(values) > kind.rounding, values, 1)) @ left.conj().T
        norm = np.inf
    first = int(ids[0])
    return inverted[first : first + len(ids)], np.full(len(ids), norm)


def _inverse_and_norm(matrix: Any, identity: Any, is_hermitian: bool) -> tuple[Any, float]:
    """The norm is not finite if the factorization fails."""
    if not is_cupy(matrix):
        try:
            inverted = np.linalg.solve(matrix, identity)
        except np.linalg.LinAlgError:
            return None, np.inf
        with np.errstate(over="ignore"):
            return inverted, float(np.linalg.norm(inverted))
    # Unlike their namesakes in `cupy.linalg`, these compile no kernels.
    import cupy
    from cupy.cublas import nrm2
    from cupyx.lapack import gesv

    # cuSOLVER works by columns, and the result should lie by rows, so it inverts the transpose.
    factors, sides = cupy.empty(matrix.shape, matrix.dtype, "F"), cupy.asfortranarray(identity)
    cupy.copyto(factors, matrix)
    if not is_hermitian:
        gesv(factors.T, sides)
    elif _solve_by_cholesky(factors, sides):
        sides = sides.conj()
    else:
        return None, np.inf
    return sides.T, float(nrm2(sides.T.ravel()))


def _solve_by_cholesky(matrix: Any, sides: Any) -> bool:
    """Overwrites `sides` with the solutions, and returns whether it could. Both lie by columns.

    It takes under half of LU's time. `cupyx.lapack.posv` would compile a kernel for its copies.
    """
    import cupy
    from cupy.cuda import cublas, cusolver

    n, prefix = len(matrix), "z" if matrix.dtype.kind == "c" else "d"
    buffer_size, factorize, solve = (
        getattr(cusolver, prefix + name) for name in ("potrf_bufferSize", "potrf", "potrs")
    )
    head = cupy.cuda.device.get_cusolver_handle(), cublas.CUBLAS_FILL_MODE_LOWER, n
    work = cupy.empty(buffer_size(*head, matrix.data.ptr, n), matrix.dtype)
    verdicts = cupy.empty(2, np.int32)
    factorize(*head, matrix.data.ptr, n, work.data.ptr, len(work), verdicts.data.ptr)
    solve(*head, n, matrix.data.ptr, n, sides.data.ptr, n, verdicts[1:].data.ptr)
    return not verdicts.get().any()
