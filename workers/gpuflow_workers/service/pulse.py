"""Tells the scheduler a worker's metrics, and how far its rank has come, while they change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tornado.ioloop import PeriodicCallback

from ..runtime.worker import Runtime
from ..transports.gang import Gang

_MILLISECONDS = 250


class Pulse:
    """Only the worker's event loop may call its methods, except for `following`."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._runtime: Runtime | None = None
        self._gang: Gang | None = None
        self._ended: Gang | None = None
        self._sent: dict[str, float] = {}
        self._timer = PeriodicCallback(self.send, _MILLISECONDS)
        self._timer.start()

    @contextmanager
    def following(self, runtime: Runtime, gang: Gang) -> Iterator[None]:
        self._runtime, self._gang = runtime, gang
        try:
            yield
        finally:
            self._ended = gang

    def flush(self) -> None:
        """Sends an ended rank's last reading. In a batch of its own, it would delay the result."""
        if self._ended:
            self.send()

    def send(self) -> None:
        if not self._runtime:
            return
        if ended := self._ended:
            self._ended = None
        metrics, gang = self._runtime.stats(), ended or self._gang
        if ended and ended is self._gang:
            self._gang = None
        if gang or metrics != self._sent:
            self._sent = metrics
            message: dict[str, Any] = {"op": "gpuflow-pulse", "metrics": metrics}
            if gang:
                reading = gang.activity.snapshot()
                reading["curve"] = [] if gang.rank else reading["curve"]  # all are the same
                message |= {"job": gang.name, "reading": reading}
            self._worker.batched_send(message)

    def close(self) -> None:
        self._timer.stop()
