"""The inverse of a matrix or an operator, for an eigensolver that applies it many times."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...array.creation import random
from ...array.sync import known
from ...engine.titles import setting_up
from ...sparse.building import eye_array
from ...sparse.matrix import is_traced, plain
from ...trace.tracing import outside_loops
from ..attempts import Problem
from ..automatic import in_turn
from ..choices import Choice
from ..magnitudes import row_sizes
from ..operators import Operator, as_operator, inexact
from ..watcher import Watcher

_QUICK_ITERATIONS = 500
"""If a solve takes more iterations than this, a direct solve is better where it fits."""
_MOST_ITERATIONS = 20_000
_NUDGES = {True: (0.6, 0.35), False: (0.45, 0.35)}
"""A shift that is an eigenvalue is lowered by these powers of eps times A's size, in turn.

They depend on whether A is Hermitian. If it is not, the error of a solve along that value's vector
spreads to the others.
"""


class Singular(InputError):
    """The matrix is singular, or no solver copes with it."""


def shifted_inverse(
    A: Operator, M: Operator | None, sigma: Any, dtype: np.dtype, is_hermitian: bool
) -> tuple[Any, Any]:
    """Returns the inverse of `A - shift M`, and the shift, which is sigma or a little less."""
    with outside_loops():
        for nudge in (nudges := (0, *_NUDGES[is_hermitian])):
            shift = sigma
            if nudge:
                shift -= float(np.finfo(dtype).eps) ** nudge * _size(A) / (_size(M) if M else 1)
            try:
                return inverse_of(_shifted(A, M, shift), "A - sigma M", "OPinv", dtype), shift
            except Singular:
                if nudge == nudges[-1]:
                    raise
    raise AssertionError


def _size(A: Operator) -> float:
    """The geometric mean of the rows' sizes, which a few penalty entries hardly move."""
    sizes = row_sizes(A).astype(float)
    return float(
        np.exp(
            np.log(np.where(sizes > 0, sizes, 1)).sum() / np.maximum(sizes.astype(bool).sum(), 1)
        )
    )


def _shifted(A: Operator, M: Operator | None, shift: Any) -> Operator:
    if not shift:
        return A
    if A._matrix is None or (M and M._matrix is None):
        return Operator(A.shape, lambda x: A @ x - shift * (M @ x if M else x), blocks=True)
    other: Any = M._matrix if M else eye_array(A.shape[0], dtype=inexact(A.dtype))
    return as_operator(plain(A._matrix - shift * other), "A - sigma M")


def is_constant(A: Operator) -> bool:
    """Whether an operator depends on no loop's state."""
    if A._matrix is not None:
        return not is_traced(A._matrix)
    return known((A @ random(A.shape[1], 0)).sum()) is not None


def inverse_of(A: Operator, name: str, argument: str, dtype: np.dtype) -> Operator:
    """The inverse by the first of `gf.solve`'s choices that solves a trial system."""
    dtype = np.result_type(dtype, inexact(A.dtype))
    eps = float(np.finfo(dtype).eps)
    with outside_loops(), setting_up():
        b = (random(A.shape[0], 0, np.finfo(dtype).dtype) - 0.5).astype(dtype).persist()
        problem = Problem(A, b, "auto", "auto", eps**0.4, 0, Watcher(None, None), False)
        methods = [choice.method for choice in problem.plan]
        if "direct" in methods:
            # Factors serve however ill-conditioned the matrix is, short of singular.
            wary, at = Choice("direct", None, None, True, True), methods.index("direct")
            if problem.factorization().is_modest():
                problem.plan, problem.rtol = [wary], 0.1
            else:
                early = [c._replace(patience=_QUICK_ITERATIONS) for c in problem.plan[:at]]
                problem.plan = [*early, wary, *problem.plan[at + 1 :]]
        _, info = in_turn(problem, None, _MOST_ITERATIONS)
        last = info.attempts[-1]
        if not (info.converged or (info.method == "direct" and info.residual < 0.1)):
            cause = "; ".join([f"{last.method}: {last.summary}", *problem.refusals])
            raise Singular(f"gpuflow cannot solve with {name} ({cause}); give {argument}")
        choice = next(
            c for c in problem.plan if (c.method, c.precond) == (info.method, info.precond)
        )
        limit = 100 + 10 * sum(attempt.iterations for attempt in info.attempts)
        solve = problem.inverse(choice, 16 * eps, limit)
    return Operator(A.shape, solve, blocks=choice.method == "direct", dtype=dtype, name=argument)
