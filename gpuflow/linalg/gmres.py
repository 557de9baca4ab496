"""The restarted generalised minimum residual method (Saad and Schultz, 1986)."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.creation import arange
from ..array.loops import MOST_STEPS, loop
from ..array.ports import tap
from ..array.sync import on_host
from . import arnoldi
from .arguments import require_callable, whole
from .info import RUNNING, STAGNATION
from .krylov import Given, run
from .operators import may_vary
from .system import Attempt, System, dot, has_ended, no_worse, norm
from .trace_cache import traced_once

_LEAST_PROGRESS = 1e-9
"""A cycle that takes a smaller share off the residual has stagnated."""
_LONG = 1 << 15
"""From this many rows on, reading the basis takes most of an iteration's time."""
_HARMLESS = 1e-3
_SINGULAR = 0.25
_SMALL = 64
"""Up to this many columns, one block of threads solves the least squares sooner than the host."""


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = 1e-5,
    atol: Any = 0.0,
    restart: int | None = None,
    maxiter: Any = None,
    M: Any = None,
    callback: Callable[[Any], Any] | None = None,
    callback_type: str | None = None,
    residuals: list[Any] | None = None,
    compress: bool = True,
    flexible: bool | None = None,
) -> tuple[Any, Any]:
    """Solves `A x = b` for any square A, with the arguments and the results of `cg`.

    Converged means `|b - A x| <= max(rtol |b|, atol)`, recomputed after each cycle.

    As in SciPy, M is applied on the left, and a cycle is `restart` iterations, 20 by default.
    `maxiter`, which is 10 n by default, and the integer `info` count cycles. `info.iterations`
    always counts iterations.

    With `flexible`, M is applied on the right and may vary, as an inner solve does (Saad, 1993).
    That stores a second basis. It is the default if M is a traced function or an `Operator` that is
    not known to be linear, unless a callback asks for the preconditioned residual.

    With `callback_type` "x", `callback` gets x after each cycle. With "pr_norm" it gets the
    preconditioned residual over `|b|` after each iteration. "legacy" is "pr_norm", and makes
    `maxiter` and the integer count iterations.

    Each iteration reads the whole basis. So with `compress`, a double-precision solve of 32,768
    rows or more stores the basis in single precision during cycles that gain too little to be hurt
    by it (Aliaga and others, 2022). It judges that from the cycle before: the rounding, as
    amplified by that cycle's least-squares problem, must be under 0.1% both of what the cycle
    gained and of the residual that it left. The first cycle, all arithmetic, x and the residuals
    stay in double precision. Compression takes 50% more memory, and `flexible` turns it off.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.linalg.gmres(A, b, rtol=1e-10)
    >>> x.round(6), info.reason
    (array([1., 2., 3., 4.]), 'converged')
    """
    kind = _callback_kind(callback, callback_type)
    given = Given(A, b, x0, M, rtol, atol, maxiter, callback, residuals)
    restart = 20 if restart is None else restart
    flexible = kind == "x" and may_vary(M) if flexible is None else bool(flexible)
    return run("gmres", _solved, given, kind == "legacy", kind == "x", restart, compress, flexible)


def by_iterations(given: Given, restart: int) -> tuple[Any, Any]:
    """GMRES with `maxiter` in iterations, as the other solvers have it, and M on the right."""
    return run("gmres", _solved, given, True, True, restart, True, True)


@traced_once
def _solved(
    is_legacy: bool,
    reports_x: bool,
    restart: int,
    compress: bool,
    flexible: bool,
    maxiter: Any,
    A: Any,
    *options: Any,
    b: Any,
    x0: Any,
) -> tuple[Any, ...]:
    M, rtol, atol, callback, residuals = options
    of_x, of_norm = (callback, None) if reports_x else (None, callback)
    system = System(A, b, x0, M, rtol, atol, of_x, residuals)
    limit = system.step_limit(maxiter)
    cycles, iterations = (MOST_STEPS, limit) if is_legacy else (limit, MOST_STEPS)
    flexible &= M is not None
    ending = Cycles(system, restart, cycles, iterations, of_norm, compress, flexible).solved()
    return ending[:-1] if is_legacy else ending


