"""A few eigenpairs of a Hermitian operator."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import ArpackNoConvergence

from gpuflow_workers.errors import InputError, NotConverged

from ..graph.creation import arange, random
from ..graph.loops import loop
from ..graph.ports import tap
from ..graph.sync import check, on_host
from ..graph.tracing import current_trace, deferred
from . import arguments
from .arguments import refuse, whole
from .info import CONVERGED, MAXITER, NAN, RUNNING, STAGNATION, Info, TracedInfo
from .lanczos import lanczos
from .operators import Operator, as_square, is_hermitian
from .ritz import FINISHED, SCORES, Rules, Search, best_first
from .system import norm

WHICH = (*SCORES, "BE")
_ROUNDING = 500
"""The residual that rounding may leave, in units of `eps |A|`."""
_ADVICE = {
    "maxiter": "raise maxiter or ncv; for the smallest values, try lobpcg with a preconditioner",
    "stagnation": "the operator is not Hermitian, or too inexact for this tol",
}


class NoEigenpairs(NotConverged, ArpackNoConvergence):
    """Whoever catches SciPy's error catches this. It has all k pairs, converged or not."""

    def __init__(self, message: str, x: Any = (None, None), info: Any = None) -> None:
        Exception.__init__(self, message)
        self.x, self.info, (self.eigenvalues, self.eigenvectors) = x, info, x


def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: float | None = None,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: Any = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: Any = None,
    OPinv: Any = None,
    mode: str = "normal",
    rng: Any = None,
    *,
    callback: Callable[[Any], Any] | None = None,
    residuals: list[Any] | None = None,
    return_info: bool = False,
) -> Any:
    """The k eigenvalues that `which` names, rising, and their vectors, as SciPy gives them.

    Repeated values are all found. Converged means that each recomputed `|A v - w v|` is at most
    `tol |w|`, or at the level of rounding. After `maxiter` restarts it raises `gf.NotConverged`,
    whose `x` is the best `(w, v)` and whose `info` has the products and the largest residual.

    After each restart `callback` gets the values, and the list `residuals` their running residual.
    """
    _refuse_unsupported(M, sigma, Minv, OPinv, mode)
    arguments.require_at_least_zero(tol=tol)
    arguments.require_watchers(callback, residuals)
    if not isinstance(which, str) or which not in WHICH:
        raise InputError(f"which must be one of {', '.join(WHICH)}, not {which!r}")

    def of_A(values: Any) -> Any:
        return values if sigma is None else float(sigma) + 1 / values

    def report(search: Search) -> None:
        if callback:
            tap(lambda values: callback(np.sort(of_A(values))), search.values)
        if residuals is not None:
            tap(residuals.append, search.estimate)

    def arranged(values: np.ndarray) -> np.ndarray:
        rising = return_eigenvectors or which == "BE" or sigma is not None
        return np.argsort(of_A(values)) if rising else best_first(values, which)[::-1]

    with deferred():
        start = None if v0 is None else arguments.vector(v0, "v0")
        rows = getattr(A, "shape", [None if start is None else len(start)])[0]
        operator = as_square(A, "A", rows) if sigma is None else as_square(OPinv, "OPinv", rows)
        problem = _Problem(operator, k, which, float(tol), start, ncv, _seed(rng), arranged)
        end = problem.solved(maxiter, report)
        results = [of_A(end.values), *[end.vectors] * bool(return_eigenvectors)]
        ending = [end.reason, end.products, end.residual]
        del start, problem, end
    like = v0 if v0 is not None and isinstance(A, Operator) else A
    return _answer(*arguments.delivered(results, ending, like), return_info)


def _refuse_unsupported(M: Any, sigma: Any, Minv: Any, OPinv: Any, mode: str) -> None:
    if M is not None or Minv is not None:
        name = "M" if M is not None else "Minv"
        raise refuse(f"{name} in eigsh", "lobpcg solves generalised problems, with B=")
    if mode != "normal":
        raise refuse(f"mode={mode!r}", 'only "normal" is there')
    if sigma is not None and OPinv is None:
        remedy = 'give the inverse of A - sigma I as OPinv, or use which="SA" or lobpcg'
        raise refuse("sigma without OPinv, since it factorises nothing", remedy)
    if OPinv is not None and not isinstance(sigma, Real):
        raise InputError(f"OPinv needs a real number as sigma, not {sigma!r}")


def _seed(rng: Any) -> int:
    return 0 if rng is None else int(np.random.default_rng(rng).integers(1 << 62))


def _answer(results: list[Any], ending: list[Any], return_info: bool) -> Any:
    info: Any
    if current_trace():
        info = TracedInfo(*ending)
        results = check(info.converged, results, NoEigenpairs("eigsh has not converged"))
    elif not (info := Info(*ending).advised(_ADVICE)).converged:
        raise NoEigenpairs(f"eigsh: {info.summary}", (*results, None)[:2], info)
    answer = (*results, *[info] * return_info)
    return answer if len(answer) > 1 else answer[0]


class _Pairs(NamedTuple):
    values: Any
    vectors: Any
    residual: Any
    """The largest."""
    products: Any
    restarts: Any
    reason: Any


