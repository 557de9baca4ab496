"""The Dask worker's side: a plugin that holds the device's state, and the task of one rank."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from distributed import WorkerPlugin, get_worker, secede
from distributed.core import error_message
from distributed.protocol import Serialize, to_serialize

from ..contract.errors import Aborted, Unreachable, WorkerLost, described
from ..contract.metrics import Metrics
from ..devices import workers_device
from ..runtime.store import Job
from ..runtime.worker import Runtime
from ..transports.gang import Gang, Inbox
from ..transports.links import Links
from .caller import Caller
from .post import Post
from .pulse import Pulse

NAME = "gpuflow"
_MOST_PORTS = 1024
"""Each waits in a thread of its own, which starts when it is first needed."""
_OF_DASKS_LIMIT = 0.6
"""Dask pauses a worker at 0.8 of its memory limit, and stored rows take some of that."""


@dataclass(frozen=True)
class Ticket:
    """One rank's place in an admitted gang."""

    name: str
    title: str
    attempt: int
    epoch: int
    """The links and connections of an earlier one are dropped."""
    rank: int
    members: tuple[str, ...]
    device: str
    transport: str
    timeout: float
    budget: int | None
    stripes: int | None
    sharers: int
    """How many of the ranks share this one's memory."""
    released: tuple[str, ...]
    """Keys that the client has dropped, and that may not be freed yet."""


@dataclass(frozen=True)
class Parcel:
    """Has Dask pickle its contents whole, with their arrays' memory as frames of the message."""

    contents: Any


def opened(parcel: Any) -> Any:
    """Within one process, Dask hands a parcel over still marked for pickling."""
    return (parcel.data if isinstance(parcel, Serialize) else parcel).contents


@dataclass(frozen=True)
class Failure:
    """Returned and not raised, so that Dask does not log one error on every rank."""

    pickled_error: bytes


class RankPlugin(WorkerPlugin):
    name = NAME
    idempotent = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask gives it to every worker that joins, and one without gpuflow must still start."""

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
        self._inboxes: dict[int, Inbox] = {}
        self._post = Post(worker, self._inbox)
        self._links = Links()
        self._caller = Caller()
        self._pulse = Pulse(worker)
        self._is_holding = False
        self._port_threads = ThreadPoolExecutor(_MOST_PORTS, "gpuflow-port")
        worker.handlers.update(
            gpuflow_job=self._job, gpuflow_port=self._port, gpuflow_checkpoint=self._checkpoint
        )
        worker.stream_handlers["gpuflow-abort"] = self._abort
        worker.stream_handlers["gpuflow-release"] = self.release

    def teardown(self, worker: Any) -> None:
        for inbox in list(self._inboxes.values()):
            inbox.abort(Unreachable(f"worker {worker.address} was closed"))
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
        """The scheduler shields a worker that holds values. Only the event loop may call it."""
        is_holding = any(runtime.held() for runtime in list(self.runtimes.values()))
        if is_holding != self._is_holding:
            self._is_holding = is_holding
            self._worker.batched_send({"op": "gpuflow-holding", "is_holding": is_holding})

    def perform(self, ticket: Ticket, awaited: dict[int, Any]) -> Any:
        with self._lock:
            inbox = self._inbox(ticket.attempt)
            job, inbox.job = inbox.job, None
            inbox.raise_if_aborted()
            if job is None:  # Dask runs a task again if its result is lost
                raise Aborted("this rank has run already")
            self._latest = ticket.attempt
            for stale in [attempt for attempt in list(self._inboxes) if attempt < self._latest]:
                self._inboxes.pop(stale).publish(None)
            runtime = self._runtime(ticket.device)
            for key in ticket.released:
                runtime.release(key)
            dask_limit = runtime.device.is_host and self._worker.memory_manager.memory_limit
            runtime.set_budget(
                ticket.budget or int(_OF_DASKS_LIMIT * (dask_limit or 0)), ticket.sharers
            )
            runtime.transfers.stripes = ticket.stripes
            post = partial(self._post.send, ticket.epoch, ticket.attempt, ticket.rank)
            names = ticket.name, ticket.title
            gang = Gang(ticket.rank, ticket.members, ticket.timeout, inbox, post, *names)
            args = [
                self._caller.bound(arg, inbox, runtime.device.active)
                if callable(arg)
                else awaited.get(at, arg)
                for at, arg in enumerate(job.args)
            ]
            with self._pulse.following(runtime, gang):
                transport = self._links.open(ticket.transport, ticket.epoch, runtime.device, gang)
                return runtime.perform(Job(job.function, tuple(args)), gang, transport)

    def _runtime(self, device: str) -> Runtime:
        if device not in self.runtimes:
            with workers_device(device):
                self.runtimes[device] = Runtime(device, self._worker.state.nthreads)
        return self.runtimes[device]

    def _inbox(self, attempt: int) -> Inbox:
        if attempt >= self._latest:
            return self._inboxes.setdefault(attempt, Inbox())
        stale = Inbox()
        stale.abort(Aborted("a later gang has started"))
        return stale

    def _abort(self, attempt: int, reason: str) -> None:
        self._inbox(attempt).abort(Aborted(reason))

    def _job(self, attempt: int, job: Parcel) -> None:
        inbox = self._inbox(attempt)
        inbox.job = None if inbox.is_aborted else opened(job)

    async def _port(self, attempt: int, request: Parcel) -> Any:
        """Serves the client's end of a feed or a tap."""
        served = self._port_threads.submit(self._inbox(attempt).serve, *opened(request))
        return to_serialize(Parcel(await asyncio.wrap_future(served)))

    async def _checkpoint(self, attempt: int) -> Any:
        taken = self._port_threads.submit(self._inbox(attempt).outbox.take)
        return to_serialize(Parcel(await asyncio.wrap_future(taken)))


def run_rank(ticket: Ticket, awaited: dict[int, Any]) -> Any:
    """The Dask task. `awaited` has, by position, the arguments that were Dask's futures."""
    worker = get_worker()
    secede()  # ordinary tasks run meanwhile, also those that a feed or a tap waits for
    try:
        return worker.plugins[NAME].perform(ticket, awaited)
    except Exception as error:
        failed = {"op": "gpuflow-failed", "attempt": ticket.attempt, "rank": ticket.rank}
        worker.loop.add_callback(worker.batched_send, failed | {"error": described(error)})
        failure = Failure(error_message(error)["exception"].data)
        error.__traceback__ = error.__context__ = None  # the inbox would keep the run's memory
        return failure
    finally:
        worker.loop.add_callback(worker.plugins[NAME].report_holding)


def read_rows(device: str, address: str, read: Callable[[Runtime], Any]) -> Any:
    """The Dask task of one chunk of a Dask array."""
    worker = get_worker()
    if worker.address != address:
        raise WorkerLost(f"worker {address} is gone, with its rows of this array")
    return read(worker.plugins[NAME].runtimes[device])


def worker_stats(device: str, released: list[str], dask_worker: Any) -> dict[str, float]:
    dask_worker.plugins[NAME].release(released)
    runtime = dask_worker.plugins[NAME].runtimes.get(device)
    return runtime.stats() if runtime else asdict(Metrics())


def release_all(prefix: str, dask_worker: Any) -> None:
    dask_worker.plugins[NAME].release(prefix=prefix)
