"""The restarted generalised minimum residual method (Saad and Schultz, 1986)."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.errors import InputError

from ..graph.creation import arange
from ..graph.loops import MOST_STEPS, loop
from ..graph.ports import tap
from ..graph.sync import on_host
from ..graph.tracing import deferred
from . import arnoldi
from .arguments import require_callable, whole, with_info
from .info import RUNNING, STAGNATION
from .system import Attempt, System, dot, has_ended, no_worse, norm

_LEAST_PROGRESS = 1e-9
"""A cycle that takes a smaller share off the residual has stagnated."""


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
) -> tuple[Any, Any]:
    """Solves `A x = b` for any square A, with the arguments and the ending of `cg`.

    As in SciPy, M is applied on the left, and `maxiter` counts cycles of `restart` iterations (20
    by default). `info.iterations` counts the iterations.

    With `callback_type` "x", `callback` gets x after each cycle. With "pr_norm" it gets the
    preconditioned residual over `|b|` after each iteration. "legacy" is "pr_norm", and makes
    `maxiter` count iterations.
    """
    kind = _callback_kind(callback, callback_type)
    with deferred():
        system = System(A, b, x0, M, rtol, atol, callback if kind == "x" else None, residuals)
        restart = whole(20 if restart is None else restart, "restart", least=1)
        limit = system.step_limit(maxiter)
        cycles, iterations = (MOST_STEPS, limit) if kind == "legacy" else (limit, MOST_STEPS)
        watch = callback if kind != "x" else None
        end = _cycles(system, max(1, min(restart, len(system.b))), cycles, iterations, watch)
        ending = (*system.ending(end.attempt), *([] if kind == "legacy" else [end.cycles]))
        del system, end
    return with_info(*ending, like=b)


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
    """The preconditioned residual, which a cycle minimises."""
    aim: Any
    """Falls below 1 while a small z has not meant a small residual."""
    cycles: Any
    V: Any


def _cycles(
    system: System, restart: int, most_cycles: Any, most_iterations: Any, watch: Any
) -> _Restart:
    def cycle(old: _Restart) -> _Restart:
        last, first = old.attempt, arnoldi.started(old.V, old.z)
        share = old.aim * system.tolerance / last.residual

        def report(left: Any) -> None:
            system.report(None, left * last.residual)
            if watch:
                tap(watch, left * first.size / system.size)

        steps = np.minimum(restart, most_iterations - last.iterations)
        (j, V, H, _, size, _), _, left = _minimised(system, first, steps, share, report)
        x = last.x + V[:, :j] @ on_host(_least_squares, H, j, size, first.size, like=H[0])
        r = system.b - system.A @ x
        z = system.precondition(r)
        system.report(x, None)

        iterations, cycles = last.iterations + j, old.cycles + 1
        stalled = ~(norm(z).astype(float) < (1 - _LEAST_PROGRESS) * first.size.astype(float))
        fault = np.where(stalled | (norm(z) == 0), STAGNATION, RUNNING)
        spent = (cycles >= most_cycles) | (iterations >= most_iterations)
        attempt = no_worse(system.judge(x, r, iterations, fault, spent), last)
        return _Restart(attempt, z, np.where(left <= share, old.aim / 4, old.aim), cycles, V)

    start = system.start(np.minimum(most_cycles, most_iterations))
    V = np.zeros_like(start.r, shape=(len(start.r), restart))
    first = _Restart(start, system.precondition(start.r), system.eps.dtype.type(1), np.int64(0), V)
    return loop(cycle, first, steps=most_cycles, until=lambda state: has_ended(state.attempt))


def _minimised(
    system: System, basis: arnoldi.Basis, steps: Any, share: Any, report: Callable[[Any], None]
) -> tuple[arnoldi.Basis, Any, Any]:
    """Extends the basis until only a `share` of the residual is left.

    Of the rotations that make H triangular, the last row of their product tells what is left.
    """

    def step(state: tuple[arnoldi.Basis, Any, Any]) -> tuple[arnoldi.Basis, Any, Any]:
        basis, row, left = state
        basis, column = arnoldi.extended(basis, lambda v: system.precondition(system.A @ v))
        diagonal = dot(row, column)
        length = np.hypot(abs(diagonal), basis.size)
        c, s = diagonal / length, np.where(length > 0, basis.size / length, 1)
        report(s * left)
        return basis, np.where(rows == basis.j, c.conj(), -s * row), s * left

    rows = arange(len(basis.H))
    return loop(
        step,
        (basis, (rows == 0).astype(system.dtype), system.eps.dtype.type(1)),
        steps=np.where(basis.size > 0, steps, 0),
        until=lambda state: (state[2] <= share) | state[0].exhausted,
    )


def _least_squares(H: np.ndarray, j: int, size: float, first: float) -> np.ndarray:
    """The y that minimises `|first e_0 - H y|`, where H has j columns and ends with `size`."""
    y = np.zeros(len(H), H.dtype)
    if j:
        tall = np.vstack([H[:j, :j], size * np.eye(1, j, j - 1)])
        if not np.isfinite(tall).all():
            return y + np.nan
        y[:j] = np.linalg.lstsq(tall, first * np.eye(j + 1)[0], np.finfo(H.dtype).eps)[0]
    return y
