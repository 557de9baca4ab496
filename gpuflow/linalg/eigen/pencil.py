"""The eigenproblem `A x = lambda B x` with constraints, and LOBPCG's operations on its blocks."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...array.creation import arange
from ...array.sync import check, on_host
from ..arguments import finite, unit_scale
from ..magnitudes import row_sizes
from ..operators import as_square
from ..preconditioners.names import as_preconditioner
from ..system import norm
from . import lobpcg_dense

_DENSE_BELOW = 5
"""With fewer rows than this many for each vector, the whole space is searched at once."""


class Columns(NamedTuple):
    """A block V with `A V` and `B V`, which are updated with it. `B` is None for the identity."""

    V: Any
    A: Any
    B: Any

    @property
    def weighted(self) -> Any:
        return self.V if self.B is None else self.B


class Pencil:
    def __init__(self, A: Any, X: Any, B: Any, M: Any, Y: Any, largest: bool) -> None:
        X, Y = _columns(X, "X"), None if Y is None else _columns(Y, "Y")
        self.n, self.k, self.largest = len(X), min(X.shape), bool(largest)
        if not self.k:
            raise InputError(f"X needs a row and a column, but has shape {X.shape}")
        if Y is not None and (len(Y) != self.n or Y.shape[1] + self.k > self.n):
            raise InputError(f"Y of shape {Y.shape} does not fit beside X of shape {X.shape}")
        self.A = as_square(A, "A", self.n, blocks=True)
        self.B = None if B is None else as_square(B, "B", self.n, blocks=True)
        self.M = as_preconditioner(M, self.A, blocks=True)

        blank = np.zeros_like(X, X.dtype if Y is None else np.result_type(X.dtype, Y.dtype))
        self.dtype = np.result_type(
            *((F @ blank).dtype for F in (self.A, self.B) if F), blank.dtype
        )
        if self.M and (self.M @ blank).dtype.kind == "c":
            self.dtype = np.result_type(self.dtype, np.complex64)
        self.eps = np.finfo(self.dtype).eps
        self.guess = X.astype(self.dtype)

        self.constraints: list[Columns] = []
        if Y is not None and Y.shape[1]:
            Y = Y.astype(self.dtype)
            for _ in range(2):  # one pass leaves an error of the square of Y's condition
                Y = self._orthonormal(Y, "the columns of Y are linearly dependent")
            self.constraints = [Columns(Y, None, self._times_B(Y))]

    def start(self) -> Any:
        if self.n >= _DENSE_BELOW * self.k:
            X = _new_part(self.guess / unit_scale(self.guess), self.constraints)
            others = ", or depend on Y's" if self.constraints else ""
            return self._orthonormal(X, f"the columns of X are linearly dependent{others}")
        space = self.block((arange(self.n)[:, None] == arange(self.n)).astype(self.dtype))
        X, definite = on_host(
            partial(lobpcg_dense.whole_space, self.k, self.largest),
            *(space.A, space.weighted, *(Y.weighted for Y in self.constraints)),
            like=(np.zeros_like(space.V, shape=(self.n, self.k)), True),
        )
        return self._if_definite(definite, X)

    def block(self, V: Any) -> Columns:
        return Columns(V, (self.A @ V).astype(self.dtype), self._times_B(V))

    def refreshed(self, X: Any) -> tuple[Any, Columns]:
        """The Ritz pairs in X's span, with their products recomputed."""
        block = self.block(_projected(X, self.constraints))
        _, values, to_x, _ = self._rayleigh_ritz([block])
        return values, self.block(block.V @ to_x[0])

    def residual(self, values: Any, X: Columns) -> Any:
        """`A X - B X values`, less its part along `B Y`, which is zero if Y holds eigenvectors."""
        R = X.A - X.weighted * values
        for Y in self.constraints:
            R = R - Y.weighted @ _inner(Y.V, R)
        return R

    def terms(self, X: Columns, probes: Any) -> Any:
        """Estimates the norm of `|A| |x|` for each column x, which sets the rounding in `A x`.

        Where x vanishes, as it does under a penalty, A's entries do not count.
        """
        sizes = abs(X.V)
        weights = sizes + self.eps * sizes.max(axis=0)
        return lengths(row_sizes(self.A, weights, probes))

    def search_block(self, R: Any, X: Columns, P: Columns) -> Columns:
        """The preconditioned residuals, without their parts along X, P and the constraints."""
        W = (self.M @ R).astype(self.dtype) if self.M else R
        scale = 1 / unit_scale(W)
        if self.constraints:
            return self.block(_new_part(W * scale, [X, P, *self.constraints]))
        # Once is enough, since the Rayleigh-Ritz step sees and removes what is left.
        return self.block(_projected(W, [X, P]) * scale)

    def improved(self, blocks: Sequence[Columns]) -> tuple[Any, Any, Columns, Columns]:
        """The spectral radius, the Ritz values and vectors, and the next P, in the blocks' span."""
        radius, values, to_x, to_p = self._rayleigh_ritz(blocks)
        return radius, values, _combined(blocks, to_x), _combined(blocks, to_p)

    def _rayleigh_ritz(self, blocks: Sequence[Columns]) -> tuple[Any, Any, Any, Any]:
        pairs = list(combinations_with_replacement(blocks, 2))
        grams = [_inner(S.V, T.A) for S, T in pairs] + [_inner(S.V, T.weighted) for S, T in pairs]
        like = (True, 0.0, np.zeros(self.k, self.eps.dtype), *[grams[0]] * (2 * len(blocks)))
        solve = partial(lobpcg_dense.rayleigh_ritz, self.largest)
        definite, radius, values, *shares = on_host(solve, *grams, like=like)
        values = self._if_definite(definite, values)
        return radius, values, shares[: len(blocks)], shares[len(blocks) :]

    def _orthonormal(self, V: Any, if_dependent: str) -> Any:
        V = V / unit_scale(V)
        gram = _inner(V, self._times_B(V) if self.B else V)
        mix, full, definite = on_host(lobpcg_dense.orthonormaliser, gram, like=(gram, True, True))
        return V @ check(full, self._if_definite(definite, mix), InputError(if_dependent))

    def _if_definite(self, definite: Any, value: Any) -> Any:
        return check(definite, value, InputError("B is not positive definite")) if self.B else value

    def _times_B(self, V: Any) -> Any:
        return (self.B @ V).astype(self.dtype) if self.B else None


