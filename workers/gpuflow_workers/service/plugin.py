"""The Dask worker's side: a plugin that holds the device's state, and the task of one rank."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from distributed import WorkerPlugin, get_worker, secede
from distributed.core import error_message

from ..contract.errors import Aborted, Unreachable, WorkerLost, described
from ..contract.metrics import Metrics
from ..devices import workers_device
from ..runtime.store import Job
from ..runtime.worker import Runtime
from ..support.host_memory import keeping_freed_memory, memory_limit
from ..transports.gang import Gang, Inbox
from ..transports.links import Links
from .caller import Caller
from .desk import Desk
from .plans import PlanReceiver
from .post import Post
from .protocol import Order, Reply, Ticket, opened, parcel
from .pulse import Pulse

NAME = "gpuflow"
_MOST_PORTS = 1024
"""A request for a feed, a tap or a checkpoint waits in a thread, which is started on demand."""
_OF_DASKS_LIMIT = 0.6
"""A CPU worker's budget, as a share of its limit. Dask pauses at 0.8, and stored rows need room."""

_FOR_BACKUPS = 0.75


class RankPlugin(WorkerPlugin):
    name = NAME
    idempotent = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask sends this plugin to each new worker, which must start even if it lacks gpuflow."""

        def load() -> Any:  # a nested function is pickled by value
            from importlib.util import find_spec
            from pkgutil import resolve_name

            ours = find_spec("gpuflow_workers") and "gpuflow_workers.service.plugin:RankPlugin"
            return resolve_name(ours or "distributed:WorkerPlugin")()

        return load, ()

    def setup(self, worker: Any) -> None:
        self.runtimes: dict[str, Runtime] = {}
        self._worker = worker
        self._lock = threading.Lock()
        self._latest = 0
        self._desks: dict[int, Desk] = {}
        self._post = Post(worker, self._inbox)
        self._links = Links()
        self._caller = Caller()
        self._pulse = Pulse(worker)
        self._is_holding = False
        self._port_threads = ThreadPoolExecutor(_MOST_PORTS, "gpuflow-port")
        worker.handlers.update(
            gpuflow_job=self._job, gpuflow_port=self._port, gpuflow_checkpoint=self._checkpoint
        )
        worker.stream_handlers["gpuflow-dismiss"] = self._dismiss
        worker.stream_handlers["gpuflow-release"] = self.release

    def teardown(self, worker: Any) -> None:
        for desk in list(self._desks.values()):
            desk.close(Unreachable(f"worker {worker.address} was closed"))
        self._links.abort()
        self._port_threads.shutdown(wait=False)
        self._post.close()
        self._caller.close()
        self._pulse.close()

    def transition(self, *change: Any, **details: Any) -> None:
        self._pulse.flush()

    def release(self, keys: Sequence[str] = (), prefix: str | None = None) -> None:
        for runtime in list(self.runtimes.values()):
            for key in keys:
                runtime.release(key)
            if prefix:
                runtime.release_all(prefix)
        self.report_holding()

    def report_holding(self) -> None:
        """Keeps the scheduler from retiring a worker with values. Call it on the event loop."""
        is_holding = any(runtime.held() for runtime in list(self.runtimes.values()))
        if is_holding != self._is_holding:
            self._is_holding = is_holding
            self._worker.batched_send({"op": "gpuflow-holding", "is_holding": is_holding})

    def serve(self, ticket: Ticket, awaited: dict[int, Any]) -> None:
        """Runs the jobs of a lease."""
        desk, plans = self._desk(ticket.lease), PlanReceiver()
        self._latest = max(self._latest, ticket.lease)
        for stale in [lease for lease in list(self._desks) if lease < self._latest]:
            self._desks.pop(stale, Desk()).close(Aborted("a later lease has begun"))

        def perform(number: int, order: Order) -> Reply:
            post = partial(self._post.send, ticket.epoch, (ticket.lease, number), ticket.rank)
            place = ticket.rank, ticket.members, ticket.timeout
            gang = Gang(*place, desk.inbox(number), post, *order[:3])
            try:
                args = [plans.unpacked(awaited.pop(at, x)) for at, x in enumerate(order.job.args)]
                with self._lock:
                    result = self._perform(ticket, gang, order, args)
                return Reply(result, gang.activity.snapshot())
            except Exception as error:
                return Reply(None, gang.activity.snapshot(), self._reported(error, ticket))

        with keeping_freed_memory():
            desk.serve(perform, ticket.timeout)

    def _perform(self, ticket: Ticket, gang: Gang, order: Order, args: list[Any]) -> Any:
        gang.inbox.raise_if_aborted()
        runtime = self._runtime(ticket.device)
        for key in order.released:
            runtime.release(key)
        dask_limit = self._worker.memory_manager.memory_limit or 0
        budget = int(_OF_DASKS_LIMIT * dask_limit * runtime.device.is_host)
        runtime.set_budget(ticket.budget or budget, ticket.sharers)
        # Dask's limits add up to more than the host has where workers outnumber its cores.
        share = memory_limit() / ticket.neighbours
        runtime.host_limit = int(_FOR_BACKUPS * min(dask_limit or share, share))
        runtime.transfers.stripes = ticket.stripes
        bound = partial(self._caller.bound, inbox=gang.inbox, context=runtime.device.active)
        job = Job(order.job.function, tuple(bound(x) if callable(x) else x for x in args))
        with self._pulse.following(runtime, gang):
            joined = self._links.open(ticket.transport, ticket.epoch, runtime.device, gang)
            return runtime.perform(job, *joined)

    def _reported(self, error: Exception, ticket: Ticket) -> bytes:
        """Tells the scheduler, and pickles the error. If it were raised, each rank would log it."""
        failed = {"op": "gpuflow-failed", "lease": ticket.lease, "rank": ticket.rank}
        self._worker.loop.add_callback(
            self._worker.batched_send, failed | {"error": described(error)}
        )
        pickled = error_message(error)["exception"].data
        error.__traceback__ = error.__context__ = None  # the inbox would keep the run's memory
        return pickled

    def _runtime(self, device: str) -> Runtime:
        if device not in self.runtimes:
            with workers_device(device):
                self.runtimes[device] = Runtime(device, self._worker.state.nthreads)
        return self.runtimes[device]

    def _desk(self, lease: int) -> Desk:
        if lease >= self._latest:
            return self._desks.get(lease) or self._desks.setdefault(lease, Desk())
        stale = Desk()
        stale.close(Aborted("a later lease has begun"))
        return stale

    def _inbox(self, gang: Sequence[int]) -> Inbox:
        lease, number = gang
        return self._desk(lease).inbox(number)

    def _dismiss(self, lease: int, reason: str) -> None:
        self._desk(lease).close(Aborted(reason))

    async def _job(self, gang: Sequence[int], request: Any) -> Any:
        lease, number = gang
        reply = await self._desk(lease).hand_in(number, opened(request))
        if not self._is_holding:
            self.report_holding()
        return parcel(reply)

    async def _port(self, gang: Sequence[int], request: Any) -> Any:
        """Serves the client's end of a feed or a tap."""
        served = self._port_threads.submit(self._inbox(gang).serve, *opened(request))
        return parcel(await asyncio.wrap_future(served))

    async def _checkpoint(self, gang: Sequence[int], request: Any) -> Any:
        taken = self._port_threads.submit(self._inbox(gang).outbox.take)
        return parcel(await asyncio.wrap_future(taken))