def _callback_kind(callback: Any, kind: str | None) -> str:
    require_callable(callback)
    if kind not in (None, "x", "pr_norm", "legacy"):
        raise InputError(f'callback_type must be "x", "pr_norm" or "legacy", not {kind!r}')
    if callback and kind is None:
        message = "gmres called without specifying `callback_type`, so maxiter counts iterations"
        warnings.warn(message, DeprecationWarning, stacklevel=3)
    return (kind or "legacy") if callback else "x"


class _Restart(NamedTuple):
    attempt: Attempt
    z: Any
    """The residual that a cycle minimises, preconditioned if M is on the left."""
    aim: Any
    """Tightens the cycles' target while a small z has not meant a small true residual."""
    cycles: Any
    compressible: Any
    """Whether the last cycle would have done as well with its basis in single precision."""


@dataclass(frozen=True)
class Cycles:
    system: System
    restart: int
    most_cycles: Any
    most_iterations: Any
    watch: Callable[[Any], Any] | None
    compress: bool
    flexible: bool

    def _minimand(self, r: Any) -> Any:
        return r if self.flexible else self.system.precondition(r)

    def solved(self) -> tuple[Any, ...]:
        """Solves the system. Returns its ending and the number of cycles taken."""
        system, wide = self.system, self.system.dtype
        restart = whole(self.restart, "restart", least=1)
        in_cycles = np.minimum(self.most_cycles, MOST_STEPS // restart) * restart
        system.most_iterations = np.minimum(self.most_iterations, in_cycles)
        start = system.start(np.minimum(self.most_cycles, self.most_iterations))
        aim = system.eps.dtype.type(1)
        first = _Restart(start, self._minimand(start.r), aim, np.int64(0), np.False_)
        narrow = np.dtype(np.complex64 if wide.kind == "c" else np.float32)
        if self.compress and not self.flexible and narrow != wide and len(system.b) >= _LONG:
            end = loop(
                lambda state: self._run(self._run(state, wide, False), narrow, True),
                first,
                steps=self.most_cycles,
                until=lambda state: has_ended(state.attempt),
            )
        else:
            end = self._run(first, wide, None)
        return *system.ending(end.attempt), end.cycles

    def _run(self, start: _Restart, dtype: np.dtype, compressible: bool | None) -> _Restart:
        """Runs cycles with a basis of one dtype, for as long as that dtype suits them."""
        rows = len(self.system.b)
        columns = max(1, min(whole(self.restart, "restart", least=1), rows))

        def until(state: tuple[_Restart, Any, Any]) -> Any:
            unsuited = compressible is not None and state[0].compressible != compressible
            return has_ended(state[0].attempt) | unsuited

        room = np.zeros_like(start.z, dtype, shape=(rows, columns))
        first = start, room, room if self.flexible else None
        return loop(self._cycle, first, steps=self.most_cycles, until=until)[0]

    def _cycle(self, state: tuple[_Restart, Any, Any]) -> tuple[_Restart, Any, Any]:
        """Runs one cycle. The state's arrays store the basis, and its image under a flexible M."""
        system, (old, V, Z) = self.system, state
        last, first = old.attempt, arnoldi.started(V, old.z)
        share = old.aim * system.tolerance / last.residual

        def report(left: Any, when: Any) -> None:
            system.report_residual(last.x, last.residual, left, when)
            if self.watch:
                size = first.size * system.gain_of_M if system.M and Z is None else first.size
                tap(self.watch, left * size / system.size, when=when)

        steps = np.minimum(V.shape[1], self.most_iterations - last.iterations)
        (j, V, H, _, size, _), Z, _, left = _minimised(system, first, Z, steps, share, report)
        elsewhere = partial(on_host, _least_squares, like=(H[0], np.False_))
        y, compressible = (_least_squares if len(H) <= _SMALL else elsewhere)(H, j, size, left)
        x = last.x + (V if Z is None else Z)[:, :j] @ y * first.size
        r = system.b - system.times(x)
        z = self._minimand(r)
        system.report_iterate(x)

        iterations, cycles = last.iterations + j, old.cycles + 1
        falls = norm(z).astype(float) < (1 - _LEAST_PROGRESS) * first.size.astype(float)
        stalled = (norm(z) == 0) | (~falls & (V.dtype == x.dtype))
        spent = (cycles >= self.most_cycles) | (iterations >= self.most_iterations)
        attempt = system.judge(x, r, iterations, np.where(stalled, STAGNATION, RUNNING), spent)
        aim = np.where(left <= share, old.aim / 4, old.aim)
        return _Restart(no_worse(attempt, last), z, aim, cycles, compressible & falls), V, Z


class _Step(NamedTuple):
    basis: arnoldi.Basis
    Z: Any
    row: Any
    """The last row of the product of the rotations that make H triangular."""
    left: Any
    """The share of the residual that is left."""


def _minimised(
    system: System,
    basis: arnoldi.Basis,
    Z: Any,
    steps: Any,
    share: Any,
    report: Callable[..., None],
) -> _Step:
    """Extends the basis until only a `share` of the residual is left."""

    def step(state: _Step) -> _Step:
        old, Z, row, left = state
        if Z is None:
            basis, column = arnoldi.extended(old, lambda v: system.precondition(system.times(v)))
        else:
            z = system.precondition(old.u)
            basis, column = arnoldi.extended(old, lambda _: system.times(z), is_linear=False)
            Z = Z.at[:, old.j].set(z * (1 / old.size))
        diagonal, grown = dot(row, column), basis.j > old.j
        length = np.hypot(abs(diagonal), basis.size)
        c, s = diagonal / length, np.where(grown & (length > 0), basis.size / length, 1)
        report(s * left, grown)
        return _Step(basis, Z, np.where(rows == basis.j, c.conj(), -s * row), s * left)

    rows = arange(len(basis.H))
    return loop(
        step,
        _Step(basis, Z, (rows == 0).astype(system.dtype), system.eps.dtype.type(1)),
        steps=np.where(basis.size > 0, steps, 0),
        until=lambda state: (state.left <= share) | state.basis.exhausted,
    )


def _least_squares(H: Any, j: Any, size: Any, left: Any) -> tuple[Any, Any]:
    """The y that minimises `|e_0 - H y|`, where H has j columns and ends with `size`.

    Also returns whether a basis in single precision would have spoilt little of y's gain.
    """
    m = len(H)
    row, column = np.arange(m + 1)[:, None], np.arange(m + 1)
    tall = np.where((row < j) & (column < j), np.pad(H.astype(np.result_type(H, float)), (0, 1)), 0)
    tall = np.where((row == j) & (column == j - 1), size, tall)
    largest = abs(tall).max()
    R: Any = np.linalg.qr(np.where((row == 0) & (column == m), 1, tall), "r")[:m]
    rounding = np.finfo(H.dtype).eps * largest
    is_idle = abs(R.diagonal()) <= rounding
    inverse = np.linalg.inv(np.where(is_idle[:, None], row[:m] == column[:m], R[:, :m]))
    # It stops before the first column with which the triangle is singular but for rounding.
    is_sound = ~is_idle & ~(np.linalg.norm(inverse, axis=0) * rounding >= _SINGULAR)
    count = np.where(is_sound, m, column[:m]).min()
    y = np.where(column[:m] < count, inverse * R[:, m], 0).sum(axis=1)
    noise = np.finfo(np.float32).eps * largest * np.linalg.norm(y)
    return y.astype(H.dtype), noise < _HARMLESS * left * np.sqrt(np.maximum(0, 1 - left * left))
