"""The errors that users catch. They live here so that workers can raise them too."""

import traceback
from typing import Any


class Error(Exception):
    """The base of every gpuflow error."""


class InputError(Error, ValueError):
    """An argument or a file that cannot be used."""


class WorkerLost(Error):
    """A worker died, left or stopped answering."""


class Unreachable(WorkerLost):
    """A connection failed. If a worker has died, the scheduler may not know it yet."""


class OutOfMemory(MemoryError, Error):
    """Work that does not fit a worker's budget. It was refused before its first launch."""


class NotConverged(Error):
    """An iteration ended short of its tolerance. `x` is its last result and `info` says why."""

    def __init__(self, message: str, x: Any = None, info: Any = None) -> None:
        super().__init__(message)
        self.x = x
        self.info = info


class Aborted(Error):
    """This rank stopped because its gang failed elsewhere."""


def described(error: BaseException) -> str:
    """One short line, for a job's outcome."""
    (first, *_) = traceback.format_exception_only(error)
    return " ".join(first.removeprefix(f"{type(error).__module__}.").split())[:200]
