"""What the Krylov eigensolvers share: their start, their scales, and the test of their pairs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...array.creation import random
from ...array.gauges import gauge
from ...array.ports import tap
from ...array.sync import check
from ..arguments import unit_scale, whole
from ..info import CONVERGED, NAN, STAGNATION
from ..system import norm
from .transforms import Transform

ROUNDING = 500
"""The residual that rounding may leave, in units of `eps |A|`."""


class Options(NamedTuple):
    ncv: Any
    maxiter: Any
    tol: float
    seed: Any
    """An array, so that one trace serves every seed."""
    callback: Callable[[Any], Any] | None
    residuals: list[Any] | None


class Pairs(NamedTuple):
    values: Any
    vectors: Any
    residual: Any
    """The largest of the pairs' residuals."""
    products: Any
    restarts: Any
    reason: Any


def basis_size(n: int, k: int, ncv: Any) -> int:
    ncv = max(2 * k + 1, 20) if ncv is None else whole(ncv, "ncv", least=min(k + 1, n))
    return min(max(ncv, k + 4), n)  # the search for copies needs some room


class Eigenproblem:
    """A problem's sizes, scales and start. The search uses the transform, and A and M judge it."""

    def __init__(self, transform: Transform, options: Options, v0: Any) -> None:
        self.transform, self.options, self.wanted = transform, options, transform.wanted
        self.n, self.k = n, k = transform.A.shape[0], self.wanted.k
        self.dtype: Any = transform.dtype
        if v0 is not None and v0.dtype.kind == "c":
            self.dtype = np.result_type(self.dtype, np.complex64)
        self.eps, self.is_inverse = float(np.finfo(self.dtype).eps), transform.shift is not None
        maxiter, self.columns = options.maxiter, basis_size(n, k, options.ncv)
        self.maxiter = whole(10 * n if maxiter is None else maxiter, "maxiter", least=1)

        self.start = self.draw(0)
        if v0 is not None:
            start = (v0 / unit_scale(v0)).astype(self.dtype)
            self.start = check((start != 0).any(), start, InputError("v0 is all zero"))
        # All are scaled to about 1, so that squares stay in range.
        probe = self.draw(-1)
        product, length = transform.A @ probe, norm(probe)
        self.scale = unit_scale(product)
        self.typical = norm(product / self.scale) / length * self.scale
        self.row_sizes = abs(product) * (n**0.5 / length)
        self.gain = unit_scale(transform @ probe) if transform.inverse else self.scale
        self.mass = 4 * unit_scale(transform.mass(probe)) if transform.M else 1

    def draw(self, count: Any) -> Any:
        real = np.finfo(self.dtype).dtype
        return (random(self.n, 0, real, draw=self.options.seed + count) - 0.5).astype(self.dtype)

    def apply(self, x: Any) -> Any:
        return ((self.transform @ x) * (1 / self.gain)).astype(self.dtype)

    def report(self, values: Any, estimate: Any) -> None:
        """Reports the scaled transform's values and residual, in the user's units."""
        callback, residuals = self.options.callback, self.options.residuals
        gauge(estimate := estimate * self.gain)
        if callback:
            tap(lambda w: callback(np.sort(w)), self.wanted.restored(values * self.gain))
        if residuals is not None:
            tap(residuals.append, estimate)

    def residuals(self, values: Any, X: Any, AX: Any, MX: Any) -> Any:
        """The norms of `A x - w M x`, with each x scaled to length 1."""
        sizes = norm((AX - MX * values) / self.scale) * self.scale
        return sizes / norm(X) if self.transform.M else sizes

    def verdict(self, values: Any, residuals: Any, radius: Any, otherwise: Any) -> Any:
        """The reason for ending: CONVERGED, NAN or `otherwise`.

        `radius` is about the transform's largest value.
        """
        tol, size = self.options.tol, radius
        if self.transform.inverse:
            size = self.typical + (abs(values).max() + abs(self.wanted.sigma or 0)) * self.mass
        # A tol of 0 asks for what the operator allows, which for an inexact one may be less.
        at_best = (otherwise == STAGNATION) & (tol == 0)
        rounding = np.where(at_best, np.sqrt(self.eps), ROUNDING * self.eps) * size
        asked = tol * (size if self.transform.inverse else abs(values))
        reason = np.where((residuals <= np.maximum(asked, rounding)).all(), CONVERGED, otherwise)
        return np.where(np.isfinite(residuals).all(), reason, NAN)
