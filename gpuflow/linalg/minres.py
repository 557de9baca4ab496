"""The minimum residual method (Paige and Saunders, 1975)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.errors import InputError

from ..graph import sync
from ..graph.creation import zeros
from ..graph.loops import loop
from ..graph.matrix import diags
from ..graph.tracing import deferred
from .arguments import refuse, with_info
from .info import INDEFINITE, NAN, RUNNING
from .operators import Operator, as_square, is_hermitian
from .preconditioners.jacobi import jacobi
from .system import Attempt, System, dot, norm, solved

_LEAST_SQUARES = 1e-7
"""If `|A r|` is this small against `|A| |r|`, A is singular and further steps only swell x."""


def minres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = 1e-5,
    shift: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
    callback: Callable[[Any], Any] | None = None,
    show: bool = False,
    check: bool = False,
    atol: Any = 0.0,
    residuals: list[Any] | None = None,
) -> tuple[Any, Any]:
    """Solves `(A - shift I) x = b` for a Hermitian A, with the arguments and the ending of `cg`.

    A may be indefinite, but M must be positive definite, so "jacobi" divides by the diagonal's
    magnitudes. `maxiter` is 5 n by default. `check` refuses an A or M that is not Hermitian.
    """
    if show:
        raise refuse("show", "print info.summary, or pass callback or residuals")
    with deferred():
        rhs = sync.sync_in(b)
        A = _shifted(as_square(A, "A", len(rhs) if rhs.shape else 1), shift)
        M = jacobi(A, absolute=True) if isinstance(M, str) and M == "jacobi" else M
        system = System(A, rhs, x0, M, rtol, atol, callback, residuals)
        for name, operator in (("A", system.A), ("M", system.M)) if check else ():
            if operator:
                error = InputError(f"minres needs a symmetric or Hermitian {name}")
                system.b = sync.check(is_hermitian(operator, system.dtype), system.b, error)
        ending = solved(system, _iterate, system.step_limit(maxiter, 5))
        del system, rhs
    return with_info(*ending, like=b)


def _shifted(A: Operator, shift: Any) -> Any:
    if np.ndim(shift) or sync.sync_in(shift).dtype.kind == "c":
        raise InputError(f"shift must be a real number, not {shift!r}")
    if isinstance(shift, int | float) and not shift:
        return A
    if A.matrix:  # so that a preconditioner by name is that of the shifted matrix
        return A.matrix - shift * diags(zeros(A.shape[0], bool) | True)
    return Operator(A.shape, lambda x: A @ x - shift * x, name="A")


class _State(NamedTuple):
    x: Any
    r: Any
    """Carried only with M, where `phi` is the residual in another norm."""
    v: Any
    """The Lanczos vector, times `beta`. `z` is M times it, and `earlier` the one before."""
    z: Any
    earlier: Any
    beta: Any
    fading: Any
    """What takes `earlier` out of the next vector."""
    directions: tuple[Any, Any]
    rotation: tuple[Any, Any]
    upper: tuple[Any, Any]
    """The next column of the tridiagonal matrix, above its diagonal, as rotated so far."""
    phi: Any
    largest: Any
    iterations: Any
    fault: Any
    done: Any


def _iterate(system: System, start: Attempt, target: Any, maxiter: Any) -> _State:
    def step(old: _State) -> _State:
        z = old.v if old.z is None else old.z
        w = system.A @ z / old.beta - old.fading * old.earlier
        alpha = dot(z, w).real / old.beta
        v = w - alpha / old.beta * old.v
        new_z = system.precondition(v)
        square = dot(v, new_z).real
        beta = np.sqrt(np.maximum(square, 0))
        largest = np.maximum(old.largest, np.hypot(alpha, beta))

        (c, s), (epsilon, rotated) = old.rotation, old.upper
        delta, diagonal = c * rotated + s * alpha, s * rotated - c * alpha
        upper, gamma = (s * beta, -c * beta), np.hypot(diagonal, beta)
        slope = np.hypot(diagonal, upper[1])  # |A r| / |r| before this step
        moves = gamma > 4 * system.eps * largest
        gamma = np.where(moves, gamma, 1)
        c, s = np.where(moves, diagonal / gamma, 0), np.where(moves, beta / gamma, 1)

        older, last = old.directions
        direction = (z / old.beta - epsilon * older - delta * last) / gamma
        x, phi = old.x + c * old.phi * direction, s * old.phi
        r = None if old.r is None else s * s * old.r - c * old.phi / gamma * v
        residual = phi if r is None else norm(r)
        system.report(x, residual)

        fault = np.where(square < -system.eps * largest * largest, INDEFINITE, RUNNING)
        fault = np.where(np.isfinite(gamma + largest), fault, NAN)
        done = (residual <= target) | (beta == 0) | (slope <= _LEAST_SQUARES * largest)
        return _State(
            *(x, r, v, None if old.z is None else new_z, old.v, beta, beta / old.beta),
            *((last, direction), (c, s), upper, phi, largest),
            *(old.iterations + 1, fault, done | (fault != RUNNING)),
        )

    z = system.precondition(start.r)
    square = dot(start.r, z).real
    beta, zero, nothing = np.sqrt(square), np.zeros_like(square), np.zeros_like(z)
    r, z = (start.r, z) if system.M else (None, None)
    first = _State(
        *(start.x, r, start.r, z, nothing, beta, zero),
        *((nothing, nothing), (zero - 1, zero), (zero, zero), beta, zero),
        *(start.iterations, np.where(square <= 0, INDEFINITE, RUNNING), square <= 0),
    )
    return loop(step, first, steps=maxiter - start.iterations, until=lambda state: state.done)
