"""Linear solvers, preconditioners and eigensolvers, with SciPy's arguments.

They are written over the public graph, and hold no kernels.

Every preconditioner is an `Operator` in A's dtype, or in float64 for a matrix of integers. It takes
a vector or an `(n, k)` array, and calls no host code, so the solver's loop is still replayed. All
but `schur` have a conjugate transpose, `.H`. If A is negative definite, so is the preconditioner,
which `cg` accepts and `minres` does not.
"""

from typing import TYPE_CHECKING

from ..lazy import on_first_use
from .bicgstab import bicgstab
from .cg import cg
from .expm_multiply import expm_multiply
from .gmres import gmres
from .info import Info
from .lsqr import lsqr
from .minres import minres
from .operators import Operator
from .preconditioners.block_jacobi import block_jacobi
from .preconditioners.chebyshev import chebyshev
from .preconditioners.ilu import ilu
from .preconditioners.jacobi import jacobi
from .preconditioners.multigrid.amg import amg
from .preconditioners.schur import schur

if TYPE_CHECKING:
    from .eigen.eigs import eigs
    from .eigen.eigsh import eigsh
    from .eigen.lobpcg import lobpcg
    from .eigen.svds import svds
else:
    __getattr__ = on_first_use(
        __name__, **{name: f".eigen.{name}" for name in ("eigs", "eigsh", "lobpcg", "svds")}
    )

__all__ = [
    "Info",
    "Operator",
    "amg",
    "bicgstab",
    "block_jacobi",
    "cg",
    "chebyshev",
    "eigs",
    "eigsh",
    "expm_multiply",
    "gmres",
    "ilu",
    "jacobi",
    "lobpcg",
    "lsqr",
    "minres",
    "schur",
    "svds",
]


def __dir__() -> list[str]:
    return __all__
