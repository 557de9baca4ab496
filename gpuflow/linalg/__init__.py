"""Solvers with SciPy's arguments, written over the public graph. They hold no kernels."""

from .cg import cg
from .info import Info
from .jacobi import jacobi

__all__ = ["Info", "cg", "jacobi"]
