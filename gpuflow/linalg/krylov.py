"""The way from a Krylov solver's arguments to its `(x, info)`, through a trace that is kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..array.array import Array
from ..sparse.matrix import Matrix
from ..trace.build import scalar
from .arguments import SWEEPS, require_at_least_zero, step_limit, with_info
from .info import ADVICE_WITH_M
from .operators import for_one_solve
from .preconditioners.jacobi import built_early
from .system import Method, System, solved
from .trace_cache import traced_for_any_size


class Given(NamedTuple):
    """The arguments that they all have."""

    A: Any
    b: Any
    x0: Any
    M: Any
    rtol: Any
    atol: Any
    maxiter: Any
    callback: Callable[[Any], Any] | None
    residuals: list[Any] | None = None


Solver = Callable[..., tuple[Any, ...]]
"""Takes its own settings, `maxiter`, and the arguments of a `System`. Gives x and its ending."""


def run(
    name: str,
    solver: Solver,
    given: Given,
    *settings: Any,
    sweeps: int = SWEEPS,
    early: Callable[[Any, Any], Any] = built_early,
) -> tuple[Any, Any]:
    """What `early` makes of M has no name here, or the sync point would keep its array."""
    A, b, x0, M, rtol, atol, maxiter, callback, residuals = given
    A = for_one_solve(A, callback)
    if isinstance(A, Matrix):  # as arrays, so that one trace serves any numbers
        require_at_least_zero(rtol=rtol, atol=atol)
        maxiter = _as_input(step_limit(sweeps * A.shape[0] if maxiter is None else maxiter), int)
        rtol, atol = _as_input(rtol, float), _as_input(atol, float)
    ending = solver(*settings, maxiter, A, early(M, A), rtol, atol, callback, residuals, b=b, x0=x0)
    return with_info(name, *ending, like=b, advice=None if M is None else ADVICE_WITH_M)


def _as_input(number: Any, kind: type) -> Array:
    return number if isinstance(number, Array) else Array(scalar(kind(number), kind), kind is int)


def solver_of(method: Method, **kind: Any) -> Solver:
    """For a method with no settings of its own. `kind` is passed on to its `System`."""

    @traced_for_any_size
    def solver(maxiter: Any, A: Any, *options: Any, b: Any, x0: Any) -> tuple[Any, ...]:
        system = System(A, b, x0, *options, **kind)
        return solved(system, method, system.step_limit(maxiter))

    return solver
