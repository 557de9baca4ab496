"""The workers of a Dask cluster as a gang."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from typing import Any

import dask
import numpy as np
from distributed import Client, Future, futures_of
from scipy.sparse import issparse

from gpuflow_workers.contract.csr import nbytes
from gpuflow_workers.contract.errors import Aborted, Error, Unreachable, WorkerLost
from gpuflow_workers.contract.host_calls import PickledFunction
from gpuflow_workers.contract.ir import Var
from gpuflow_workers.jobs.run import read, read_block
from gpuflow_workers.runtime.store import Job
from gpuflow_workers.service import plugin
from gpuflow_workers.service.protocol import Order, Ticket
from gpuflow_workers.support.settings import setting

from ...dashboard.jobs import SILENT_SECONDS, Title
from ...dashboard.monitor import Monitor
from ..data import Resident, Stored
from ..futures import result_of
from ..gangs import GangBackend
from ..port_threads import PortThreads
from ..titles import BACKUP
from .admission import Admission
from .lease import GangCancelled, Lapsed, Lease
from .news import News
from .releases import Releases
from .routes import Routes
from .worker_group import GLANCE_SECONDS, RESTARTED, WorkerGroup

_SLOW_TO_SEND = 1 << 26
"""Jobs with more bytes get a new lease, since the present one might run out while they travel."""
_LONG_SECONDS = 0.2
"""A longer job's end is sent to the board before its sync point returns."""
_TELLING_SECONDS = 5


