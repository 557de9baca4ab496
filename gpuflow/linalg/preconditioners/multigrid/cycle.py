"""The V-cycle. Each level is a linear map, with `@` and `.H`, that holds the next coarser one."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ....sparse.matrix import Matrix
from ...operators import Operator
from ..jacobi import scaled_rows
from .coarsest import Dense
from .grids import Kind

_SMOOTHED_RANGE = 4
"""For each sweep, the ratio of the ends of the part of the spectrum that the smoother damps."""

Sweeps = tuple[Any, ...]
"""The steps of a smoother, each a linear map from a residual to a correction."""


class Relaxation(NamedTuple):
    """A step of Jacobi's method."""

    factor: float
    weights: Any

    def __matmul__(self, residual: Any) -> Any:
        return self.factor * scaled_rows(self.weights, residual)

    @property
    def H(self) -> "Relaxation":
        return Relaxation(self.factor, self.weights.conj())


class Correction(NamedTuple):
    restrict: Matrix
    coarser: Any
    prolong: Matrix

    def __matmul__(self, residual: Any) -> Any:
        return self.prolong @ (self.coarser @ (self.restrict @ residual))

    @property
    def H(self) -> "Correction":
        return Correction(self.prolong.H, self.coarser.H, self.restrict.H)


class Level(NamedTuple):
    """From a guess of zero: smooths, corrects if there is a coarser level, and smooths again."""

    A: Matrix
    before: Sweeps
    correction: Correction | None
    after: Sweeps

    def __matmul__(self, b: Any) -> Any:
        x = None
        for step in filter(None, (*self.before, self.correction, *self.after)):
            r = b if x is None else b - self.A @ x
            x = step @ r if x is None else x + step @ r
        return x

    @property
    def H(self) -> "Level":
        after, before = (tuple(step.H for step in own[::-1]) for own in (self.before, self.after))
        return Level(self.A.H, before, self.correction and self.correction.H, after)


class Cycle(Operator):
    def __init__(self, finest: Level | Dense, kind: Kind) -> None:
        def forward(r: Any, level: Any = finest) -> Any:
            return level @ r.astype(np.result_type(r.dtype, kind.dtype))

        shape = (finest.A if isinstance(finest, Level) else finest).shape
        adjoint = forward if kind.is_hermitian else lambda r: forward(r, finest.H)
        super().__init__(shape, forward, adjoint, blocks=True, dtype=kind.dtype, name="amg")
        self._made_of = Cycle, finest, kind


def chebyshev_sweeps(weights: Any, count: int) -> Sweeps:
    return tuple(Relaxation(1 / root, weights) for root in _roots(count))


@cache
def _roots(count: int) -> list[float]:
    """The polynomial's, in Leja's order, in which rounding does not grow."""
    lower = 1 / (_SMOOTHED_RANGE * count)
    left = (1 + lower + (1 - lower) * np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2
    roots: list[float] = []
    while len(left):
        furthest = np.log(abs(left[:, None] - [0, *roots])).sum(axis=1).argmax()
        roots.append(float(left[furthest]))
        left = np.delete(left, furthest)
    return roots