class _Problem:
    def __init__(
        self,
        A: Operator,
        k: int,
        which: str,
        tol: float,
        v0: Any,
        ncv: int | None,
        seed: int,
        arranged: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        n, k = A.shape[0], whole(k, "k", least=1)
        if k > n:
            raise InputError(f"k is {k}, but a matrix of {n} rows has only {n} eigenvalues")
        if v0 is not None and len(v0) != n:
            raise InputError(f"v0 has {len(v0)} rows, but A has {n}")
        # Beside the wanted vectors, the search for their copies needs some room.
        ncv = max(2 * k + 1, 20) if ncv is None else whole(ncv, "ncv", least=min(k + 1, n))
        self._columns = max(ncv, k + 4)
        self._dtype: Any = A.dtype if A.dtype.kind in "fc" else np.dtype(float)
        if v0 is not None and v0.dtype.kind == "c":
            self._dtype = np.result_type(self._dtype, np.complex64)
        eps, may_filter = float(np.finfo(self._dtype).eps), which in ("LA", "SA", "LM")
        self._rules = Rules(n, k, which, tol, eps, may_filter and bool(A.matrix), v0 is None)
        self._A, self._v0, self._seed, self._arranged = A, v0, seed, arranged

    def solved(self, maxiter: Any, report: Callable[[Search], None]) -> _Pairs:
        """If the true residuals are too large, it goes on from the vectors while they fall."""
        A, rules = self._A, self._rules
        n, k = rules.rows, rules.k
        maxiter = whole(10 * n if maxiter is None else maxiter, "maxiter", least=1)
        start = self._start()
        if self._columns >= n:  # the basis would span the whole space
            unit = (arange(n)[:, None] == arange(n)) + 0 * start[:, None]
            values, vectors, residuals = self._rayleigh_ritz(unit)
            reason = np.where(np.isfinite(residuals).all(), CONVERGED, NAN)
            return _Pairs(values, vectors, residuals.max(), np.int64(n), 0, reason)

        def attempt(last: _Pairs) -> _Pairs:
            u = np.where(last.products > 0, last.vectors.sum(axis=1), start)
            left, draw = maxiter - last.restarts, lambda count: self._draw(last.products + count)
            basis, search, products, restarts = lanczos(
                A, u, self._columns, rules, left, draw, report
            )
            values, vectors, residuals = self._rayleigh_ritz(basis.V[:, :k])
            size, residual = np.maximum(search.top, -search.bottom), residuals.max()

            def within(rounding: float) -> Any:
                return (residuals <= np.maximum(rules.tol * abs(values), rounding * size)).all()

            # A tol of 0 asks for what the operator allows, which for an inverse may be less.
            at_best = np.where(within(np.sqrt(rules.eps) * (not rules.tol)), CONVERGED, STAGNATION)
            reason = np.where(restarts < left, RUNNING, MAXITER)
            reason = np.where(residual > last.residual / 2, at_best, reason)
            reason = np.where(within(_ROUNDING * rules.eps), CONVERGED, reason)
            reason = np.where(search.source == FINISHED, reason, MAXITER)
            reason = np.where(np.isfinite(residual), reason, NAN)
            counts = last.products + products + k, last.restarts + restarts
            return _Pairs(values, vectors, residual, *counts, reason)

        real = np.finfo(self._dtype).dtype
        nothing = np.zeros(k, real), np.zeros_like(start, shape=(n, k)), real.type(np.inf)
        first = _Pairs(*nothing, np.int64(0), np.int64(0), RUNNING)
        return loop(attempt, first, steps=maxiter, until=lambda pairs: pairs.reason != RUNNING)

    def _draw(self, count: Any) -> Any:
        real = np.finfo(self._dtype).dtype
        return (random(self._rules.rows, self._seed, real, draw=count) - 0.5).astype(self._dtype)

    def _start(self) -> Any:
        start = self._draw(0)
        if self._v0 is not None:
            start = (self._v0 / arguments.unit_scale(self._v0)).astype(self._dtype)
            start = check((start != 0).any(), start, InputError("v0 is all zero"))
        if self._A.matrix:
            error = InputError("eigsh needs a symmetric or Hermitian matrix, and A is not")
            start = check(is_hermitian(self._A, self._dtype), start, error)
        return start

    def _rayleigh_ritz(self, X: Any) -> tuple[Any, Any, Any]:
        """The best pairs that X spans, and their true residuals."""
        AX, rules = self._A @ X, self._rules
        like = np.zeros(rules.k, np.finfo(X.dtype).dtype), np.zeros((X.shape[1], rules.k), X.dtype)
        solve = partial(_small_pairs, rules.k, rules.which, self._arranged)
        values, mix = on_host(solve, X.conj().T @ AX, X.conj().T @ X, like=like)
        vectors = X @ mix
        return values, vectors, norm(AX @ mix - vectors * values)


def _small_pairs(
    k: int, which: str, arranged: Callable[[np.ndarray], np.ndarray], T: np.ndarray, G: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if not (np.isfinite(T).all() and np.isfinite(G).all()):
        return np.full(k, np.nan), np.full((len(T), k), np.nan)
    wide = np.result_type(T, float)
    values, mix = scipy.linalg.eigh(T.astype(wide), G.astype(wide))
    wanted = best_first(values, which)[:k]
    wanted = wanted[arranged(values[wanted])]
    return values[wanted], mix[:, wanted]
