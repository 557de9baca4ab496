"""Sync in and sync out on one device. Each way has its own pool, so both can run at once."""

from math import isqrt
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from ..devices.base import Device, Event
from ..support.arrays import LARGE_BYTES
from .streams import StreamPool

_MOST_STRIPES = 8


class Transfers:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._inward = StreamPool(device=device)
        self._outward = StreamPool(device=device)
        self.stripes: int | None = None
        """If this is set, every copy has this many stripes."""

    def _stripes(self, pool: StreamPool, host: Any) -> int:
        """The number of stripes for a copy.

        Each costs the same to start, so the best number grows as the square root of the size.
        """
        device = self._device
        if device.is_host:
            most = device.threads
        else:  # only staging needs threads: one stream fills the link
            staged = isinstance(host, np.ndarray) and device.is_pageable(host.ctypes.data)
            most = min(_MOST_STRIPES, CPU_COUNT) if staged else 1
        stripes = self.stripes or max(1, min(isqrt(host.nbytes // LARGE_BYTES), most))
        pool.grow(stripes)
        return stripes

    def _is_small(self, array: Any) -> bool:
        return array.nbytes < LARGE_BYTES and not self.stripes

    def send(self, target: Any, source: Any) -> None:
        self._inward.copy(target, source, self._stripes(self._inward, source))

    def start_sending(self, target: Any, source: Any) -> list[Event]:
        return self._inward.start_copy(target, source, self._stripes(self._inward, source))

    def fetch(self, target: np.ndarray, source: Any) -> None:
        self._outward.copy(target, source, self._stripes(self._outward, target))

    def to_device(self, host: np.ndarray) -> Any:
        """Copies to the device in stripes. Only the thread that holds the device may call it."""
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
