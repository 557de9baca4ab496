"""Where the unknowns of each level of a multigrid hierarchy lie on the workers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from gpuflow_workers.contract.csr import assembled, row_of_entries
from gpuflow_workers.contract.splits import Split

from ....array.sync import sync_in
from ....engine.engine import current_backend
from ....sparse.constructors import csr
from ....sparse.matrix import Matrix
from ....sparse.patterns import row_positions
from ....split import Explicit, GBlock, Like


@dataclass(frozen=True)
class Space:
    """The vectors of one level. A replicated level has one copy of its unknowns on each rank."""

    split: Explicit
    runs: Split
    positions: np.ndarray
    """Where each unknown lies in `runs`."""
    rows: np.ndarray | None = None
    """The unknown in each row of a vector, unless that is the row's own number."""
    is_replicated: bool = False

    @classmethod
    def of_matrix(cls, A: Matrix) -> "Space":
        backend = current_backend()

        def locate() -> Space:
            split = backend.resolved(Like(A), A.shape[0])
            return cls(Like(A), split, row_positions(split))

        return backend.retry_on_loss(locate)

    @classmethod
    def replicated(cls, unknowns: int, ranks: int) -> "Space":
        sizes, each = (unknowns,) * ranks, np.arange(unknowns)
        return cls(GBlock(sizes), Split(sizes), each, np.tile(each, ranks), True)

    def coarser(self, P: csr_array) -> "Space":
        """Each coarse unknown lies with the fine one that takes most from it."""
        ranks, unknowns = len(self.runs.sizes), P.shape[1]
        if ranks == 1:
            return Space(GBlock([unknowns]), Split((unknowns,)), np.arange(unknowns))
        weights, largest, anchors = abs(P.data), np.zeros(unknowns), np.zeros(unknowns, np.int64)
        np.maximum.at(largest, P.indices, weights)
        heaviest = weights == largest[P.indices]
        np.maximum.at(anchors, P.indices[heaviest], self.positions[row_of_entries(P)[heaviest]])
        sizes = tuple(np.bincount(self.runs.owners(anchors), minlength=ranks).tolist())
        rows = np.argsort(anchors, kind="stable")
        return Space(GBlock(sizes), Split(sizes), np.argsort(rows), rows)

    def vector(self, values: np.ndarray) -> Any:
        return sync_in(values if self.rows is None else values[self.rows], split=self.split)

    def matrix(self, host: csr_array, source: "Space", dtype: np.dtype) -> Matrix:
        """A map from the vectors of `source` to ours. A row reads its own rank's copy, if any."""
        host = host if self.rows is None else host[self.rows]
        columns = host.indices
        if source.is_replicated:
            columns = columns + host.shape[1] * self._owners()[row_of_entries(host)]
        elif source.rows is not None:
            columns = source.positions[columns]
        placed = assembled(host.data.astype(dtype), columns, host.indptr, source.runs.total)
        return csr(placed, split=(self.split, source.split))

    def copying(self, source: "Space", dtype: np.dtype) -> Matrix:
        """The map from another layout of the same unknowns."""
        return self.matrix(sparse.eye_array(len(self.positions), format="csr"), source, dtype)

    def _owners(self) -> np.ndarray:
        """The rank of each row of a vector."""
        return self.runs.owners(self.positions if self.rows is None else np.arange(len(self.rows)))
