"""The last level's dense inverse, which the first worker computes."""

from functools import partial
from typing import Any

import numpy as np

from gpuflow_workers.contract.csr import assembled
from gpuflow_workers.contract.errors import InputError

from ....array.sync import on_host
from ....engine.engine import current_engine
from ....sparse.constructors import adopt
from ....sparse.matrix import Matrix
from .grids import Grid, Kind

_FEW_ROWS = 64


def inverse(grid: Grid, kind: Kind) -> tuple[Any, Any]:
    """Its entries, row after row; and about the condition number of the finest level."""
    A, rows = grid.A, grid.A.shape[0]
    like = np.empty(rows * rows, kind.dtype), np.float64(0)
    return on_host(
        partial(_inverse, kind, current_engine().device), A.data, *A.coords, grid.scale, like=like
    )


def full_pattern(rows: int) -> Matrix:
    ids = np.arange(rows + 1, dtype=np.int32)
    columns, starts = np.tile(ids[:-1], rows), rows * ids
    return adopt(assembled(np.ones(rows * rows, bool), columns, starts, rows))


def _inverse(
    kind: Kind,
    device: str,
    data: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    scale: np.ndarray,
) -> tuple[np.ndarray, float]:
    """A pseudo-inverse, but for acting as Jacobi on the null space, so that it is definite."""
    if not np.isfinite(data).all():
        raise InputError("AMG's coarse levels overflow; scale the matrix down")
    units = 1 / np.sqrt(np.where(scale > 0, scale, np.inf))
    scaled = np.zeros((len(scale),) * 2, np.result_type(data, np.float64))
    scaled[rows, columns] = units[rows] * data * units[columns]
    sign = -1 if scaled.trace().real < 0 else 1
    scaled[scale == 0, scale == 0] = sign
    (inverted, norm), of_columns = _if_regular(scaled, device), units
    if not norm * kind.rounding < 1:
        if kind.is_hermitian:
            values, right = np.linalg.eigh(scaled)
            left = right
        else:
            left, values, adjoint = np.linalg.svd(scaled)
            right = adjoint.conj().T
        values[abs(values) <= kind.rounding] = sign if kind.is_hermitian else 1
        inverted = (right / values) @ left.conj().T
    elif kind.is_hermitian:
        inverted, of_columns = inverted + inverted.conj().T, units / 2
    inverted *= units[:, None]
    inverted *= of_columns
    return inverted.astype(kind.dtype, copy=False).ravel(), norm


def _if_regular(matrix: np.ndarray, device: str) -> tuple[Any, float]:
    """The inverse and its norm, which is infinite if there is none."""
    is_worth_a_gpu = device == "cuda" and len(matrix) > _FEW_ROWS
    try:
        inverted = _on_the_gpu(matrix) if is_worth_a_gpu else np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return None, np.inf
    return inverted, abs(inverted).sum(axis=1).max(initial=0)


def _on_the_gpu(matrix: np.ndarray) -> np.ndarray:
    """The host would take longer than the GPU does to coarsen a level."""
    import cupy
    from cupyx.lapack import gesv  # unlike `inv`, it has no kernels to compile

    inverted = cupy.asarray(np.eye(len(matrix), dtype=matrix.dtype))
    gesv(cupy.asarray(matrix).T, inverted.T)
    return inverted.get()
