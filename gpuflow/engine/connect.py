"""Finds or starts the cluster that an engine runs on."""

import logging
import os
import threading
from contextlib import ExitStack
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Nanny, Scheduler, SpecCluster

from gpuflow_workers.devices.probe import gpu_count
from gpuflow_workers.errors import Error

from .backend import OWN_CLIENT
from .recovery import RecoveringBackend

_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
_connecting = threading.Lock()


def connect(
    client: Any, workers: int | None, device: str, current: Client | None
) -> RecoveringBackend:
    with ExitStack() as owned:
        if workers:
            client = owned.enter_context(_start(workers, device))
        elif (
            current
            and current.scheduler
            and current.scheduler.address == getattr(client, "scheduler_address", client)
        ):
            client = current  # Dask does not order what two clients say of the same futures
        if not isinstance(client, Client):
            try:
                client = _current_client(client)
            except OSError as error:
                raise Error(f"no Dask scheduler answers at {client}: {error}") from error
            owned.callback(client.close)
        backend = RecoveringBackend(client, device)
        backend.owned = owned.pop_all()
        return backend


def _current_client(cluster: Any) -> Client:
    """Dask computes on it, so that `to_dask()` works.

    Dask's config is left alone, since engines need not close in the order that they opened.
    """
    with _connecting, dask.config.set(scheduler=dask.config.get("scheduler", None)):
        return Client(cluster, name=OWN_CLIENT)


def _start(workers: int, device: str) -> Any:
    # Dask's memory limit would pause or kill a rank in the middle of a gang.
    options: dict[str, Any] = {
        "n_workers": workers,
        "memory_limit": 0,
        "silence_logs": logging.ERROR,
        **_LOOPBACK,
    }
    options["preload"] = _preloads()
    if device == "cpu":
        return LocalCluster(threads_per_worker=max(1, CPU_COUNT // workers), **options)
    if workers > gpu_count():
        return _sharing_gpus(workers)
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise Error("workers= needs dask-cuda: install gpuflow's cu12 or cu13 extra") from error
    return LocalCUDACluster(**options)


def _preloads() -> list[str]:
    return [*dask.config.get("distributed.worker.preload"), "gpuflow_workers.preload"]


def _sharing_gpus(workers: int) -> SpecCluster:
    """dask-cuda refuses more workers than GPUs. Those that share one take turns on it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(gpu_count())))
    options = {"host": _LOOPBACK["host"], "nthreads": 1, "memory_limit": 0, "preload": _preloads()}
    specs = {
        rank: {
            "cls": Nanny,
            "options": {
                **options,
                "silence_logs": logging.ERROR,
                "env": {"CUDA_VISIBLE_DEVICES": gpus[rank % gpu_count()]},
            },
        }
        for rank in range(workers)
    }
    scheduler = {"cls": Scheduler, "options": {**_LOOPBACK, "port": 0}}
    return SpecCluster(specs, scheduler, silence_logs=logging.ERROR)
