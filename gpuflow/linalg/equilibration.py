"""Finds factors for the rows and columns of a square matrix that undo its units.

Sinkhorn's iteration alone makes all sums of magnitudes about 1, but where it stops depends on where
it began. Curtis and Reid's scaling (J. Inst. Maths Applics 10, 1972) is the same in any units, and
restores a symmetry that the units have hidden. So it goes first where it is safe.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..array.creation import zeros
from ..array.loops import loop
from ..array.sync import persist
from ..sparse.matrix import Matrix, diags
from ..trace.tracing import deferred
from .cg import conjugate_gradients
from .magnitudes import inverse, spread
from .system import norm

Factors = tuple[Any, Any]
"""The rows' factors and the columns'."""

_BALANCED = 1.25
"""Sinkhorn's iteration ends once every sum is within this factor of 1."""
_MOST_SWEEPS = 500
_MOST_ITERATIONS = 10_000
_MOST_DRIFT = 1e4
_NOISE = 1e-10
"""In a balanced matrix, a smaller entry may be a zero that was computed with rounding."""


def equilibrations(A: Matrix) -> Iterator[Factors]:
    """Yields scalings of A, each more thorough and more costly than the last."""
    magnitudes = A.with_values(abs(A.data.astype(np.result_type(A.dtype, float))))
    ones = zeros(A.shape[0]) + 1
    best = nearby = _sinkhorn(magnitudes, (ones, ones))
    # Entries that are only rounding would pull the fit off symmetry, so the second leaves them out.
    for floor in (0, _NOISE):
        rows, columns = best
        start = diags(rows) @ magnitudes @ diags(columns)
        more_rows, more_columns = _curtis_reid(start, floor)
        fitted = _sinkhorn(magnitudes, (rows * more_rows, columns * more_columns))
        # Convection looks like units that grow from cell to cell, and undoing it would overflow.
        if _range(fitted) <= _MOST_DRIFT * _range(nearby):
            best = fitted
        yield best


def _range(factors: Factors) -> float:
    rows, columns = factors
    with deferred():
        is_usable = (np.isfinite(rows * columns) & (rows > 0) & (columns > 0)).all()
        return float(np.where(is_usable, spread(rows) * spread(columns), np.nan))


def _sinkhorn(magnitudes: Matrix, start: Factors) -> Factors:
    """Balances the rows' and columns' sums. Both move at once by half, which keeps symmetry."""
    transposed = magnitudes.T

    def step(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        rows, columns, _ = state
        moves = inverse(rows * (magnitudes @ columns)), inverse(columns * (transposed @ rows))
        farthest = np.maximum(*(abs(np.log(move)).max() for move in moves))
        return rows * np.sqrt(moves[0]), columns * np.sqrt(moves[1]), farthest

    def is_balanced(state: tuple[Any, Any, Any]) -> Any:
        return ~(state[2] > np.log(_BALANCED))

    first = *start, np.float64(np.inf)
    rows, columns, _ = loop(step, first, steps=_MOST_SWEEPS, until=is_balanced)
    persist(rows, columns)
    return rows, columns


def _curtis_reid(magnitudes: Matrix, floor: float) -> Factors:
    """The factors that minimise the squares of the logarithms of the entries above `floor`."""
    is_kept = magnitudes.data > floor
    pattern = magnitudes.with_values(is_kept.astype(float))
    logarithms = magnitudes.with_values(np.log(np.where(is_kept, magnitudes.data, 1)))
    transposed, of_rows, of_columns = pattern.T, logarithms.sum(1), logarithms.sum(0)
    with deferred():
        ones = zeros(pattern.shape[0]) + 1
        per_row, counts = inverse(pattern @ ones), transposed @ ones

        # These are the normal equations for the columns' logarithms, with the rows' eliminated.
        def normal(x: Any) -> Any:
            return counts * x - transposed @ (per_row * (pattern @ x))

        b = transposed @ (per_row * of_rows) - of_columns
        rounding = 1e-14 * (norm(counts) + norm(of_columns))
        columns = conjugate_gradients(
            normal, b, lambda r: inverse(counts) * r, rounding, _MOST_ITERATIONS
        )
        return np.exp(-per_row * (of_rows + pattern @ columns)), np.exp(columns)
