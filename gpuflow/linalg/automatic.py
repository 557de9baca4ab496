"""`gf.solve`: chooses a method and a preconditioner, and tries others if they fail."""

import logging
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError, NotConverged, OutOfMemory

from ..array.sync import check, persist
from ..engine.titles import setting_up
from ..trace.tracing import current_trace
from .arguments import delivered, require_at_least_zero, vector, whole
from .attempts import METHODS, Problem, Result
from .info import Info
from .operators import as_operator, for_one_solve, product_dtype
from .watcher import Watcher

_log = logging.getLogger("gpuflow")


def solve(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    method: str = "auto",
    M: Any = "auto",
    rtol: float | None = None,
    atol: float = 0.0,
    maxiter: int | None = None,
    callback: Callable[[Any], Any] | None = None,
    residuals: list[Any] | None = None,
    return_info: bool = False,
) -> Any:
    """Solves `A x = b` by a method that suits A, or by least squares if A is not square.

    x has b's shape, and is the same kind of array. With `return_info` the result is `(x, info)`,
    and `info` has `.method`, `.precond` and all the `.attempts`. Each attempt goes on from the best
    x so far, and is logged at INFO to the "gpuflow" logger. If none converges, `gf.NotConverged` is
    raised, with the best `x` and its `info`.

    `method` is "cg", "minres", "bicgstab", "gmres", "direct" or "lsqr", and `M` is a preconditioner
    or its name. Whichever is "auto" is chosen from the matrix. `rtol` is 1e-8, or 1e-4 in single
    precision. `maxiter` is for all attempts together; by default each has 10 n iterations, and at
    least 1,000. Inside a loop only the first choice runs, and if A depends on the loop's state,
    both `method` and `M` must be given.

    The manual has the table of choices. These rules adjust it:

    - A counts as Hermitian if, with its diagonal scaled to 1, `A - A^H` is under about 1e-11 of A
      in the Frobenius norm, or 1e-5 in single precision. Two products with random vectors estimate
      that. From 10,000 rows, so does a matrix that would be Hermitian but for a boundary's rows,
      which have been replaced by rows of the identity.
    - A choice is left out if it cannot be set up, or has failed before for any other reason than
      its limit of iterations.
    - The first try with Jacobi is left out if most rows sum to nearly zero, and either the
      bandwidth shows a mesh too wide for Jacobi to cross in the time of a multigrid solve, or
      convection has taken away the diagonal's dominance. If the diagonal has a zero, no
      preconditioner is used in Jacobi's place.
    - Multigrid needs 10,000 rows and a diagonal of one sign. It is left out once half of the wanted
      digits are there.
    - GMRES is flexible. It restarts after 60 iterations, or 30 with no preconditioner, and never
      for a matrix of up to 1,024 rows.
    - The direct solve goes first if A has up to 5,000 rows and a banded order would give its
      factors at most 300,000 entries. It does not go first inside a loop, or if `method`, `M`,
      `x0`, `maxiter`, `callback` or `residuals` is given. A matrix that proves singular to rounding
      is then left to the iterations.
    - The factors of a direct solve may have at most 10^9 entries. At four values of memory for each
      entry, they must fit in the worker's share of its host, or in a CPU worker's budget.

    Converged means `|b - A x| <= max(rtol |b|, atol)` for the recomputed residual, or for least
    squares what it means in `lsqr`. With `lsqr`, dependent columns get the solution of least norm.
    The other methods give any one of a singular system's solutions.

    If the sizes of A's rows or columns differ by more than a factor of about 100, the system is
    scaled first. The scale factors are found on the devices, once for each `gf.Matrix`, and no
    scaled copy is kept. `x0`, `M`, `atol`, `callback`, `residuals` and `info.residual` stay in the
    caller's units.

    - A square matrix has its rows and columns scaled, by the diagonal or by Curtis and Reid's
      method and Sinkhorn's. A Hermitian matrix stays Hermitian, and one that lost its symmetry to
      units gets it back.
    - A tall matrix has its columns scaled, so the rows keep their weights in the fit.
    - A wide matrix has its rows scaled, and x is the solution of least norm.

    A square system that was scaled is solved again on its residual r until two tests hold. The
    first is `|r| <= rtol |b|`, in the caller's units or the scaled ones. The second is
    `|r / w| <= rtol |b / w|`, where `w = |A| |x| + |b|` is the size of each row's own terms. So the
    huge rows of a boundary that is held by a penalty cannot hide the others.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.solve(A, b, return_info=True)
    >>> x.round(6), info.method
    (array([1., 2., 3., 4.]), 'direct')
    """
    if not isinstance(method, str) or method not in ("auto", *METHODS):
        raise InputError(f"method must be one of auto, {', '.join(METHODS)}, not {method!r}")
    rhs = vector(b, "b", columns=True)
    with setting_up():
        operator = as_operator(for_one_solve(A, callback), "A", len(rhs))
        if operator.shape[0] != len(rhs):
            raise InputError(f"A has shape {operator.shape}, but b has {len(rhs)} rows")
        if rtol is None:
            rtol = 1e-8 if np.finfo(product_dtype(operator, rhs.dtype)).bits > 32 else 1e-4
        require_at_least_zero(rtol=rtol, atol=atol)
        watcher = Watcher(callback, residuals)
        limit = None if maxiter is None else whole(maxiter, "maxiter")
        guess = None if x0 is None else vector(x0, "x0", columns=True)
        if guess is not None and guess.shape != (operator.shape[1], *rhs.shape[1:]):
            raise InputError(
                f"x0 has shape {guess.shape}, but A has {operator.shape} and b {rhs.shape}"
            )

        is_plain = all(given is None for given in (x0, maxiter, callback, residuals))
        is_plain &= not current_trace()
        problem = Problem(operator, rhs, method, M, rtol, atol, watcher, is_plain)
        if current_trace():
            choice = problem.plan[0]
            x, info, _ = problem.attempt(choice._replace(patience=None), guess, limit)
            x = check(info.converged, x, NotConverged(f"gf.solve: {choice} has not converged"))
        else:
            persist(rhs)  # its check comes before any long work
            x, info = in_turn(problem, guess, limit)
    (x,), _ = delivered("solve", [x[:, None] if np.shape(b)[1:] == (1,) else x], [], like=b)
    if not current_trace() and not info.converged:
        raise NotConverged("; ".join([*map(_told, info.attempts), *problem.refusals]), x, info)
    return (x, info) if return_info else x


