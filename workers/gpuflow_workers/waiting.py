"""Waits that Ctrl-C always ends.

Python acts on a signal when its main thread next runs. One that comes just as that thread goes to
sleep, or that another thread receives, does not wake it. So a long wait is made of short ones.
"""

from concurrent.futures import CancelledError, Future
from contextlib import suppress
from threading import Thread
from typing import Any

_NAP_SECONDS = 0.1


def until_done(future: Future[Any]) -> None:
    while not future.done():
        with suppress(TimeoutError, CancelledError):
            future.exception(_NAP_SECONDS)


def until_ended(thread: Thread) -> None:
    while thread.is_alive():
        thread.join(_NAP_SECONDS)
