"""Repeats runs of device work until one reports the end, without letting the device idle."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import NamedTuple

import numpy as np

from .base import Device, Event

Wait = Callable[[Event], None]
_SHORT_RUN = 8
"""A shortened run is a multiple of this, so that a loop needs few graphs."""
_DIRECT_RUN, _DIRECT_LAUNCHES = 4, 64


class Run(NamedTuple):
    length: int
    is_likely_last: bool = False
    """If so, no other run is queued behind it."""
    is_direct: bool = False
    """Whether it is launched kernel by kernel, with no graph."""


def first_runs(length: int, launches: int) -> list[Run]:
    """The first runs of a new loop, which use no graph since the loop may end too soon.

    If its iterations are short, the host is the bottleneck, so no run is launched ahead.
    """
    run = Run(2, is_direct=True) if length < _SHORT_RUN else Run(_DIRECT_RUN, True, True)
    return [run] * -(-_DIRECT_LAUNCHES // (run.length * launches))


def runs(length: int, expected: int | None) -> Iterator[Run]:
    """A loop's runs, without end. They are shortened where the loop is `expected` to stop."""
    if expected is not None:
        whole, rest = divmod(max(expected - 1, 0), length)
        yield from repeat(Run(length), whole)
        yield Run(min(length, (rest // _SHORT_RUN + 1) * _SHORT_RUN), True)
        yield Run(min(length, _SHORT_RUN), True)
    yield from repeat(Run(length))


class Reports:
    """Copies of some words on the device, of which two can be on their way to the host.

    A copy may be in flight when the caller stops, so keep this until the stream is idle.
    """

    def __init__(self, device: Device, address: int, words: int) -> None:
        self._device, self._address = device, address
        copies = device.pinned(2 * words, np.int64).reshape(2, words)
        self._slots = [(copy, copy.ctypes.data, device.new_event()) for copy in copies]
        self._asked = 0

    def ask(self) -> int:
        """Queues a copy behind the work so far, and returns its number."""
        self._asked += 1
        copy, target, event = self._slots[self._asked % 2]
        self._device.copy(target, self._address, copy.nbytes)
        event.record(self._device.stream)
        return self._asked

    def get(self, number: int, wait: Wait) -> np.ndarray:
        """Waits for one of the last two copies, and returns it. A later one overwrites it."""
        copy, _, event = self._slots[number % 2]
        wait(event)
        return copy

    def after_each(self, launch: Callable[[], None], wait: Wait) -> Iterator[np.ndarray]:
        """Launches runs, and yields the words after each. One more run is always queued."""
        launch()
        self.ask()
        while True:
            launch()
            yield self.get(self.ask() - 1, wait)
