"""Solvers with SciPy's arguments, written over the public graph. They hold no kernels."""

from .bicgstab import bicgstab
from .cg import cg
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
    "bicgstab",
    "cg",
    "expm_multiply",
    "gmres",
    "jacobi",
    "lobpcg",
    "lsqr",
    "minres",
]
