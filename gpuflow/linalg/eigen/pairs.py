"""Takes the vectors of Lanczos to eigenpairs, and judges those by their true residuals."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gpuflow_workers.errors import InputError

from ...graph.creation import arange, random
from ...graph.loops import loop
from ...graph.sync import check, on_host
from ..arguments import unit_scale, whole
from ..info import CONVERGED, MAXITER, NAN, RUNNING, STAGNATION
from ..operators import Operator, inexact, is_hermitian
from ..system import norm
from .lanczos import lanczos
from .ritz import FINISHED, Rules, Search, best_first

_ROUNDING = 500
"""The residual that rounding may leave, in units of `eps |A|`."""


class Pairs(NamedTuple):
    values: Any
    vectors: Any
    residual: Any
    """The largest."""
    products: Any
    restarts: Any
    reason: Any


class Eigenproblem:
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
        self._dtype: Any = inexact(A.dtype)
        if v0 is not None and v0.dtype.kind == "c":
            self._dtype = np.result_type(self._dtype, np.complex64)
        eps, may_filter = float(np.finfo(self._dtype).eps), which in ("LA", "SA", "LM")
        self._rules = Rules(n, k, which, tol, eps, may_filter and bool(A.matrix), v0 is None)
        self._A, self._v0, self._seed, self._arranged = A, v0, seed, arranged

    def solved(self, maxiter: Any, report: Callable[[Search], None]) -> Pairs:
        """If the true residuals are too large, it goes on from the vectors while they fall."""
        A, rules = self._A, self._rules
        n, k = rules.rows, rules.k
        maxiter = whole(10 * n if maxiter is None else maxiter, "maxiter", least=1)
        start = self._start()
        if self._columns >= n:  # the basis would span the whole space
            unit = (arange(n)[:, None] == arange(n)) + 0 * start[:, None]
            values, vectors, residuals = self._rayleigh_ritz(unit)
            reason = np.where(np.isfinite(residuals).all(), CONVERGED, NAN)
            return Pairs(values, vectors, residuals.max(), np.int64(n), 0, reason)

        def attempt(last: Pairs) -> Pairs:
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
            return Pairs(values, vectors, residual, *counts, reason)

        real = np.finfo(self._dtype).dtype
        nothing = np.zeros(k, real), np.zeros_like(start, shape=(n, k)), real.type(np.inf)
        first = Pairs(*nothing, np.int64(0), np.int64(0), RUNNING)
        return loop(attempt, first, steps=maxiter, until=lambda pairs: pairs.reason != RUNNING)

    def _draw(self, count: Any) -> Any:
        real = np.finfo(self._dtype).dtype
        return (random(self._rules.rows, self._seed, real, draw=count) - 0.5).astype(self._dtype)

    def _start(self) -> Any:
        start = self._draw(0)
        if self._v0 is not None:
            start = (self._v0 / unit_scale(self._v0)).astype(self._dtype)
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
