"""Conjugate gradients (Hestenes and Stiefel, 1952), with two reductions an iteration or one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..array.loops import loop
from .info import INDEFINITE, NAN, RUNNING, SINGULAR
from .krylov import Given, run
from .reduction_cost import takes_one_reduction
from .system import Attempt, System, Valley, dot, solved
from .trace_cache import traced_for_any_size

_CANCELLATION = 32
"""A curvature that is this many times smaller than its first term has lost too many digits."""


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
    operators; `M` may also be the name of a preconditioner. `maxiter` is 10 n by default. x is the
    same kind of array as b.

    Converged means `|b - A x| <= max(rtol |b|, atol)` for the recomputed residual. If only the
    running residual is that small, the iteration starts again from the true one.

    After each iteration, `callback` gets a NumPy copy of x on a thread of its own, and the list
    `residuals` gets the running relative residual. An exception in the callback ends the solve and
    reaches the caller.

    The columns of an `(n, k)` array b are solved together, and `info.columns` has their endings.

    To save a copy, the solvers read a SciPy CSR matrix in place if its rows are sorted and have no
    duplicates, so another thread must not change it during the call. With a `callback`, or inside
    `gf.loop`, they copy it. Any other SciPy matrix is first converted to CSR, on one thread.

    On several workers, an iteration may take Chronopoulos and Gear's form, which needs one
    reduction instead of two. It multiplies `M r` in place of the direction p, and puts `p^H A p`
    together from dot products that are summed with the residual's. If cancellation takes more than
    5 bits of `p^H A p`, or it changes sign or leaves the dtype's range, all columns go on in the
    classic form until the next restart. The form with one reduction holds up to five more vectors,
    takes one more product at each start, and takes longer to compile.

    On an ill-conditioned matrix, the number of iterations depends on the order of sums, and so on
    the device and the split. On SuiteSparse's `mhd1280b` with no preconditioner, merely renumbering
    the unknowns moves the count between about 7,800 and 9,900, in SciPy's CG and in this one.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.linalg.cg(A, b, rtol=1e-10)
    >>> x.round(6), info.reason
    (array([1., 2., 3., 4.]), 'converged')
    """
    given = Given(A, b, x0, M, rtol, atol, maxiter, callback, residuals)
    return run("cg", _solver, given, takes_one_reduction(b))


def conjugate_gradients(A: Any, b: Any, M: Any, atol: Any, maxiter: int) -> Any:
    """The best x, still pending, for a step of another algorithm. It has no outcome of its own."""
    return solved(System(A, b, None, M, 0, atol, rescaled=False), _iterate, maxiter)[0]


@traced_for_any_size
def _solver(one_reduction: bool, maxiter: Any, A: Any, *options: Any, b: Any, x0: Any) -> Any:
    # CG never squares a product with A, so it can do without the extra product that scales A.
    system = System(A, b, x0, *options, columns=True, rescaled=False)
    method = partial(_iterate, one_reduction=one_reduction)
    return solved(system, method, system.step_limit(maxiter))


class _State(NamedTuple):
    x: Any
    r: Any
    p: Any
    rz: Any
    curvature: Any
    """`p^H A p`, of the last step."""
    iterations: Any
    fault: Any
    live: Any
    """A column that is not takes steps of zero."""
    valley: Valley


class _Limits(NamedTuple):
    """What ends a run of iterations."""

    system: System
    first_residual: Any
    target: Any
    maxiter: Any

    def after(self, old: _State, residual: Any, fault: Any, moves: Any) -> tuple[Any, ...]:
        """The last four fields of the state that follows."""
        # A residual that has grown until it has lost every digit of b will not come back.
        is_lost = moves & (self.system.eps * residual > self.first_residual)
        fault = np.where(is_lost, INDEFINITE, fault)
        iterations = old.iterations + old.live
        live = old.live & (fault == RUNNING) & ~(residual <= self.target)
        live &= iterations < self.maxiter
        return iterations, fault, live, old.valley.after(residual, iterations)


