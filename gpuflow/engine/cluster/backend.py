"""The workers of a Dask cluster as a gang: one task each, however long the work runs."""

import asyncio
import pickle
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import dask
import numpy as np
from distributed import Client, Future, futures_of
from distributed.protocol import to_serialize
from scipy.sparse import issparse

from gpuflow_workers.contract.csr import nbytes
from gpuflow_workers.contract.errors import Error, OutOfMemory, Unreachable, WorkerLost
from gpuflow_workers.contract.host_calls import PickledFunction
from gpuflow_workers.contract.ir import Var
from gpuflow_workers.jobs.run import read, read_block
from gpuflow_workers.runtime.store import Job
from gpuflow_workers.service import plugin

from ...dashboard.jobs import SILENT_SECONDS, Title
from ...dashboard.monitor import Monitor
from ..data import Resident, Stored
from ..futures import result_of
from ..gangs import GangBackend
from ..port_threads import PortThreads
from .admission import Admission, deliver
from .durations import configured_seconds
from .releases import Releases
from .worker_group import GLANCE_SECONDS, RESTARTED, WorkerGroup

_RELAYED_BYTES = 1 << 20
"""A larger job goes straight to its worker, and not by the scheduler."""
_TELLING_SECONDS = 5
_RANK_PRIORITY = 1 << 20
"""The other ranks idle while one waits behind ordinary tasks."""


class GangCancelled(Error):
    """Dask cancels every task when it restarts a cluster, before the workers go."""


