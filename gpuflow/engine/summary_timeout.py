"""Asks the workers for a notebook's summary, and gives up if the answer fails or is late."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from gpuflow_workers.contract.errors import Error

from .backend import Backend

T = TypeVar("T")
PATIENCE_SECONDS = 3.0


class Unavailable(Error):
    """A summary could not get its data. The message says why, for the summary to show."""


def between_jobs(backend: Backend, gang: Callable[[], T], seconds_of_work: float) -> T:
    """Runs a gang if the engine is idle, and cancels it if it is late."""
    if backend.sync_order.is_busy():
        raise Unavailable("the engine is busy")

    def in_turn() -> T:
        with backend.sync_order.take():
            backend.sync_order.raise_if_cancelled()
            return gang()

    return _answer(backend.sync_order.submit(in_turn), PATIENCE_SECONDS + seconds_of_work)


def beside_jobs(question: Callable[[], T]) -> T:
    """Asks a question that needs no turn, on a daemon thread that cannot delay the exit."""
    future: Future[T] = Future()

    def ask() -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(question())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=ask, name="gpuflow-display", daemon=True).start()
    return _answer(future, PATIENCE_SECONDS)


def _answer(future: Future[Any], seconds: float) -> Any:
    try:
        if not wait([future], seconds).done:
            raise Unavailable(f"the workers are busy, and gave no answer in {seconds:.0f} s")
    finally:
        future.cancel()  # after Ctrl-C too
    try:
        return future.result()
    except Exception as error:
        raise Unavailable(str(error) or type(error).__name__) from error
