"""LOBPCG (Knyazev, "Toward the optimal preconditioned eigensolver: locally optimal block
preconditioned conjugate gradient method", SIAM J. Sci. Comput. 23, 2001)."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError, NotConverged

from ...array.array import Array
from ...array.gauges import gauge
from ...array.loops import loop
from ...array.ports import tap
from ...array.sync import check
from ...engine.engine import current_backend
from ...trace.tracing import current_trace, deferred
from ..arguments import (
    SWEEPS,
    delivered,
    refuse,
    require_at_least_zero,
    require_callable,
    setting,
    step_limit,
)
from ..info import MAXITER, NAN, STAGNATION, Info
from .pencil import Columns, Pencil, lengths

_PROGRESS = 0.9
_PATIENCE = 10
"""The search has stagnated after this many restarts in a row with too little progress."""
_DRIFT = 4
"""The carried `A X` is wrong by about this many roundings of the `A X` that it started from."""
_ROUNDING = 100
"""Residuals that stop falling within this many roundings of `|A|` are as small as they will be."""
_RTOL = 1e-8
_PROBES = 2
_LEAST_LIMIT = 1000


def lobpcg(
    A: Any,
    X: Any,
    B: Any = None,
    M: Any = None,
    Y: Any = None,
    tol: Any = None,
    maxiter: Any = None,
    largest: bool = True,
    verbosityLevel: int = 0,
    retLambdaHistory: bool = False,
    retResidualNormsHistory: bool = False,
    restartControl: Any = 20,
    *,
    callback: Callable[[Any, Any], Any] | None = None,
) -> tuple[Any, ...]:
    """The k largest or smallest eigenpairs of `A x = lambda B x`, from an `(n, k)` guess X.

    Returns `(values, vectors)` as arrays of X's kind, the most extreme first, and then the
    histories asked for, as SciPy's `lobpcg` does. A is Hermitian, B is positive definite, and M
    approximates A's inverse and may be a name. The vectors are orthonormal, and orthogonal to Y's
    columns, in B's inner product. Repeated values are found if the guess has a share of each, as a
    random one does.

    An iteration is one product of a block with each of A, B and M, and one call of the host for an
    eigenproblem of size 3k.

    Converged means `|A x - lambda B x| <= tol` for each pair, recomputed. By default each pair's
    `tol` is `1e-8 |lambda B x|`, or the level of rounding if that is greater, and `maxiter` is 10 n
    and at least 1,000. A search that ends short of that raises `gf.NotConverged`.

    As in SciPy, a `tol` that you give is absolute, and a `maxiter` allows one iteration more than
    it says. With either, a search that ends short gives a `UserWarning`, and returns the iterate
    whose residuals were smallest. Inside a loop the warning comes when the loop runs.

    Differences from SciPy:

    - SciPy's defaults are a `tol` of `n sqrt(eps)`, which a random start can meet, and 20
      iterations.
    - Functions are traced, and get `gf.Array` blocks of k columns. Wrap NumPy code in a
      `LinearOperator`.
    - If the recomputed residuals miss `tol`, the search goes on. If rounding stops its progress, it
      ends before `maxiter`. Converged columns stay in the search, and dependent directions are
      dropped.
    - With constraints, the residual leaves out its part along `B Y`, so Y need not hold exact
      eigenvectors.
    - A problem with n < 5k is solved densely with no warning, and may have constraints and
      histories.
    - `callback(values, vectors)` is called after each iteration. `verbosityLevel` is refused, and
      so are the histories inside a loop.
    - An integer X becomes float64. A Y of one dimension, or a B that is found not to be definite,
      raises `gf.InputError`.

    >>> A, X = np.diag(np.arange(1.0, 13)), np.ones((12, 1))
    >>> values, vectors = gf.linalg.lobpcg(A, X)
    >>> values.round(6)
    array([12.])
    """
    if verbosityLevel:
        raise refuse("verbosityLevel", "pass callback, or ask for the histories")
    wanted = [bool(retLambdaHistory), bool(retResidualNormsHistory)]
    if any(wanted) and current_trace():
        raise refuse("retLambdaHistory or retResidualNormsHistory in a loop", "pass callback")
    if tol is not None and not isinstance(tol, Array) and (np.ndim(tol) or not _is_real(tol)):
        raise InputError(f"tol must be a real number, not {tol!r}")
    require_at_least_zero(restartControl=restartControl)
    require_callable(callback)
    history: list[Any] = []
    must_converge = tol is None and maxiter is None
    with deferred():
        pencil = Pencil(A, X, B, M, Y, largest)
        maxiter = max(_LEAST_LIMIT, SWEEPS * pencil.n) if maxiter is None else maxiter
        settings = _Settings(
            tol=setting(0 if tol is None else tol, float),
            limit=step_limit(maxiter) + 1,
            most_growth=np.exp2(setting(restartControl, float)),
            callback=callback,
            record=history.append if any(wanted) else None,
        )
        end = _solved(pencil, settings)
        best = end.best
        results = [best.values, best.X]
        facts = [best.residuals, best.tolerances, end.iterations, best.number, best.values]
        del pencil, settings, end, best
    results, (residuals, tolerances, iterations, number, values) = delivered(
        "lobpcg", results, facts, like=X
    )
    missed, advice = ~(residuals <= tolerances).all(), _advice(has_M=M is not None)
    if current_trace() and must_converge:
        results = check(~missed, results, NotConverged(f"lobpcg has not converged: {advice}"))
    elif current_trace():
        tap(partial(_warn, advice), residuals, tolerances, iterations, when=missed)
    else:
        current_backend().conclude("not converged" if missed else "converged", not missed)
        if missed and must_converge:
            reason = MAXITER if iterations > maxiter else STAGNATION
            reason = reason if np.isfinite(residuals).all() else NAN
            info = Info(int(reason), iterations, residuals.max())
            info.advice = advice
            raise NotConverged(f"lobpcg: {info.summary}", tuple(results), info)
        if missed:
            _warn(advice, residuals, tolerances, iterations)
    if not any(wanted):
        return tuple(results)
    last = values, residuals
    rows = [*[*history, last][: number + 1], last]
    histories = ([np.squeeze(row[i]).astype(values.dtype) for row in rows] for i in range(2))
    return *results, *(each for each, asked in zip(histories, wanted, strict=True) if asked)


def _is_real(number: Any) -> bool:
    return np.asarray(number).dtype.kind in "iuf" and not np.isnan(number)


def _advice(has_M: bool) -> str:
    preconditioner = "try another preconditioner" if has_M else "give a preconditioner M"
    return f"raise maxiter or tol, {preconditioner}, or check that A is Hermitian and finite"


def _warn(advice: str, residuals: Any, tolerances: Any, iterations: Any) -> None:
    # The message starts as SciPy's does, so that users' warning filters still match.
    warnings.warn(
        f"Exited at iteration {iterations} with residuals {residuals}, which are not all within "
        f"the tolerances {tolerances}. lobpcg returns its best iterate; {advice}",
        UserWarning,
        stacklevel=3,
    )


class _Settings(NamedTuple):
    tol: Any
    """The user's tolerance, or 0 for the default."""
    limit: Any
    most_growth: Any
    callback: Callable[[Any, Any], Any] | None
    record: Callable[[Any], Any] | None

    def tolerances(self, values: Any, X: Columns, rounding: Any) -> Any:
        """Each pair's tolerance. The default does not depend on the units of A or B."""
        default = np.maximum(
            _RTOL * abs(values) * (lengths(X.B) if X.B is not None else 1), rounding
        )
        return np.where(self.tol > 0, self.tol, default)


