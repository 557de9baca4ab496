"""`gf.solve` by least squares, in any units of a tall matrix's columns or a wide one's rows."""

from typing import Any, NamedTuple

import numpy as np

from ..array.array import Array
from ..array.creation import random, zeros
from ..array.sync import known, persist
from ..sparse.derived import derived
from ..sparse.matrix import is_traced
from ..trace.tracing import current_trace, deferred, outside_loops
from .arguments import with_info
from .info import CONVERGED
from .least_squares import LeastSquares
from .lsqr import FITTED, FITTED_TO_ROUNDING, SOLVED_TO_ROUNDING, Solver
from .magnitudes import PROBES, inverse, length, row_sizes, scaled, spread, times, unless_even
from .operators import Operator, as_operator, inexact
from .refinement import InUsersUnits
from .system import ratio
from .trace_cache import traced_once
from .watcher import Watcher

_MOST_TERMS = 30
"""LSQR allows a residual of `rtol |A| |x|`, but `|A| |x|` counts as at most this many `|b|`."""
_ADVICE = {
    "maxiter": "raise maxiter",
    "stagnation": "the problem is too ill-conditioned for this tolerance; loosen rtol, use "
    "float64, remove columns that depend on others, or use gf.linalg.lsqr with damp",
}


class _Unevenness(NamedTuple):
    """Ratios among the sizes of a matrix's rows. Each is 1 if it is too small to matter."""

    spread: Any
    dominance: Any
    """The largest size divided by the geometric mean."""


class _Scaling(NamedTuple):
    rows: Any
    columns: Any
    of_rows: _Unevenness
    of_columns: _Unevenness
    """This and `of_rows` are the unevenness that is left after scaling."""


class _Scalings(NamedTuple):
    none: _Scaling
    full: _Scaling
    level: _Scaling
    """Like `full`, but it keeps the user's weights where those decide the answer.

    They do among the dependent columns of a tall matrix, or rows of a wide one, where they choose
    the solution of least norm, or the best fit.
    """


def fitted(
    A: Operator, b: Any, x0: Any, limit: int, rtol: Any, watcher: Watcher
) -> tuple[Any, Any]:
    """The least-squares solution that is nearest to `x0`, and its info."""
    none, full, level = _scalings_of(A)
    spent: Any = 0
    # Any scaling of the rows leaves the solutions as they are, if there are some.
    if full.rows is not None and full is not level and not current_trace():
        with deferred():
            is_fit, *ending = _solved(A, b, x0, limit, rtol, watcher, none, full)
        x, info = with_info("lsqr", *ending, like=b, advice=_ADVICE)
        if not is_fit:
            return x, info
        spent = info.iterations
    with deferred():
        _, x, reason, steps, residual = _solved(A, b, x0, limit - spent, rtol, watcher, none, level)
    return with_info("lsqr", x, reason, spent + steps, residual, like=b, advice=_ADVICE)


