"""Checks the arguments of preconditioners that are built from a matrix's entries."""

from typing import Any

from gpuflow_workers.contract.errors import InputError

from ...sparse.matrix import Matrix, is_traced
from ..arguments import whole
from ..operators import matrix_of


def constant_matrix(A: Any, purpose: str) -> Matrix:
    """The square matrix behind A, for a set-up that runs now."""
    matrix = matrix_of(A, purpose)
    if is_traced(matrix):
        raise InputError(
            f"{purpose} is set up once, and A depends on a loop's state: "
            'build M before the loop from a matrix like A, or use M="jacobi"'
        )
    return matrix


def require_whole(least: int, **named: Any) -> None:
    for name, value in named.items():
        whole(value, name, least)
