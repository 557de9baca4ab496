"""The scheduler's list of the workers that can serve, from which frozen ones are struck.

A worker's heartbeat has a thread of its own, so slow work does not stop it. A long call that holds
Python's lock does, so a silent worker is spared while its nanny, or a scheduler on its host,
sees it use the processor.
"""

import asyncio
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from distributed.core import Status
from distributed.metrics import time
from distributed.protocol import Serialized, deserialize

_PROBE_SECONDS = 1
_BUSY_SECONDS = 0.02
"""The processor time, in one probe, of a process that is at work."""
_LEAVING = Status.closing, Status.closed
"""A retiring worker does not count as leaving, since Dask may call its retirement off."""


class Membership:
    def __init__(self, scheduler: Any, lose: Callable[[str], None]) -> None:
        self._scheduler = scheduler
        self._lose = lose
        self._frozen: set[str] = set()
        self._probes: dict[str, asyncio.Task[None]] = {}

    def has(self, address: str, identity: str) -> bool:
        worker = self._scheduler.workers.get(address)
        return bool(worker and worker.server_id == identity and self._serves(worker))

    def _serves(self, worker: Any) -> bool:
        return worker.status not in _LEAVING and worker.server_id not in self._frozen

    def call(self, patience: float) -> dict[str, tuple[str, str | None, bool]]:
        """By id, each worker's address, its nanny's, and whether it is taking tasks.

        Those that have been silent for longer than `patience` are probed.
        """
        workers = list(filter(self._serves, self._scheduler.workers.values()))
        for worker in workers:
            if time() - worker.last_seen > patience and worker.server_id not in self._probes:
                self._probes[worker.server_id] = asyncio.create_task(self._probe(worker))
        return {w.server_id: (w.address, w.nanny, w.status == Status.running) for w in workers}

    async def _probe(self, worker: Any) -> None:
        scheduler, seen = self._scheduler, worker.last_seen
        try:
            before = await self._processor_time(worker)
            await asyncio.sleep(_PROBE_SECONDS)
            with suppress(OSError):  # the silence may have been the scheduler's own
                await asyncio.wait_for(scheduler.rpc(worker.address).identity(), _PROBE_SECONDS)
                return
            if await self._processor_time(worker) - before > _BUSY_SECONDS:
                worker.last_seen = time()  # or Dask would still drop it after `worker-ttl`
            if worker.last_seen > seen or not self.has(worker.address, worker.server_id):
                return
            self._frozen.add(worker.server_id)
            self._lose(worker.address)
            await scheduler.restart_workers(
                [worker.address],
                wait_for_workers=False,
                on_error="return",
                stimulus_id=f"gpuflow-frozen-{time()}",
            )
        finally:
            del self._probes[worker.server_id]

    async def _processor_time(self, worker: Any) -> float:
        if not worker.nanny and worker.host == self._scheduler.ip:
            return _used_by(worker.pid)
        if worker.nanny:
            with suppress(OSError, KeyError):
                asked = self._scheduler.rpc(worker.nanny).run(
                    function=pickle.dumps(_used_by_worker)
                )
                return _opened((await asyncio.wait_for(asked, _PROBE_SECONDS))["result"])
        return 0


def worker_ttl(dask_scheduler: Any) -> float:
    """Runs on the scheduler."""
    return dask_scheduler.worker_ttl or math.inf


def _opened(result: Any) -> Any:
    """The scheduler leaves results packed. Within one process they were never packed."""
    return (
        deserialize(result.header, result.frames) if isinstance(result, Serialized) else result.data
    )


def _used_by_worker(dask_worker: Any) -> float:
    """Runs on a nanny."""
    return _used_by(dask_worker.pid)


def _used_by(pid: int | None) -> float:
    with suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:2]) if pid else 0
    return 0