class _Iterate(NamedTuple):
    values: Any
    X: Any
    residuals: Any
    tolerances: Any
    number: Any

    @property
    def has_converged(self) -> Any:
        return (self.residuals <= self.tolerances).all()


class _Restart(NamedTuple):
    values: Any
    X: Columns
    residuals: Any
    rounding: Any
    """For each column, a residual that is as small as the dtype allows."""
    iterations: Any
    best: _Iterate
    fruitless: Any


class _State(NamedTuple):
    values: Any
    X: Columns
    P: Columns
    residuals: Any
    iterations: Any
    best: _Iterate
    met: Any
    stalled: Any


def _solved(pencil: Pencil, settings: _Settings) -> _Restart:
    """Runs the search, and restarts it while the recomputed residuals are too large."""

    def refreshed(X: Any, number: Any) -> tuple[Columns, Any, _Iterate]:
        values, block = pencil.refreshed(X)
        terms = pencil.terms(block, np.where(settings.tol > 0, 0, _PROBES))
        rounding, residuals = (
            _ROUNDING * pencil.eps * terms,
            lengths(pencil.residual(values, block)),
        )
        tolerances = settings.tolerances(values, block, rounding)
        return block, rounding, _Iterate(values, block.V, residuals, tolerances, number)

    def restart(last: _Restart) -> _Restart:
        end = _iterate(pencil, settings, last)
        met = end.met
        going = (end.iterations < settings.limit) & np.isfinite(end.residuals).all()
        reached = _Iterate(end.values, end.X.V, end.residuals, end.best.tolerances, end.iterations)
        chosen = _either(met | (going & ~end.stalled), reached, end.best)
        X, rounding, new = refreshed(chosen.X, chosen.number)

        size, least = new.residuals.sum(), last.best.residuals.sum()
        better = (size < least) | new.has_converged
        fruitless = np.where(size < _PROGRESS * least, 0, last.fruitless + (met | end.stalled))
        fruitless = np.where(going, fruitless, _PATIENCE)
        best = _either(better, new, last.best)
        return _Restart(new.values, X, new.residuals, rounding, end.iterations, best, fruitless)

    def has_ended(state: _Restart) -> Any:
        hopeless = (state.fruitless >= _PATIENCE) | ~np.isfinite(state.residuals).all()
        return state.best.has_converged | hopeless | (state.iterations >= settings.limit)

    zero = np.int64(0)
    X, rounding, start = refreshed(pencil.start(), zero)
    first = _Restart(start.values, X, start.residuals, rounding, zero, start, zero)
    return loop(restart, first, steps=settings.limit, until=has_ended)


