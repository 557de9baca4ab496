"""Finds or starts the cluster that an engine runs on."""

import asyncio
import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask.config
from distributed import Client

from gpuflow_workers.contract.errors import Error
from gpuflow_workers.devices.probe import visible_gpus

from ...lines import user_line
from ..backend import OWN_CLIENT
from .inquiry import WorkerFacts, require_on_scheduler
from .private import start_cluster
from .recovery import RecoveringBackend

_TLS_SETTINGS = (
    "TLS needs ca-file, client.cert and client.key under distributed.comm.tls in Dask's config"
)
_WHICH_ADDRESS = (
    "give the address that `dask scheduler` prints, such as tcp://HOST:8786, "
    "and not its dashboard's or a worker's"
)
_GRACE = 1.5
"""So that Dask's own time limit, whose error says more, comes first."""
_connecting = threading.Lock()


class _OwnClient(Client):
    def start(self, **options: Any) -> None:
        """Dask closes a client that could not connect only after some errors."""
        try:
            super().start(**options)
        except Exception:
            self.close()
            raise

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        """Dask would wait for ever for the handshake of a port that is not its own."""
        try:
            async with asyncio.timeout(timeout and timeout * _GRACE):
                await super()._ensure_connected(timeout)
        except TimeoutError:
            raise OSError("the port is open, but gives no reply") from None


def connect(
    client: Any, workers: int | None, device: str, current: Client | None
) -> RecoveringBackend:
    with ExitStack() as owned:
        if workers:
            owned.enter_context(_only_errors_logged())
            client = owned.enter_context(start_cluster(workers, device))
        elif (
            current
            and current.scheduler
            and current.scheduler.address == getattr(client, "scheduler_address", client)
        ):
            client = current  # Dask does not order what two clients say of the same futures
        if not isinstance(client, Client):
            client = reach(client)
            owned.callback(client.close)
        require_on_scheduler(client)
        backend = RecoveringBackend(client, device)
        if workers and device == "cuda":
            _require_own_gpus(backend.group.members.values())
        backend.owned = owned.pop_all()
        return backend


def reach(cluster: Any) -> Client:
    """A new client, on which Dask computes, so that `to_dask()` works.

    Dask's config is left alone, since engines need not close in the order that they opened.
    """
    try:
        with _connecting, dask.config.set(scheduler=dask.config.get("scheduler", None)):
            return _OwnClient(cluster, name=OWN_CLIENT)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        # Dask raises the last three for a bad address, and for TLS that is not set up.
        is_tls = isinstance(cluster, str) and cluster.startswith("tls://")
        cure = _TLS_SETTINGS if is_tls else _WHICH_ADDRESS
        raise Error(f"no Dask scheduler answers at {cluster}: {error}; {cure}") from error


@contextmanager
def _only_errors_logged() -> Iterator[None]:
    """Dask lifts `silence_logs` before a cluster has quite closed, and for all clusters at once."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    with ExitStack() as filtered:
        for handler in logging.getLogger("distributed").handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.addFilter(is_error)
                filtered.callback(handler.removeFilter, is_error)
        yield


def _require_own_gpus(workers: Collection[WorkerFacts]) -> None:
    """A worker imports the main script before its nanny's CUDA_VISIBLE_DEVICES takes effect."""
    used = len({worker.abilities.gpu_uuid for worker in workers})
    if used < min(len(workers), len(visible_gpus())):
        raise Error(
            f"the {len(workers)} workers of {user_line()} are on only {used} GPU(s), because each "
            "imported the script, which used CUDA before the worker was given its own GPU; move "
            'the script\'s CUDA calls under `if __name__ == "__main__":`'
        )
