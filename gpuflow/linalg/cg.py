"""Conjugate gradients (Hestenes and Stiefel, 1952)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..array.loops import loop
from .info import INDEFINITE, NAN, RUNNING, SINGULAR
from .krylov import Given, run, solver_of
from .system import Attempt, System, Valley, dot, solved


def cg(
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
    """Solves `A x = b` for a Hermitian definite A, and returns `(x, info)` as SciPy's `cg` does.

    `A` and `M`, an approximate inverse of A, are matrices, functions from array to array, or
    operators; `M` may also be a name. `maxiter` is 10 n by default. `x` comes in b's kind. After
    each iteration `callback` gets x, and the list `residuals` gets the running relative residual.

    Converged means `|b - A x| <= max(rtol |b|, atol)` for the recomputed residual. If only the
    running residual is that small, the iteration starts again from the true one.

    The columns of an `(n, k)` array b are solved together, and `info.columns` has their endings.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.linalg.cg(A, b, rtol=1e-10)
    >>> x.round(6), info.reason
    (array([1., 2., 3., 4.]), 'converged')
    """
    return run("cg", _SOLVER, Given(A, b, x0, M, rtol, atol, maxiter, callback, residuals))


def conjugate_gradients(A: Any, b: Any, M: Any, atol: Any, maxiter: int) -> Any:
    """The best x, still pending, for a step of another algorithm. It has no outcome of its own."""
    return solved(System(A, b, None, M, 0, atol, rescaled=False), _iterate, maxiter)[0]


class _State(NamedTuple):
    x: Any
    r: Any
    p: Any
    rz: Any
    curvature: Any
    iterations: Any
    fault: Any
    live: Any
    """A column that is not takes steps of zero."""
    valley: Valley


def _iterate(system: System, start: Attempt, target: Any, maxiter: Any) -> _State:
    """Without M, an iteration is three kernels and ten passes over a vector, besides the matrix."""

    def step(old: _State) -> _State:
        q = system.times(old.p)
        curvature = dot(old.p, q).real
        alpha = old.rz / curvature
        turned = np.sign(curvature) * np.sign(old.curvature) < 0
        fault = np.where(np.isfinite(alpha), RUNNING, NAN)
        fault = np.where(turned | (curvature == 0) | (old.rz == 0), INDEFINITE, fault)
        fault = np.where(old.live, fault, old.fault)
        moves = old.live & (fault == RUNNING)
        alpha = np.where(moves, alpha, 0)
        x = old.x + alpha * old.p
        r = old.r - alpha * q
        z = system.precondition(r)
        rz, residual = dot(r, z).real, np.sqrt(dot(r, r).real)
        p = z + np.where(moves, rz / old.rz, 0) * old.p
        system.report(x, residual)
        # A residual that has grown until it has lost every digit of b will not come back.
        fault = np.where(moves & (system.eps * residual > start.residual), INDEFINITE, fault)
        iterations = old.iterations + old.live
        live = old.live & (fault == RUNNING) & ~(residual <= target) & (iterations < maxiter)
        valley = old.valley.after(residual, iterations)
        return _State(x, r, p, rz, curvature, iterations, fault, live, valley)

    z = system.precondition(start.r)
    rz, live = dot(start.r, z).real, start.reason == RUNNING
    fault, curvature = np.zeros_like(start.reason), np.zeros_like(rz)
    valley = Valley(start.residual, start.iterations, start.residual)
    first = _State(start.x, start.r, z, rz, curvature, start.iterations, fault, live, valley)
    end = loop(step, first, steps=system.most_iterations, until=lambda state: ~state.live.any())
    # An indefinite matrix shows itself at once. With a singular one, the residual climbs first.
    has_soared = end.valley.highest * float(system.eps) ** (1 / 3) > end.valley.lowest
    has_soared &= end.iterations > end.valley.iterations + 2
    return end._replace(fault=np.where((end.fault == INDEFINITE) & has_soared, SINGULAR, end.fault))


# CG never squares a product with A, so it can do without the extra product that scaling A takes.
_SOLVER = solver_of(_iterate, columns=True, rescaled=False)
