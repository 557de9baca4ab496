"""LSQR (Paige and Saunders, "LSQR: an algorithm for sparse linear equations and sparse least
squares", ACM TOMS 8, 1982)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..array.gauges import gauge
from ..array.loops import loop
from ..array.sync import sync_in
from ..trace.tracing import current_trace, deferred
from .arguments import concluded, delivered, refuse, require_at_least_zero, setting, step_limit
from .info import CONVERGED, MAXITER, NAN, RUNNING, STAGNATION
from .least_squares import Fit, LeastSquares, Stacked, stacked_norm
from .operators import for_one_solve
from .system import dot, norm, ratio
from .watcher import Watcher

# SciPy's values of istop.
EXACT, SOLVED, FITTED, CONLIM, SOLVED_TO_ROUNDING, FITTED_TO_ROUNDING, ILL_CONDITIONED, GAVE_UP = (
    map(np.int32, range(8))
)
_PROGRESS = 0.9
"""A restart that leaves more than this share of the backward error has stagnated."""
_ROUNDING = 100
"""A residual within this many roundings of its terms is as small as the dtype allows."""
_ADVICE = {
    "maxiter": "allow more iterations, or scale the columns to like norms",
    "stagnation": "the problem is too ill-conditioned for this tolerance; loosen it, or add damp",
}


class _Ten(NamedTuple):
    x: Any
    istop: Any
    itn: Any
    r1norm: Any
    r2norm: Any
    anorm: Any
    acond: Any
    arnorm: Any
    xnorm: Any
    var: Any


class LsqrResult(_Ten):
    """SciPy's ten results, and `info`, which has converged if `istop` is 0, 1 or 2."""

    info: Any


def lsqr(
    A: Any,
    b: Any,
    damp: Any = 0.0,
    atol: Any = 1e-6,
    btol: Any = 1e-6,
    conlim: Any = 1e8,
    iter_lim: Any = None,
    show: bool = False,
    calc_var: bool = False,
    x0: Any = None,
    *,
    callback: Callable[[Any], Any] | None = None,
    residuals: list[Any] | None = None,
) -> LsqrResult:
    """Minimises `|b - A x|^2 + damp^2 |x - x0|^2` for any A, and returns what SciPy's `lsqr` does.

    `A` is a matrix, or an operator with `rmatvec`. `iter_lim` is twice its columns by default. `x`
    and `var` are the same kind of array as b. After each iteration `callback` gets x, and the list
    `residuals` gets the running `r2norm / |b|`.

    The result is a named tuple that also has `info`. `info.residual` is `|b - A x| / |b|`, which
    need not be small. With r for the recomputed residual, `istop` and `info.reason` are:

    - 0, "converged": the start is an exact solution.
    - 1, "converged": x is a solution, with `|r| <= btol |b| + atol |A| |x|`.
    - 2, "converged": x is a least-squares fit, with `|A^H r| <= atol |A| |r|`.
    - 3 or 6, "stagnation": the estimated condition number passed `conlim` (3), or the reciprocal of
      the dtype's precision (6).
    - 4 or 5, "stagnation": as 1 and 2, but rounding keeps the tolerances out of reach.
    - 7, "maxiter", "stagnation" or "nan": `iter_lim` was reached, restarts stopped helping, or a
      value left the dtype's range.

    Differences from SciPy:

    - `r1norm`, `r2norm`, `arnorm` and `xnorm` are recomputed from x. If only the running estimates
      meet the tolerances, the iteration starts again from r. `var` comes from the first run.
    - With `x0`, `xnorm` and the stopping test use `|x|`, where SciPy uses `|x - x0|`.
    - Single precision stays single. SciPy works in double precision, so it reaches tolerances that
      give 4 or 5 here.
    - `var` is real for a complex matrix. `iter_lim=0` gives `istop` 7, not 0. `show` is refused.

    >>> result = gf.linalg.lsqr(np.array([[1, 0], [0, 1], [1, 1]]), [1, 2, 6])
    >>> result.x.round(6), result.info.reason
    (array([2., 3.]), 'converged')
    """
    if show:
        raise refuse("show", "print the result's info.summary, or pass callback or residuals")
    atol, btol = (1e-6 if tolerance is None else tolerance for tolerance in (atol, btol))
    require_at_least_zero(damp=damp, atol=atol, btol=btol, conlim=conlim)
    watcher = Watcher(callback, residuals)
    with deferred():
        problem = LeastSquares(for_one_solve(A, callback), b, damp, x0)
        limit = step_limit(2 * len(problem.x0) if iter_lim is None else iter_lim, "iter_lim")
        solver = Solver(problem, (atol, btol, conlim), limit, calc_var, watcher)
        results, facts = solver.ending(solver.solved())
        del problem, solver
    (x, var), (istop, itn, *norms, reason, residual) = delivered("lsqr", results, facts, like=b)
    if not current_trace():
        istop, itn, norms = int(istop), int(itn), list(map(float, norms))
    result = LsqrResult._make([x, istop, itn, *norms, var])
    result.info = concluded((reason, itn, residual), _ADVICE)
    return result


