"""Solvers with SciPy's arguments, written over the public graph. They hold no kernels."""

from .amg import amg
from .bicgstab import bicgstab
from .block_jacobi import block_jacobi
from .cg import cg
from .chebyshev import chebyshev
from .eigsh import eigsh
from .expm import expm_multiply
from .gmres import gmres
from .info import Info
from .jacobi import jacobi
from .lobpcg import lobpcg
from .lsqr import lsqr
from .minres import minres
from .operators import Operator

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
