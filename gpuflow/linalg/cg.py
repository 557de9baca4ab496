"""Conjugate gradients (Hestenes and Stiefel, 1952)."""

from typing import Any, NamedTuple

import numpy as np

from ..graph.loops import loop
from .info import Reason
from .problem import System, deliver, require_at_least_zero, step_limit

RUNNING, CONVERGED, MAXITER, STAGNATION, INDEFINITE, NAN = map(int, Reason)


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
) -> tuple[Any, Any]:
    """Solves `A x = b` for a Hermitian definite A, and returns `(x, info)` as SciPy's `cg` does.

    `A` and `M`, an approximate inverse of A, are matrices, functions from array to array, or SciPy
    `LinearOperator`s. `M` may be "jacobi". `maxiter` is 10 n by default. `x` comes in b's kind.

    Converged means `|b - A x| <= max(rtol |b|, atol)` for the recomputed residual. If only the
    running residual is that small, the iteration starts again from the true one.
    """
    # The system is let go before the sync, which would keep every array that is still held.
    return deliver(*_solve(System(A, b, x0, M), rtol, atol, maxiter), like=b)


def _solve(system: System, rtol: Any, atol: Any, maxiter: Any) -> tuple[Any, Any, Any, Any]:
    maxiter = step_limit(10 * len(system.b) if maxiter is None else maxiter)
    require_at_least_zero(rtol=rtol, atol=atol)

    # A power of two changes no digit, and keeps the squares of tiny and huge values in range.
    largest = abs(system.b).max() if len(system.b) else abs(system.b).sum()
    scale = np.where(largest > 0, np.exp2(np.floor(np.log2(largest) - 1)), 1)
    rhs = system.b / scale
    size = np.linalg.norm(rhs)
    tolerance = np.maximum(rtol * size, atol / scale)

    def judge(x: Any, r: Any, iterations: Any, fault: Any, before: Any) -> _Attempt:
        residual = np.linalg.norm(r)
        reason = np.where(residual > 0.9 * before, STAGNATION, RUNNING)
        reason = np.where(iterations >= maxiter, MAXITER, reason)
        reason = np.where(fault != RUNNING, fault, reason)
        reason = np.where(np.isfinite(residual), reason, NAN)
        return _Attempt(
            x, r, residual, iterations, np.where(residual <= tolerance, CONVERGED, reason)
        )

    def attempt(last: _Attempt) -> _Attempt:
        # After a false ending, aim well below the residual, so that no progress means stagnation.
        again = last.iterations > 0
        target = np.where(again, np.minimum(tolerance, last.residual / 2), tolerance)
        end = _iterate(system, last, target, maxiter)
        before = np.where(again, last.residual, np.inf)
        return judge(end.x, rhs - system.A(end.x), end.iterations, end.fault, before)

    if system.x0 is None:
        start = judge(np.zeros_like(rhs), rhs, 0, RUNNING, np.inf)
    else:
        guess = np.where(size > 0, system.x0 / scale, 0)
        start = judge(guess, rhs - system.A(guess), 0, RUNNING, np.inf)
    end = loop(attempt, start, steps=maxiter, until=lambda state: state.reason != RUNNING)
    x, residual = end.x * scale, end.residual / np.where(size > 0, size, 1)
    # The answer was judged at the working scale, and may not exist at the user's.
    intact = np.linalg.norm(x / scale - end.x) <= np.finfo(x.dtype).eps * np.linalg.norm(end.x)
    return x, np.where(intact, end.reason, NAN), end.iterations, np.where(intact, residual, np.nan)


class _Attempt(NamedTuple):
    x: Any
    r: Any
    residual: Any
    iterations: Any
    reason: Any


class _State(NamedTuple):
    x: Any
    r: Any
    p: Any
    rz: Any
    rr: Any
    curvature: Any
    iterations: Any
    fault: Any


def _iterate(system: System, start: _Attempt, target: Any, maxiter: Any) -> _State:
    """Without M, an iteration is three kernels and ten passes over a vector, besides the matrix."""

    def step(old: _State) -> _State:
        q = system.A(old.p)
        curvature = np.vdot(old.p, q).real
        alpha = old.rz / curvature
        turned = (
            (np.sign(curvature) * np.sign(old.curvature) < 0) | (curvature == 0) | (old.rz == 0)
        )
        fault = np.where(turned, INDEFINITE, np.where(np.isfinite(alpha), RUNNING, NAN))
        alpha = np.where(fault == RUNNING, alpha, 0)
        x = old.x + alpha * old.p
        r = old.r - alpha * q
        z = system.M(r).astype(r.dtype)
        rz = np.vdot(r, z).real
        p = z + rz / old.rz * old.p
        return _State(x, r, p, rz, np.vdot(r, r).real, curvature, old.iterations + 1, fault)

    z = system.M(start.r).astype(start.r.dtype)
    rz, rr = np.vdot(start.r, z).real, np.vdot(start.r, start.r).real
    return loop(
        step,
        _State(start.x, start.r, z, rz, rr, np.zeros_like(rz), start.iterations, RUNNING),
        steps=maxiter - start.iterations,
        until=lambda state: (np.sqrt(state.rr) <= target) | (state.fault != RUNNING),
    )
