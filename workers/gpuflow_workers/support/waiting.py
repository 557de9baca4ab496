"""A wait that Ctrl-C always ends, and never leaves in a bad state."""

from contextlib import suppress
from threading import Lock

_NAP_SECONDS = 0.1


class Latch:
    """An `Event` would do, but for interrupts: one at the wrong moment leaves its lock held."""

    def __init__(self) -> None:
        self._is_open, self._bolt = False, Lock()
        self._bolt.acquire()

    def open(self, *_: object) -> None:
        """It takes a future too, to serve as a callback."""
        self._is_open = True
        with suppress(RuntimeError):  # it was open already
            self._bolt.release()

    def wait(self) -> None:
        """In naps, since a signal that comes as the main thread falls asleep does not wake it."""
        while not self._is_open:
            if self._bolt.acquire(timeout=_NAP_SECONDS):
                self.open()  # for the next waiter
