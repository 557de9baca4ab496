"""Sync points run in order. Those that the caller does not wait for can be cancelled."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from gpuflow_workers.errors import Aborted
from gpuflow_workers.waiting import Latch

from .titles import as_titled_here


class Cancellable(Future[Any]):
    """To its base class it is pending until it ends, so that `cancel` succeeds while it runs."""

    def __init__(self) -> None:
        super().__init__()
        self._has_started = False
        self._cancellation: Future[None] = Future()
        self._settled = Latch()
        self._out_of_the_way = threading.Event()
        self.add_done_callback(Cancellable._make_way)

    def _make_way(self: Any) -> None:
        """Before any callback of the user's, which may need the devices or a later future."""
        self._settled.open()
        if self.cancelled():
            self._cancellation.set_result(None)
        else:
            self._out_of_the_way.set()

    def running(self) -> bool:
        return self._has_started and not self.done()

    def result(self, timeout: float | None = None) -> Any:
        try:
            if timeout is None:
                self._settled.wait()
            return super().result(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise


class _Running(threading.local):
    future: Cancellable | None = None
    has_turn = False
    """Whether the unfinished futures wait for this thread, which must then not wait for them."""
    is_a_futures = False


class Background:
    def __init__(self) -> None:
        self._way_is_clear: threading.Event | None = None
        """Set once the work of the latest future is over."""
        self._queueing = threading.Lock()
        self._unfinished: set[Cancellable] = set()
        self._threads: set[Latch] = set()
        """Each opens when a future's thread has run its callbacks."""
        self._running = _Running()
        self._devices = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A sync point rewrites the graph that it has run, so threads take turns."""
        if self._running.has_turn:
            yield
            return
        if not self._running.future:
            self._await_futures()
        with self._devices:
            try:
                self._running.has_turn = True
                yield
            finally:
                self._running.has_turn = False

    def is_busy(self) -> bool:
        return self._devices.locked()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        if self._running.has_turn:  # in a host call, so it would wait for the caller's own plan
            return _done_at_once(work)
        future, ended = Cancellable(), Latch()
        future.add_done_callback(self._unfinished.discard)
        try:
            self._unfinished.add(future)
            self._threads.add(ended)
            with self._queueing:
                # A thread for each, because OpenMP's waits are slower while a second team exists.
                args = as_titled_here(work), future, self._way_is_clear, ended
                threading.Thread(target=self._run, args=args, name="gpuflow-sync").start()
                self._way_is_clear = future._out_of_the_way
        except BaseException:  # after Ctrl-C there may be no thread to finish it
            future.cancel()
            self._threads.discard(ended)
            raise
        return future

    def _run(
        self,
        work: Callable[[], Any],
        future: Cancellable,
        way_is_clear: threading.Event | None,
        ended: Latch,
    ) -> None:
        if way_is_clear:
            way_is_clear.wait()
        self._running.future, self._running.is_a_futures, future._has_started = future, True, True
        try:
            self.raise_if_cancelled()
            settle = partial(future.set_result, work())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        self._running.future = None
        try:
            if future.set_running_or_notify_cancel():
                settle()
        finally:  # a callback may have raised SystemExit
            del settle  # an error's traceback holds this frame
            future._out_of_the_way.set()
            self._threads.discard(ended)
            ended.open()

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
        """Waits for the futures, and for their callbacks unless this is one."""
        if self._running.has_turn:
            return
        self._await_futures()
        while self._threads and not self._running.is_a_futures:  # a callback may ask for more
            for ended in self._threads.copy():
                ended.wait()

    def _await_futures(self) -> None:
        for future in self._unfinished.copy():
            future._settled.wait()


def _done_at_once(work: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future
