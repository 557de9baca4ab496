"""Solves a badly scaled square system, with a stopping test that does not depend on its units.

A few huge rows blind `|r| <= rtol |b|` to all the others, and so they do any fixed scaling of it if
they hold a boundary by a penalty. So each row is also held to the size of its own terms,
`w = |A| |x| + |b|`, which scales with the row and ignores the columns: `|r / w| <= rtol |b / w|`.
Until both tests hold, the method is run again on the residual.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..array.loops import loop
from ..array.sync import fetch, sync_in
from ..trace import trees
from ..trace.tracing import current_trace
from .arguments import setting
from .info import CONVERGED, MAXITER, NAN, RUNNING, STAGNATION, ending_of
from .magnitudes import PROBES, inverse, length, row_sizes, times
from .operators import Operator, product_dtype
from .survey import Units
from .system import ratio
from .trace_cache import traced_for_any_size
from .watcher import Watcher

_ROUNDING = 16
"""A row's residual cannot be told from zero within this many roundings of its terms."""
_MARGIN = 0.5
"""A pass aims this far below what is needed, so that another is seldom wanted."""
_BY_ROW = 0.1
"""The rows' test is often harder by about this, so a quick method aims lower from the start."""
_MOST_PASSES = 16


class InUsersUnits(Watcher):
    """Reports in the user's units for a solver of y, where x is `start + columns * y`."""

    def __init__(self, watcher: Watcher, A: Operator, b: Any, start: Any, columns: Any) -> None:
        super().__init__(watcher.callback, watcher.residuals)
        self._A, self._b, self._start, self._columns = A, b, start, columns

    def see_iterate(self, x: Any) -> None:
        super().see_iterate(self._start + times(self._columns, x))

    def see_residual(self, relative: Any, x: Any, share: Any = 1, when: Any = None) -> None:
        r = self._b - self._A @ (self._start + times(self._columns, x))
        own = share * ratio(length(r), length(self._b))
        super().see_residual(own.astype(relative.dtype), x, when=when)


class _Judged(NamedTuple):
    """An answer, and what is left to do for it. With several columns, each scalar is a vector."""

    x: Any
    residual: Any
    """The relative residual, in the user's units."""
    distance: Any
    """A measure of the error that ignores the units, and is 1 for an x of zeros."""
    is_small: Any
    """Whether the whole residual meets the tolerance, in the user's units or in the scaled ones."""
    is_solved: Any
    is_final: Any
    """Whether it also meets the tolerance in the user's units, as far as rounding allows."""
    rest: Any
    """The scaled residual that the next pass must reduce."""
    aim: Any
    """The share of `rest` that the next pass may leave."""


class _State(NamedTuple):
    best: _Judged
    iterations: Any
    reason: Any
    limit: Any
    left: Any
    """The iterations that the next pass may take."""
    has_ended: Any
    verdict: Any
    """The reason to report if no pass follows. Deriving it later would take a sync point."""

    @classmethod
    def of(cls, best: _Judged, iterations: Any, reason: Any, limit: Any) -> "_State":
        best = best._replace(rest=np.where(reason == RUNNING, best.rest, 0))
        left, has_ended = limit - iterations.max(), (reason != RUNNING).all()
        verdict = np.where(
            best.is_solved, CONVERGED, np.where(reason == RUNNING, STAGNATION, reason)
        )
        return cls(best, iterations, reason, limit, left, has_ended, verdict)