class _Attempt(NamedTuple):
    fit: Fit
    anorm: Any
    acond: Any
    var: Any
    iterations: Any
    istop: Any
    reason: Any


class _State(NamedTuple):
    x: Any
    u: Stacked
    """The left vector of the bidiagonalisation, times `beta`. `v` is the right, times `alpha`."""
    beta: Any
    v: Any
    alpha: Any
    d: Any
    """The last direction, a column of `V R^-1`."""
    theta: Any
    rhobar: Any
    phibar: Any
    anorm: Any
    dnorm: Any
    var: Any
    iterations: Any
    istop: Any


class Solver:
    def __init__(
        self,
        problem: LeastSquares,
        tolerances: tuple[Any, Any, Any],
        limit: Any,
        calc_var: bool,
        watcher: Watcher,
        most_terms: float | None = None,
    ) -> None:
        """`most_terms` limits `|A| |x|`, in units of `|b|`, in the test of a solution."""
        self.problem, self.limit, self.calc_var = problem, limit, calc_var
        self.watcher, self.most_terms = watcher, most_terms
        self.atol, self.btol, self.conlim = (setting(x, problem.real) for x in tolerances)
        self.start = problem.fit(problem.x0)
        size = norm(problem.b)
        self.bnorm = np.where(size > 0, size, self.start.r2norm)

    def verdict(self, rnorm: Any, arnorm: Any, xnorm: Any, anorm: Any, aim: Any = 1) -> Any:
        """The `istop` by the paper's rules S1 and S2, or 0 to go on.

        It applies them at the user's tolerances, and at the level of rounding.
        """
        eps, terms = aim * self.problem.eps / 2, anorm * xnorm
        # If A is singular, rounding may keep arnorm above eps, and further steps only swell x.
        istop = np.where(arnorm <= 4 * eps * anorm * rnorm, FITTED_TO_ROUNDING, np.int32(0))
        istop = np.where(rnorm <= eps * (self.bnorm + terms), SOLVED_TO_ROUNDING, istop)
        istop = np.where(arnorm <= aim * self.atol * anorm * rnorm, FITTED, istop)
        if self.most_terms is not None:
            terms = np.minimum(terms, self.most_terms * self.bnorm)
        allowed = self.btol * self.bnorm + self.atol * terms
        return np.where(rnorm <= aim * allowed, SOLVED, istop)

    def iterate(self, last: _Attempt) -> _State:
        problem, fit = self.problem, last.fit
        # After a false ending, aim well below the tolerances, so that no progress means stagnation.
        aim = np.where(last.iterations > 0, 0.5, 1).astype(problem.real)

        def step(old: _State) -> _State:
            pairs = zip(problem.times(old.v), old.u, strict=True)
            u = tuple(Av * (1 / old.alpha) - old.alpha / old.beta * u for Av, u in pairs)
            beta = stacked_norm(u)
            v = problem.adjoint_times(u) * ratio(1, beta) - beta / old.alpha * old.v
            alpha = norm(v)

            rho = np.hypot(old.rhobar, beta)
            c, s = old.rhobar / rho, beta / rho
            d = (old.v * (1 / old.alpha) - old.theta * old.d) * (1 / rho)
            x, phibar = old.x + c * old.phibar * d, s * old.phibar
            var = old.var + (d.conj() * d).real if self.calc_var else None
            if self.watcher.callback:
                self.watcher.see_iterate(x * problem.unit)
            gauge(relative := phibar / self.bnorm, most_iterations=self.limit)
            if self.watcher.residuals is not None:
                self.watcher.see_residual(relative, x * problem.unit)

            anorm = np.hypot(old.anorm, np.hypot(old.alpha, beta))
            dnorm = np.sqrt(old.dnorm * old.dnorm + dot(d, d).real)
            arnorm, acond = phibar * alpha * abs(c), anorm * dnorm
            istop = self.verdict(phibar, arnorm, norm(x), np.maximum(anorm, last.anorm), aim)
            istop = np.where((istop == 0) & (acond * problem.eps >= 2), ILL_CONDITIONED, istop)
            beyond = (self.conlim > 0) & (acond >= self.conlim)
            istop = np.where(beyond & (istop != SOLVED) & (istop != FITTED), CONLIM, istop)
            istop = np.where(np.isfinite(arnorm + acond), istop, GAVE_UP)
            return _State(
                *(x, u, beta, v, alpha, d, s * alpha, -c * alpha, phibar),
                *(anorm, dnorm, var, old.iterations + 1, istop),
            )

        zero, alpha = problem.real.type(0), fit.arnorm / fit.r2norm
        first = _State(
            *(fit.x, fit.r, fit.r2norm, fit.gradient / fit.r2norm, alpha, np.zeros_like(fit.x)),
            *(zero, alpha, fit.r2norm, zero, zero, last.var, last.iterations, np.int32(0)),
        )
        steps = self.limit - last.iterations
        return loop(step, first, steps=steps, until=lambda state: state.istop != 0)

    def attempt(self, last: _Attempt) -> _Attempt:
        """Iterates until the estimates say to stop, and judges by the true residuals."""
        end = self.iterate(last)
        fit, anorm = self.problem.fit(end.x), np.maximum(end.anorm, last.anorm)
        terms, again = self.bnorm + anorm * fit.xnorm, last.iterations > 0

        def backward_error(of: Fit) -> Any:
            return np.minimum(of.r2norm / terms, ratio(of.arnorm, anorm * of.r2norm))

        stalled = again & ~(backward_error(fit) <= _PROGRESS * backward_error(last.fit))
        noise = _ROUNDING * self.problem.eps * terms
        floor = np.where(fit.arnorm <= anorm * noise, FITTED_TO_ROUNDING, GAVE_UP)
        floor = np.where(fit.r2norm <= noise, SOLVED_TO_ROUNDING, floor)
        met = self.verdict(fit.r2norm, fit.arnorm, fit.xnorm, anorm)
        broken = ~np.isfinite(fit.arnorm + fit.r2norm + terms)

        istop: Any = GAVE_UP
        reason: Any = RUNNING
        for holds, code, why in (  # a later line overrules an earlier one
            (end.iterations >= self.limit, GAVE_UP, MAXITER),
            (stalled & (end.istop != 0), floor, STAGNATION),
            (met != 0, met, STAGNATION),
            ((end.istop == CONLIM) | (end.istop == ILL_CONDITIONED), end.istop, STAGNATION),
            (end.istop == GAVE_UP, GAVE_UP, NAN),
            ((met == SOLVED) | (met == FITTED), met, CONVERGED),
            (broken, GAVE_UP, NAN),
        ):
            istop, reason = np.where(holds, code, istop), np.where(holds, why, reason)
        # A restart covers the same directions again, and would count them twice.
        var = np.where(again, last.var, end.var) if self.calc_var else None
        acond = np.maximum(end.anorm * end.dnorm, last.acond)
        return _Attempt(fit, anorm, acond, var, end.iterations, istop, reason)

    def solved(self) -> _Attempt:
        start, zero = self.start, self.problem.real.type(0)
        reason = np.where(sync_in(self.limit) > 0, RUNNING, MAXITER)
        reason = np.where(start.arnorm == 0, CONVERGED, reason)
        reason = np.where(np.isfinite(start.arnorm + start.r2norm), reason, NAN)
        istop = np.where(reason == CONVERGED, EXACT, GAVE_UP)
        var = np.zeros_like(start.x, zero.dtype) if self.calc_var else None
        first = _Attempt(start, zero, zero, var, np.int64(0), istop, reason)
        return loop(self.attempt, first, steps=self.limit, until=lambda a: a.reason != RUNNING)

    def ending(self, end: _Attempt) -> tuple[list[Any], list[Any]]:
        """The results and figures at the user's scale, where x may overflow its dtype."""
        problem, fit = self.problem, end.fit
        x = fit.x * problem.unit
        intact = (norm(x / problem.unit - fit.x) <= problem.eps * fit.xnorm) | (fit.xnorm == 0)
        var = end.var / problem.gain / problem.gain if self.calc_var else np.zeros_like(x.real)
        scale, gain = problem.scale.astype(float), problem.gain.astype(float)
        return [np.where(fit.xnorm == 0, 0, x), var], [
            *(np.where(intact, end.istop, GAVE_UP), end.iterations),
            *(fit.r1norm * scale, fit.r2norm * scale, end.anorm * gain, end.acond),
            *(fit.arnorm * scale * gain, fit.xnorm * scale / gain),
            np.where(intact, end.reason, NAN),
            np.where(intact, ratio(fit.r1norm, self.bnorm), np.nan),
        ]
