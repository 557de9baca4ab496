"""The workers of a Dask cluster as a gang: one task each, however long the work runs."""

import asyncio
import pickle
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.utils import parse_timedelta
from distributed import Client, Future, futures_of
from distributed.protocol import to_serialize
from scipy.sparse import issparse

from gpuflow_workers import plugin
from gpuflow_workers.blocks.block import nbytes
from gpuflow_workers.errors import Error, WorkerLost
from gpuflow_workers.host_calls import PickledFunction
from gpuflow_workers.ir import Var
from gpuflow_workers.store import Job

from .admission import Admission
from .data import Resident
from .gangs import GangBackend
from .pumps import Pumps
from .releases import Releases
from .survey import choose_device, choose_transport, memory_sharers, survey_workers

_LOOK_SECONDS = 1
_INLINE_BYTES = 1 << 20
"""A larger job is scattered, which keeps it out of the scheduler's graph."""


class ClusterBackend(GangBackend):
    def __init__(self, client: Client, device: str) -> None:
        super().__init__(client.id)
        self.client = client
        self.owned = ExitStack()
        """Closes whatever was started for this engine."""
        abilities = survey_workers(client)
        self.device = choose_device(device, abilities)
        if len(abilities) > 1:
            self.transport = choose_transport(self.device, abilities)
        self._members = tuple(abilities)
        self.ranks = len(self._members)
        self._timeout = parse_timedelta(dask.config.get("gpuflow.timeout", "10 minutes"))
        self._sharers = memory_sharers(self.device, abilities)
        self._memories = {worker.host: worker.memory for worker in abilities.values()}
        self._released = Releases(client, self._members)
        client.register_plugin(Admission())
        client.register_plugin(plugin.RankPlugin())

    @property
    def host_memory(self) -> int:
        return sum(self._memories.values())

    def release(self, key: str) -> None:
        self._released.add(key)

    def ready(self, future: Future) -> Future:
        self._await_all([future])
        return future

    def persist(self, *lazy: Any) -> list[Any]:
        self._await_all(futures_of(lazy))  # another client's may not have reached the scheduler
        persisted = list(dask.persist(*lazy, scheduler=self.client))
        self._await_all(futures_of(persisted))
        return persisted

    def compute(self, *lazy: Any) -> list[Any]:
        futures = self.client.compute(list(lazy))
        self._await_all(futures)
        return self.client.gather(futures)

    def for_ranks(self, function: Callable[..., Any], args: Sequence[Sequence[Any]]) -> list[Any]:
        """Loosely pinned, since a strictly pinned task would wait for ever for a lost worker."""
        self._raise_if_lost()
        calls = []
        for own, address in zip(args, self._members, strict=False):
            with dask.annotate(workers=[address], allow_other_workers=True):
                calls.append(dask.delayed(function)(*own))
        return self.client.compute(calls)

    def chunks(self, resident: Resident, var: Var) -> list[Future]:
        """Each rank's rows of an array, as Dask's own data."""
        self._raise_if_lost()
        futures = [
            self.client.submit(
                plugin.read_rows, self.device, address, resident.key, var, rank, workers=[address]
            )
            for rank, address in enumerate(self._members)
        ]
        self._await_all(futures)
        # If a chunk is lost, its task then fails on another worker, and does not wait for ever.
        unpinned = dict.fromkeys(future.key for future in futures)
        self.client.sync(self.client.scheduler.set_restrictions, worker=unpinned)
        return futures

    def launch(self, jobs: Sequence[Job], pumps: Pumps | None = None) -> list[Any]:
        name = f"gpuflow-{jobs[0].function.__name__}-{uuid.uuid4().hex}"
        # A gang is admitted only once its inputs are ready, and their errors are their own.
        self._await_all([arg for job in jobs for arg in job.args if isinstance(arg, Future)])
        try:
            return self._attempt(name, jobs, pumps)
        except (OSError, CancelledError, KeyError) as error:
            self._raise_if_lost(error)
            raise
        finally:
            self._dismiss(name)

    def _dismiss(self, name: str) -> None:
        with suppress(OSError):
            self._ask("dismiss", name=name)

    def _attempt(self, name: str, jobs: Sequence[Job], pumps: Pumps | None) -> list[Any]:
        keys = [f"{name}-{rank}" for rank in range(self.ranks)]
        sent = [self._send(job, address) for job, address in zip(jobs, self._members, strict=True)]
        admitted = self._ask(
            "admit", name=name, client=self.client.id, members=self._members, keys=keys
        )
        self._raise_for(admitted, [])
        futures, released = [], tuple(self._released.pending())
        for rank, (key, job, address) in enumerate(zip(keys, sent, self._members, strict=True)):
            ticket = plugin.Ticket(
                admitted["attempt"],
                admitted["epoch"],
                rank,
                self._members,
                self.device,
                self.transport,
                self._timeout,
                self.budget,
                self.stripes,
                self._sharers[rank],
                released,
            )
            futures.append(
                self.client.submit(plugin.run_rank, ticket, *job, key=key, workers=[address])
            )
        if pumps:
            pumps.start(partial(self._ask_ports, admitted["attempt"]), partial(self._dismiss, name))
        outcome = self._await(lambda: self.client.scheduler.gpuflow_watch(name=name), futures)
        self._raise_for(outcome, futures)
        self._released.confirm(released)
        return self._gather(futures)

    def _ask_ports(self, attempt: int, requests: list[tuple[Any, ...]]) -> list[Any]:
        """Straight to the workers: the scheduler sees none of it."""

        async def ask(address: str, request: tuple[Any, ...]) -> Any:
            parcel = to_serialize(plugin.Parcel(request))
            try:
                answer = await self.client.rpc(address).gpuflow_port(
                    attempt=attempt, request=parcel
                )
            except OSError as error:
                raise WorkerLost(
                    f"a feed or a tap cannot reach worker {address}: {error}"
                ) from error
            return plugin.opened(answer)

        return self._await(lambda: asyncio.gather(*map(ask, self._members, requests)), [])

    def _send(self, job: Job, address: str) -> tuple[Job | Future, dict[int, Future]]:
        """The job, and apart from it the arguments that Dask has to fill in."""
        awaited = {at: arg for at, arg in enumerate(job.args) if isinstance(arg, Future)}
        job = Job(job.function, tuple(map(_sendable, job.args)))
        if sum(map(_nbytes, job.args)) <= _INLINE_BYTES:
            return job, awaited
        self._raise_if_lost()  # or the scatter would wait for that worker
        return self.client.scatter([job], workers=[address], hash=False, direct=True)[0], awaited

    def _await_all(self, futures: list[Future]) -> None:
        for future in futures:
            while future.status != "finished":
                try:
                    future.exception(timeout=_LOOK_SECONDS)
                except TimeoutError:
                    self._raise_if_lost()
                if future.status in ("error", "cancelled"):
                    self._raise_if_lost()
                    future.result()

    def _gather(self, futures: list[Future]) -> list[Any]:
        return self._await(lambda: self.client.gather(futures, asynchronous=True), [])

    def _await(self, start: Callable[[], Awaitable[Any]], futures: list[Future]) -> Any:
        """Dask would wait for ever for a pinned task whose worker has died, or that it refused."""

        async def run() -> Any:
            return await start()

        running = asyncio.run_coroutine_threadsafe(run(), self.client.loop.asyncio_loop)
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
        if self.client.status != "running":
            raise OSError("the Dask client is closed")
        return self.client.sync(getattr(self.client.scheduler, f"gpuflow_{question}"), **details)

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
        if self.client.status != "running":
            raise WorkerLost("the Dask client is closed, or has lost its scheduler") from cause
        present = self.client.nthreads()
        for address in self._members:
            if address not in present:
                raise _lost(address) from cause

    def stats(self) -> dict[str, dict[str, int]]:
        self._raise_if_lost()
        return self.client.run(
            plugin.worker_stats, self.device, self._released.pending(), workers=list(self._members)
        )

    def close(self) -> None:
        self._released.close()
        with self.owned, suppress(OSError):
            if self.client.status == "running":
                present = [a for a in self.client.nthreads() if a in self._members]
                self.client.run(plugin.release_all, self.prefix, workers=present, on_error="ignore")


def _sendable(arg: Any) -> Any:
    return None if isinstance(arg, Future) else PickledFunction(arg) if callable(arg) else arg


def _nbytes(arg: Any) -> int:
    if isinstance(arg, tuple):
        return sum(map(_nbytes, arg))
    return nbytes(arg) if issparse(arg) else arg.nbytes if isinstance(arg, np.ndarray) else 0


def _lost(address: str) -> WorkerLost:
    return WorkerLost(f"worker {address} is gone, with its rows; open a new engine and start again")
