"""A matrix's counts and extremes, in all or along an axis."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.array import Array
from ..trace import build
from .valued import Sparse


def checked_axis(axis: Any, out: None = None) -> int | None:
    """An axis as 0 or 1, or None for both. `out` is there because `np.sum(A)` passes it."""
    if out is not None:
        raise InputError("a reduction returns a new array, and takes no out")
    if not (axis is None or isinstance(axis, int | np.integer | tuple)):
        raise TypeError(f"an axis is an integer, not {axis!r}")
    if isinstance(axis, tuple) and len(axis) in (1, 2) and None not in axis:
        axes = set(map(checked_axis, axis))
        if len(axes) == len(axis):
            return axes.pop() if len(axes) == 1 else None
    elif axis is None or (isinstance(axis, int | np.integer) and -2 <= axis < 2):
        return None if axis is None else int(axis) % 2
    raise InputError(f"a matrix has no axis {axis!r}")


def count(own: Sparse, mask: Array, axis: int | None) -> Array:
    """Counts the entries for which the mask is true."""
    return mask.sum() if axis is None else own.folded("add", mask, axis, np.dtype(np.int64))


def extreme(function: np.ufunc, own: Sparse, axis: int | None, explicit: bool) -> Any:
    """The maximum or minimum. Missing entries count as zero, unless `explicit`."""
    (rows, columns), values, entries = own.pattern.shape, own.values, own.pattern.nnz
    length, zero = rows * columns if axis is None else (rows, columns)[axis], values.dtype.type(0)
    if values.dtype.kind == "c":
        raise TypeError(f"complex numbers have no {function.__name__}; use abs(A)")
    if not length:
        raise InputError(f"an empty matrix has no {function.__name__}")
    if axis is None:
        if not entries:
            return Array(build.scalar(zero, values.dtype))
        found = values.max() if function is np.maximum else values.min()
        return found if explicit or entries == length else function(found, zero)
    found = own.folded(function.__name__, values, axis, values.dtype)
    counts = count(own, Array(build.full((entries,), True, bool)), axis)
    if explicit:
        return np.where(counts == 0, zero, found)
    return np.where(counts < length, function(found, zero), found)
