"""The V-cycle. Each level is a linear map, with `@` and `.H`, that holds the next coarser one."""

from dataclasses import dataclass
from typing import Any

from ....sparse.matrix import Matrix
from ..chebyshev import Chebyshev


@dataclass(frozen=True)
class Level:
    """Smooths, corrects from the coarser level, and smooths again."""

    smoother: Chebyshev
    restrict: Matrix
    coarser: Any
    prolong: Matrix

    def __matmul__(self, b: Any) -> Any:
        x = self.smoother @ b
        residual = b - self.smoother.A @ x
        x = x + self.prolong @ (self.coarser @ (self.restrict @ residual))
        return self.smoother.improved(b, x)

    @property
    def H(self) -> "Level":
        return Level(self.smoother.H, self.prolong.H, self.coarser.H, self.restrict.H)


@dataclass(frozen=True)
class FoldedLevel:
    """The same map with a diagonal smoother S multiplied out, in two kernels in place of four.

    Its matrices are `2 S - S A S`, `R (I - A S)` and `(I - S A) P`.
    """

    smooth: Matrix
    restrict: Matrix
    coarser: Any
    prolong: Matrix

    def __matmul__(self, b: Any) -> Any:
        return self.smooth @ b + self.prolong @ (self.coarser @ (self.restrict @ b))

    @property
    def H(self) -> "FoldedLevel":
        return FoldedLevel(self.smooth.H, self.prolong.H, self.coarser.H, self.restrict.H)


@dataclass(frozen=True)
class Composed:
    second: Any
    first: Any

    def __matmul__(self, b: Any) -> Any:
        return self.second @ (self.first @ b)

    @property
    def H(self) -> "Composed":
        return Composed(self.first.H, self.second.H)
