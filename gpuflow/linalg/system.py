"""A linear system as its solvers see it, and the rule that says when one is solved."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.gauges import gauge
from ..array.loops import loop
from .arguments import SWEEPS, require_at_least_zero, setting, step_limit, unit_scale, vector
from .info import BREAKDOWN, CONVERGED, MAXITER, NAN, RUNNING, STAGNATION
from .operators import as_square, product_dtype, require_two_axes
from .preconditioners.names import as_preconditioner
from .watcher import as_watcher

_PROGRESS = 0.9
"""A restart that leaves more than this share of the residual has stagnated."""
_ASTRAY = 10
"""A measure of progress that rises by this factor has turned back."""


def dot(x: Any, y: Any) -> Any:
    """Column by column, and conjugating x."""
    return np.vecdot(x, y, axis=0)  # type: ignore[call-overload]


def norm(x: Any) -> Any:
    return np.sqrt(dot(x, x).real)


def ratio(numerator: Any, denominator: Any) -> Any:
    """Zero where the denominator is."""
    return np.where(denominator == 0, 0, numerator / denominator)


class Attempt(NamedTuple):
    """An answer with its true residual. With several columns, each scalar is a vector."""

    x: Any
    r: Any
    residual: Any
    iterations: Any
    reason: Any


class Valley(NamedTuple):
    """The iteration at which a method's measure of progress was lowest.

    A method that cannot converge may do well for a while and then diverge. Keeping the best
    iterate would cost a pass over x in every iteration, so only its number is kept, and `solved`
    repeats the iterations up to it if they turn out to be needed.
    """

    lowest: Any
    iterations: Any
    highest: Any
    """Since then."""
    residual: Any = None
    """At that iteration, if the measure is something else."""

    def after(self, measure: Any, iterations: Any, residual: Any = None) -> "Valley":
        # Once an iteration has gone far astray, its running values are no longer true.
        is_sound = self.highest * float(np.finfo(measure.dtype).eps) ** 0.25 < self.lowest
        lower = is_sound & (measure < _PROGRESS * self.lowest)
        return Valley(
            np.where(lower, measure, self.lowest),
            np.where(lower, iterations, self.iterations),
            np.where(lower, measure, np.maximum(self.highest, measure)),
            None if residual is None else np.where(lower, residual, self.residual),
        )

    def is_better_than(self, residual: Any) -> Any:
        """Whether the method has since turned back, and has gained nothing by this residual."""
        own = self.lowest if self.residual is None else self.residual
        return (self.highest > _ASTRAY * self.lowest) & ~(residual < _PROGRESS * own)


class System:
    """`A x = b` in one inexact dtype, scaled so that b is near 1.

    With `rescaled`, A and M are scaled to be near 1 too, for a method that squares their products.
    All the factors are powers of two, and so change no digit.
    """

    def __init__(
        self,
        A: Any,
        b: Any,
        x0: Any,
        M: Any,
        rtol: Any,
        atol: Any,
        callback: Callable[[Any], Any] | None = None,
        residuals: list[Any] | None = None,
        *,
        columns: bool = False,
        rescaled: bool = True,
    ) -> None:
        require_at_least_zero(rtol=rtol, atol=atol)
        self._watcher = as_watcher(callback, residuals)
        require_two_axes(A, "A")
        b = vector(b, "b", columns)
        self.A = as_square(A, "A", len(b))
        self.M = as_preconditioner(M, self.A)
        self.most_iterations: Any = None

        guess = _guess(x0, b, columns)
        dtype = product_dtype(self.A, np.result_type(b.dtype, getattr(guess, "dtype", b.dtype)))
        if self.M and product_dtype(self.M, dtype).kind == "c":
            dtype = np.result_type(dtype, np.complex64)
        self.dtype, self.eps = dtype, np.finfo(dtype).eps
        scale = unit_scale(b).astype(self.eps.dtype)
        self.b = b.astype(dtype) / scale
        self.size = norm(self.b)
        rtol, atol = setting(rtol, float), setting(atol, float)
        tolerance = np.maximum(rtol * self.size, atol / scale).astype(self.eps.dtype)
        self.tolerance = np.where(self.size > 0, tolerance, 0)
        self._unit = np.where(self.size > 0, self.size, 1)
        self._x0 = None if isinstance(x0, np.ndarray) and not x0.any() else guess
        self.gain_of_M = self._gain_of(self.M) if rescaled and self.M else None
        if self.gain_of_M is not None and self.A._matrix is None:
            self._gain = 1 / self.gain_of_M  # an operator's product may be dear, and M inverts it
        else:
            self._gain = self._gain_of(self.A) if rescaled else None
        self._scale, self._x_scale = scale, _divided(scale, self._gain)

    def _gain_of(self, operator: Any) -> Any:
        gain = unit_scale(operator @ self.b).astype(self.eps.dtype)
        return np.where(np.isfinite(gain) & np.isfinite(1 / gain), gain, 1)

    def step_limit(self, maxiter: Any, sweeps: int = SWEEPS) -> Any:
        return step_limit(sweeps * len(self.b) if maxiter is None else maxiter)

    def times(self, x: Any) -> Any:
        return _divided(self.A @ x, self._gain)

    def precondition(self, r: Any) -> Any:
        return _divided((self.M @ r).astype(self.dtype), self.gain_of_M) if self.M else r

    def start(self, maxiter: Any) -> Attempt:
        x, r = np.zeros_like(self.b), self.b
        if self._x0 is not None:
            guess = self._x0
            if isinstance(guess, str):
                guess = ((self.M @ r).astype(self.dtype) if self.M else r) * self._scale
            x = np.where(self.size > 0, guess / self._x_scale, x)
            r = self.b - self.times(x)
        return self.judge(x, r, np.zeros_like(self.size, np.int64), RUNNING, maxiter <= 0)

    def judge(self, x: Any, r: Any, iterations: Any, fault: Any, spent: Any) -> Attempt:
        """`r` is the true residual, which alone can say converged."""
        residual = norm(r)
        reason = np.where((fault == RUNNING) & spent, MAXITER, fault)
        reason = np.where(np.isfinite(residual), reason, NAN)
        reason = np.where(residual <= self.tolerance, CONVERGED, reason)
        return Attempt(x, r, residual, iterations, reason)

    def report(self, x: Any, residual: Any) -> None:
        """Tells the user, and those who watch, of an iteration."""
        self.report_iterate(x)
        self.report_residual(x, residual)

    def report_iterate(self, x: Any) -> None:
        if self._watcher.callback:
            self._watcher.see_iterate(x * self._x_scale)

    def report_residual(self, x: Any, residual: Any, share: Any = None, when: Any = None) -> None:
        """With `share`, the iteration has left only that much of the `residual` of x."""
        relative = self._relative(residual if share is None else share * residual)
        gauge(relative, self._relative(self.tolerance), self.most_iterations)
        if self._watcher.residuals is not None:
            share = 1 if share is None else share
            self._watcher.see_residual(relative, x * self._x_scale, share, when)

    def ending(self, end: Attempt) -> tuple[Any, Any, Any, Any]:
        """At the user's scale, where the answer may not exist."""
        x = end.x * self._x_scale
        intact = norm(x / self._x_scale - end.x) <= self.eps * norm(end.x)
        residual = np.where(intact, self._relative(end.residual), np.nan)
        return x, np.where(intact, end.reason, NAN), end.iterations, residual

    def _relative(self, residual: Any) -> Any:
        return residual / self._unit