class Refinement:
    def __init__(
        self, A: Operator, b: Any, units: Units, rtol: Any, atol: Any, is_quick: bool
    ) -> None:
        self._first_aim = _BY_ROW if is_quick else 1
        self._A, self._b, self._units = A, b, units._replace(spread=setting(units.spread, float))
        self._rtol, self._atol = setting(rtol, float), setting(atol, float)
        self._made_of = Refinement, A, b, self._units, self._rtol, self._atol, is_quick

    def solved(
        self, method: Callable[..., tuple[Any, Any]], x0: Any, limit: int, watcher: Watcher
    ) -> tuple[Any, ...]:
        """Returns x, its distance and its ending.

        `method` solves the scaled system for a given b.
        """
        is_watched = watcher.callback or watcher.residuals is not None

        def step(old: _State) -> _State:
            best, columns = old.best, self._units.columns
            seen = InUsersUnits(watcher, self._A, self._b, best.x, columns) if is_watched else None
            y, info = method(best.rest, best.aim, old.left, seen)
            return self._after(old, y, *map(sync_in, ending_of(info)))

        def has_ended(state: _State) -> Any:
            return state.has_ended

        state = self._start(x0, sync_in(np.int64(limit)))
        if current_trace():
            state = loop(step, state, steps=_MOST_PASSES, until=has_ended)
        else:
            for _ in range(_MOST_PASSES):
                if fetch([state.has_ended], trees.leaves(state))[0]:
                    break
                state = step(state)
        best = state.best
        return best.x, best.distance, state.verdict, state.iterations, best.residual

    @traced_for_any_size
    def _start(self, x0: Any, limit: Any) -> _State:
        b = self._b
        dtype = product_dtype(self._A, b.dtype if x0 is None else np.result_type(b.dtype, x0.dtype))
        x = np.zeros_like(b, dtype)
        if x0 is None:
            first = self._judged_by(x, b - x, abs(b - x))
        else:
            first = self._judged(np.where(length(b) > 0, x0, x))
        reason = np.where(first.is_final, CONVERGED, np.where(limit > 0, RUNNING, MAXITER))
        return _State.of(first, np.zeros_like(reason, np.int64), reason, limit)

    @traced_for_any_size
    def _after(self, old: _State, y: Any, fault: Any, steps: Any, share: Any) -> _State:
        """The state after a pass, whose correction `y` left a `share` of its residual."""
        last, running = old.best, old.reason == RUNNING
        new = self._judged(last.x + times(self._units.columns, y))
        iterations = old.iterations + steps
        # The first pass may fail to meet its aim only because rounding hides it in the huge rows.
        gains = np.where(new.is_small, share < 0.5, new.distance < last.distance / 2)
        goes_on = gains & ((fault == CONVERGED) | new.is_small)
        reason = np.where(goes_on, RUNNING, np.where(fault == CONVERGED, STAGNATION, fault))
        reason = np.where(goes_on & (iterations >= old.limit), MAXITER, reason)
        reason = np.where(np.isfinite(new.residual), reason, NAN)
        is_better = running & (share < 1) & np.isfinite(new.residual)
        is_better &= new.is_solved | ~last.is_solved
        best = _Judged(*(np.where(is_better, *pair) for pair in zip(new, last, strict=True)))
        reason = np.where(best.is_final, CONVERGED, reason)
        return _State.of(best, iterations, np.where(running, reason, old.reason), old.limit)

    def _judged(self, x: Any) -> _Judged:
        return self._judged_by(x, self._b - self._A @ x, self._terms(x))

    def _judged_by(self, x: Any, r: Any, w: Any) -> _Judged:
        b, rtol, (rows, _, spread), eps = self._b, self._rtol, self._units, np.finfo(x.dtype).eps
        size, whole = length(b), length(r)
        plain, even = ratio(whole, size), ratio(length(times(rows, r)), length(times(rows, b)))
        is_small = np.minimum(plain, even) <= rtol

        rest = np.where(is_small & (abs(r) <= _ROUNDING * eps * w), 0, r)
        shares, unit = ratio(abs(rest), w), length(ratio(abs(b), w))
        by_row = np.where(spread > 1, ratio(length(shares), unit), 0)
        as_given, is_tiny = ratio(length(rest), size), whole <= self._atol
        is_solved = is_tiny | (is_small & (by_row <= rtol))
        is_final = is_tiny | (is_solved & (as_given <= rtol))

        # The rows that fail may hold only a small part of the residual, and that part must fall.
        rest = times(rows, rest)
        failing = np.where(shares * _root_of_length(b, shares) > rtol * unit, rest, 0)
        aim = np.where(by_row > rtol, rtol / by_row * ratio(length(failing), length(rest)), 1)
        aim = np.clip(np.minimum(aim, rtol / as_given), float(eps) ** 0.5, 0.2)
        aim = np.maximum(
            np.where(is_small, aim, self._first_aim * rtol / even), ratio(self._atol, whole)
        )
        aim = np.where(is_final, 1, _MARGIN * aim)
        distance = np.maximum(even, by_row / (1 + by_row))
        return _Judged(x, plain, distance, is_small, is_solved, is_final, rest, aim)

    def _terms(self, x: Any) -> Any:
        """Estimates `|A| |x| + |b|`, with a floor under x, since a solution may decay for ever.

        The floor is so low that what lies under it is negligible in the user's units too.
        """
        _, columns, spread = self._units
        y = x if columns is None else times(inverse(columns), x)
        floor = (length(y) / _root_of_length(y, spread) / spread).astype(np.finfo(x.dtype).dtype)
        weights = times(columns, abs(y) + floor)
        return abs(self._b) + row_sizes(self._A, weights, np.where(spread > 1, PROBES, 0))


def _root_of_length(x: Any, like: Any) -> Any:
    return np.sqrt(sync_in(float(max(len(x), 1)))).astype(like.dtype)
