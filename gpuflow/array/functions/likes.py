"""Arrays that are made to match another."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError

from ...lines import user_line
from ...trace import build
from ..array import Array, as_array, as_value
from ..dispatch import implements


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Array, dtype: DTypeLike | None = None, *, shape: Any = None) -> Array:
    shape = a.shape if shape is None else np.broadcast_shapes(shape)
    return Array(build.full(shape, 0, supported(a.dtype if dtype is None else dtype)))


@implements(np.ones_like)
def ones_like(a: Array, dtype: DTypeLike | None = None, *, shape: Any = None) -> Array:
    return full_like(a, 1, dtype, shape=shape)


@implements(np.full_like)
def full_like(
    a: Array, fill_value: Any, dtype: DTypeLike | None = None, *, shape: Any = None
) -> Array:
    shape = a.shape if shape is None else np.broadcast_shapes(shape)
    value = as_value(fill_value, supported(a.dtype if dtype is None else dtype))
    return Array(build.broadcast(value, shape))


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise InputError(f'{user_line()}: np.meshgrid has indexing "xy" and "ij", not {indexing!r}')
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [
        as_array(x).reshape([-1 if own == axis else 1 for own in sorted(axes)])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(grids) if sparse else np.broadcast_arrays(*grids)
