"""What arrives at a worker under one lease, perhaps before its rank's task has started."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

from ..contract.errors import Aborted
from ..transports.gang import Inbox
from .protocol import TERM_SECONDS, Order, Reply


class Desk:
    """The gangs of a lease are numbered from 1, and run in that order."""

    def __init__(self) -> None:
        self._orders: SimpleQueue[tuple[int, Order, Callable[[Reply], object]] | None]
        self._orders = SimpleQueue()
        self._inboxes: dict[int, Inbox] = {}
        self._ended = 0
        self._error: BaseException | None = None
        self._lock = threading.Lock()

    def inbox(self, gang: int) -> Inbox:
        with self._lock:
            if not self._error and gang > self._ended:
                return self._inboxes.get(gang) or self._inboxes.setdefault(gang, Inbox())
        over = Inbox()
        over.abort(self._error or Aborted("this gang has ended"))
        return over

    async def hand_in(self, gang: int, order: Order) -> Reply:
        loop = asyncio.get_running_loop()
        replied: asyncio.Future[Reply] = loop.create_future()

        def settle(reply: Reply) -> None:
            if not replied.done():
                replied.set_result(reply)

        with self._lock:
            if self._error:
                return Reply(is_too_late=True)
            self._orders.put((gang, order, lambda reply: loop.call_soon_threadsafe(settle, reply)))
        del order
        return await replied

    def serve(self, perform: Callable[[int, Order], Reply], patience: float) -> None:
        """Runs orders until the desk is closed, a job fails, or the client is silent too long."""
        try:
            for seconds in _waits(patience):
                if not self._serve_one(perform, seconds):
                    break
        finally:
            self.close(Aborted("the lease has ended"))

    def _serve_one(self, perform: Callable[[int, Order], Reply], seconds: float) -> bool:
        try:
            handed_in = self._orders.get(timeout=seconds)
        except Empty:
            return False
        if not handed_in:
            return False
        gang, order, answer = handed_in
        reply = perform(gang, order)
        # The answer may end the lease at once, which must not abort the links of a finished gang.
        with self._lock:
            self._ended, inbox = gang, self._inboxes.pop(gang, None)
        answer(reply)
        if inbox:
            inbox.publish(None)
        return not reply.pickled_error

    def close(self, error: BaseException) -> None:
        """Aborts the gang that is running, if there is one. Any thread may call it."""
        with self._lock:
            self._error = self._error or error
            inboxes, self._inboxes = self._inboxes, {}
        for inbox in inboxes.values():
            inbox.abort(error)
        while True:
            try:
                if handed_in := self._orders.get_nowait():
                    handed_in[2](Reply(is_too_late=True))
            except Empty:
                return self._orders.put(None)


def _waits(patience: float) -> Iterator[float]:
    """How long to wait for each order."""
    yield min(patience, threading.TIMEOUT_MAX)
    deadline = time.monotonic() + 2 * TERM_SECONDS
    while True:
        yield max(deadline - time.monotonic(), 0)
