"""A matrix is a sum of terms, and stays one when scaled, added or multiplied by a diagonal."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.splits import Split

from ..array.array import Array, as_value
from ..array.sync import computed
from ..engine.engine import current_backend
from ..trace import build
from ..trace.tracing import forbid_traced
from ..trace.values import engine_of
from . import recipes
from .patterns import Sparse, placed
from .recipes import home_split


class Term(NamedTuple):
    """`scale * diags(left) @ sparse @ diags(right)`. A missing factor is the identity.

    Without `sparse`, there is a `left` and no `right`.
    """

    sparse: Sparse | None = None
    scale: Any = None
    left: Any = None
    right: Any = None

    @property
    def is_plain(self) -> bool:
        return self.scale is None and self.left is None and self.right is None

    @property
    def entries(self) -> int:
        return self.sparse.stored.entries.total if self.sparse else 0

    def times(self, x: Array) -> Array:
        def rows(factor: Any) -> Any:
            return factor[:, None] if x.ndim == 2 and factor is not None else factor

        x = product(rows(self.right), x)
        if self.sparse:
            x = Array(build.product(self.sparse.value, as_value(x)))
        return self._weighted(x, rows(self.left))

    def _weighted(self, x: Any, *vectors: Any) -> Array:
        """A factor meets only entries, so `1 / A.sum(1)` may be infinite for a row with none."""
        weighted = product(*vectors, x)
        if self.sparse and weighted is not x:
            weighted = np.where(x == 0, x, weighted)
        return product(self.scale, weighted)

    def transposed(self) -> "Term":
        if not self.sparse:
            return self
        return Term(self.sparse.transposed(), self.scale, self.right, self.left)

    def conjugated(self) -> "Term":
        factors = (None if x is None else x.conj() for x in self[1:])
        return Term(self.sparse and self.sparse.conjugated(), *factors)

    def scaled(self, scale: Any = None, left: Any = None, right: Any = None) -> "Term":
        if not self.sparse:
            left, right = product(left, right), None
        pairs = zip((scale, left, right), self[1:], strict=True)
        return Term(self.sparse, *(product(*pair) for pair in pairs))

    def diagonal(self, length: int, dtype: np.dtype) -> Array:
        ends = [x if x is None or len(x) == length else x[:length] for x in (self.left, self.right)]
        first: Any = Array(self.sparse.diagonal()) if self.sparse else ends.pop(0)
        return self._weighted(first.astype(dtype), *ends)

    def sums(self, axis: int, dtype: np.dtype) -> Array:
        if not self.sparse:
            return product(self.scale, self.left.astype(dtype))
        kept, summed = (self.left, self.right) if axis else (self.right, self.left)
        if summed is not None:
            plain = Term(self.sparse if axis else self.sparse.transposed())
            return self._weighted(plain.times(summed.astype(dtype)), kept)
        sums = self.sparse.row_sums(dtype) if axis else self.sparse.column_sums(dtype)
        return self._weighted(Array(sums), kept)


def product(*factors: Any) -> Any:
    """Of those that are not None."""
    result = None
    for factor in factors:
        if factor is not None:
            result = factor if result is None else result * factor
    return result


def merged(terms: Sequence[Term], shape: Shape, dtype: np.dtype) -> Sparse:
    """The sum as one stored matrix. The workers compute it now."""
    engine_of(term.sparse.value for term in terms if term.sparse)
    forbid_traced(as_value(x) for term in terms for x in term[1:] if x is not None)
    first = terms[0].sparse
    home, columns = first.stored.home if first else home_split(shape), home_split(shape[::-1])

    def factor(x: Any, split: Split) -> Any:
        return None if x is None else computed(x.astype(dtype), split)

    parents = []
    for sparse, scale, left, right in terms:
        left = product(scale, None if left is None else left.astype(dtype))
        parents += [factor(left, home), sparse and sparse.stored, factor(right, columns)]
    stored = current_backend().make(partial(recipes.combined, shape, dtype), *parents)
    keeps_order = all(term.sparse.keeps_order for term in terms if term.sparse)
    result = Sparse(placed(stored, format=first.data.format if first else None), keeps_order)
    if first:
        result.follow(first)
    return result
