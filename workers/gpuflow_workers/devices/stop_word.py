"""The word by which the host stops kernels that are running; see `language.polls`."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ..support.interrupts import listener
from .base import Device

OnAbort = Callable[[Callable[[], object]], None]
"""Takes a function to call if the work is aborted."""


class StopWord:
    """A word of host memory that the device reads in place, so any thread can set it.

    It must outlive the kernels that have its address.
    """

    def __init__(self, device: Device) -> None:
        self._word = device.pinned(1, np.int64)
        self.clear()
        self.address: int = self._word.ctypes.data
        self._lock = threading.Lock()
        self._run: object = None

    def clear(self) -> None:
        self._word[0] = 0

    @contextmanager
    def armed(self, on_abort: OnAbort | None = None) -> Iterator[None]:
        """Ctrl-C, an abort or an error inside sets the word. It stays set until the next run."""
        run, presses = object(), 0

        def stop() -> None:
            with self._lock:
                if self._run is run:  # an abort may come after its run has ended
                    self._word[0] = 1

        def press() -> None:
            """Counts a Ctrl-C. If the program has its own handler, it takes two to stop."""
            nonlocal presses
            presses += 1
            if presses > 1 or signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                stop()

        with self._lock:
            self._run, self._word[0] = run, 0
        if on_abort:
            on_abort(stop)
        interrupts = listener()
        outer = interrupts.callbacks if interrupts else ()
        try:
            if interrupts:
                interrupts.listen((*outer, press))
            yield
        except BaseException:
            stop()
            raise
        finally:
            if interrupts:
                interrupts.listen(outer)
