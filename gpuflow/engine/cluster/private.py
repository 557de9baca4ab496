"""Starts a cluster on this machine that only its engine can use.

Every port is on loopback, where the machine's other users can still reach it. So Dask's own ports
require the engine's TLS key, and the dashboard answers only under a secret path.
"""

import logging
import multiprocessing
import secrets
import shutil
import tempfile
import weakref
from functools import cache, partial
from pathlib import Path
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import LocalCluster, Nanny, Scheduler, SchedulerPlugin, Security, SpecCluster
from distributed.deploy import Cluster
from tornado import routing, web

from gpuflow_workers.contract.errors import Error
from gpuflow_workers.devices.probe import visible_gpus

from ...lines import user_line

_GUARD = 'each imports your script, so keep its program under `if __name__ == "__main__":`'
_WORKER_TTL = "3650 days"
"""Dask has no value for never. `gpuflow.frozen-after` decides when a silent worker is lost."""
QUIET = {"distributed.worker.profile.interval": "200ms", "distributed.admin.tick.interval": "200ms"}
"""At Dask's 10 and 20 ms, these take 5% of each worker's core, and so hold up its peers."""


def start_cluster(workers: int, device: str) -> SpecCluster:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # This is a worker that is importing the script. A cluster that failed here could hang it.
        raise SystemExit(f"{user_line()}: a worker cannot start workers; {_GUARD}")
    try:
        with dask.config.set(QUIET):
            cluster = _new_cluster(workers, device)
    except RuntimeError as error:
        if "failed to start" not in str(error):
            raise
        problem = "the workers did not start, for the reason that they logged above"
        raise Error(f"{user_line()}: {problem}; {_GUARD}") from error
    # `SpecCluster` would close a nanny whose worker takes over 15 s to come back. Its only setting
    # for that is global, and this method of its base class is the same but for the timer.
    cluster._update_worker_status = partial(Cluster._update_worker_status, cluster)
    return cluster


def _new_cluster(workers: int, device: str) -> SpecCluster:
    common = {"host": "127.0.0.1", "protocol": "tls://", "security": Security.temporary()}
    scheduler, worker = _scheduler_options(), common | _worker_options(device)
    local = {
        "n_workers": workers,
        "dashboard_address": scheduler["dashboard_address"],
        "scheduler_kwargs": scheduler,
        **worker,
    }
    if device == "cpu":
        return LocalCluster(threads_per_worker=max(1, CPU_COUNT // workers), **local)
    if workers > len(gpus := visible_gpus()):
        shares = [gpus[rank % len(gpus)] for rank in range(workers)]
        return _sharing_gpus(shares, common | scheduler, worker)
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise Error("workers= needs dask-cuda: install gpuflow's cu12 or cu13 extra") from error
    return LocalCUDACluster(CUDA_VISIBLE_DEVICES=gpus[:workers], **local)


def _sharing_gpus(
    gpus: list[str], scheduler: dict[str, Any], worker: dict[str, Any]
) -> SpecCluster:
    """dask-cuda refuses more workers than GPUs. Those that share one take turns on it."""
    options = (worker | {"nthreads": 1, "env": {"CUDA_VISIBLE_DEVICES": gpu}} for gpu in gpus)
    return SpecCluster(
        {rank: {"cls": Nanny, "options": own} for rank, own in enumerate(options)},
        {"cls": Scheduler, "options": scheduler},
        security=worker["security"],
        silence_logs=logging.ERROR,
    )


def _scheduler_options() -> dict[str, Any]:
    secret = secrets.token_hex(16)
    return {
        "port": 0,
        "dashboard_address": "127.0.0.1:0",
        "http_prefix": secret,
        "plugins": [_SecretPath(secret)],
        "local_directory": _scratch(),
        "worker_ttl": _WORKER_TTL,
    }


def _worker_options(device: str) -> dict[str, Any]:
    for_nccl = ["gpuflow_workers.service.loopback"] if device == "cuda" else []
    return {
        "memory_limit": 0,  # Dask's limit would pause or kill a rank in the middle of a gang
        "silence_logs": logging.ERROR,
        "local_directory": _scratch(),
        "preload": [
            *dask.config.get("distributed.worker.preload"),
            "gpuflow_workers.service.preload",
            *for_nccl,
        ],
    }


@cache
def _scratch() -> str:
    """Dask puts its scratch folder first on `sys.path`, and by default any user may have made it.

    This one lasts as long as the process, since Dask does not always take it off the path again.
    """
    parent = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="gpuflow-", dir=parent)
    weakref.finalize(_scratch, shutil.rmtree, folder, ignore_errors=True)  # after Dask's own exit
    return folder


class _SecretPath(SchedulerPlugin):
    """Refuses every request outside the dashboard's prefix. Dask's own answers would reveal it."""

    name = "gpuflow-secret-path"

    def __init__(self, secret: str) -> None:
        self._secret = secret

    async def start(self, scheduler: Any) -> None:
        outside = routing.PathMatches(f"(?!/{self._secret}/).*")
        scheduler.http_application.default_router.rules.insert(0, routing.Rule(outside, _Refusal))


class _Refusal(web.RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish("This dashboard is private. Its address is engine.dashboard_link.")
