"""Arrays that were copied straight to this process's device at their `sync_in`.

No plan has placed them yet. They only borrow room: when it is wanted, they go back to the host.
"""

from typing import Any

import numpy as np

from ..devices.base import Device
from ..parts.transfers import Transfers
from .store import Kept


class Snapshots(Kept[Any]):
    def __init__(self, device: Device, transfers: Transfers) -> None:
        self._device = device
        self._transfers = transfers

    def take(self, key: str, given: Any) -> bool:
        """Copies a contiguous NumPy or CuPy array, unless the device is busy or full."""
        device = self._device
        if not (device.can_read(given) and device.lock.acquire(blocking=False)):
            return False
        try:
            with device.borrowed():
                order = "C" if given.flags.c_contiguous else "F"
                array = device.xp.empty(given.shape, given.dtype, order)
                self._transfers.send(array, given)
        except MemoryError:
            return False
        finally:
            device.lock.release()
        self[key] = array
        device.metrics.bytes_in += array.nbytes * (_is_host(given) and not _is_host(array))
        return True

    def nbytes(self) -> int:
        """Of those on a GPU."""
        return sum(array.nbytes for array in list(self.values()) if not _is_host(array))

    def spill(self) -> None:
        for key, array in list(self.items()):
            if not _is_host(array):
                host = self._transfers.to_host(array)
                if self.pop(key, None) is not None:  # it may have been released meanwhile
                    self[key] = host


def _is_host(array: Any) -> bool:
    return isinstance(array, np.ndarray)
