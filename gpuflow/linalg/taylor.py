"""`exp(t A) B` by steps of a truncated Taylor series (Al-Mohy and Higham, "Computing the action of
the matrix exponential, with an application to exponential integrators", SIAM J. Sci. Comput. 33,
2011, algorithm 3.2).

The paper's step length rests on norms of powers of A. Here those are estimates, so each step also
tests its own series, and is halved if that did not converge or lost digits to cancellation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.creation import random
from ..array.loops import MOST_STEPS, loop
from ..array.ports import tap
from ..array.sync import check, sync_in
from .operators import Operator

_MOST_TERMS = 55
_POWER = 8
"""The highest p for which the paper's `alpha_p` bounds the error of `_MOST_TERMS` terms."""
_MOST_STEPS = 10**7
_RETRY_EVERY = 8
"""A halved step is doubled again after this many steps, in case the cause has passed."""


class _Precision(NamedTuple):
    reach: float
    """A step's `|h A|`. The paper allows 9.9 in double; less leaves room for a low estimate."""
    cancellation: float
    """How many times larger than the sum its largest term may be."""


_PRECISIONS = {32: _Precision(3.0, 30.0), 64: _Precision(8.0, 1e4)}


class _Series(NamedTuple):
    total: Any
    term: Any
    size: Any
    """The term's size in each column.

    `peak` is the largest so far, and `result` the total's size.
    """
    peak: Any
    result: Any
    degree: Any
    converged: Any


class _Walk(NamedTuple):
    F: Any
    h: Any
    left: Any
    halvings: Any
    finite: Any


class Exponential:
    """`exp(t A)`, as `exp(t shift) exp(t (A - shift I))`. Any shift gives the same answer."""

    def __init__(self, A: Operator, dtype: np.dtype, trace: Any, horizon: float) -> None:
        """`horizon` is the largest `|t|` that will be asked for."""
        self.A, self.dtype, self.eps = A, dtype, np.finfo(dtype).eps
        self.precision = _PRECISIONS[np.finfo(dtype).bits]
        n = A.shape[0]
        uniform = random(n, 1, self.eps.dtype)
        probe = np.where(uniform < 0.5, uniform - 1, uniform).astype(dtype)  # none is near zero
        if trace is not None:
            mean: Any = sync_in(trace) / n
        else:  # Hutchinson's estimate is one product, but the diagonal would take a job
            mean = np.vdot(probe, A @ probe) / np.vdot(probe, probe)
        self.shift = (mean if dtype.kind == "c" else mean.real).astype(dtype)
        self.norm = self._power_norm(probe, self.shift, True)
        if trace is None:  # far from normal, the estimated shift is worse than none
            matters = ~(self.norm * horizon <= self.precision.reach)
            plain = self._power_norm(probe, np.zeros_like(self.shift), matters)
            worse = matters & ~(self.norm < plain)
            self.shift = np.where(worse, 0, self.shift)
            self.norm = np.where(worse, plain, self.norm)

    def advanced(self, B: Any, t: Any, now: Any, callback: Callable[..., Any] | None) -> Any:
        """`exp(t A) B`, which is the state at the time `now`."""

        def step(old: _Walk) -> _Walk:
            series = self._series(old.F, old.h.astype(self.eps.dtype))
            # In two halves, for a factor that is out of range when the product is not.
            half = np.exp(old.h / 2 * self.shift).astype(self.dtype)
            intact = series.peak / self.precision.cancellation <= series.result
            finite = np.isfinite(series.result).all()
            good = series.converged & intact.all() & finite
            F = np.where(good, series.total * half * half, old.F)
            left = old.left - good
            if callback:
                tap(callback, now - left * old.h, F, when=good)
            doubles = good & (old.halvings > 0) & (left % _RETRY_EVERY == 0)
            return _Walk(
                F,
                old.h * np.where(good, np.where(doubles, 2, 1), 0.5),
                np.where(good, np.where(doubles, left // 2, left), 2 * left),
                old.halvings + ~good - doubles,
                finite,
            )

        needed = np.maximum(np.ceil(abs(t) * self.norm / self.precision.reach), 1)
        steps = np.where(t == 0, 0, np.where(needed <= _MOST_STEPS, needed, _MOST_STEPS + 1))
        first = _Walk(B, t / needed, steps.astype(np.int64), np.int64(0), ~np.isnan(self.norm))
        end = loop(
            step, first, steps=MOST_STEPS, until=lambda s: (s.left == 0) | (s.left > _MOST_STEPS)
        )
        overflow = InputError(f"exp(t A) B overflows {self.dtype}, or a product with A has a NaN")
        too_long = InputError(
            f"the norm of t A is too large: expm_multiply would take over {_MOST_STEPS:,} steps; "
            "check the scale of A, or take implicit steps with a linear solver"
        )
        finite = end.finite & np.isfinite(end.F).all()
        return check(~finite | (end.left == 0), check(finite, end.F, overflow), too_long)

    def _series(self, B: Any, h: Any) -> _Series:
        """Sums the series of one step, with one kernel for each term."""

        def add_term(old: _Series) -> _Series:
            degree = old.degree + 1
            term = self._shifted(old.term, self.shift) * (h / degree)
            total = old.total + term
            size, result = _largest(term), _largest(total)
            # Terms that are tiny but growing belong to a part of A that the estimate missed.
            small = (old.size + size <= self.eps / 2 * result) & (size <= old.size)
            peak = np.maximum(old.peak, size)
            return _Series(total, term, size, peak, result, degree, small.all())

        size = _largest(B)
        first = _Series(B, B, size, size, size, self.eps.dtype.type(0), np.False_)
        return loop(add_term, first, steps=_MOST_TERMS, until=lambda series: series.converged)

    def _power_norm(self, probe: Any, shift: Any, wanted: Any) -> Any:
        """Estimates the paper's `alpha_p` from below: the larger of `|A^q|^(1/q)` for q = p, p + 1.

        It needs no transpose, and is far less than `|A|` for a matrix that is far from normal.
        """

        def multiply(state: tuple[Any, ...]) -> tuple[Any, ...]:
            x, size, _, logarithm = state
            y = self._shifted(x / np.where(size > 0, size, 1), shift)
            size = _largest(y)
            return y, size, logarithm, logarithm + np.log(size.astype(float))

        first = probe, _largest(probe), np.float64(0), np.float64(0)
        *_, lower, higher = loop(multiply, first, steps=np.where(wanted, _POWER + 1, 0))
        return np.exp(np.maximum(lower / _POWER, higher / (_POWER + 1)))

    def _shifted(self, x: Any, shift: Any) -> Any:
        return (self.A @ x).astype(self.dtype) - shift * x


def _largest(x: Any) -> Any:
    return abs(x).max(axis=0)