class ClusterBackend(GangBackend):
    def __init__(self, client: Client, device: str) -> None:
        super().__init__(client.id)
        self.client = client
        self.owned = ExitStack()
        """Closes whatever was started for this engine."""
        self._timeout = configured_seconds("gpuflow.timeout", "1 hour")
        self._interval = configured_seconds("gpuflow.checkpoint-interval", "30 s")
        self._telling: list[Any] = []
        self._in_order = asyncio.Lock()
        client.register_plugin(Monitor())
        client.register_plugin(Admission())
        self.group = WorkerGroup(client, device, self.sync_order.raise_if_cancelled)
        self.device = self.group.device
        self._follow_group()
        self._released = Releases(client, self.group)
        client.register_plugin(plugin.RankPlugin())

    def _follow_group(self) -> None:
        self.holders, self.transport = tuple(self.group.members), self.group.transport
        self._members = tuple(member.address for member in self.group.members.values())

    @property
    def host_memory(self) -> int:
        each = (member.abilities for member in self.group.members.values())
        return sum({(worker.host, worker.container): worker.memory for worker in each}.values())

    def release(self, key: str) -> None:
        self._released.add(key)

    def ready(self, future: Future) -> Future:
        self.retry_on_loss(partial(self._await_all, [future]))
        return future

    def persist(self, *lazy: Any) -> list[Any]:
        def attempt() -> list[Any]:
            self._await_all(futures_of(lazy))  # another client's may not have reached the scheduler
            persisted = list(dask.persist(*lazy, scheduler=self.client))
            self._await_all(futures_of(persisted))
            return persisted

        return self.retry_on_loss(attempt)

    def compute(self, *lazy: Any) -> list[Any]:
        futures = self.client.compute(list(lazy))

        def attempt() -> list[Any]:
            self._await_all(futures)
            return self._gather(futures)

        return self.retry_on_loss(attempt)

    def for_ranks(self, function: Callable[..., Any], args: Sequence[Sequence[Any]]) -> list[Any]:
        """Loosely pinned, since a strictly pinned task would wait for ever for a lost worker."""
        calls = []
        for own, address in zip(args, self._members, strict=False):
            with dask.annotate(workers=[address], allow_other_workers=True):
                calls.append(dask.delayed(function)(*own))
        return self.client.compute(calls)

    def chunks(self, array: Resident) -> list[Future]:
        """Each rank's rows of an array, as Dask's own data."""
        var = Var(0, array.shape, array.dtype, array.layout)
        return self._read(
            [partial(read, key=array.key, var=var, rank=rank) for rank in range(self.ranks)]
        )

    def row_blocks(self, stored: Stored) -> list[Future]:
        """Each rank's rows of a matrix, as Dask's own data."""
        return self._read([partial(read_block, key=stored.key)] * self.ranks)

    def _read(self, readers: Sequence[Callable[..., Any]]) -> list[Future]:
        futures = [
            self.client.submit(plugin.read_rows, self.device, address, reader, workers=[address])
            for reader, address in zip(readers, self._members, strict=True)
        ]
        self._await_all(futures)
        # If a chunk is lost, its task then fails on another worker, and does not wait for ever.
        unpinned = dict.fromkeys(future.key for future in futures)
        self.client.sync(self.client.scheduler.set_restrictions, worker=unpinned)
        return futures

    def launch(self, jobs: Sequence[Job], port_threads: PortThreads | None = None) -> list[Any]:
        # A gang is admitted only once its inputs are ready, and their errors are their own.
        self._await_all([arg for job in jobs for arg in job.args if isinstance(arg, Future)])
        with self._recorded(jobs[0]) as (name, title), ExitStack() as ending:
            ending.callback(self._dismiss, name)
            attempt, futures, released = self._submit(name, title, jobs)
            if port_threads:
                stop = partial(self._dismiss, name, "a feed or a tap failed")
                port_threads.start(partial(self._ask_ports, attempt), stop)
            if port_threads and port_threads.on_checkpoint:
                collect = partial(self._collect, attempt, self._members, port_threads.on_checkpoint)
                ending.callback(self.group.start(collect).cancel)
            self._raise_for(self._ask("watch", futures, name=name), futures)
            self._released.confirm(released)
            return self._gather(futures)

    def _dismiss(self, name: str, error: str = "") -> None:
        if self.client.status == "running":
            with suppress(OSError):
                self.client.sync(self.client.scheduler.gpuflow_dismiss, name=name, error=error)

    def _admit(
        self, name: str, title: Title, keys: list[str], jobs: Sequence[Job]
    ) -> dict[str, Any]:
        """Jobs stay out of Dask's graph, whose logs would keep the last thousand of them."""
        sendable = (Job(job.function, tuple(map(_sendable, job.args))) for job in jobs)
        relayed: dict[str, Any] = {}
        direct: dict[str, Any] = {}
        for address, job in zip(self._members, sendable, strict=True):
            way = relayed if _nbytes(job.args) <= _RELAYED_BYTES else direct
            way[address] = to_serialize(plugin.Parcel(job))
        members = dict(zip(self._members, self.holders, strict=True))
        details = {"client": self.client.id, "members": members, "keys": keys, "jobs": relayed}
        details["resumes"] = (self._interrupted or {}).pop(title, "")
        admitted = self._ask("admit", name=name, title=list(title), owner=self.prefix, **details)
        self._raise_for(admitted, [])
        if direct:
            self.group.wait(partial(deliver, self.client.rpc, admitted["attempt"], direct))
        return admitted

    def _submit(
        self, name: str, title: Title, jobs: Sequence[Job]
    ) -> tuple[int, list[Future], tuple[str, ...]]:
        """The attempt's number, each rank's task, and the keys that they will free."""
        keys = [f"{name}-{rank}" for rank in range(self.ranks)]
        admitted = self._admit(name, title, keys, jobs)
        futures, released = [], tuple(self._released.pending())
        for rank, (key, job, address) in enumerate(zip(keys, jobs, self._members, strict=True)):
            ticket = plugin.Ticket(
                name,
                title.shown,
                admitted["attempt"],
                admitted["epoch"],
                rank,
                self._members,
                self.device,
                self.transport,
                self._timeout,
                self.budget,
                self.stripes,
                self.group.sharers[rank],
                released,
            )
            awaited = {at: arg for at, arg in enumerate(job.args) if isinstance(arg, Future)}
            where = {"key": key, "workers": [address], "priority": _RANK_PRIORITY}
            futures.append(self.client.submit(plugin.run_rank, ticket, awaited, **where))
        return admitted["attempt"], futures, released

    def _ask_ports(self, attempt: int, requests: list[tuple[Any, ...]]) -> list[Any]:
        """Straight to the workers: the scheduler sees none of it."""

        async def ask(address: str, request: tuple[Any, ...]) -> Any:
            parcel = to_serialize(plugin.Parcel(request))
            try:
                answer = await self.client.rpc(address).gpuflow_port(
                    attempt=attempt, request=parcel
                )
            except OSError as error:
                raise Unreachable(
                    f"a feed or a tap cannot reach worker {address}: {error}"
                ) from error
            return plugin.opened(answer)

        return self.group.wait(lambda: asyncio.gather(*map(ask, self._members, requests)))

    async def _collect(
        self, attempt: int, members: Sequence[str], keep: Callable[[list[Any]], None]
    ) -> None:
        """Ranks save only while this waits, and a checkpoint counts only with all its parts."""
        await asyncio.sleep(self._interval / 2)
        with suppress(OSError):
            while True:
                asked = (self.client.rpc(a).gpuflow_checkpoint(attempt=attempt) for a in members)
                if not all(parts := list(map(plugin.opened, await asyncio.gather(*asked)))):
                    return
                keep(parts)

    def _await_all(self, futures: list[Future]) -> None:
        for future in futures:
            while future.status != "finished":
                self.group.raise_if_stopped(self.holders)
                with suppress(TimeoutError):
                    future.exception(timeout=2 * GLANCE_SECONDS)
                if future.status in ("error", "cancelled"):
                    result_of(future)

    def _gather(self, futures: list[Future]) -> list[Any]:
        """A gather that may raise would log a traceback after it was abandoned."""
        gather = partial(self.client.gather, futures, errors="skip", asynchronous=True)
        results = self.group.wait(gather)
        return results if len(results) == len(futures) else list(map(result_of, futures))

    def _ask(self, question: str, futures: Sequence[Future] = (), **details: Any) -> Any:
        name = f"gpuflow_{question}"
        return self.group.wait(lambda: getattr(self.client.scheduler, name)(**details), futures)

    def _raise_for(self, outcome: dict[str, Any], futures: list[Future]) -> None:
        if "lost" in outcome:
            raise Unreachable(f"worker {outcome['lost']} was lost")
        if "unreachable" in outcome:
            raise Unreachable(outcome["unreachable"])
        if "paused" in outcome:
            raise OutOfMemory(
                f"Dask has paused worker {outcome['paused']}, whose memory is nearly full; free "
                "some of its data, or raise its memory limit"
            )
        if "cancelled" in outcome:
            raise GangCancelled("the gang's tasks were cancelled")
        if "failed" in outcome:
            (failure,) = self._gather([futures[outcome["failed"]]])
            raise pickle.loads(failure.pickled_error)

    def stats(self) -> dict[str, dict[str, float]]:
        """A silent worker is not waited for, and has the counters that it sent last."""
        released = [*self._released.pending(), *self._released.on_their_way]
        call = plugin.worker_stats, self.device, released
        while True:
            silent = self._ask_board("silent", workers=list(self.group.present.values()))
            with suppress(TimeoutError):
                answers = self._run_on_present(*call, but=silent, callback_timeout=SILENT_SECONDS)
                return answers | silent

    def history(self) -> dict[str, Any]:
        wait(self._telling, _TELLING_SECONDS)
        return self._ask_board("history")

    def live_jobs(self, ended: Sequence[str] = ()) -> list[dict[str, Any]]:
        wait(self._telling, _TELLING_SECONDS)
        return list(self._ask_board("live", owner=self.prefix, ended=ended))

    @property
    def dashboard_link(self) -> str | None:
        """Dask's own link knows of a prefix, and of TLS, only from this process's config."""
        if not (status := self.client.dashboard_link):
            return None
        prefix, is_secure = self._ask_board("place")
        if is_secure and dask.config.get("distributed.dashboard.link").startswith("{scheme}"):
            status = status.replace("http://", "https://", 1)
        return f"{status.removesuffix('status').removesuffix(prefix).rstrip('/')}{prefix}gpuflow"

    def _ask_board(self, question: str, **details: Any) -> Any:
        asked = partial(getattr(self.client.scheduler, f"gpuflow_{question}"), **details)
        if (answer := self.group.wait(asked, needed=())) is None:
            raise WorkerLost(RESTARTED)
        return answer

    def _tell_board(self, news: str, **details: Any) -> None:
        """The job does not wait for it, or fail with it."""

        async def tell() -> None:
            async with self._in_order:
                await getattr(self.client.scheduler, f"gpuflow_{news}")(**details)

        with suppress(Error):
            self._telling = [self.group.start(tell)]

    def _run_on_present(
        self, *call: Any, but: Collection[str] = (), **options: Any
    ) -> dict[str, Any]:
        """It needs no turn, so another thread can call it while a gang runs."""
        group = self.group
        with group.watched():
            while True:
                group.call_roll()
                workers = {who: at for who, at in group.present.items() if at not in but}
                with suppress(Unreachable):
                    answers = group.run_on(workers, *call, on_error="return", **options)
                    return {a: x for a, x in answers.items() if not isinstance(x, BaseException)}

    def close(self) -> None:
        wait(self._telling, _TELLING_SECONDS)
        self._released.close()
        with self.owned, suppress(OSError, WorkerLost):
            self._run_on_present(plugin.release_all, self.prefix)
            forget = partial(self.client.scheduler.gpuflow_forget, prefix=self.prefix)
            self.group.wait(forget, needed=())


def _sendable(arg: Any) -> Any:
    return None if isinstance(arg, Future) else PickledFunction(arg) if callable(arg) else arg


def _nbytes(arg: Any) -> int:
    if isinstance(arg, tuple):
        return sum(map(_nbytes, arg))
    return nbytes(arg) if issparse(arg) else arg.nbytes if isinstance(arg, np.ndarray) else 0
