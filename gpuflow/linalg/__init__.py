"""Solvers with SciPy's arguments, written over the public graph. They hold no kernels."""

from .bicgstab import bicgstab
from .cg import cg
from .eigsh import eigsh
from .gmres import gmres
from .info import Info
from .jacobi import jacobi
from .minres import minres
from .operators import Operator

__all__ = ["Info", "Operator", "bicgstab", "cg", "eigsh", "gmres", "jacobi", "minres"]
