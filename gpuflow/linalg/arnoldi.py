"""Arnoldi's process, which for a Hermitian operator is Lanczos's with full reorthogonalisation.

Gram-Schmidt runs twice on each vector, the second time along with the first of the next vector
(Bielich and others, 2022). So a step reads the basis only twice, as one round would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..array.creation import arange
from .system import dot, norm


class Basis(NamedTuple):
    """V's first j columns are orthonormal, and `A V[:, :j] = V[:, :j] H[:j, :j] + u H[j] / size`.

    H is square, so it leaves out that last row when V is full.
    """

    j: Any
    V: Any
    H: Any
    u: Any
    """The next vector, which becomes column j. It is orthogonal to V up to rounding."""
    size: Any
    exhausted: Any
    """Whether u is nothing but rounding, so that V spans an invariant subspace."""


Weigh = Callable[[Any], Any]
"""Applies the matrix of the inner product in which the basis is orthonormal."""


def _as_it_is(x: Any) -> Any:
    return x


def _length(x: Any, weighed: Any) -> Any:
    return norm(x) if weighed is x else np.sqrt(np.maximum(dot(x, weighed).real, 0))


def started(V: Any, u: Any, weigh: Weigh = _as_it_is) -> Basis:
    """An empty basis whose first vector is u. V is its storage, and may have a narrower dtype."""
    H = np.zeros_like(u, shape=V.shape[1:] * 2)
    return Basis(np.int64(0), V, H, u, _length(u, weigh(u)), np.False_)


def cleaned(basis: Basis, weigh: Weigh = _as_it_is) -> Basis:
    """The basis after one more round of Gram-Schmidt on u."""
    done = basis.V[:, : basis.j]
    u = basis.u - done @ (done.conj().T @ weigh(basis.u))
    return basis._replace(u=u, size=_length(u, weigh(u)))


def extended(
    basis: Basis, apply: Callable[[Any], Any], weigh: Weigh = _as_it_is, is_linear: bool = True
) -> tuple[Basis, Any]:
    """Adds u to the basis, unless it is only rounding error. Also returns H's new column.

    That column describes `apply` of the new basis vector if `is_linear`, and otherwise `apply` of
    `u / size`.
    """
    j, V, H, u, size, _ = basis
    done, eps = V[:, :j], np.finfo(u.dtype).eps
    weighed = weigh(w := apply(u) * (1 / size))
    stray, shares = done.conj().T @ weigh(u), done.conj().T @ weighed

    square = size * size - dot(stray, stray).real
    is_new = ~(square < size * size / 4)  # a vector that shrinks so much was only rounding
    length = np.where(is_new, np.sqrt(square), size)
    own = (dot(u, weighed) - dot(stray, shares)) / length
    v = (u - done @ stray) * (1 / length)
    u, column = w - done @ shares - own * v, shares.at[j].set(own)
    if is_linear:
        u, column = u * (size / length), column * (size / length) - H[:, :j] @ stray / length

    size = np.where(is_new, _length(u, weigh(u)), size)
    column = np.where(arange(len(H)) == j + 1, size, column)
    exhausted = ~(is_new & (size > 8 * eps * _length(w, weighed)))
    V, H = V.at[:, j].set(v), H.at[:, j].set(column)
    return Basis(j + is_new, V, H, u, size, exhausted), column
