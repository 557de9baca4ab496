"""Arnoldi's process, which for a Hermitian operator is Lanczos's with full reorthogonalisation.

Gram-Schmidt runs twice on each vector, the second time along with the first of the next vector
(Bielich and others, 2022). So a step reads the basis only twice, as one round would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..graph.creation import arange
from .system import dot, norm


class Basis(NamedTuple):
    """V's first j columns are orthonormal, and `A V[:, :j] = V[:, :j] H[:j, :j] + u H[j] / size`.

    H is square, so it leaves out that last row when V is full.
    """

    j: Any
    V: Any
    H: Any
    u: Any
    """Orthogonal to V but for rounding. It becomes column j."""
    size: Any
    exhausted: Any
    """Whether u is nothing but rounding, so that V spans an invariant subspace."""


def started(V: Any, u: Any) -> Basis:
    """V only gives the room."""
    H = np.zeros_like(V, shape=V.shape[1:] * 2)
    return Basis(np.int64(0), V, H, u, norm(u), np.False_)


def extended(basis: Basis, apply: Callable[[Any], Any]) -> tuple[Basis, Any]:
    """With one more column, and that column of H."""
    j, V, H, u, size, _ = basis
    done, eps = V[:, :j], np.finfo(V.dtype).eps
    w = apply(u) / size
    along = dot(u, w) / size
    stray, shares = done.conj().T @ u / size, done.conj().T @ w

    length = np.sqrt(np.maximum(1 - dot(stray, stray).real, eps))
    own = (along - dot(stray, shares)) / length
    v = (u / size - done @ stray) / length
    u = (w - done @ shares - own * v) / length
    size = norm(u)

    rows = arange(len(H))
    column = (np.where(rows == j, own, shares) - H[:, :j] @ stray) / length
    exhausted = ~(size > 8 * eps * norm(column))
    column = np.where(rows == j + 1, size, column)
    return Basis(j + 1, V.at[:, j].set(v), H.at[:, j].set(column), u, size, exhausted), column
