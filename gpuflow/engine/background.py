"""Sync points that the caller does not wait for. They run in order, and can be cancelled."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from gpuflow_workers.errors import Aborted
from gpuflow_workers.waiting import until_done, until_ended

from .titles import as_titled_here


class Cancellable(Future[Any]):
    """To its base class it is pending until it ends, so that `cancel` succeeds while it runs."""

    _has_started = False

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


class Background:
    def __init__(self) -> None:
        self._latest: threading.Thread | None = None
        self._queueing = threading.Lock()
        self._unfinished: set[Cancellable] = set()
        self._running = _Running()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future = Cancellable()
        self._unfinished.add(future)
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
        self._running.future, future._has_started = future, True
        try:
            self.raise_if_cancelled()
            settle = partial(future.set_result, work())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        self._running.future = None
        self._unfinished.discard(future)
        if future.set_running_or_notify_cancel():
            settle()
        del settle  # an error's traceback holds this frame

    def raise_if_cancelled(self) -> None:
        """This and `on_cancel` concern the calling thread's own work."""
        if self._running.future and self._running.future.cancelled():
            raise Aborted("the sync point was cancelled")

    def on_cancel(self, stop: Callable[[], object]) -> None:
        if self._running.future:
            self._running.future.add_done_callback(lambda future: future.cancelled() and stop())

    def cancel_all(self) -> None:
        for future in self._unfinished.copy():
            future.cancel()

    def catch_up(self) -> None:
        if self._latest and self._latest is not threading.current_thread():
            until_ended(self._latest)