class ClusterBackend(GangBackend):
    def __init__(self, client: Client, device: str) -> None:
        super().__init__(client.id)
        self.client = client
        self.owned = ExitStack()
        """Closes whatever was started for this engine."""
        self._timeout = setting("gpuflow.timeout")
        self._interval = setting("gpuflow.checkpoint-interval")
        self._news, self._routes = News(client), Routes(client)
        self._lease: Lease | None = None
        self._is_shown = True
        self.busy_seconds = 0.0
        """The time that all its gangs have run, less that spent compiling."""
        client.register_plugin(Monitor())
        client.register_plugin(Admission())
        self.group = WorkerGroup(client, device, self.sync_order.raise_if_cancelled)
        self.device = self.group.device
        self._follow_group()
        self._released = Releases(client, self.group)
        client.register_plugin(plugin.RankPlugin())

    def _follow_group(self) -> None:
        self.holders, self.transport = tuple(self.group.members), self.group.transport
        self._members = {member.address: who for who, member in self.group.members.items()}

    @property
    def has_a_lease(self) -> bool:
        """Whether a lease is open. If so, the scheduler would soon report a lost worker."""
        return bool(self._lease and self._lease.is_open)

    @property
    def host_memory(self) -> int:
        each = (member.abilities for member in self.group.members.values())
        return sum({(worker.host, worker.container): worker.memory for worker in each}.values())

    @property
    def first_host_memory(self) -> int:
        first, *_ = each = [member.abilities for member in self.group.members.values()]
        sharing = sum((own.host, own.container) == (first.host, first.container) for own in each)
        return first.memory // sharing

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
        """A task for each rank, loosely pinned, or it would wait for ever for a lost worker."""
        calls = []
        for own, address in zip(args, self._members, strict=False):
            with dask.annotate(workers=[address], allow_other_workers=True):
                calls.append(dask.delayed(function)(*own))
        return self.client.compute(calls)

    def chunks(self, array: Resident, twice: bool) -> list[Any]:
        """Each rank's rows of an array, as Dask's own data. Held `twice`, they outlive a worker."""
        var = Var(0, array.shape, array.dtype, array.layout)
        readers = [partial(read, key=array.key, var=var, rank=rank) for rank in range(self.ranks)]
        if not twice or self.ranks == 1:
            return self._read(readers)
        own = self._read(readers, plugin.read_rows_if_there)
        first, *others = self._members
        copies = self._pinned([(copy, chunk) for chunk in own], [*others, first])
        return list(map(dask.delayed(_either), own, copies))

    def row_blocks(self, stored: Stored) -> list[Future]:
        """Each rank's rows of a matrix, as Dask's own data."""
        return self._read([partial(read_block, key=stored.key)] * self.ranks)

    def _read(self, readers: Sequence[Any], task: Any = plugin.read_rows) -> list[Future]:
        pairs = zip(self._members, readers, strict=True)
        return self._pinned([(task, self.device, *pair) for pair in pairs], self._members)

    def _pinned(self, calls: Sequence[tuple[Any, ...]], addresses: Collection[str]) -> list[Future]:
        pairs = zip(calls, addresses, strict=True)
        futures = [self.client.submit(*call, workers=[address]) for call, address in pairs]
        self._await_all(futures)
        # If a result is lost, its task then ends on another worker, and does not wait for ever.
        unpinned = dict.fromkeys(future.key for future in futures)
        self.client.sync(self.client.scheduler.set_restrictions, worker=unpinned)
        return futures

    def launch(self, jobs: Sequence[Job], port_threads: PortThreads | None = None) -> list[Any]:
        # A lease is asked for only once its inputs are ready, and their errors are their own.
        awaited = [{at: x for at, x in enumerate(j.args) if isinstance(x, Future)} for j in jobs]
        self._await_all([future for own in awaited for future in own.values()])
        has_ports = bool(port_threads and port_threads.has_ports)
        if any(awaited) or has_ports or _nbytes(tuple(job.args for job in jobs)) > _SLOW_TO_SEND:
            self._end_lease(is_idle=True)
        with (
            self._recorded(jobs[0]) as (name, title, follows),
            self._on_the_board(name, title, follows, port_threads),
        ):
            self.sync_order.raise_if_cancelled()
            sendable = [Job(job.function, tuple(map(_sendable, job.args))) for job in jobs]
            run = partial(self._run_gang, name, title, sendable, awaited, port_threads)
            if self._lease:
                with suppress(Lapsed):
                    return run()
            return run()

    @contextmanager
    def _on_the_board(
        self, name: str, title: Title, follows: str, port_threads: PortThreads | None
    ) -> Iterator[None]:
        facts = {"title": list(title), "owner": self.prefix, "members": list(self._members)}
        resumes, began = (self._interrupted or {}).pop(title, ""), time.time()
        self._is_shown = title.kind != BACKUP
        self._tell_of_job("submit", gang=name, resumes=resumes, follows=follows, at=began, **facts)
        state, outcome = "done", ""
        try:
            yield
        except BaseException as error:
            state, outcome = _ending((port_threads and port_threads.failure) or error)
            raise
        finally:
            self._tell_of_job("end", gang=name, state=state, outcome=outcome, at=time.time())
        if time.time() - began > _LONG_SECONDS:
            self._send_news()

    def _tell_of_job(self, news: str, **details: Any) -> None:
        if self._is_shown:
            self._tell_board(news, **details)

    def _run_gang(
        self,
        name: str,
        title: Title,
        jobs: Sequence[Job],
        awaited: Sequence[dict[int, Future]],
        port_threads: PortThreads | None,
    ) -> list[Any]:
        with ExitStack() as ending:
            try:
                lease, gang = self._leased(awaited)
                self._tell_of_job("start", gang=name, at=time.time())
                if port_threads:
                    self._serve(port_threads, lease, gang, ending)
                released = self._released.unconfirmed()
                facts = name, title.shown, self._is_shown
                orders = [Order(*facts, job, released) for job in lease.plans.packed(jobs)]
                ending.callback(self._note_readings, name, lease)
                start = time.perf_counter()
                results = self.group.wait(partial(lease.run, gang, orders), lease.futures)
            except BaseException:
                self._end_lease(is_idle=False)
                raise
        self._released.confirm(released)
        compiling = max(reading["seconds"]["compile"] for reading in lease.readings.values())
        self.busy_seconds += time.perf_counter() - start - compiling
        return results

    def _note_readings(self, name: str, lease: Lease) -> None:
        for address, reading in list(lease.readings.items()):
            if reading:
                self._tell_of_job("note", gang=name, worker=address, reading=reading)

    def _leased(self, awaited: Sequence[dict[int, Future]]) -> tuple[Lease, tuple[int, int]]:
        """The present lease if it still serves, or else a new one; and a number for a gang."""
        lease = self._lease
        if lease and lease.is_open and lease.members == self._members and (gang := lease.claim()):
            return lease, gang
        self._end_lease(is_idle=True)
        lease = self._lease = Lease(self.client, self._routes, self._members)
        self.group.wait(partial(lease.begin, self.prefix, self._ticket, awaited))
        gang = lease.claim()
        assert gang
        return lease, gang

    def _ticket(self, lease: int, epoch: int, rank: int) -> Ticket:
        hosts = [member.abilities.host for member in self.group.members.values()]
        place = lease, epoch, rank, tuple(self._members), self.device, self.transport
        return Ticket(
            *place,
            self._timeout,
            self.budget,
            self.stripes,
            self.group.sharers[rank],
            hosts.count(hosts[rank]),
        )

    def _end_lease(self, is_idle: bool) -> None:
        if self._lease and self.client.status == "running":
            self.client.sync(self._lease.end, is_idle)
        self._lease = None

    def _serve(
        self, port_threads: PortThreads, lease: Lease, gang: tuple[int, int], ending: ExitStack
    ) -> None:
        """Serves a gang's feeds, taps and checkpoints. The scheduler sees none of them."""

        def ask(requests: list[tuple[Any, ...]]) -> list[Any]:
            return self.group.wait(partial(lease.ask, "gpuflow_port", gang, requests))

        port_threads.start(ask, partial(self.client.sync, lease.end, False))
        if port_threads.on_checkpoint:
            collect = partial(self._collect, lease, gang, port_threads)
            ending.callback(self.group.start(collect).cancel)

    async def _collect(
        self, lease: Lease, gang: tuple[int, int], port_threads: PortThreads
    ) -> None:
        """Collects checkpoints. Ranks save only while this waits, and every part must arrive."""
        everyone = [None] * len(lease.members)
        if not port_threads.has_ports:  # a feed may force one at any time
            await asyncio.sleep(self._interval / 2)
        with suppress(Unreachable):
            while all(parts := await lease.ask("gpuflow_checkpoint", gang, everyone)):
                if not port_threads.on_checkpoint:
                    return
                port_threads.on_checkpoint(parts)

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

    def stats(self) -> dict[str, dict[str, float]]:
        """A silent worker is not waited for, and has the counters that it sent last."""
        released = self._released.unconfirmed()
        call = plugin.worker_stats, self.device, released
        while True:
            silent = self._ask_board("silent", workers=list(self.group.present.values()))
            with suppress(TimeoutError):
                answers = self._run_on_present(*call, but=silent, callback_timeout=SILENT_SECONDS)
                return answers | silent

    def history(self) -> dict[str, Any]:
        self._send_news()
        return self._ask_board("history")

    def live_jobs(self, ended: Sequence[str] = ()) -> list[dict[str, Any]]:
        self._send_news()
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
        self._news.add(news, **details)

    def _send_news(self) -> None:
        with suppress(Error):
            wait([self.group.start(self._news.send)], _TELLING_SECONDS)

    def _run_on_present(
        self, *call: Any, but: Collection[str] = (), **options: Any
    ) -> dict[str, Any]:
        """Calls a function on the living workers. Another thread may do so while a gang runs."""
        group = self.group
        with group.watched():
            while True:
                group.call_roll()
                workers = {who: at for who, at in group.present.items() if at not in but}
                with suppress(Unreachable):
                    answers = group.run_on(workers, *call, on_error="return", **options)
                    return {a: x for a, x in answers.items() if not isinstance(x, BaseException)}

    def close(self) -> None:
        self._send_news()
        self._released.close()
        with self.owned, suppress(OSError, WorkerLost):
            self._end_lease(is_idle=not self.sync_order.is_busy())
            self._run_on_present(plugin.release_all, self.prefix)
            forget = partial(self.client.scheduler.gpuflow_forget, prefix=self.prefix)
            self.group.wait(forget, needed=())
        self.group.close()


def _sendable(arg: Any) -> Any:
    return None if isinstance(arg, Future) else frozen(arg)


def frozen(arg: Any) -> Any:
    """A user's function with its outer variables as they are now, or anything else as it is."""
    return PickledFunction(arg) if callable(arg) and type(arg) is not PickledFunction else arg


def _ending(error: BaseException) -> tuple[str, str]:
    """A failed gang's last state, and its outcome in words."""
    if isinstance(error, Unreachable):
        return "lost", str(error)
    is_stopped = isinstance(error, Aborted | GangCancelled | CancelledError | KeyboardInterrupt)
    return "cancelled" if is_stopped else "failed", ""


def _nbytes(arg: Any) -> int:
    if isinstance(arg, tuple):
        return sum(map(_nbytes, arg))
    return nbytes(arg) if issparse(arg) else arg.nbytes if isinstance(arg, np.ndarray) else 0


def _either(chunk: Any, backup: Any) -> Any:
    if chunk is None and backup is None:
        raise WorkerLost("both of the workers that had some rows of this array are gone")
    return backup if chunk is None else chunk
