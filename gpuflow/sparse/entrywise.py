"""Functions of a matrix's entries: alone, with another's, or with a dense array that broadcasts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape

from ..array.array import Array, as_array, as_value
from ..array.creation import zeros
from ..lines import user_line
from ..trace import build
from .selection import dense, submatrix, values_at
from .terms import on_union
from .valued import Sparse, finite, picked


def mapped(function: Callable[[Array], Any], own: Sparse) -> Sparse:
    """Applies a function to the values. Entries stay even where they become zero."""
    return own.with_values(finite(function(own.values)))


def scaled(function: np.ufunc, own: Sparse, other: Any) -> Sparse:
    """Multiplies or divides by a dense operand, at the matrix's entries only."""
    other = as_array(other)
    own = _broadcast(own, _common_shape(own, other.shape))
    return mapped(lambda values: function(values, _at_entries(own, other)), own)


def multiplied(a: Sparse, b: Sparse) -> Sparse:
    shape = _common_shape(a, b.pattern.shape)
    a, b = sorted((a, b), key=lambda x: (x.pattern.shape != shape, x.pattern.nnz))
    if b.pattern.shape != shape:
        return scaled(np.multiply, a, dense(b)).dropping_zeros()
    others = b.values if a.pattern is b.pattern else values_at(b, *a.pattern.coords)
    return mapped(lambda values: values * others, a).dropping_zeros()


def combined(function: np.ufunc, own: Sparse, other: Any) -> Sparse:
    """A comparison or an extreme, entry by entry. It must be zero where there is no entry."""
    name, zero = function.__name__, own.values.dtype.type(0)
    refusal = InputError(
        f"{user_line()}: {name} would not be zero where the matrix has no entry, so the result "
        "would be dense; ask the opposite, as in (A != B).nnz == 0, or use A.data or A.toarray()"
    )
    if isinstance(other, Sparse):
        if own.pattern.shape != other.pattern.shape:
            raise InputError(
                f"{name} needs one shape, not {own.pattern.shape} and {other.pattern.shape}"
            )
        if function(0, 0):
            raise refusal
        pattern, sides = on_union([(x.pattern, x.values) for x in (own, other)])
        return Sparse(pattern, function(*sides), own.format, False).dropping_zeros()
    if np.isscalar(other) and function(zero, other):
        raise refusal
    given = as_array(other)
    own = _broadcast(own, _common_shape(own, given.shape))
    values = as_value(function(own.values, _at_entries(own, given)))
    if not np.isscalar(other):
        stays_zero = as_value(function(zero, given) == 0)
        values = build.check(stays_zero, values, refusal, bool(values.trace))
    return own.with_values(finite(Array(values))).dropping_zeros()


def _common_shape(own: Sparse, other: Shape) -> Shape:
    if len(shape := build.common_shape(own.pattern.shape, other)) > 2:
        raise InputError(f"a matrix has two axes, and cannot be broadcast to {shape}")
    return shape


def _broadcast(own: Sparse, shape: Shape) -> Sparse:
    pairs = zip(own.pattern.shape, shape, strict=True)
    return submatrix(
        own, *(range(n) if n == wanted else zeros(wanted, np.int32) for n, wanted in pairs)
    )


def _at_entries(own: Sparse, x: Array) -> Array:
    """The values of a broadcast array at the matrix's entries."""
    if not x.ndim:
        return x
    (height, width), (rows, columns) = (1, *x.shape)[-2:], own.pattern.coords
    if height == width == 1:
        return x.reshape(())
    flat = x if x.ndim == 1 else x[:, 0] if width == 1 else x.ravel()
    if 1 in (height, width):
        return picked(flat, columns if height == 1 else rows)
    return picked(flat, rows.astype(np.int64) * width + columns)
