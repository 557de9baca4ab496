"""Loaded by the workers that an engine starts."""

import signal
from typing import Any


def dask_setup(worker: Any) -> None:
    # A terminal sends Ctrl-C to every process of the job. It is for the client to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker.http_server.stop()  # it has no login, and the scheduler shows what it would
