"""Converts the user's host or CuPy data to NumPy arrays of the supported dtypes."""

import re
import sys
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpuflow_workers.contract.dtypes import DTYPES, supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.arrays import LARGE_BYTES, is_cupy

from .dask_collection import DaskCollection

_DLPACK_CPU = 1
_SHUFFLE = re.compile("(disk|task|simple|p2p)shuffle|hashjoinp2p|broadcastjoin")


def is_future(value: Any) -> bool:
    return "distributed" in sys.modules and isinstance(value, sys.modules["distributed"].Future)


def is_lazy(value: Any) -> bool:
    """Whether it is one of Dask's collections or futures, and not an array of ours."""
    is_collection = hasattr(type(value), "__dask_graph__")
    return (is_collection and not isinstance(value, DaskCollection)) or is_future(value)


def is_shuffle(name: Any) -> bool:
    """Whether a Dask task or expression shuffles a frame's rows, so that their order may vary."""
    return bool(_SHUFFLE.search(str(name)))


def is_worth_a_direct_copy(value: Any) -> bool:
    """Whether to copy it straight to this process's device, with no snapshot on the host."""
    large = type(value) is np.ndarray and value.nbytes >= LARGE_BYTES
    return (
        (large or (is_cupy(value) and hasattr(value, "flags") and value.size > 0))
        and value.dtype in DTYPES
        and value.ndim > 0
        and (value.flags.c_contiguous or value.flags.f_contiguous)
    )


def snapshot(value: Any) -> np.ndarray:
    """Copies data to a NumPy array, so that the user may go on changing the original."""
    if is_cupy(value):
        value = value.get()
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        # An older producer takes no device, and needs none if its memory is the host's.
        is_on_host = value.__dlpack_device__()[0] == _DLPACK_CPU
        value = np.from_dlpack(value, device=None if is_on_host else "cpu")
    if np.ma.is_masked(value):
        raise InputError("the array has masked entries; fill them first")
    array = np.asarray(value)
    if array.dtype == object:
        remedy = "; wrap it in gf.csr() to multiply by it" if issparse(value) else ""
        raise InputError(f"expected an array of numbers, not this {type(value).__name__}{remedy}")
    return array.astype(supported(array.dtype))
