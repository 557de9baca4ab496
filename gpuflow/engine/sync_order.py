"""An engine's sync points take turns, in order. Those that are futures can be cancelled."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from gpuflow_workers.contract.errors import Aborted, Error
from gpuflow_workers.support.waiting import Latch

from .titles import as_titled_here


class Cancellable(Future[Any]):
    """A future that can be cancelled while it runs, since its base class thinks it pending."""

    def __init__(self) -> None:
        super().__init__()
        self._has_started = False
        self._unseen: Any = None
        self._cancellation: Future[None] = Future()
        self._settled = Latch()
        self._out_of_the_way = threading.Event()
        self.add_done_callback(Cancellable._make_way)

    def _make_way(self: Any) -> None:
        """Lets later work start. It runs before users' callbacks, which may need that work."""
        self._settled.open()
        if self.cancelled():
            self._cancellation.set_result(None)
        else:
            self._out_of_the_way.set()

    def set_exception(self, exception: BaseException | None) -> None:
        message = "a future failed, and nobody asked for its result: %s: %s"
        details = type(exception).__name__, str(exception)
        self._unseen = weakref.finalize(self, logging.getLogger("gpuflow").error, message, *details)
        super().set_exception(exception)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            return super().exception(timeout)
        finally:
            self._mark_as_seen()

    def _mark_as_seen(self) -> None:
        if self._unseen and self.done():
            self._unseen.detach()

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
        finally:
            self._mark_as_seen()


class _ThisThread(threading.local):
    future: Cancellable | None = None
    """The future whose work this thread is doing."""
    has_turn = False
    """Whether the unfinished futures wait for this thread, which must then not wait for them."""
    serves_a_future = False
    """Whether it is a future's thread. Unlike `future`, it stays set during the callbacks."""
    is_port_thread = False
    """Whether it serves a feed or a tap, which the running gang may be waiting for."""


class SyncOrder:
    def __init__(self) -> None:
        self._way_is_clear: threading.Event | None = None
        """Set once the work of the latest future is over."""
        self._queueing = threading.Lock()
        self._unfinished: set[Cancellable] = set()
        self._endings: set[Latch] = set()
        """Each opens when a future's thread has run its callbacks."""
        self._thread = _ThisThread()
        self._devices = threading.Lock()

    @contextmanager
    def take(self) -> Iterator[None]:
        """Takes the turn. A sync point rewrites the graph, so only one may run at a time."""
        self.forbid_in_port_thread()
        if self._thread.has_turn:
            yield
            return
        if not self._thread.future:
            self._await_futures()
        with self._devices:
            try:
                self._thread.has_turn = True
                yield
            finally:
                self._thread.has_turn = False

    def mark_as_port_thread(self) -> None:
        self._thread.is_port_thread = True

    def forbid_in_port_thread(self) -> None:
        if self._thread.is_port_thread:
            raise Error(
                "a tap's function and a feed's iterable cannot use the engine whose loop waits "
                "for them; work on the NumPy arrays, or keep them for afterwards"
            )

    def serves_a_future(self) -> bool:
        return self._thread.serves_a_future

    def is_busy(self) -> bool:
        return self._devices.locked()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        if self._thread.has_turn:  # in a host call, so it would wait for the caller's own plan
            return _done_at_once(work)
        _finish_futures_at_exit()
        _with_futures.add(self)
        future, ended = Cancellable(), Latch()
        future.add_done_callback(self._unfinished.discard)
        try:
            self._unfinished.add(future)
            self._endings.add(ended)
            with self._queueing:
                args = as_titled_here(work), future, self._way_is_clear, ended
                threading.Thread(target=self._run, args=args, name="gpuflow-sync").start()
                self._way_is_clear = future._out_of_the_way
        except BaseException:  # after Ctrl-C there may be no thread to finish it
            future.cancel()
            self._endings.discard(ended)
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
        self._thread.future, self._thread.serves_a_future, future._has_started = future, True, True
        try:
            self.raise_if_cancelled()
            settle = partial(future.set_result, work())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        self._thread.future = None
        try:
            if future.set_running_or_notify_cancel():
                settle()
        finally:  # a callback may have raised SystemExit
            del settle  # an error's traceback holds this frame
            future._out_of_the_way.set()
            self._endings.discard(ended)
            ended.open()

    def raise_if_cancelled(self) -> None:
        """Raises if the future whose work this thread is doing has been cancelled."""
        if self._thread.future and self._thread.future.cancelled():
            raise Aborted("the sync point was cancelled")

    def on_cancel(self, stop: Callable[[], object]) -> None:
        if self._thread.future:
            self._thread.future._cancellation.add_done_callback(lambda _: stop())

    def cancel_all(self) -> None:
        for future in self._unfinished.copy():
            future.cancel()

    def catch_up(self) -> None:
        """Waits for the futures, and for their callbacks unless called from one."""
        if self._thread.has_turn:
            return
        self._await_futures()
        while self._endings and not self._thread.serves_a_future:  # a callback may ask for more
            for ended in self._endings.copy():
                ended.wait()

    def _await_futures(self) -> None:
        for future in self._unfinished.copy():
            future._settled.wait()


_with_futures: weakref.WeakSet[SyncOrder] = weakref.WeakSet()


@cache
def _finish_futures_at_exit() -> None:
    """Waits for futures at exit, before Python closes the thread pools that they need.

    These hooks run from the last to the first, so ours is added after that of the pools.
    """
    import concurrent.futures.thread  # noqa: F401

    def finish() -> None:
        for turns in list(_with_futures):
            turns.catch_up()

    threading._register_atexit(finish)  # type: ignore[attr-defined]


def _done_at_once(work: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future
