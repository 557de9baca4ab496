"""Streams and events for the CPU. A stream is a lane: work in order, on a thread of its own."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Lane:
    """A CPU stream. Its thread starts with its first work."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "gpuflow-lane")
        self.last: Future[Any] | None = None

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        self.last = self._thread.submit(function, *args)

    def wait_event(self, event: "LaneEvent") -> None:
        if event.awaited and not event.done:
            self.submit(event.awaited.result)

    def synchronize(self) -> None:
        if self.last:
            self.last.result()


class Inline(Lane):
    """The calling thread as a stream, which does its work as it is queued."""

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        function(*args)


class LaneEvent:
    def __init__(self) -> None:
        self.awaited: Future[Any] | None = None

    @property
    def done(self) -> bool:
        return not self.awaited or self.awaited.done()

    def record(self, stream: Lane) -> None:
        self.awaited = stream.last

    def synchronize(self) -> None:
        if self.awaited:
            self.awaited.result()
