"""The dtypes that kernels run."""

from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from .errors import InputError

DTYPES = tuple(
    map(np.dtype, ("bool", "int32", "int64", "float32", "float64", "complex64", "complex128"))
)


def supported(dtype: DTypeLike) -> np.dtype:
    """The narrowest of our dtypes, of the same kind, that holds every value of `dtype`."""
    return _widened(np.dtype(dtype))


@cache
def _widened(dtype: np.dtype) -> np.dtype:
    kind = "i" if dtype.kind == "u" else dtype.kind
    for ours in DTYPES:
        if ours.kind == kind and np.can_cast(dtype, ours):
            return ours
    raise InputError(f"dtype {dtype} is not supported; use one of {', '.join(map(str, DTYPES))}")
