"""Estimates the ends of the spectrum of D^-1 A, where D is A's diagonal, by Lanczos's method."""

from typing import Any

import numpy as np

from ...array.creation import random
from ...array.loops import scan
from ...array.sync import on_host, sync_out
from ...sparse.matrix import Matrix

Bounds = tuple[float, float]

_MARGIN = 1.1
"""Ritz values lie inside the spectrum, so the largest is raised by this factor."""
_STEPS_IN_GRAPH = 30
_STEPS_FOR_A_SMOOTHER = 10
"""Fewer, since a smoother stays definite with an upper bound that is a fifth too low."""
_ROUNDED_TO = 128
_EXHAUSTED = 1e-4
"""A direction this short is mostly rounding, as the scaled matrix has a unit diagonal."""


def estimate_in_graph(A: Matrix, diagonal: Any) -> Bounds:
    start = random(len(diagonal), 0, np.finfo(diagonal.dtype).dtype) - 0.5
    right = 1 / np.sqrt(abs(diagonal))
    step, state = _lanczos(A, 1 / (diagonal * right), right, start)
    _, coefficients = scan(lambda state, _: step(state), state, steps=_STEPS_IN_GRAPH)
    ritz = _ritz_values(*sync_out(*coefficients))
    # The eigenvalues' mean is 1, so the largest is no less.
    return float(ritz[0]), _MARGIN * max(float(ritz[-1]), 1)


def largest_eigenvalue(A: Matrix, weights: Any) -> Any:
    """A lazy bound on those of `diags(weights) @ A`, which is known to be at most 1."""
    right = np.sqrt(abs(weights))
    step, state = _lanczos(A, np.sign(weights) * right, right, random(len(weights), 0) - 0.5)
    _, coefficients = scan(lambda state, _: step(state), state, steps=_STEPS_FOR_A_SMOOTHER)
    return on_host(_rounded_bound, *coefficients, like=np.float64(0))


def _rounded_bound(alphas: np.ndarray, betas: np.ndarray) -> float:
    """Rounding hides that the order of the sums depends on the workers."""
    bound = _MARGIN * _ritz_values(alphas, betas)[-1]
    return float(np.clip(np.ceil(bound * _ROUNDED_TO) / _ROUNDED_TO, 1 / _ROUNDED_TO, 1))


def _lanczos(A: Any, left: Any, right: Any, start: Any) -> tuple[Any, Any]:
    """A step and its first state, for `diags(left) @ A @ diags(right)`."""

    def step(state: Any) -> Any:
        previous, v = state
        w = left * (A @ (right * v))
        # Projecting, where the last beta would do, keeps w bounded if A is not Hermitian.
        w = w - np.vdot(previous, w) * previous
        alpha = np.vdot(v, w)
        w = w - alpha * v
        beta = np.sqrt(np.vdot(w, w).real)
        return (v, w / np.maximum(beta, _EXHAUSTED)), (alpha.real, beta)

    return step, (0 * start, start / np.sqrt(np.vdot(start, start).real))


def _ritz_values(alphas: np.ndarray, betas: np.ndarray) -> np.ndarray:
    count = 1 + int(np.argmax(np.append(betas[:-1] <= _EXHAUSTED, True)))
    return np.linalg.eigvalsh(np.diag(alphas[:count]) + np.diag(betas[: count - 1], -1))