def named(info: Info) -> str:
    return f"{info.method}, preconditioner {info.precond}"


def _told(info: Info) -> str:
    return f"{named(info)}: {info.summary}"


def in_turn(problem: Problem, x0: Any, limit: int | None) -> tuple[Any, Info]:
    """Tries the choices until one converges. Gives the best x, with the info of all."""
    tried: list[Info] = []
    best: Any = None
    spent: set[tuple[str, str]] = set()
    for choice in problem.plan:
        # Multigrid is not worth its set-up once half of the digits are there.
        is_late = best and choice.precond == "amg" and best.distance**2 <= problem.rtol
        if is_late or (pair := (choice.method, choice.precond)) in spent:
            continue
        left = None if limit is None else limit - sum(info.iterations for info in tried)
        if tried and left == 0:
            break
        try:
            with setting_up():
                last = problem.attempt(choice, None if choice.method == "direct" else x0, left)
        except (MemoryError, InputError) as error:
            if not choice.is_optional:
                raise
            spent.add(pair)
            problem.refusals.append(f"{choice} was not tried: {error}")
            _log.info("%s", problem.refusals[-1])
            continue
        info = last.info
        info.method, info.precond = choice.method, choice.precond
        if info.reason == "maxiter" and info.iterations == choice.patience:
            info.advice = "the next choice goes on from here"
        elif not choice.only_if_quick:
            spent.add(pair)
        _log.info("%s", _told(info))
        tried.append(info)
        if not best or info.converged or _distance(last) <= _distance(best):
            best = last
        if info.converged:
            break
        x0 = best.x if best.distance < 1 else x0
    if not best:
        raise OutOfMemory("; ".join(problem.refusals))
    x, info = best.x, copy(best.info)
    if not info.converged and not info.columns and best.distance > 1:  # zero is the better answer
        x, info.residual = np.zeros_like(x), 1.0
    for singular in [each for each in tried if each.reason == "singular" and not info.converged]:
        info.advice = singular.advice
    info.attempts = tuple(tried)
    return x, info


def _distance(result: Result) -> float:
    return np.inf if np.isnan(result.distance) else result.distance
