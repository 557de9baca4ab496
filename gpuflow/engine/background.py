"""Sync points run in order. Those that the caller does not wait for can be cancelled."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from gpuflow_workers.errors import Aborted
from gpuflow_workers.waiting import until_done, until_ended

from .titles import as_titled_here


class Cancellable(Future[Any]):
    """To its base class it is pending until it ends, so that `cancel` succeeds while it runs."""

    def __init__(self) -> None:
        super().__init__()
        self._has_started = False
        self._cancellation: Future[None] = Future()
        """Stops the work before any callback of the user's, which may need the devices."""
        self.add_done_callback(Cancellable._pass_on_cancellation)

    def _pass_on_cancellation(self: Any) -> None:
        if self.cancelled():
            self._cancellation.set_result(None)

    def running(self) -> bool:
        return self._has_started and not self.done()

    def result(self, timeout: float | None = None) -> Any:
        try:
            if timeout is None:
                until_done(self)
            return super().result(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise


class _Running(threading.local):
    future: Cancellable | None = None
    is_at_head = False
    """Whether the unfinished futures wait for this thread, which must then not wait for them."""


class Background:
    def __init__(self) -> None:
        self._latest: threading.Thread | None = None
        self._queueing = threading.Lock()
        self._unfinished: set[Cancellable] = set()
        self._running = _Running()
        self._devices = threading.RLock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A sync point rewrites the graph that it has run, so threads take turns."""
        was_at_head = self._running.is_at_head
        for future in () if was_at_head else self._unfinished.copy():
            until_done(future)
        with self._devices:
            try:
                self._running.is_at_head = True
                yield
            finally:
                self._running.is_at_head = was_at_head

    def is_idle(self) -> bool:
        if is_free := self._devices.acquire(blocking=False):
            self._devices.release()
        return is_free

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future = Cancellable()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        with self._queueing:
            # A thread for each, because OpenMP's waits are slower while a second team exists.
            args = as_titled_here(work), future, self._latest
            self._latest = threading.Thread(target=self._run, args=args, name="gpuflow-sync")
            self._latest.start()
        return future

    def _run(
        self, work: Callable[[], Any], future: Cancellable, earlier: threading.Thread | None
    ) -> None:
        if earlier:
            earlier.join()
        self._running.future, self._running.is_at_head = future, True
        future._has_started = True
        try:
            self.raise_if_cancelled()
            settle = partial(future.set_result, work())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        self._running.future = None
        if future.set_running_or_notify_cancel():
            settle()
        del settle  # an error's traceback holds this frame

    def raise_if_cancelled(self) -> None:
        """This and `on_cancel` concern the calling thread's own work."""
        if self._running.future and self._running.future.cancelled():
            raise Aborted("the sync point was cancelled")

    def on_cancel(self, stop: Callable[[], object]) -> None:
        if self._running.future:
            self._running.future._cancellation.add_done_callback(lambda _: stop())

    def cancel_all(self) -> None:
        for future in self._unfinished.copy():
            future.cancel()

    def catch_up(self) -> None:
        if self._latest and not self._running.is_at_head:
            until_ended(self._latest)
