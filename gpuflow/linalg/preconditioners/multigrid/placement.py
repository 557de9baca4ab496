"""Where the levels lie. As they shrink they move to fewer workers, which have less to exchange."""

from typing import Any
from weakref import WeakKeyDictionary

from ....array.sync import sync_in
from ....engine.engine import current_engine
from ....sparse.constructors import csr
from ....sparse.matrix import Matrix, as_sparse, of_sparse
from ....sparse.patterns import Pattern
from ....sparse.valued import Sparse
from ....split import Explicit, GBlock, Like


class Placement:
    def __init__(self, rows_a_worker: int) -> None:
        self._rows_a_worker = rows_a_worker
        self._placed: WeakKeyDictionary[Pattern, Matrix] = WeakKeyDictionary()
        """A loop's step is traced several times, and must have the same patterns each time."""

    def workers(self, rows: int) -> int:
        """How many a coarse level has."""
        every = current_engine().workers
        return min(every, -(-rows // self._rows_a_worker)) if self._rows_a_worker else every

    def level(self, A: Matrix) -> Matrix:
        rows, every = A.shape[0], current_engine().workers
        if (used := self.workers(rows)) == every:
            return A
        sizes = [(rank + 1) * rows // used - rank * rows // used for rank in range(used)]
        return self._with_split(A, GBlock([*sizes, *[0] * (every - used)]))

    def transfer(self, matrix: Matrix, into: Matrix, out_of: Matrix) -> Matrix:
        """From the vectors of one level's matrix to those of another's."""
        if current_engine().workers == 1:
            return matrix
        return self._with_split(matrix, (Like(into), Like(out_of)))

    def vector(self, x: Any, of: Matrix) -> Any:
        return x if current_engine().workers == 1 else sync_in(x, split=Like(of))

    def _with_split(self, matrix: Matrix, split: Explicit | tuple[Explicit, Explicit]) -> Matrix:
        own = as_sparse(matrix)
        if own.pattern not in self._placed:
            self._placed[own.pattern] = csr(of_sparse(Sparse(own.pattern)), split=split)
        placed = self._placed[own.pattern]
        return placed if own.is_stored else of_sparse(as_sparse(placed).with_values(own.values))