def _solved(
    A: Operator,
    b: Any,
    x0: Any,
    limit: int,
    rtol: Any,
    watcher: Watcher,
    none: _Scaling,
    scaling: _Scaling,
) -> tuple[Any, ...]:
    """Runs LSQR under a scaling. Returns whether x only fits and does not solve, x, and its ending.

    Unevenness that is left would hide the small rows or columns, so it tightens the tolerances.
    """
    rows, columns, of_rows, of_columns = scaling
    is_square, is_scaled = A.shape[0] == A.shape[1], scaling is not none
    uneven_rows = of_rows.dominance if A.shape[0] > A.shape[1] else of_rows.spread
    if columns is not None:  # a penalty on single unknowns now shows only in b
        penalty = np.minimum(none.of_rows.dominance, _unevenness(abs(b)).dominance)
        uneven_rows = np.maximum(uneven_rows, penalty)
    btol = rtol / uneven_rows
    atol = 0 if is_square else btol / of_columns.spread  # a square system is held to its residual

    y0 = x0 if x0 is None or columns is None else times(inverse(columns), x0)
    problem = LeastSquares(scaled(A, rows, columns), times(rows, b), 0, y0)
    seen = InUsersUnits(watcher, A, b, 0, columns) if is_scaled else watcher
    solver = Solver(problem, (atol, btol, 0), limit, False, seen, 1 if is_scaled else _MOST_TERMS)
    end = solver.solved()
    (y, _), (istop, steps, *_, reason, residual) = solver.ending(end)

    # Rounding may keep the lowered tolerances out of reach. Then the user's own must hold.
    fit, few_digits = end.fit, np.sqrt(rtol)
    terms = solver.bnorm if is_square else solver.bnorm + end.anorm * fit.xnorm
    solves = (fit.r2norm <= rtol * terms) & (residual <= few_digits)
    fits = (istop == FITTED_TO_ROUNDING) & (fit.arnorm <= rtol * end.anorm * fit.r2norm)
    fits &= (not is_square) & (of_columns.spread * problem.eps <= few_digits)
    is_rounding = (istop == SOLVED_TO_ROUNDING) | (istop == FITTED_TO_ROUNDING)
    if A.shape[0] <= A.shape[1]:
        is_rounding &= uneven_rows * problem.eps <= few_digits
    reason = np.where(is_rounding & (solves | fits), CONVERGED, reason)

    x = times(columns, y)
    if rows is not None:
        residual = ratio(length(b - A @ x), length(b))
    return (istop == FITTED) | (fits & ~solves), x, reason, steps, residual


def _scalings_of(A: Operator) -> _Scalings:
    if A._matrix is None or is_traced(A._matrix):
        return _found(A)
    return derived(A._matrix, "scalings", lambda: _found(A))


def _found(A: Operator) -> _Scalings:
    none, is_wide = _measured(A, None, None), A.shape[0] < A.shape[1]
    ratio = (none.of_rows if is_wide else none.of_columns).spread
    if isinstance(ratio, Array) or ratio == 1:  # a traced matrix is not scaled
        return _Scalings(none, none, none)

    def by(sizes: Any) -> _Scaling:
        persist(factors := inverse(sizes))
        return _measured(A, factors, None) if is_wide else _measured(A, None, factors)

    with outside_loops():
        tall, adjoint = (A.H, A) if is_wide else (A, A.H)
        sizes = row_sizes(adjoint, None, 8 * PROBES)
        full = by(sizes)
        dependent = _dependent_columns(scaled(tall, None, inverse(sizes))) & (sizes > 0)
        if not dependent.any():
            return _Scalings(none, full, full)
        return _Scalings(none, full, by(np.where(dependent, (sizes * dependent).max(), sizes)))


def _dependent_columns(A: Operator) -> Any:
    """A mask of the columns that the null space involves.

    LSQR with a zero b leaves just the null-space part of its start.
    """
    rows, columns = A.shape
    eps = float(np.finfo(inexact(A.dtype)).eps)
    with deferred():
        problem = LeastSquares(A, zeros(rows), 0, 1 + random(columns, 1))
        limit = max(1000, 10 * columns)
        solver = Solver(problem, (eps, eps, 0), limit, False, Watcher(None, None))
        return abs(solver.solved().fit.x * problem.unit) > eps**0.4


def _measured(A: Operator, rows: Any, columns: Any) -> _Scaling:
    A = scaled(A, rows, columns)
    sides = (A, A.H) if A._matrix is None else (A._matrix, A._matrix.H)
    ratios = [ratio for side in sides for ratio in _of_rows(side)]
    ratios = known(*ratios) or ratios
    return _Scaling(rows, columns, _Unevenness(*ratios[:2]), _Unevenness(*ratios[2:]))


@traced_once
def _of_rows(A: Any) -> _Unevenness:
    return _unevenness(row_sizes(as_operator(A, "A")))


def _unevenness(sizes: Any) -> _Unevenness:
    largest = sizes.max() if len(sizes) else 0
    logarithms = np.log(np.where(sizes > 0, largest / sizes.astype(float), 1))
    dominance = np.exp(ratio(logarithms.sum(), (sizes > 0).sum()))
    return _Unevenness(unless_even(spread(sizes), len(sizes)), unless_even(dominance, 1))
