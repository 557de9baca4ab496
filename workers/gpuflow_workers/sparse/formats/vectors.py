"""Checks the vectors and scalars of a `CSRCache`'s product, and puts them as kernels take them."""

import struct
import sys
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...contract.dtypes import DTYPES, supported
from ...contract.errors import InputError
from ...devices.base import Device
from ...support.arrays import is_cupy

_RUNNABLE = frozenset(DTYPES)
Scales = tuple[int, ...]
"""Whether alpha and beta have any effect, and then the bytes of each as two 64-bit words."""


class StridedVector(NamedTuple):
    address: int
    stride: int
    """The stride, in elements."""
    length: int
    dtype: np.dtype

    def overlaps(self, other: "StridedVector") -> bool:
        (start, stop), (other_start, other_stop) = self._bounds(), other._bounds()
        return start < other_stop and other_start < stop

    def _bounds(self) -> tuple[int, int]:
        address, stride, length, dtype = self
        last = address + (length - 1) * stride * dtype.itemsize
        return min(address, last), max(address, last) + dtype.itemsize


def in_reach(vector: Any, device: Device) -> StridedVector | None:
    """The vector as kernels take it, or None if the device's kernels cannot use it in place."""
    if not isinstance(vector, device.xp.ndarray) or (dtype := vector.dtype) not in _RUNNABLE:
        return None
    address, (step,), size = device.address(vector), vector.strides, dtype.itemsize
    if address % size or step % size:
        return None
    return StridedVector(address, step // size, len(vector), dtype)


def brought(vector: Any, device: Device) -> Any:
    """The vector, or a copy on the device if its kernels cannot use the vector in place."""
    if in_reach(vector, device):
        return vector
    host = vector.get() if is_cupy(vector) else vector
    return device.to_device(np.array(host, supported(host.dtype)))


def module_of(vector: Any) -> Any:
    return np if isinstance(vector, np.ndarray) else sys.modules["cupy"]


def checked_operand(x: Any, length: int) -> Any:
    if not isinstance(x, np.ndarray) and not is_cupy(x):
        x = np.asarray(x)
    if x.shape != (length,):
        raise InputError(f"x must have shape ({length},), not {x.shape}")
    return x


def check_result(y: Any, length: int) -> None:
    on_host = isinstance(y, np.ndarray)
    if not on_host and not is_cupy(y):
        raise InputError(f"y must be a NumPy or CuPy array, not this {type(y).__name__}")
    if y.shape != (length,):
        raise InputError(f"y must have shape ({length},), not {y.shape}")
    if (on_host and not y.flags.writeable) or (length > 1 and not y.strides[0]):
        raise InputError("y is read-only or broadcast, so the product cannot be written to it")


def counted_as(dtype: np.dtype) -> np.dtype:
    """The dtype that an operand counts as. As in `np.sum`, narrow integers are int64."""
    is_narrow = dtype.kind in "iu" and dtype.itemsize < 4
    return np.dtype(np.int64) if is_narrow else supported(dtype)


def promoted(
    matrix: np.dtype, x: np.dtype, y: np.dtype | None, alpha: Any, beta: Any
) -> tuple[np.dtype, Scales]:
    """The product's dtype, which the scalars can raise only in kind, and the scalars in it."""
    for scale in (alpha, beta):
        if not isinstance(scale, (int, float, complex, np.number, np.bool_)):
            raise InputError(f"alpha and beta must be numbers, not this {type(scale).__name__}")
    return _promoted(matrix, x, y, alpha, beta)


@lru_cache(256, typed=True)
def _promoted(
    matrix: np.dtype, x: np.dtype, y: np.dtype | None, alpha: Any, beta: Any
) -> tuple[np.dtype, Scales]:
    if y is None and beta != 0:
        raise InputError("beta scales y, so it needs one")
    scales = [scale.item() if isinstance(scale, np.generic) else scale for scale in (alpha, beta)]
    # The defaults leave a product of booleans boolean.
    weak = [bool(s) if isinstance(s, int) and s in (0, 1) else s for s in scales]
    dtype = np.result_type(counted_as(matrix), counted_as(x), *weak)
    if y is not None:
        if y not in _RUNNABLE or not np.can_cast(dtype, y):
            raise InputError(f"y has dtype {y}, which cannot take a product of dtype {dtype}")
        dtype = y
    try:
        words = b"".join(np.array(scale, dtype).tobytes().ljust(16, b"\0") for scale in scales)
    except OverflowError as error:
        raise InputError(f"alpha and beta must fit {dtype}: {error}") from error
    return dtype, (int(alpha != 1), int(beta != 0), *struct.unpack("4q", words))
