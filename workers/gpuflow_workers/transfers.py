"""Sync in and sync out on one device. Each way has its own pool, so both can run at once."""

from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from .devices.base import Device
from .streams import StreamPool

STRIPE_BYTES = 1 << 20
"""A shorter stripe takes less time to copy than to hand to a thread."""
_MOST_STRIPES = 8


class Transfers:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._inward = StreamPool(device=device)
        self._outward = StreamPool(device=device)
        self.stripes: int | None = None
        """If it is set, every copy has this many."""

    def _copy(self, pool: StreamPool, target: Any, source: Any) -> None:
        most = self._device.threads if self._device.is_host else min(_MOST_STRIPES, CPU_COUNT)
        stripes = self.stripes or max(1, min(source.nbytes // STRIPE_BYTES, most))
        pool.add(max(0, stripes - len(pool)))
        pool.copy(target, source, stripes)

    def _is_small(self, array: Any) -> bool:
        return array.nbytes < STRIPE_BYTES and not self.stripes

    def send(self, target: Any, source: Any) -> None:
        self._copy(self._inward, target, source)

    def fetch(self, target: np.ndarray, source: Any) -> None:
        self._copy(self._outward, target, source)

    def to_device(self, host: np.ndarray) -> Any:
        """As the device's own method, and like it only for the thread that holds the device."""
        if self._device.is_host or self._is_small(host):
            return self._device.to_device(host)
        array = self._device.xp.empty(host.shape, host.dtype)
        self.send(array, np.asarray(host, order="C"))
        return array

    def to_host(self, array: Any) -> np.ndarray:
        if self._is_small(array):
            return self._device.to_host(array)
        host = np.empty(array.shape, array.dtype, "C" if array.flags.c_contiguous else "F")
        self.fetch(host, array)
        return host
