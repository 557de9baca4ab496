"""Which methods and preconditioners suit a matrix, best first."""

from typing import Any, NamedTuple

from gpuflow_workers.contract.errors import InputError

from .multigrid_cost import multigrid_cost
from .operators import Operator
from .survey import Survey

RESTART = 30
_UNRESTARTED_ROWS = 1024
"""GMRES with no restart cannot stall, and holds a square of this many rows."""
_MULTIGRID_PATIENCE = 200
"""Iterations, on a matrix that is not Hermitian, for which nothing says that it will converge."""


class Choice(NamedTuple):
    method: str
    M: Any
    after: tuple[str, ...] | None = None
    """The endings of the attempt before that it may cure, unless it may cure any."""
    patience: int | None = None
    """The iterations after which the next choice is the better."""
    restart: int = RESTART
    is_optional: bool = False
    """Whether the others do without it, if it does not fit the memory."""

    @property
    def precond(self) -> str:
        return self.M if isinstance(self.M, str) else "none" if self.M is None else "given"

    def follows(self, reason: str, distance: float, rtol: float) -> bool:
        """Multigrid is not worth its set-up once half of the digits are there."""
        is_late = self.is_optional and distance**2 <= rtol
        return (self.after is None or reason in self.after) and not is_late

    def __str__(self) -> str:
        return f"{self.method} with preconditioner {self.precond}"


def choices(A: Operator, found: Survey, method: str, M: Any) -> list[Choice]:
    """For a square matrix. Whichever of `method` and `M` is not "auto" is kept to."""
    first, *others = plan = _without_multigrid(A, found, method, M)
    is_free = isinstance(M, str) and M == "auto" and first.method != "minres"
    if not (is_free and found.has_one_sign and A._matrix is not None):
        return plan
    if (cost := multigrid_cost(A._matrix)) is None:
        return plan
    patience = None if first.method == "cg" else _MULTIGRID_PATIENCE
    multigrid = Choice(first.method, "amg", patience=patience, is_optional=True)
    if found.is_slow_for_jacobi:
        return [multigrid, *plan]
    if first.method == "cg":
        later = (choice._replace(after=("maxiter",)) for choice in (multigrid, first))
        return [first._replace(patience=cost), *later, *others]
    return [first._replace(patience=cost // 2), multigrid, *plan]


def _without_multigrid(A: Operator, found: Survey, method: str, M: Any) -> list[Choice]:
    free = isinstance(M, str) and M == "auto"
    if method != "auto" and not free:
        return [Choice(method, M)]
    if found.is_hermitian is None:
        raise InputError("A depends on a loop's state, so gf.solve needs both method= and M=")

    hermitian, full, one_signed = found.is_hermitian, found.has_full_diagonal, found.has_one_sign
    if found.is_symmetrised and not isinstance(M, str | None):
        hermitian = False  # the scaling that makes A Hermitian need not make the user's M so
    M = ("jacobi" if full else None) if free else M
    if method == "auto" and not hermitian:
        plain = [Choice("bicgstab", None), Choice("gmres", None)] if free and full else []
        rows = A.shape[0]
        last = Choice("gmres", None if free else M, restart=rows)
        plan = [Choice("bicgstab", M), Choice("gmres", M), *plain]
        return [*plan, last] if RESTART < rows <= _UNRESTARTED_ROWS else plan
    if method == "auto" and not one_signed:
        return [Choice("minres", M), *_if_not_definite(M, free)]
    if method not in ("auto", "cg"):
        return [Choice(method, M)]

    plan = [Choice("cg", M)]
    if method == "auto":
        after = ("indefinite", "singular", "maxiter")
        plan += [Choice("minres", M, after), *_if_not_definite(M, free)]
    return plan


def _if_not_definite(M: Any, free: bool) -> list[Choice]:
    """MINRES needs a definite preconditioner, which the user's may not be."""
    return [] if free else [Choice("gmres", M, ("indefinite",))]
