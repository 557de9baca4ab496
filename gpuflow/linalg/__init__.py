"""Solvers with SciPy's arguments, written over the public graph. They hold no kernels."""

from .bicgstab import bicgstab
from .cg import cg
from .eigen.eigsh import eigsh
from .eigen.lobpcg import lobpcg
from .expm import expm_multiply
from .gmres import gmres
from .info import Info
from .lsqr import lsqr
from .minres import minres
from .operators import Operator
from .preconditioners.block_jacobi import block_jacobi
from .preconditioners.chebyshev import chebyshev
from .preconditioners.jacobi import jacobi
from .preconditioners.multigrid.amg import amg

__all__ = [
    "Info",
    "Operator",
    "amg",
    "bicgstab",
    "block_jacobi",
    "cg",
    "chebyshev",
    "eigsh",
    "expm_multiply",
    "gmres",
    "jacobi",
    "lobpcg",
    "lsqr",
    "minres",
]
