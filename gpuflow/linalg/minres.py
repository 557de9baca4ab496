"""The minimum residual method (Paige and Saunders, 1975)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array import sync
from ..array.creation import zeros
from ..array.loops import loop
from ..sparse.matrix import diags
from .arguments import refuse
from .info import INDEFINITE, NAN, RUNNING
from .krylov import Given, run
from .operators import Operator, as_square, is_hermitian
from .preconditioners.jacobi import built_early, jacobi
from .system import Attempt, System, Valley, dot, norm, ratio, solved
from .trace_cache import traced_once

_SWEEPS = 5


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
    """Solves `(A - shift I) x = b` for a Hermitian A, with the arguments and the results of `cg`.

    Converged means `|b - (A - shift I) x| <= max(rtol |b|, atol)` for the recomputed residual.
    SciPy has no `atol`, and tests the backward error, which is looser.

    A may be indefinite or complex, but M must be positive definite, so "jacobi" divides by the
    diagonal's magnitudes. `maxiter` is 5 n by default. `check` refuses an A or M that is not
    Hermitian. `show` is refused.

    If A is singular and the system has no solution, x is a least-squares solution and the reason is
    "stagnation". With `M`, the squares are weighted by M.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.linalg.minres(A, b, rtol=1e-10)
    >>> x.round(6), info.reason
    (array([1., 2., 3., 4.]), 'converged')
    """
    if show:
        raise refuse("show", "print info.summary, or pass callback or residuals")

    def early(M: Any, A: Any) -> Any:
        return built_early(M, A, absolute=True) if _is_zero(shift) else M

    given = Given(A, b, x0, M, rtol, atol, maxiter, callback, residuals)
    return run("minres", _solved, given, shift, check, sweeps=_SWEEPS, early=early)


def _is_zero(shift: Any) -> bool:
    return isinstance(shift, int | float) and not shift


@traced_once
def _solved(
    shift: Any, check: bool, maxiter: Any, A: Any, M: Any, *options: Any, b: Any, x0: Any
) -> tuple[Any, ...]:
    rhs = sync.sync_in(b)
    A = _shifted(as_square(A, "A", len(rhs) if rhs.shape else 1), shift)
    M = jacobi(A, absolute=True) if isinstance(M, str) and M == "jacobi" else M
    system = System(A, rhs, x0, M, *options)
    for name, operator in (("A", system.A), ("M", system.M)) if check else ():
        if operator:
            error = InputError(f"minres needs a symmetric or Hermitian {name}")
            system.b = sync.check(is_hermitian(operator, system.dtype), system.b, error)
    return solved(system, _iterate, system.step_limit(maxiter, _SWEEPS))


def _shifted(A: Operator, shift: Any) -> Any:
    if np.ndim(shift) or sync.sync_in(shift).dtype.kind == "c":
        raise InputError(f"shift must be a real number, not {shift!r}")
    if _is_zero(shift):
        return A
    if A._matrix is not None:  # so that a preconditioner by name is that of the shifted matrix
        return A._matrix - shift * diags(zeros(A.shape[0], bool) | True)
    return Operator(A.shape, lambda x: A @ x - shift * x, name="A")


class _Lanczos(NamedTuple):
    """The three-term recurrence, in the inner product of M. Its vectors have length `beta`."""

    v: Any
    z: Any
    """M times v, if there is an M."""
    beta: Any
    earlier: Any
    fading: Any
    """The coefficient of `earlier` in the next vector."""

    def next(self, system: System) -> tuple["_Lanczos", Any, Any]:
        """The next state, alpha, and beta squared, which is negative if M is not definite."""
        z = self.z if system.M else self.v
        w = system.times(z) / self.beta - self.fading * self.earlier
        alpha = dot(z, w).real / self.beta
        v = w - alpha / self.beta * self.v
        z = system.precondition(v)
        square = dot(v, z).real
        beta = np.sqrt(np.maximum(square, 0))
        return _Lanczos(v, z if system.M else None, beta, self.v, beta / self.beta), alpha, square


class _Directions(NamedTuple):
    """The last two search directions, with their Gram matrix, which the recurrence gives."""

    older: Any
    last: Any
    gram: tuple[Any, Any, Any]

    def next(self, unit: Any, epsilon: Any, delta: Any, gamma: Any) -> "_Directions":
        older, both, last = self.gram
        square = 1 + epsilon * epsilon * older + 2 * epsilon * delta * both + delta * delta * last
        gram = last, -(epsilon * both + delta * last) / gamma, square / gamma / gamma
        new = (unit - epsilon * self.older - delta * self.last) * ratio(1, gamma)
        return _Directions(self.last, new, gram)


class _State(NamedTuple):
    x: Any
    r: Any
    """The residual. It is carried only with M, since `phi` then measures it in another norm."""
    lanczos: _Lanczos
    directions: _Directions
    rotation: tuple[Any, Any]
    upper: tuple[Any, Any]
    """The next column of the tridiagonal matrix, above its diagonal, as rotated so far."""
    phi: Any
    largest: Any
    iterations: Any
    fault: Any
    done: Any
    valley: Valley
    """Follows what each step gains, since the residual itself never rises."""


def _iterate(system: System, start: Attempt, target: Any, maxiter: Any) -> _State:
    def step(old: _State) -> _State:
        unit = (old.lanczos.z if system.M else old.lanczos.v) * (1 / old.lanczos.beta)
        lanczos, alpha, square = old.lanczos.next(system)
        beta, (c, s), (epsilon, rotated) = lanczos.beta, old.rotation, old.upper
        delta, diagonal = c * rotated + s * alpha, s * rotated - c * alpha
        upper, gamma = (s * beta, -c * beta), np.hypot(diagonal, beta)
        directions = old.directions.next(unit, epsilon, delta, gamma)

        # If A is singular, a step comes whose rounding costs more than it gains, and swells x.
        largest = np.maximum(old.largest, np.hypot(alpha, beta))
        rounding = system.eps * largest * np.sqrt(directions.gram[2])
        gain = np.maximum(abs(diagonal / gamma), abs(c))
        moves = gain > 2 * rounding
        c, s = np.where(moves, diagonal / gamma, 0), np.where(moves, beta / gamma, 1)

        x, phi = old.x + c * old.phi * directions.last, s * old.phi
        r = s * s * old.r - c * old.phi * ratio(1, gamma) * lanczos.v if system.M else None
        residual = phi if r is None else norm(r)
        system.report(x, residual)

        fault = np.where(square < -system.eps * largest * largest, INDEFINITE, RUNNING)
        fault = np.where(np.isfinite(largest), fault, NAN)
        done = (residual <= target) | (beta == 0) | ~moves | (fault != RUNNING)
        iterations = old.iterations + 1
        # M magnifies that rounding, and then the gains fall to nothing and seem to rise again.
        valley = old.valley.after(gain, iterations, residual)
        return _State(
            x, r, lanczos, directions, (c, s), upper, phi, largest, iterations, fault, done, valley
        )

    z = system.precondition(start.r)
    square = dot(start.r, z).real
    beta, zero, nothing = np.sqrt(square), np.zeros_like(square), np.zeros_like(z)
    first = _State(
        x=start.x,
        r=start.r if system.M else None,
        lanczos=_Lanczos(start.r, z if system.M else None, beta, nothing, zero),
        directions=_Directions(nothing, nothing, (zero, zero, zero)),
        rotation=(zero - 1, zero),
        upper=(zero, zero),
        phi=beta,
        largest=zero,
        iterations=start.iterations,
        fault=np.where(square <= 0, INDEFINITE, RUNNING),
        done=square <= 0,
        valley=Valley(zero + 1, start.iterations, zero + 1, start.residual),
    )
    return loop(step, first, steps=maxiter - start.iterations, until=lambda state: state.done)
