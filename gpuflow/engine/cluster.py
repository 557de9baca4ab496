"""The workers of a Dask cluster as a gang: one task each, however long the work runs."""

import asyncio
import pickle
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, suppress
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Future

from gpuflow_workers import plugin
from gpuflow_workers.errors import Error, WorkerLost
from gpuflow_workers.host_calls import PickledFunction
from gpuflow_workers.runtime import Job

from ..ir.program import Program
from .admission import Admission
from .backend import Output
from .gangs import GangBackend
from .survey import choose_device, choose_transport, survey_workers

_LOOK_SECONDS = 1
_INLINE_BYTES = 1 << 20
"""A larger job is scattered, which keeps it out of the scheduler's graph."""


class ClusterBackend(GangBackend):
    def __init__(self, client: Client, device: str) -> None:
        super().__init__(client.id)
        self._client = client
        self.owned = ExitStack()
        """Closes whatever was started for this engine."""
        abilities = survey_workers(client)
        self.device = choose_device(device, abilities)
        if len(abilities) > 1:
            self.transport = choose_transport(self.device, abilities)
        self._members = tuple(abilities)
        self.ranks = len(self._members)
        self._timeout = parse_timedelta(dask.config.get("gpuflow.timeout", "10 minutes"))
        self._released: deque[str] = deque()
        client.register_plugin(Admission())
        client.register_plugin(plugin.RankPlugin())

    def release(self, key: str) -> None:
        self._released.append(key)

    def _take_released(self) -> list[str]:
        with self._lock:
            return [self._released.popleft() for _ in range(len(self._released))]

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        inputs = [PickledFunction(given) if callable(given) else given for given in inputs]
        return super().run(program, inputs, fetch)

    def launch(self, jobs: Sequence[Job]) -> list[Any]:
        name = f"gpuflow-{type(jobs[0]).__name__.lower()}-{uuid.uuid4().hex}"
        keys = [f"{name}-{rank}" for rank in range(self.ranks)]
        released = self._take_released()
        try:
            return self._attempt(name, keys, jobs, released)
        except BaseException as error:
            self._released.extend(released)
            if isinstance(error, OSError | CancelledError | KeyError):
                self._raise_if_lost(error)
            raise
        finally:
            with suppress(OSError):
                self._ask("dismiss", name=name)

    def _attempt(
        self, name: str, keys: list[str], jobs: Sequence[Job], released: list[str]
    ) -> list[Any]:
        sent = [self._send(job, address) for job, address in zip(jobs, self._members, strict=True)]
        admitted = self._ask(
            "admit", name=name, client=self._client.id, members=self._members, keys=keys
        )
        self._raise_for(admitted, [])
        futures = []
        for rank, (key, job, address) in enumerate(zip(keys, sent, self._members, strict=True)):
            ticket = plugin.Ticket(
                admitted["attempt"],
                admitted["epoch"],
                rank,
                self._members,
                self.device,
                self.transport,
                self._timeout,
                tuple(released),
            )
            futures.append(
                self._client.submit(plugin.run_rank, ticket, job, key=key, workers=[address])
            )
        outcome = self._await(lambda: self._client.scheduler.gpuflow_watch(name=name), futures)
        self._raise_for(outcome, futures)
        return self._gather(futures)

    def _send(self, job: Job, address: str) -> Job | Future:
        if job.nbytes <= _INLINE_BYTES:
            return job
        self._raise_if_lost()  # or the scatter would wait for that worker
        return self._client.scatter([job], workers=[address], hash=False, direct=True)[0]

    def _gather(self, futures: list[Future]) -> list[Any]:
        return self._await(lambda: self._client.gather(futures, asynchronous=True), [])

    def _await(self, start: Callable[[], Awaitable[Any]], futures: list[Future]) -> Any:
        """Dask would wait for ever for a pinned task whose worker has died, or that it refused."""

        async def run() -> Any:
            return await start()

        running = asyncio.run_coroutine_threadsafe(run(), self._client.loop.asyncio_loop)
        try:
            while not wait([running], timeout=_LOOK_SECONDS).done:
                self._raise_if_lost()
                for future in futures:
                    if future.status in ("error", "cancelled"):
                        future.result()
            return running.result()
        finally:
            running.cancel()

    def _ask(self, question: str, **details: Any) -> Any:
        if self._client.status != "running":
            raise OSError("the Dask client is closed")
        return self._client.sync(getattr(self._client.scheduler, f"gpuflow_{question}"), **details)

    def _raise_for(self, outcome: dict[str, Any], futures: list[Future]) -> None:
        if "lost" in outcome:
            raise _lost(outcome["lost"])
        if "cancelled" in outcome:
            self._raise_if_lost()
            raise Error("the gang's tasks were cancelled")
        if "failed" in outcome:
            (failure,) = self._gather([futures[outcome["failed"]]])
            raise pickle.loads(failure.pickled_error)

    def _raise_if_lost(self, cause: BaseException | None = None) -> None:
        if self._client.status != "running":
            raise WorkerLost("the Dask client is closed, or has lost its scheduler") from cause
        present = self._client.nthreads()
        for address in self._members:
            if address not in present:
                raise _lost(address) from cause

    def stats(self) -> dict[str, dict[str, int]]:
        self._raise_if_lost()
        return self._client.run(
            plugin.worker_stats, self.device, self._take_released(), workers=list(self._members)
        )

    def close(self) -> None:
        with self.owned, suppress(OSError):
            if self._client.status == "running":
                present = [a for a in self._client.nthreads() if a in self._members]
                self._client.run(
                    plugin.release_all, self.prefix, workers=present, on_error="ignore"
                )


def _lost(address: str) -> WorkerLost:
    return WorkerLost(f"worker {address} is gone, with its rows; open a new engine and start again")
