"""`gf.shift`: rows moved along an array, for stencils that need no matrix."""

from numbers import Integral
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..trace import build
from .array import Array, as_array, as_value


def shift(x: Any, k: int, fill: Any = 0, periodic: bool = False) -> Array:
    """Moves rows by `k`, as `np.roll(x, k, axis=0)` does. Unless periodic, `fill` comes in.

    Workers exchange only the rows that cross from one to another.

    >>> gf.shift([1, 2, 3], 1).compute()
    array([0, 1, 2])
    """
    x = as_array(x)
    if not x.shape:
        raise InputError("a scalar has no rows to shift")
    if not isinstance(k, Integral):
        raise InputError(f"k decides what is exchanged, so it is a plain whole number, not {k!r}")
    n = len(x)
    if periodic:
        return np.roll(x, k, axis=0)
    by = max(-n, min(int(k), n))
    moved = Array(build.stretched(as_value(x), 0, by, n)) if 0 < abs(by) < n else x
    row: Any = Array(build.view(build.iota(n), (0,), (n,) + (1,) * (x.ndim - 1)))
    vacated = row < by if by > 0 else row >= n + by
    fill = False if x.dtype == bool and type(fill) is int and fill == 0 else fill
    filled: Any = np.where(vacated, fill, moved)
    if filled.shape != x.shape:
        raise InputError(f"fill has shape {np.shape(fill)}, which does not fit {x.shape}")
    return filled