def lengths(V: Any) -> Any:
    """The columns' norms, in double precision so that single-precision squares cannot overflow."""
    return norm(V.astype(np.result_type(V.dtype, float)))


def _columns(given: Any, name: str) -> Any:
    array = None if given is None else finite(given, name)
    if array is None or array.ndim != 2:
        raise InputError(f"{name} must be an array of two dimensions, with a vector in each column")
    return array


def _inner(V: Any, W: Any) -> Any:
    return V.conj().T @ W


def _projected(W: Any, blocks: Sequence[Columns]) -> Any:
    """W without its parts along blocks that are orthonormal in B's inner product."""
    return reduce(operator.sub, (block.V @ _inner(block.weighted, W) for block in blocks), W)


def _new_part(W: Any, blocks: Sequence[Columns]) -> Any:
    """Projects the blocks out of W twice.

    A column that the second pass still halves was only rounding, and becomes zero.
    """
    if not blocks:
        return W
    once = _projected(W, blocks)
    twice = _projected(once, blocks)
    return np.where(lengths(twice) < lengths(once) / 2, 0, twice)


def _combined(blocks: Sequence[Columns], shares: Sequence[Any]) -> Columns:
    def total(parts: Sequence[Any]) -> Any:
        if parts[0] is None:
            return None
        return reduce(operator.add, map(operator.matmul, parts, shares))

    return Columns(*map(total, zip(*blocks, strict=True)))
