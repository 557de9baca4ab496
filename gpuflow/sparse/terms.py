"""A matrix is a sum of terms, and stays one when scaled, added or multiplied by a diagonal."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.ir import Shape

from ..array.array import Array, as_value
from ..array.creation import zeros
from ..array.updates import segment_reduce
from .patterns import Pattern, identity
from .valued import Sparse, finite, picked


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
        return self.sparse.pattern.nnz if self.sparse else 0

    @property
    def is_traced(self) -> bool:
        arrays = self.sparse and self.sparse.values, *self[1:]
        return any(as_value(x).trace for x in arrays if x is not None)

    def values(self, dtype: np.dtype) -> Array:
        """The entries' values, with the factors multiplied in."""
        if not self.sparse:
            return product(self.scale, self.left.astype(dtype))
        values, (rows, columns) = self.sparse.values.astype(dtype), self.sparse.pattern.coords
        if self.right is not None:
            values = values * picked(self.right, columns)
        if self.left is None:
            return product(values, self.scale)
        return values * picked(product(self.scale, self.left.astype(dtype)), rows)

    def times(self, x: Array) -> Array:
        if self.sparse and self.is_plain:
            return self.sparse.times(x)

        def rows(factor: Any) -> Any:
            return factor[:, None] if x.ndim == 2 and factor is not None else factor

        x = product(rows(self.right), x)
        if self.sparse:
            x = self.sparse.times(x)
        return self._weighted(x, rows(self.left))

    def _weighted(self, x: Any, *vectors: Any) -> Array:
        """Applies the factors.

        A zero stays zero, so `1 / A.sum(1)` may be infinite in an empty row.
        """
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
        if (sparse := self.sparse) and sparse.values.dtype.kind == "c":
            sparse = sparse.pruned.with_values(sparse.pruned.values.conj())
        return Term(sparse, *factors)

    def scaled(self, scale: Any = None, left: Any = None, right: Any = None) -> "Term":
        if not self.sparse:
            left, right = product(left, right), None
        pairs = zip((scale, left, right), self[1:], strict=True)
        return Term(self.sparse, *(product(*pair) for pair in pairs))

    def diagonal(self, length: int, dtype: np.dtype) -> Array:
        ends = [x if x is None or len(x) == length else x[:length] for x in (self.left, self.right)]
        first: Any = self.sparse.diagonal() if self.sparse else ends.pop(0)
        return self._weighted(first.astype(dtype), *ends)

    def sums(self, axis: int, dtype: np.dtype) -> Array:
        if not self.sparse:
            return product(self.scale, self.left.astype(dtype))
        kept, summed = (self.left, self.right) if axis else (self.right, self.left)
        if summed is not None:
            plain = Term(self.sparse if axis else self.sparse.transposed())
            return self._weighted(plain.times(summed.astype(dtype)), kept)
        return self._weighted(self.sparse.sums(axis, dtype), kept)


def product(*factors: Any) -> Any:
    """The product of the factors that are not None."""
    result = None
    for factor in factors:
        if factor is not None:
            result = factor if result is None else result * factor
    return result


def on_union(parts: Sequence[tuple[Pattern, Array]]) -> tuple[Pattern, list[Array]]:
    """The values of some patterns, spread over the entries that any of them has."""
    (first, *others), values = zip(*parts, strict=True)
    if all(other is first for other in others):
        return first, list(values)
    pattern, places = first.union(others)
    return pattern, [
        Array(segment_reduce(as_value(own), as_value(ids), pattern.nnz, "add"))
        if len(ids)
        else zeros(pattern.nnz, own.dtype)
        for own, ids in zip(values, places, strict=True)
    ]


def merged(terms: Sequence[Term], shape: Shape, dtype: np.dtype) -> Sparse:
    """The sum as one matrix. As in SciPy, it drops its zeros, unless it is traced or a multiple."""
    first, *rest = terms
    is_multiple = not rest and first.left is None and first.right is None
    if is_multiple or any(term.is_traced for term in terms):
        terms = [term._replace(sparse=term.sparse and term.sparse.pruned) for term in terms]
    by_pattern: dict[Pattern | None, Array] = {}
    for term in terms:
        key, values = term.sparse.pattern if term.sparse else None, term.values(dtype)
        by_pattern[key] = by_pattern[key] + values if key in by_pattern else values
    pattern, parts = on_union([(key or identity(shape[0]), own) for key, own in by_pattern.items()])
    values = reduce(operator.add, parts)
    keeps_order = all(term.sparse.keeps_order for term in terms if term.sparse)
    result = Sparse(pattern, values, first.sparse.format if first.sparse else None, keeps_order)
    if is_multiple or any(term.is_traced for term in terms):
        return result.with_values(finite(values))
    return result.stored(drops_zeros=True)
