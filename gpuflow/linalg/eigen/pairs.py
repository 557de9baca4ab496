"""Takes the vectors of Lanczos to eigenpairs, and judges those by their true residuals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gpuflow_workers.contract.errors import InputError

from ...array.creation import arange, random
from ...array.loops import loop
from ...array.sync import check, on_host
from ..arguments import unit_scale, whole
from ..info import BREAKDOWN, CONVERGED, MAXITER, NAN, RUNNING, STAGNATION
from ..operators import Operator, inexact, is_hermitian
from ..system import norm
from .lanczos import lanczos
from .ritz import FINISHED, Rules, best_first

_ROUNDING = 500
"""The residual that rounding may leave, in units of `eps |A|`."""
_DWARFED = 100
"""A row is small if the root mean square of all is so many times larger."""
_MANY_ROWS = 0.1


@dataclass(frozen=True)
class Wanted:
    k: int
    which: str
    sigma: float | None
    """If it is given, `which` is about `1 / (w - sigma)`."""
    rising: bool
    """Or else the best comes last."""

    def among(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            judged = values if self.sigma is None else 1 / (values - self.sigma)
        best = best_first(judged, self.which)[: self.k]
        return best[np.argsort(values[best])] if self.rising else best[::-1]


class Pairs(NamedTuple):
    values: Any
    vectors: Any
    residual: Any
    """The largest."""
    products: Any
    restarts: Any
    reason: Any


class Eigenproblem:
    """Lanczos runs on A, or on the `inverse` of `A - sigma I`. A judges what it finds."""

    def __init__(
        self, A: Operator, inverse: Operator | None, wanted: Wanted, tol: float, v0: Any, seed: int
    ) -> None:
        n = A.shape[0]
        if wanted.k > n:
            raise InputError(f"k is {wanted.k}, but a matrix of {n} rows has only {n} eigenvalues")
        if v0 is not None and len(v0) != n:
            raise InputError(f"v0 has {len(v0)} rows, but A has {n}")
        self._dtype: Any = inexact(A.dtype)
        if v0 is not None and v0.dtype.kind == "c":
            self._dtype = np.result_type(self._dtype, np.complex64)
        self._A, self._wanted, self._v0, self._seed = A, wanted, v0, seed
        self._rules = Rules(
            rows=n,
            k=wanted.k,
            which=wanted.which,
            tol=tol,
            eps=float(np.finfo(self._dtype).eps),
            may_filter=wanted.which in ("LA", "SA", "LM") and A._matrix is not None and not inverse,
            is_inverse=bool(inverse),
            start_is_random=v0 is None,
        )
        # Both are scaled to about 1, so that squares stay in range.
        probe, self._searched = self._draw(-1), inverse or A
        product, length = A @ probe, norm(probe)
        self._scale = unit_scale(product)
        self._typical = norm(product / self._scale) / length * self._scale
        self._row_sizes = abs(product) * (n**0.5 / length)
        self._gain = unit_scale(inverse @ probe) if inverse else self._scale

    def solved(self, ncv: Any, maxiter: Any, report: Callable[[Any, Any], None]) -> Pairs:
        """If the true residuals are too large, it goes on from the vectors while they fall.

        `report` is given Lanczos's values and its estimate of their residual.
        """
        rules, start = self._rules, self._start()
        n, k = rules.rows, rules.k
        maxiter = whole(10 * n if maxiter is None else maxiter, "maxiter", least=1)
        ncv = max(2 * k + 1, 20) if ncv is None else whole(ncv, "ncv", least=min(k + 1, n))
        columns = max(ncv, k + 4)  # the search for copies needs some room
        if columns >= n:  # the basis would span the whole space
            unit = (arange(n)[:, None] == arange(n)) + 0 * start[:, None]
            values, vectors, residuals = self._rayleigh_ritz(unit)
            reason = self._verdict(values, residuals, self._typical * n, STAGNATION)
            reason = self._unless_swamped(values, residuals, reason)
            return Pairs(values, vectors, residuals.max(), np.int64(n), 0, reason)

        def attempt(last: Pairs) -> Pairs:
            left = maxiter - last.restarts
            basis, search, products, restarts = lanczos(
                lambda v: ((self._searched @ v) * (1 / self._gain)).astype(self._dtype),
                np.where(last.products > 0, last.vectors.sum(axis=1), start),
                columns,
                rules,
                left,
                lambda count: self._draw(last.products + count),
                lambda search: report(search.values * self._gain, search.estimate * self._gain),
            )
            values, vectors, residuals = self._rayleigh_ritz(basis.V[:, :k])
            size = np.maximum(search.top, -search.bottom) * self._gain
            if rules.is_inverse:
                size = self._typical + abs(values).max() + abs(self._wanted.sigma or 0)
            reason = np.where(restarts < left, RUNNING, MAXITER)
            reason = np.where(residuals.max() > last.residual / 2, STAGNATION, reason)
            reason = self._verdict(values, residuals, size, reason)
            if not rules.is_inverse:  # an inverse tells the small values apart
                reason = self._unless_swamped(values, residuals, reason)
            reason = np.where((search.source == FINISHED) | (reason == NAN), reason, MAXITER)
            counts = last.products + products + k, last.restarts + restarts
            return Pairs(values, vectors, residuals.max(), *counts, reason)

        real = np.finfo(self._dtype).dtype
        nothing = np.zeros(k, real), np.zeros_like(start, shape=(n, k)), real.type(np.inf)
        first = Pairs(*nothing, np.int64(0), np.int64(0), RUNNING)
        return loop(attempt, first, steps=maxiter, until=lambda pairs: pairs.reason != RUNNING)

    def _verdict(self, values: Any, residuals: Any, size: Any, otherwise: Any) -> Any:
        """`size` is about |A|."""
        rules = self._rules
        # A tol of 0 asks for what the operator allows, which for an inexact one may be less.
        at_best = (otherwise == STAGNATION) & (rules.tol == 0)
        rounding = np.where(at_best, np.sqrt(rules.eps), _ROUNDING * rules.eps) * size
        asked = rules.tol * (size if rules.is_inverse else abs(values))
        reason = np.where((residuals <= np.maximum(asked, rounding)).all(), CONVERGED, otherwise)
        return np.where(np.isfinite(residuals).all(), reason, NAN)

    def _unless_swamped(self, values: Any, residuals: Any, reason: Any) -> Any:
        """A residual that is mere rounding to some huge rows may be gross to the others.

        A value is then worthless, unless it is itself large beside its residual.
        """
        precision, sizes = max(self._rules.tol, self._rules.eps ** (1 / 3)), self._row_sizes
        gross = np.where(residuals > precision * abs(values), residuals, 0).max()
        swamped = (sizes > 0) & (sizes * _DWARFED < self._typical) & (sizes * precision < gross)
        is_swamped = swamped.sum() > _MANY_ROWS * (sizes > 0).sum()
        return np.where((reason == CONVERGED) & is_swamped, BREAKDOWN, reason)

    def _draw(self, count: Any) -> Any:
        real = np.finfo(self._dtype).dtype
        return (random(self._rules.rows, self._seed, real, draw=count) - 0.5).astype(self._dtype)

    def _start(self) -> Any:
        start = self._draw(0)
        if self._v0 is not None:
            start = (self._v0 / unit_scale(self._v0)).astype(self._dtype)
            start = check((start != 0).any(), start, InputError("v0 is all zero"))
        if self._A._matrix is not None:
            error = InputError("eigsh needs a symmetric or Hermitian matrix, and A is not")
            start = check(is_hermitian(self._A, self._dtype), start, error)
        return start

    def _rayleigh_ritz(self, X: Any) -> tuple[Any, Any, Any]:
        """The best pairs that X spans, and their true residuals."""
        AX, k = self._A @ X, self._rules.k
        like = np.zeros(k, np.finfo(X.dtype).dtype), np.zeros((X.shape[1], k), X.dtype)
        solve = partial(_small_pairs, self._wanted)
        values, mix = on_host(solve, X.conj().T @ AX, X.conj().T @ X, like=like)
        vectors = X @ mix
        return values, vectors, norm((AX @ mix - vectors * values) / self._scale) * self._scale


def _small_pairs(wanted: Wanted, T: np.ndarray, G: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    wide = np.result_type(T, float)
    try:
        values, mix = scipy.linalg.eigh(T.astype(wide), G.astype(wide))
    except ValueError:  # a NaN, or vectors that one has spoilt
        return np.full(wanted.k, np.nan), np.full((len(T), wanted.k), np.nan)
    chosen = wanted.among(values)
    return values[chosen], mix[:, chosen]
