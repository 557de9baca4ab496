"""A gang whose first rank acts as its client: it runs a driver, and hands the others their jobs."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NamedTuple

from gpuflow_workers.contract.errors import Error
from gpuflow_workers.contract.plan import KEPT_PLANS, Plan
from gpuflow_workers.runtime.store import Job, Rank
from gpuflow_workers.runtime.worker import Runtime
from gpuflow_workers.service.plans import PlanReceiver, PlanSender
from gpuflow_workers.support.lru import LRUCache

from ..backend import Backend
from ..data import Held, Resident
from ..gangs import GangBackend
from ..port_threads import PortThreads
from .backend import frozen

Driver = Callable[[Backend, Sequence[Held]], tuple[bytes, list[Held]]]
"""Takes its engine and values on the workers. Gives its result, and the values in that."""

_generic_plans: LRUCache[Plan] = LRUCache(KEPT_PLANS)
"""They outlast a driver, as a client's outlast a sync point."""


class Handle(NamedTuple):
    """A value on the workers, on its way between a client and a driver."""

    bare: Held
    key: str
    order: str | None

    @classmethod
    def of(cls, held: Held) -> "Handle":
        bare, order = copy(held), held.order if isinstance(held, Resident) else None
        vars(bare).update(token=None, lineage=None, **({"order": None} if order else {}))
        return cls(bare, held.key, order.key if order else None)

    def taken_by(self, backend: Backend) -> Held:
        held = copy(self.bare)
        held.token = backend.token(self.key)
        if self.order and isinstance(held, Resident):
            held.order = backend.token(self.order)
        return held

    @property
    def keys(self) -> set[str]:
        return {self.key, self.order or self.key}


def drive(
    rank: Rank[Runtime], prefix: str, transport: str, driver: list[Driver], given: list[Handle]
) -> tuple[bytes, list[Handle]] | None:
    """The job. The driver is in a list, or it would be given the thread of users' functions."""
    store, gang = rank.store, rank.gang
    outcome = None
    if gang.rank:
        _follow(rank)
    else:
        outcome = _lead(rank, prefix, transport, driver[0], given)
    kept = gang.broadcast(outcome and set().union(*(handle.keys for handle in outcome[1])))
    for key in store.held() - kept:
        if key.startswith(prefix):
            store.release(key)
    return outcome


def _lead(
    rank: Rank[Runtime], prefix: str, transport: str, driver: Driver, given: list[Handle]
) -> tuple[bytes, list[Handle]]:
    backend = _GangAsEngine(rank, prefix, transport)
    result, made = driver(backend, [handle.taken_by(backend) for handle in given])
    rank.gang.inbox.raise_if_aborted()
    rank.gang.broadcast(None)
    return result, list(map(Handle.of, made))


def _follow(rank: Rank[Runtime]) -> None:
    plans = PlanReceiver()
    while order := rank.gang.scatter([]):
        job, released = order
        job = Job(job.function, tuple(map(plans.unpacked, job.args)))
        rank.gang.gather(_perform(rank, job, released))


def _perform(rank: Rank[Runtime], job: Job, released: list[str]) -> Any:
    for key in released:
        rank.store.release(key)
    return rank.store.perform_step(job, rank)


class _GangAsEngine(GangBackend):
    def __init__(self, rank: Rank[Runtime], prefix: str, transport: str) -> None:
        super().__init__(prefix)
        self._rank, self._generic_plans = rank, _generic_plans
        self.device, self.holders = (
            "cpu" if rank.store.device.is_host else "cuda",
            rank.gang.members,
        )
        self.transport = transport
        self._released: list[str] = []
        self._sent_plans = PlanSender()

    def launch(self, jobs: Sequence[Job], port_threads: PortThreads | None = None) -> list[Any]:
        if port_threads and port_threads.has_ports:
            raise Error("a driver's loops can have no feeds or taps")
        gang = self._rank.gang
        released = [self._released.pop() for _ in range(len(self._released))]
        if gang.size > 1:
            others = [Job(job.function, tuple(map(frozen, job.args))) for job in jobs[1:]]
            jobs = [jobs[0], *self._sent_plans.packed(others)]
        try:
            order = gang.scatter([(job, released) for job in jobs])
            return gang.gather(_perform(self._rank, *order))
        except Exception as error:
            gang.inbox.abort(error)  # if the driver went on, the ranks would be out of step
            raise

    def release(self, key: str) -> None:
        """The client's values are only lent."""
        if key.startswith(self.prefix):
            self._released.append(key)

    def stats(self) -> dict[str, dict[str, float]]:
        return {self.holders[0]: self._rank.store.stats()}

    def _tell_board(self, news: str, **details: Any) -> None:
        """To the board, the driver is one job."""

    def close(self) -> None:
        """The job frees what is not among its results. A cache may keep this, but not the links."""
        del self._rank
