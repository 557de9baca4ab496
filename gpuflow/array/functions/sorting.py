"""Sorting, and the functions that are built on it."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.sorts import SearchSorted, Sort

from ...lines import user_line
from ...trace import build
from ..array import Array, as_array, as_value
from ..dispatch import FUNCTIONS, implements
from .elementwise import inexact
from .shapes import part


def _sorted(
    gives_order: bool, a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None
) -> Array:
    """Returns the sorted values or their order. The sort is stable, whatever `kind` says."""
    x = as_value(a.ravel() if axis is None else a)
    op = Sort(normalize_axis_index(axis or 0, len(x.shape)), gives_order)
    return Array(build.node(op, [x], x.shape, np.int64 if gives_order else x.dtype))


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Array:
    a, v = as_array(a), Array(as_value(v))
    if a.ndim != 1 or side not in ("left", "right"):
        raise InputError(f'{user_line()}: np.searchsorted takes a vector, and "left" or "right"')
    dtype = np.result_type(a.dtype, v.dtype)
    args = as_value(a if sorter is None else a[sorter], dtype), as_value(v, dtype)
    return Array(build.node(SearchSorted(side), args, v.shape, np.int64))


@implements(np.isin)
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    element, known = as_array(element), _sorted(False, as_array(test_elements), None)
    found = (searchsorted(known, element) < searchsorted(known, element, "right")) & (
        element == element
    )
    return ~found if invert else found


@implements(np.median)
def median(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Any:
    rising, n = _sorted(False, inexact(a), axis), np.size(a, axis)
    if not n:
        return np.mean(a, axis, keepdims=keepdims)
    low, high, last = (part(rising, axis or 0, at) for at in ((n - 1) // 2, n // 2, -1))
    middle = np.where(last == last, low if n % 2 else (low + high) / 2, last)
    kept = [1 if own in a._axes(axis) else extent for own, extent in enumerate(a.shape)]
    return middle.reshape(kept) if keepdims else middle


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (as_array(each) for each in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not len(xp):
        raise InputError(f"{user_line()}: np.interp needs two vectors of one length, not of none")
    x, xp, fp = x.astype(float), xp.astype(float), fp.astype(np.result_type(fp.dtype, float))
    low = (searchsorted(xp, x, "right") - 1).clip(0)
    high = (low + 1).clip(max=len(xp) - 1)
    inside = (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low]) + fp[low]
    ends = fp[0] if left is None else left, fp[-1] if right is None else right
    return np.select([x < xp[0], x > xp[-1], x == xp[low]], [*ends, fp[low]], inside)


FUNCTIONS.update({np.sort: partial(_sorted, False), np.argsort: partial(_sorted, True)})
