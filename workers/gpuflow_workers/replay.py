"""Repeats runs of device work until one reports the end, without letting the device idle."""

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np

from .devices.base import Device, Event


class Reports:
    """The last run is still queued when its caller stops, so keep this until the stream is idle."""

    def __init__(self, device: Device, words: int, wait: Callable[[Event], None]) -> None:
        self._device = device
        self._wait = wait
        self._copies = device.pinned(2 * words, np.int64).reshape(2, words)

    def after_each(self, launch: Callable[[], None], address: int) -> Iterator[np.ndarray]:
        """The words at `address` after each run. One more run is always queued behind it."""
        device, copies = self._device, self._copies

        def queue(run: int) -> Event:
            launch()
            device.copy(copies[run % 2].ctypes.data, address, copies[0].nbytes)
            return device.mark(device.stream)

        ended = queue(0)
        for run in count():
            waited, ended = ended, queue(run + 1)
            self._wait(waited)
            yield copies[run % 2].copy()
