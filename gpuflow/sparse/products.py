"""Sparse x sparse. Two patterns' product is found once, and new values repeat only the sums."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.ops.sparse_products import SparseProduct

from ..array.array import Array, as_value
from ..trace import build
from ..trace.values import engine_of
from . import recipes
from .patterns import Pattern
from .valued import Sparse, finite


def product(left: Sparse, right: Sparse) -> Sparse:
    """`left @ right`.

    If the values are not the stored ones, more are likely, so the pattern is kept.
    """
    engine_of([left.pattern.value, right.pattern.value])
    pattern = left.pattern.known_product(right.pattern)
    if left.is_stored and right.is_stored:
        result = _at_once(left, right, None)
        if not pattern:
            left.pattern.remember_product(right.pattern, result.pattern, keeps=False)
        return result.dropping_zeros() if "zeros" in result.pattern.stored.notes else result
    pattern = pattern or Pattern(
        left.pattern.made(recipes.product, right.pattern.stored, None, None)
    )
    if "batched" in pattern.stored.notes and not (left.is_traced or right.is_traced):
        return _at_once(left, right, pattern).dropping_zeros()  # a plan would need all of its halo
    left.pattern.remember_product(right.pattern, pattern, keeps=True)
    values = finite(_values(left, right, pattern))
    return Sparse(pattern, values, left.format, keeps_order=False).dropping_zeros()


def unchecked(left: Sparse, right: Sparse) -> Sparse:
    """A product that keeps any zero or infinity, so the host need not wait for its values."""
    if not (left.is_stored and right.is_stored):
        result = product(left, right)
        return result.with_values(result.values)
    made = left.pattern.made(
        recipes.product, right.pattern.stored, None, _dtype(left, right), False
    )
    left.pattern.remember_product(right.pattern, pattern := Pattern(made), keeps=False)
    return Sparse(pattern, None, left.format, keeps_order=False)


def masked(left: Sparse, right: Sparse, mask: Sparse) -> Sparse:
    """`(left @ right).multiply(mask)`, which sums only at the mask's entries."""
    engine_of([left.pattern.value, right.pattern.value, mask.pattern.value])
    if left.is_traced or right.is_traced:
        values = _values(left, right, mask.pattern)
    else:
        values = _at_once(left, right, mask.pattern).values
    return mask.with_values(finite(values * mask.values)).dropping_zeros()


def _dtype(left: Sparse, right: Sparse) -> np.dtype:
    return np.result_type(left.values.dtype, right.values.dtype)


def _at_once(left: Sparse, right: Sparse, mask: Pattern | None) -> Sparse:
    """Computes a product as one job, whose result is a stored matrix."""
    a, b = left.stored().pattern, right.stored().pattern
    made = a.made(recipes.product, b.stored, mask and mask.stored, _dtype(left, right))
    return Sparse(Pattern(made), None, left.format, keeps_order=False)


def _values(left: Sparse, right: Sparse, pattern: Pattern) -> Any:
    dtype = _dtype(left, right)
    if not (pattern.nnz and left.pattern.nnz and right.pattern.nnz):
        return Array(build.full((pattern.nnz,), 0, dtype))
    args = [v for x in (left, right) for v in (x.pattern.value, as_value(x.values, dtype))]
    return Array(build.node(SparseProduct(), [*args, pattern.value], (pattern.nnz,), dtype))
