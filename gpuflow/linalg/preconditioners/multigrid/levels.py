"""SyncOrder one level of a hierarchy on the host into its part of the cycle on the workers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from gpuflow_workers.contract.csr import row_of_entries

from ....sparse.matrix import Matrix
from ..chebyshev import Chebyshev
from ..spectrum import Bounds, estimate_on_host
from .cycle import FoldedLevel, Level
from .hierarchy import HostLevel, sign_of
from .layout import Space

_SMOOTHED_RANGE = 4
"""For each sweep, the ratio of the ends of the part of the spectrum that the smoother damps."""
_WORTH_FOLDING = 1.5
"""The most entries that a folded level reads, against the plain one."""
_ENTRIES_PER_LAUNCH = 100_000


@dataclass(frozen=True)
class LevelMaker:
    finest: HostLevel
    A: Matrix
    """The finest level's matrix, which the workers have already."""
    dtype: np.dtype
    hermitian: bool
    sweeps: int

    def level(self, grid: HostLevel, space: Space, coarser: Any, into: Space, out_of: Space) -> Any:
        """`coarser` takes vectors of `into`, and gives those of `out_of`."""
        weights, bounds = self._smoothing(grid)
        folded = self._folded(grid, weights) if self.sweeps == 1 else None
        smooth, R, P = folded or (None, grid.R, grid.P)
        restrict, prolong = into.matrix(R, space, self.dtype), space.matrix(P, out_of, self.dtype)
        if folded:
            return FoldedLevel(space.matrix(smooth, space, self.dtype), restrict, coarser, prolong)
        return Level(self._smoother(grid, space, weights, bounds), restrict, coarser, prolong)

    def smoother(self, grid: HostLevel, space: Space) -> Chebyshev:
        return self._smoother(grid, space, *self._smoothing(grid))

    def inverse(self, grid: HostLevel, space: Space) -> Matrix:
        """A pseudo-inverse, but for acting as Jacobi on the null space, so that it is definite."""
        units = 1 / np.sqrt(np.where(grid.scale > 0, grid.scale, np.inf))
        scaled = units[:, None] * grid.A.toarray() * units
        if self.hermitian:
            values, right = np.linalg.eigh(scaled)
            left = right
        else:
            left, values, adjoint = np.linalg.svd(scaled)
            right = adjoint.conj().T
        values[abs(values) <= self._rounding] = self._sign if self.hermitian else 1
        inverse = units[:, None] * ((right / values) @ left.conj().T) * units
        return space.matrix(csr_array(inverse), space, self.dtype)

    @property
    def _rounding(self) -> float:
        """Against a grid's scale, what cannot be told from zero."""
        return max(1e-14, float(np.finfo(self.dtype).eps))

    @cached_property
    def _sign(self) -> float:
        return sign_of(self.finest.A)

    def _smoother(
        self, grid: HostLevel, space: Space, weights: np.ndarray, bounds: Bounds
    ) -> Chebyshev:
        A = self.A if grid is self.finest else space.matrix(grid.A, space, self.dtype)
        dtype = self.dtype if np.iscomplexobj(weights) else np.finfo(self.dtype).dtype
        return Chebyshev(A, space.vector(weights.astype(dtype)).persist(), bounds, self.sweeps)

    def _smoothing(self, grid: HostLevel) -> tuple[np.ndarray, Bounds]:
        """The smoother's weights and interval."""
        diagonal = grid.A.diagonal().real if self.hermitian else grid.A.diagonal()
        # An unknown that stands for a whole component of a singular matrix has only rounding here.
        vanishes = abs(diagonal) <= self._rounding * grid.scale
        diagonal = np.where(
            vanishes, self._sign * np.where(grid.scale > 0, grid.scale, 1), diagonal
        )
        row_sums = abs(grid.A) @ np.ones(len(diagonal)) / abs(diagonal)
        if self.hermitian:
            upper = min(max(float(row_sums.max()), 1), estimate_on_host(grid.A, diagonal)[1])
        else:
            # Damping the rows that are not diagonally dominant puts Gershgorin's discs within 2.
            diagonal, upper = diagonal * np.maximum(row_sums / 2, 1), 2.0
        bounds = upper / (_SMOOTHED_RANGE * self.sweeps), upper
        return 2 / sum(bounds) / diagonal, bounds

    def _folded(self, grid: HostLevel, weights: np.ndarray) -> tuple[csr_array, ...] | None:
        """The matrices of a `FoldedLevel`, unless they fill in too much."""
        A, P, R = grid.A, grid.P, grid.R
        damped = csr_array((A.data * weights[row_of_entries(A)], A.indices, A.indptr), A.shape)
        prolong = P - damped @ P
        plain = 2 * A.nnz + P.nnz + R.nnz
        if A.nnz + 2 * prolong.nnz > _WORTH_FOLDING * plain + 2 * _ENTRIES_PER_LAUNCH:
            return None
        S = sparse.diags_array(weights, format="csr")
        restrict = prolong.conj().T.tocsr() if self.hermitian else R - R @ A @ S
        return 2 * S - damped @ S, restrict, prolong
