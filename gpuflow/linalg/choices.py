"""Which methods and preconditioners suit a matrix, best first."""

from typing import Any, NamedTuple

from gpuflow_workers.contract.errors import InputError

from .multigrid_cost import multigrid_cost
from .operators import Operator
from .survey import Survey

# Each step is a method, its preconditioner, and for how many iterations it runs: as many as
# multigrid would cost, as are "fair" before a direct solve, or all that are allowed.
TABLE: dict[str, list[tuple[str, Any, Any]]] = {
    "definite": [
        ("cg", "jacobi", "multigrid"),
        ("cg", "amg", "fair"),
        ("cg", "jacobi", "fair"),
        ("minres", "jacobi", "fair"),
        ("direct", None, "all"),
        ("cg", "jacobi", "all"),
        ("minres", "jacobi", "all"),
        ("gmres", "ilu", "all"),
    ],
    "saddle point": [
        ("gmres", "schur", 500),
        ("gmres", "ilu", "fair"),
        ("direct", None, "all"),
        ("minres", "jacobi", "all"),
        ("gmres", "jacobi", "all"),
    ],
    "indefinite": [
        ("minres", "jacobi", "fair"),
        ("direct", None, "all"),
        ("minres", "jacobi", "all"),
        ("gmres", "ilu", "all"),
    ],
    "general": [
        ("bicgstab", "jacobi", "multigrid"),
        ("bicgstab", "amg", 200),
        ("bicgstab", "jacobi", "fair"),
        ("gmres", "ilu", "fair"),
        ("direct", None, "all"),
        ("bicgstab", "jacobi", "all"),
        ("gmres", "ilu", "all"),
        ("gmres", None, "all"),
    ],
}
_SYMMETRIC = {"cg": (None, "jacobi", "amg"), "minres": (None, "jacobi")}
"""The preconditioners that these methods can take."""
_DECOUPLED = "auto", "jacobi", "amg"
"""Those that leave a boundary's values alone; see `dirichlet`."""
_SMALL_ROWS = 5000
_UNRESTARTED_ROWS = 1024
"""GMRES with no restart cannot stall, and holds a square of this many rows."""


class Choice(NamedTuple):
    method: str
    M: Any = None
    patience: int | None = None
    """The iterations after which the next choice is the better."""
    is_optional: bool = False
    """Whether the others do without it, if it cannot be set up."""
    only_if_quick: bool = False

    @property
    def precond(self) -> str:
        return self.M if isinstance(self.M, str) else "none" if self.M is None else "given"

    def restart(self, rows: int) -> int:
        """A dear preconditioner is worth a long basis."""
        return rows if rows <= _UNRESTARTED_ROWS else 30 if self.M is None else 60

    def __str__(self) -> str:
        return f"{self.method} with preconditioner {self.precond}"


def choices(A: Operator, found: Survey, method: str, M: Any, is_plain: bool) -> list[Choice]:
    """For a square matrix. Whichever of `method` and `M` is not "auto" is kept to.

    A call `is_plain` if nothing in it shows that the user counts on iterations.
    """
    is_free, rows = isinstance(M, str) and M == "auto", A.shape[0]
    if method == "direct" or (method != "auto" and not is_free):
        return [Choice(method, None if method == "direct" else M)]
    if found.is_hermitian is None:
        raise InputError("A depends on a loop's state, so gf.solve needs both method= and M=")
    if found.is_symmetrised and not isinstance(M, str | None):
        found = found._replace(is_hermitian=False)  # what makes A Hermitian need not make M so

    if found.dirichlet and not (M is None or (isinstance(M, str) and M in _DECOUPLED)):
        found = found._replace(is_hermitian=False)

    may_factorize = method == "auto" and A._matrix is not None
    cost = (
        multigrid_cost(A._matrix)
        if is_free and found.has_one_sign and A._matrix is not None
        else None
    )
    plan = [Choice("direct", None, None, True, True)] * (
        may_factorize and is_plain and is_free and rows <= _SMALL_ROWS
    )
    for own, name, how_long in TABLE[_kind(found)]:
        if own == "direct":
            plan += [Choice(own, is_optional=True)] * may_factorize
            continue
        own = own if method == "auto" else method
        if (
            (name == "amg" and not cost)
            or (how_long == "multigrid" and (not cost or found.is_slow_for_jacobi))
            or (is_free and name in ("ilu", "schur") and A._matrix is None)
            or (is_free and name not in _SYMMETRIC.get(own, [name]))
            or (method == "auto" and own == "minres" and not found.is_hermitian)
        ):
            continue
        patience = {
            "multigrid": cost and cost // (1 if own == "cg" else 2),
            "fair": 1000 + int(10 * rows**0.5) if may_factorize else None,
            "all": None,
        }.get(how_long, how_long if is_free else None)
        name = None if name == "jacobi" and not found.has_full_diagonal else name
        is_optional = is_free and name not in (None, "jacobi")
        plan.append(Choice(own, name if is_free else M, patience, is_optional))
    return plan


def _kind(found: Survey) -> str:
    if found.is_saddle:
        return "saddle point"
    if found.is_hermitian:
        return "definite" if found.has_one_sign else "indefinite"
    return "general"
