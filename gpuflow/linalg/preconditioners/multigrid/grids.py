"""One level's matrix, with the weights of its smoother. All of it is lazy, and may be traced."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....array.creation import zeros
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix
from ..spectrum import largest_eigenvalue


class Kind(NamedTuple):
    """What holds for all the levels of a hierarchy."""

    method: str
    is_hermitian: bool
    dtype: np.dtype
    """That of the cycle."""

    @property
    def rounding(self) -> float:
        """Against a grid's scale, what cannot be told from zero."""
        return max(1e-13, float(np.finfo(self.dtype).eps))


@dataclass
class Grid:
    A: Matrix
    diagonal: Any
    scale: Any
    """The diagonal's magnitudes had nothing cancelled, against which rounding is judged."""
    weights: Any
    """Those of l1-Jacobi. The eigenvalues of `diags(weights) @ A` are at most about 1."""
    P: Any = None
    R: Any = None
    is_coarse: Any = None
    """For each row, if the level is a reduction, whose fine and coarse rows are relaxed in turn."""

    @classmethod
    def of(cls, A: Matrix, kind: Kind, scale: Any = None) -> "Grid":
        diagonal = A.diagonal().astype(np.result_type(A.dtype, np.float64))
        diagonal = diagonal.real if kind.is_hermitian else diagonal
        sizes = abs(diagonal)
        scale = sizes if scale is None else scale
        # An unknown that stands for a whole component of a singular matrix has only rounding here.
        vanishes = sizes <= kind.rounding * scale
        if is_of_system := kind.method == "aggregation":  # whose unknowns differ in their units
            units = np.where(vanishes, 0, 1 / np.sqrt(sizes))
            sums = launch(_weighted_sums, A, units, out=zeros(len(sizes))) * np.sqrt(sizes)
        else:
            sums = launch(_sums, A, out=zeros(len(sizes)))
        if not kind.is_hermitian:  # this keeps Gershgorin's discs where the smoother damps
            sums = np.maximum(sums, 2 * sizes)
        weights = np.where(vanishes, 0, sizes / diagonal / sums)
        if is_of_system and kind.is_hermitian:  # its rows' sums are far above its eigenvalues
            weights = weights / largest_eigenvalue(A, weights)
        return cls(A, diagonal, scale, weights)

    def coarser(self, kind: Kind, A: Matrix | None = None) -> "Grid":
        """By default its matrix is Galerkin's, in double precision."""
        if A is None:
            A = self.R @ (self.A.astype(np.result_type(self.A.dtype, np.float64)) @ self.P)
        return Grid.of(A, kind, launch(_coarse_scale, self.R, self.scale, out=zeros(A.shape[0])))


@kernel(checked=False)
def _sums(i: int, A: Any, out: Any) -> None:
    total = 0.0
    for _, a in A.row(i):
        total += float(abs(a))
    out[i] = total


@kernel(checked=False)
def _weighted_sums(i: int, A: Any, x: Any, out: Any) -> None:
    total = np.float64(0)
    for j, a in A.row(i):
        total += abs(a) * x[j]
    out[i] = total


@kernel(checked=False)
def _coarse_scale(i: int, R: Any, scale: Any, out: Any) -> None:
    total = np.float64(0)
    for j, r in R.row(i):
        total += scale[j] * abs(r) * abs(r)
    out[i] = total