def _divided(value: Any, gain: Any) -> Any:
    return value if gain is None else value * (1 / gain)


Method = Callable[[System, Attempt, Any, Any], Any]
"""Iterates from an attempt until its running residual meets a target, or it has reached `maxiter`.

Its result has `x`, `iterations`, a `valley`, and as `fault` a reason or RUNNING.
"""


class _Restart(NamedTuple):
    attempt: Attempt
    limit: Any
    """The count of iterations at which the next run stops."""
    fault: Any
    """If the next run repeats the last one up to its valley, how that ended. Otherwise -1."""


def solved(system: System, method: Method, maxiter: Any) -> tuple[Any, Any, Any, Any]:
    """Runs the method again from the true residual, for as long as that falls."""

    def restart(state: _Restart) -> _Restart:
        last, is_repeat = state.attempt, state.fault >= 0
        running, again = last.reason == RUNNING, last.iterations > 0
        # After a false ending, aim well below the residual, so that no progress means stagnation.
        target = np.where(again, np.minimum(system.tolerance, last.residual / 2), system.tolerance)
        end = method(system, last, np.where(running, target, np.inf), state.limit)
        r = system.b - system.times(end.x)
        progress, spent = norm(r) <= _PROGRESS * last.residual, end.iterations >= maxiter
        fault = np.where(is_repeat, state.fault, end.fault)
        fault = np.where((fault == BREAKDOWN) & progress, RUNNING, fault)
        fault = np.where((fault == RUNNING) & again & ~progress & ~spent, STAGNATION, fault)
        new = system.judge(end.x, r, end.iterations, np.where(running, fault, last.reason), spent)

        steps = end.valley.iterations - last.iterations
        repeats = running & ~is_repeat & (new.reason != CONVERGED)
        repeats &= (steps > 0) & (steps <= maxiter - end.iterations)
        repeats &= end.valley.is_better_than(new.residual)
        anew = last._replace(iterations=end.iterations)
        pairs = zip(anew, no_worse(new, last), strict=True)
        return _Restart(
            Attempt(*(np.where(repeats, *pair) for pair in pairs)),
            np.where(repeats, end.iterations + steps, maxiter),
            np.where(repeats, end.fault, -1),
        )

    system.most_iterations = maxiter
    start = system.start(maxiter)
    first = _Restart(start, start.iterations + maxiter, np.zeros_like(start.reason) - 1)
    end = loop(restart, first, steps=maxiter, until=lambda state: has_ended(state.attempt))
    return system.ending(end.attempt)


def has_ended(attempt: Attempt) -> Any:
    return (attempt.reason != RUNNING).all()


def no_worse(new: Attempt, last: Attempt) -> Attempt:
    """An attempt that has failed gives way to the one before, if that was better."""
    back = (new.reason > MAXITER) & ~(new.residual <= last.residual)
    x, residual = np.where(back, last.x, new.x), np.where(back, last.residual, new.residual)
    return new._replace(x=x, residual=residual)


def _guess(x0: Any, b: Any, columns: bool) -> Any:
    if isinstance(x0, str) and x0 != "Mb":
        raise InputError(f'x0 is {x0!r}; by name there is only "Mb"')
    if x0 is None or isinstance(x0, str):
        return x0
    guess = vector(x0, "x0", columns)
    if guess.shape != b.shape:
        raise InputError(f"x0 has shape {guess.shape}, but b has {b.shape}")
    return guess