def run_rank(ticket: Ticket, awaited: dict[int, Any]) -> None:
    """The Dask task. `awaited` has, by position, the first job's arguments that were futures."""
    worker = get_worker()
    secede()  # ordinary tasks run meanwhile, also those that a feed or a tap waits for
    try:
        worker.plugins[NAME].serve(ticket, dict(awaited))
    finally:
        worker.loop.add_callback(worker.plugins[NAME].report_holding)


def read_rows(device: str, address: str, read: Callable[[Runtime], Any]) -> Any:
    """The Dask task of one chunk of a Dask array."""
    worker = get_worker()
    if worker.address != address:
        raise WorkerLost(f"worker {address} is gone, with its rows of this array")
    return read(worker.plugins[NAME].runtimes[device])


def read_rows_if_there(device: str, address: str, read: Callable[[Runtime], Any]) -> Any:
    return read_rows(device, address, read) if get_worker().address == address else None


def worker_stats(device: str, released: list[str], dask_worker: Any) -> dict[str, float]:
    dask_worker.plugins[NAME].release(released)
    runtime = dask_worker.plugins[NAME].runtimes.get(device)
    return runtime.stats() if runtime else asdict(Metrics())


def release_all(prefix: str, dask_worker: Any) -> None:
    dask_worker.plugins[NAME].release(prefix=prefix)
