"""The errors that users catch. They live here so that workers can raise them too."""

import traceback
from typing import Any

from ..support.urls import redact


class Error(Exception):
    """The base of every gpuflow error.

    >>> try:
    ...     gf.check(False, 0, "it went wrong").compute()
    ... except gf.Error as error:
    ...     print(error)
    it went wrong
    """


class InputError(Error, ValueError):
    """An argument or a file that cannot be used.

    >>> try:
    ...     gf.diags(1.0)
    ... except gf.InputError as error:
    ...     print(error)
    gf.diags needs a vector, not shape ()
    """


class WorkerLost(Error):
    """A worker died, left or stopped answering, and the work could not be recovered.

    >>> try:
    ...     total = int(gf.arange(4).sum())
    ... except gf.WorkerLost:
    ...     total = int(gf.arange(4).sum())  # the engine goes on over the other workers
    """


class Unreachable(WorkerLost):
    """A connection failed. If a worker has died, the scheduler may not know it yet."""


class OutOfMemory(MemoryError, Error):
    """Work that does not fit a worker's budget. It was refused before its first launch.

    >>> import dask
    >>> with dask.config.set({"gpuflow.memory-limit": "1 MiB"}), gf.Engine(device="cpu"):
    ...     try:
    ...         gf.arange(10**6).persist()
    ...     except gf.OutOfMemory:
    ...         print("too large")
    too large
    """


class NotConverged(Error):
    """An iteration ended short of its tolerance. `x` is its last result and `info` says why.

    >>> try:
    ...     gf.solve(gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11]), maxiter=1)
    ... except gf.NotConverged as error:
    ...     error.x.shape, error.info.reason
    ((4,), 'maxiter')
    """

    def __init__(self, message: str, x: Any = None, info: Any = None) -> None:
        super().__init__(message)
        self.x = x
        self.info = info


class Aborted(Error):
    """This rank stopped because its gang failed elsewhere."""


def described(error: BaseException) -> str:
    """An error as one short line, for a job's outcome."""
    (first, *_) = traceback.format_exception_only(error)
    return " ".join(redact(first).removeprefix(f"{type(error).__module__}.").split())[:200]