def _iterate(
    system: System, start: Attempt, target: Any, maxiter: Any, one_reduction: bool = False
) -> _State:
    limits = _Limits(system, start.residual, target, maxiter)
    z = system.precondition(start.r)
    rz, live = dot(start.r, z).real, start.reason == RUNNING
    fault, curvature = np.zeros_like(start.reason), np.zeros_like(rz)
    valley = Valley(start.residual, start.iterations, start.residual)
    state = _State(start.x, start.r, z, rz, curvature, start.iterations, fault, live, valley)
    if one_reduction:
        state = _with_one_reduction(system, state, limits)
    end = _with_two_reductions(system, state, limits)
    # An indefinite matrix shows itself at once. With a singular one, the residual climbs first.
    has_soared = end.valley.highest * float(system.eps) ** (1 / 3) > end.valley.lowest
    has_soared &= end.iterations > end.valley.iterations + 2
    return end._replace(fault=np.where((end.fault == INDEFINITE) & has_soared, SINGULAR, end.fault))


def _with_two_reductions(system: System, first: _State, limits: _Limits) -> _State:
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
        return _State(x, r, p, rz, curvature, *limits.after(old, residual, fault, moves))

    return loop(step, first, steps=system.most_iterations, until=lambda state: ~state.live.any())


class _Ahead(NamedTuple):
    """A state whose next direction, `z + beta p`, has a known curvature before it is formed."""

    state: _State
    """Its p is the direction of the last step."""
    q: Any
    """`A p`, by recurrence."""
    z: Any
    """`M r`. Without M it is None, or the loop would carry r twice."""
    w: Any
    """`A z`."""
    beta: Any
    curvature: Any
    alpha: Any
    """The length of the next step. It is zero if the curvature is in doubt."""

    def direction(self) -> Any:
        return (self.state.r if self.z is None else self.z) + self.beta * self.state.p


def _with_one_reduction(system: System, first: _State, limits: _Limits) -> _State:
    """Chronopoulos and Gear's form (1989). Without M, it is two kernels and twelve passes.

    They shorten the curvature's four terms to two by orthogonality, which rounding spoils: on
    1138_bus in single precision that takes half as many iterations again. Here all are summed.

    It stops before a step that it cannot vouch for. The classic form goes on from there, and so
    is the judge of every such curvature.
    """

    def looking_ahead(state: _State, q: Any, z: Any, w: Any, beta: Any, others: Any) -> _Ahead:
        leading = dot(z, w).real
        curvature = leading + others
        alpha = state.rz / curvature
        turned = np.sign(curvature) * np.sign(state.curvature) < 0
        has_digits = abs(leading) / _CANCELLATION <= abs(curvature)
        alpha = np.where(state.live & np.isfinite(alpha) & ~turned & has_digits, alpha, 0)
        return _Ahead(state, q, z if system.M else None, w, beta, curvature, alpha)

    def step(ahead: _Ahead) -> _Ahead:
        old = ahead.state
        p, q = ahead.direction(), ahead.w + ahead.beta * ahead.q
        x = old.x + ahead.alpha * p
        r = old.r - ahead.alpha * q
        z = system.precondition(r)
        w = system.times(z)
        rz, residual = dot(r, z).real, np.sqrt(dot(r, r).real)
        beta = np.where(old.live, rz / old.rz, 0)
        others = beta * (dot(z, q).real + dot(p, w).real + beta * dot(p, q).real)
        system.report(x, residual)
        ending = limits.after(old, residual, old.fault, old.live)
        return looking_ahead(_State(x, r, p, rz, ahead.curvature, *ending), q, z, w, beta, others)

    def stops(ahead: _Ahead) -> Any:
        live = ahead.state.live
        return ~live.any() | (live & (ahead.alpha == 0)).any()

    z, zeros, zero = first.p, np.zeros_like(first.p), np.zeros_like(first.rz)
    ahead = looking_ahead(first._replace(p=zeros), zeros, z, system.times(z), zero, zero)
    end = loop(step, ahead, steps=system.most_iterations, until=stops)
    return end.state._replace(p=end.direction())
