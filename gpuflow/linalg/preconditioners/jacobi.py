"""The Jacobi preconditioner."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...array.creation import arange
from ...array.sync import check, known, sync_in
from ...sparse.matrix import Matrix
from ...trace.tracing import current_trace
from ..operators import Operator, matrix_of


def jacobi(A: Any, *, absolute: bool = False) -> Operator:
    """Division by A's diagonal, for a solver's `M`. `M="jacobi"` builds it anew for each solve.

    With `absolute` it divides by the magnitudes, and so is positive definite, as MINRES needs. A
    zero on the diagonal raises `gf.InputError`.

    >>> (gf.linalg.jacobi(gf.gallery.poisson2d(2)) @ np.ones(4)).compute()
    array([0.25, 0.25, 0.25, 0.25])
    """
    return of_diagonal(nonzero_diagonal(A), absolute)


def of_diagonal(diagonal: Any, absolute: bool) -> Operator:
    """The Jacobi preconditioner for a diagonal that is known to have no zero."""
    return _Jacobi(1 / (abs(diagonal) if absolute else diagonal))


class _Jacobi(Operator):
    def __init__(self, inverse: Any) -> None:
        super().__init__(
            inverse.shape * 2,
            lambda r: scaled_rows(inverse, r),
            lambda r: scaled_rows(inverse.conj(), r),
            blocks=True,
            dtype=inverse.dtype,
            name="jacobi",
        )
        self._made_of = _Jacobi, inverse


def built_early(M: Any, A: Any, absolute: bool = False) -> Any:
    """Builds `M="jacobi"` before the solver is traced, so that the trace can be reused."""
    is_square = isinstance(A, Matrix) and A.shape[0] == A.shape[1]
    is_named = isinstance(M, str) and M == "jacobi"
    return jacobi(A, absolute=absolute) if is_square and is_named else M


def scaled_rows(scales: Any, x: Any) -> Any:
    return (scales[:, None] if x.ndim == 2 else scales) * x


def zero_diagonal(purpose: str, row: int | None = None) -> InputError:
    where = "some row" if row is None else f"row {row} (from 0)"
    return InputError(f"{purpose} divides by the diagonal, which is zero in {where}")


def nonzero_diagonal(A: Any, purpose: str = "Jacobi") -> Any:
    diagonal = matrix_of(A, purpose).diagonal()
    if not (isinstance(A, Matrix | Operator) or current_trace()):
        diagonal.persist()
    n = len(diagonal)
    first_zero: Any = np.where(diagonal == 0, arange(n), n).min() if n else sync_in(n)
    facts = known(first_zero, diagonal.imag.any())
    if facts is None:
        return check(first_zero == n, diagonal, zero_diagonal(purpose))
    if facts[0] < n:
        raise zero_diagonal(purpose, facts[0])
    # A Hermitian matrix has a real diagonal, which is half the bytes to read.
    return diagonal if facts[1] else diagonal.real
