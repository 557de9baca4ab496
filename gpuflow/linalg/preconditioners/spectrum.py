"""Estimates the ends of the spectrum of D^-1 A, where D is A's diagonal, by Lanczos's method."""

from typing import Any

import numpy as np

from ...array.creation import random
from ...array.loops import scan
from ...array.sync import sync_out
from ...sparse.matrix import Matrix

Bounds = tuple[float, float]

_MARGIN = 1.1
"""Ritz values lie inside the spectrum, so the largest is raised by this factor."""
_STEPS_IN_GRAPH = 30
_STEPS_ON_HOST = 15
"""Fewer, since a smoother stays definite with an upper bound that is a fifth too low."""
_EXHAUSTED = 1e-4
"""A direction this short is mostly rounding, as the scaled matrix has a unit diagonal."""


def estimate_in_graph(A: Matrix, diagonal: Any) -> Bounds:
    start = random(len(diagonal), 0, np.finfo(diagonal.dtype).dtype) - 0.5
    step, state = _lanczos(A, diagonal, start)
    _, coefficients = scan(lambda state, _: step(state), state, steps=_STEPS_IN_GRAPH)
    return _ends(*sync_out(*coefficients))


def estimate_on_host(A: Any, diagonal: np.ndarray) -> Bounds:
    step, state = _lanczos(A, diagonal, np.random.default_rng(0).random(len(diagonal)) - 0.5)
    coefficients = []
    for _ in range(_STEPS_ON_HOST):
        state, pair = step(state)
        coefficients.append(pair)
    return _ends(*np.transpose(coefficients))


def _lanczos(A: Any, diagonal: Any, start: Any) -> tuple[Any, Any]:
    """A step and its first state, for a matrix similar to D^-1 A that is Hermitian if A is."""
    right = 1 / np.sqrt(abs(diagonal))
    left = 1 / (diagonal * right)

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


def _ends(alphas: np.ndarray, betas: np.ndarray) -> Bounds:
    count = 1 + int(np.argmax(np.append(betas[:-1], 0) <= _EXHAUSTED))
    ritz = np.linalg.eigvalsh(np.diag(alphas[:count]) + np.diag(betas[: count - 1], -1))
    # The eigenvalues' mean is 1, so the largest is no less.
    return float(ritz[0]), _MARGIN * max(float(ritz[-1]), 1)
