"""Acts on Ctrl-C while the main thread is inside a call to C, where Python runs no handler.

Python writes each signal's number to its wakeup descriptor at once, and a thread listens there.
"""

import os
import select
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

Callbacks = tuple[Callable[[], None], ...]


def listener() -> "Listener | None":
    """Only the main thread is interrupted, so the others have none."""
    is_main = threading.current_thread() is threading.main_thread()
    return _listener(os.getpid()) if is_main else None


class Listener:
    """Its thread calls the callbacks at each Ctrl-C. The signal's handler still runs, later."""

    def __init__(self) -> None:
        self.callbacks: Callbacks = ()
        """There are several while a host function runs kernels of its own."""
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._displaced = -1
        """The program's own wakeup descriptor, such as asyncio's, which still gets every signal."""
        self._lock = threading.Lock()
        self._unread = select.poll()
        self._unread.register(self._reader, select.POLLIN)
        threading.Thread(target=self._serve, name="gpuflow-interrupts", daemon=True).start()

    def listen(self, callbacks: Callbacks) -> None:
        """Signals that have come already go to the earlier callbacks, and not to these."""
        with self._lock:
            earlier = signal.set_wakeup_fd(self._writer if callbacks else self._displaced)
            if earlier != self._writer:
                self._displaced = earlier
            if self.callbacks and self._unread.poll(0):
                self._deliver()
            self.callbacks = callbacks

    def _serve(self) -> None:
        arrivals = select.poll()
        arrivals.register(self._reader, select.POLLIN)
        while arrivals.poll():
            with self._lock:
                self._deliver()

    def _deliver(self) -> None:
        with suppress(OSError):  # the other thread has read them, or nobody else listens
            numbers = os.read(self._reader, 1 << 16)
            for callback in self.callbacks * numbers.count(signal.SIGINT):
                callback()
            os.write(self._displaced, numbers)


@cache
def _listener(process: int) -> Listener:
    """A forked process has lost the thread, and needs its own."""
    return Listener()