def _iterate(pencil: Pencil, settings: _Settings, start: _Restart) -> _State:
    """Iterates up to a restart. Each iteration applies A, B and M once, and calls the host once.

    Converged columns stay in the search, since the products are k wide either way.
    """

    def step(old: _State) -> _State:
        if settings.record:
            tap(settings.record, (old.values, old.residuals))
        W = pencil.search_block(pencil.residual(old.values, old.X), old.X, old.P)
        radius, values, X, P = pencil.improved([old.X, old.P, W])
        if settings.callback:
            tap(settings.callback, values, X.V)
        residuals = lengths(pencil.residual(values, X))
        tolerances = settings.tolerances(values, X, start.rounding)
        new = _Iterate(values, X.V, residuals, tolerances, old.iterations + 1)
        gauge(residuals, tolerances, settings.limit)
        targets = np.maximum(np.minimum(tolerances, start.residuals.max() / 2), drift)
        best = _either(new.residuals.sum() < old.best.residuals.sum(), new, old.best)
        waited = new.number - best.number >= np.maximum(
            _PATIENCE, (new.number - start.iterations) // 4
        )
        stalled = waited & (best.residuals.max() <= rounding * radius)
        met = (residuals <= targets).all()
        return _State(values, X, P, residuals, new.number, best, met, stalled)

    def has_ended(state: _State) -> Any:
        astray = ~(state.residuals.sum() <= settings.most_growth * state.best.residuals.sum())
        return (state.iterations > start.iterations) & (state.met | astray | state.stalled)

    drift = _DRIFT * pencil.eps * lengths(start.X.A).max()
    rounding = _ROUNDING * pencil.eps * lengths(start.X.weighted).max()
    P = Columns(*(None if part is None else np.zeros_like(part) for part in start.X))
    best = _Iterate(
        start.values, start.X.V, start.residuals, start.best.tolerances, start.iterations
    )
    first = _State(
        start.values, start.X, P, start.residuals, start.iterations, best, np.False_, np.False_
    )
    return loop(step, first, steps=settings.limit - start.iterations, until=has_ended)


def _either(condition: Any, one: _Iterate, other: _Iterate) -> _Iterate:
    return _Iterate(*(np.where(condition, *pair) for pair in zip(one, other, strict=True)))
