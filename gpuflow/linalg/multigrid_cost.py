"""Whether multigrid repays its set-up within one solve."""

from typing import Any

import numpy as np

from ..array.creation import zeros
from ..engine.engine import current_engine
from ..kernels.kernel import kernel
from ..row_wise import launch
from ..sparse.matrix import Matrix
from .preconditioners.multigrid.structure import lacks_dominance

_LEAST_ROWS = 10_000
_ITERATIONS = 500
"""About as many with Jacobi as a solve with multigrid takes on a large matrix, set-up included."""
_FIXED_SECONDS = {"cuda": 0.03, "cpu": 0.1}
"""What Python takes to drive a set-up. Without a compiler, its kernels are Python too."""
_ITERATION_SECONDS = {"cuda": (6e-6, 6e-12), "cpu": (1e-5, 6e-10)}
"""With Jacobi: at the least, and for each entry that a worker has."""
_A_STEP_ACROSS = 10
"""Jacobi's iterations for each step across a mesh. They are 3 for Poisson's, and 40 with jumps."""
_A_ROOT_OF_THE_CONDITION = 13
_MOST_ROW_SUM = 5
"""Of magnitudes, against the diagonal, for multigrid to suit a matrix that is not Hermitian."""


def multigrid_cost(A: Matrix) -> int | None:
    """In iterations with Jacobi, unless it is not worth a thought."""
    engine = current_engine()
    if A.shape[0] < _LEAST_ROWS or engine.device not in _FIXED_SECONDS:
        return None
    least, an_entry = _ITERATION_SECONDS[engine.device]
    iteration = least + an_entry * A.nnz / engine.workers
    return _ITERATIONS + int(_FIXED_SECONDS[engine.device] / iteration)


def is_slow_for_jacobi(A: Matrix, is_hermitian: Any, iterations: Any) -> Any:
    """Whether it is likely to take more than so many. It is lazy.

    That needs a mesh that takes many steps to cross, as its bandwidth shows, and rows that nearly
    sum to zero. A mesh that is numbered at random passes for a small one. Convection with no
    dominant diagonal is slow on any mesh.
    """
    rows, most_excess = A.shape[0], (_A_ROOT_OF_THE_CONDITION / iterations) ** 2
    out = zeros(rows, np.float32), zeros(rows, bool)
    reach, cancels = launch(_reach_and_sum, A, most_excess, is_hermitian, out=out)
    is_wide = _A_STEP_ACROSS * rows > iterations * reach.mean()
    return (is_wide | (~is_hermitian & lacks_dominance(A))) & (2 * cancels.sum() > rows)


@kernel(checked=False)
def _reach_and_sum(
    i: int, A: Any, most_excess: float, is_hermitian: bool, reach: Any, cancels: Any
) -> None:
    furthest, total, magnitudes, diagonal = 0, 0j, 0.0, 0.0
    for j, a in A.row(i):
        furthest, size = max(furthest, abs(j - i)), float(abs(a))
        total, magnitudes = total + complex(a), magnitudes + size
        if j == i:
            diagonal = size
    reach[i] = furthest
    is_dominant = is_hermitian or magnitudes <= _MOST_ROW_SUM * diagonal
    cancels[i] = is_dominant and abs(total.real) + abs(total.imag) < most_excess * diagonal
