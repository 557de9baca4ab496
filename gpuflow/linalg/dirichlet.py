"""A Hermitian matrix in which the rows of a boundary have been replaced by rows of the identity.

The boundary's columns remain, so such a matrix is no longer Hermitian. But from a guess that has
the boundary's values, CG's residuals and directions are zero there, and those columns add nothing.
"""

from typing import Any, NamedTuple

import numpy as np

from ..sparse.matrix import Matrix
from .preconditioners.jacobi import scaled_rows
from .preconditioners.multigrid.structure import row_lengths


class Dirichlet(NamedTuple):
    is_held: Any
    """For each row, whether it has only its diagonal."""
    decoupled: Matrix
    """The matrix without the rest of those rows' columns."""

    @classmethod
    def of(cls, A: Matrix) -> "Dirichlet":
        is_held, (rows, columns) = row_lengths(A) == 1, A.coords
        values = np.where(is_held[columns] & (rows != columns), 0, A.data)
        return cls(is_held, A.with_values(values).without_zeros())

    def guess(self, diagonal: Any, b: Any, x0: Any) -> Any:
        """Returns `x0`, or zeros, with the values that the held rows have in the solution."""
        held = scaled_rows(np.where(self.is_held, 1 / diagonal, 0), b)
        return held if x0 is None else held + scaled_rows(~self.is_held, x0)
