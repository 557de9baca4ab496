"""Solvers with SciPy's arguments, written over the public graph. They hold no kernels."""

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
