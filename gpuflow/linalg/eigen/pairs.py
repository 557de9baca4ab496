"""Turns Lanczos's vectors into eigenpairs, and judges those by their true residuals."""

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from gpuflow_workers.contract.errors import InputError

from ...array.creation import arange
from ...array.loops import loop
from ...array.sync import check, on_host
from ..arguments import unit_scale
from ..info import BREAKDOWN, CONVERGED, MAXITER, NAN, RUNNING, STAGNATION
from ..operators import is_hermitian
from ..trace_cache import traced_once
from .lanczos import lanczos
from .ritz import FINISHED, Rules, best_first
from .search import Eigenproblem, Options, Pairs
from .transforms import Transform, Wanted

_DWARFED = 100
"""A row is small if the root mean square of all rows is this many times larger."""
_MANY_ROWS = 0.1


@traced_once
def hermitian_pairs(transform: Transform, options: Options, *, v0: Any) -> Pairs:
    """Finds the pairs, and restarts from them while their true residuals are large but falling."""
    problem = Eigenproblem(transform, options, v0)
    n, k, which, start = problem.n, problem.k, problem.wanted.which, problem.start
    for F in (transform.A, transform.M):
        if F and F._matrix is not None:
            error = InputError(f"eigsh needs a symmetric or Hermitian matrix, and {F.name} is not")
            start = check(is_hermitian(F, problem.dtype), start, error)
    if problem.columns == n:  # the basis would span the whole space
        unit = (arange(n)[:, None] == arange(n)) + 0 * start[:, None]
        if problem.is_inverse and which == "LM" and not transform.M:
            like, largest = (np.zeros(k), unit[:, :k]), partial(_small_pairs, Wanted(k, which))
            unit = _purified(problem, on_host(largest, problem.apply(unit), unit, like=like)[1])
        values, vectors, residuals = _rayleigh_ritz(problem, unit)
        reason = problem.verdict(values, residuals, problem.typical * n, STAGNATION)
        if unit.shape[1] == n and problem.wanted.mode != "squared":
            reason = _unless_swamped(problem, values, residuals, reason)
        return Pairs(values, vectors, residuals.max(), np.int64(n), 0, reason)

    is_plain = transform.A._matrix is not None and not transform.inverse
    rules = Rules(
        rows=n,
        k=k,
        which=which,
        tol=options.tol,
        eps=problem.eps,
        may_filter=is_plain and which in ("LA", "SA", "LM"),
        is_inverse=problem.is_inverse,
        is_squared=problem.wanted.mode == "squared",
        start_is_random=v0 is None,
    )

    def weigh(x: Any) -> Any:
        if problem.wanted.mode == "buckling":
            return ((transform.A @ x) * (1 / problem.scale)).astype(x.dtype)
        return (transform.mass(x) * (1 / problem.mass)).astype(x.dtype) if transform.M else x

    def attempt(last: Pairs) -> Pairs:
        left, again = problem.maxiter - last.restarts, last.vectors.sum(axis=1)
        basis, search, products, restarts = lanczos(
            problem.apply,
            weigh,
            np.where(last.products > 0, again / unit_scale(again), start),
            problem.columns,
            rules,
            left,
            lambda count: problem.draw(last.products + count),
            lambda search: problem.report(search.values, search.estimate),
        )
        X = basis.V[:, :k]
        if rules.is_inverse and which == "LM":
            X = _purified(problem, X)
        values, vectors, residuals = _rayleigh_ritz(problem, X)
        radius = np.maximum(search.top, -search.bottom) * problem.gain
        reason = np.where(restarts < left, RUNNING, MAXITER)
        reason = np.where(residuals.max() > last.residual / 2, STAGNATION, reason)
        reason = problem.verdict(values, residuals, radius, reason)
        if not rules.is_graded:
            reason = _unless_swamped(problem, values, residuals, reason)
        reason = np.where((search.source == FINISHED) | (reason == NAN), reason, MAXITER)
        counts = last.products + products + k, last.restarts + restarts
        return Pairs(values, vectors, residuals.max(), *counts, reason)

    real = np.finfo(problem.dtype).dtype
    nothing = np.zeros(k, real), np.zeros_like(start, shape=(n, k)), real.type(np.inf)
    first = Pairs(*nothing, np.int64(0), np.int64(0), RUNNING)
    return loop(attempt, first, steps=problem.maxiter, until=lambda pairs: pairs.reason != RUNNING)


def _purified(problem: Eigenproblem, X: Any) -> Any:
    """Applies the transform to each vector once more.

    That removes the parts that a singular mass matrix cannot see, and the rounding under a penalty.
    """

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        j, X = state
        x = problem.apply(X[:, j])
        return j + 1, X.at[:, j].set(x / unit_scale(x))

    return loop(step, (0, X), steps=problem.k)[1]


def _unless_swamped(problem: Eigenproblem, values: Any, residuals: Any, reason: Any) -> Any:
    """Changes "converged" to "breakdown" if huge rows have hidden errors in many small ones.

    A residual that is only rounding beside the huge rows may be gross beside the others. Its value
    is then worthless, unless it is itself large beside the residual.
    """
    precision, sizes = max(problem.options.tol, problem.eps ** (1 / 3)), problem.row_sizes
    gross = np.where(residuals > precision * abs(values) * problem.mass, residuals, 0).max()
    swamped = (sizes > 0) & (sizes * _DWARFED < problem.typical) & (sizes * precision < gross)
    is_swamped = swamped.sum() > _MANY_ROWS * (sizes > 0).sum()
    return np.where((reason == CONVERGED) & is_swamped, BREAKDOWN, reason)


def _rayleigh_ritz(problem: Eigenproblem, X: Any) -> tuple[Any, Any, Any]:
    """The best pairs that X spans, and their true residuals."""
    AX, MX, k = problem.transform.A @ X, problem.transform.mass(X), problem.k
    like = np.zeros(k, np.finfo(X.dtype).dtype), np.zeros((X.shape[1], k), X.dtype)
    solve = partial(_small_pairs, problem.wanted)
    values, mix = on_host(solve, X.conj().T @ AX, X.conj().T @ MX, like=like)
    vectors = X @ mix
    return (
        values,
        vectors,
        problem.residuals(values, vectors, AX @ mix, vectors if MX is X else MX @ mix),
    )


@np.errstate(all="ignore")
def _small_pairs(wanted: Wanted, T: np.ndarray, G: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    T, G = (x.astype(np.result_type(x, float)) for x in (T, G))
    try:
        if wanted.mode == "buckling":
            inverses, mix = scipy.linalg.eigh(G, T)
            values = 1 / inverses
        elif (has_mass := G.diagonal() != 0).all():
            values, mix = scipy.linalg.eigh(T, G)
        else:  # the unknowns with no mass follow the others
            follow = np.eye(len(T), dtype=T.dtype)[:, has_mass]
            follow[~has_mass] = -np.linalg.solve(T[~has_mass][:, ~has_mass], T[~has_mass] @ follow)
            values, mix = scipy.linalg.eigh(*(follow.conj().T @ x @ follow for x in (T, G)))
            mix = follow @ mix
    except ValueError:  # a NaN, or vectors that a NaN has spoilt
        values = np.empty(0)
    if len(values) < wanted.k:
        return np.full(wanted.k, np.nan), np.full((len(T), wanted.k), np.nan)
    best = best_first(wanted.transformed(values), wanted.which)[: wanted.k]
    chosen = best[np.argsort(values[best])] if wanted.rising else best[::-1]
    return values[chosen], mix[:, chosen]
