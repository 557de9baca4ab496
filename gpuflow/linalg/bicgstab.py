"""The stabilised biconjugate gradient method (van der Vorst, 1992)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..array.loops import loop
from .info import BREAKDOWN, NAN, RUNNING
from .krylov import Given, run, solver_of
from .system import Attempt, System, Valley, dot, norm, ratio


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
    callback: Callable[[Any], Any] | None = None,
    residuals: list[Any] | None = None,
) -> tuple[Any, Any]:
    """Solves `A x = b` for any square A, with the arguments and the results of `cg`.

    Converged means `|b - A x| <= max(rtol |b|, atol)` for the recomputed residual. An iteration
    takes two products, and `maxiter` is 10 n by default. After a breakdown the method starts again,
    if it has made progress.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.linalg.bicgstab(A, b, rtol=1e-10)
    >>> x.round(6), info.reason
    (array([1., 2., 3., 4.]), 'converged')
    """
    return run("bicgstab", _SOLVER, Given(A, b, x0, M, rtol, atol, maxiter, callback, residuals))


class _State(NamedTuple):
    x: Any
    r: Any
    p: Any
    rho: Any
    residual: Any
    iterations: Any
    fault: Any
    valley: Valley


def _iterate(system: System, start: Attempt, target: Any, maxiter: Any) -> _State:
    shadow = start.r

    def step(old: _State) -> _State:
        y = system.precondition(old.p)
        v = system.times(y)
        pivot = dot(shadow, v)
        alpha = ratio(old.rho, pivot)
        s = old.r - alpha * v
        z = system.precondition(s)
        t = system.times(z)
        omega = ratio(dot(t, s), dot(t, t).real)
        x = old.x + alpha * y + omega * z
        r = s - omega * t
        rho, residual = dot(shadow, r), norm(r)
        p = r + rho / old.rho * (alpha / omega) * (old.p - omega * v)
        system.report(x, residual)

        vanished = (alpha == 0) | (omega == 0) | (abs(rho / residual) < least)
        broken = (vanished | (residual > greatest)) & (residual > target)
        fault = np.where(np.isfinite(residual), np.where(broken, BREAKDOWN, RUNNING), NAN)
        iterations = old.iterations + 1
        valley = old.valley.after(residual, iterations)
        return _State(x, r, p, rho, residual, iterations, fault, valley)

    # A residual that has grown past the greatest has lost every digit of b.
    least, greatest = system.eps**2 * start.residual, start.residual / system.eps
    rho, valley = dot(shadow, start.r), Valley(start.residual, start.iterations, start.residual)
    return loop(
        step,
        _State(start.x, start.r, start.r, rho, start.residual, start.iterations, RUNNING, valley),
        steps=maxiter - start.iterations,
        until=lambda state: (state.residual <= target) | (state.fault != RUNNING),
    )


_SOLVER = solver_of(_iterate)
