"""The scheduler's side: leases each worker to one client at a time, and ends a lease that fails.

Dask schedules the ranks as unrelated tasks. Left alone, two gangs can each hold a worker that
the other waits for, and the peers of a dead rank wait for ever.
"""

import asyncio
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from distributed import SchedulerPlugin
from distributed.core import Status

from .epochs import Epochs
from .membership import Membership


@dataclass(eq=False)
class _Lease:
    name: str
    client: str
    owner: str
    members: tuple[str, ...]
    keys: tuple[str, ...]
    number: int = 0
    """0 until it is admitted."""
    epoch: int = 0
    since: float = 0
    finished: set[str] = field(default_factory=set)
    outcome: dict[str, Any] = field(default_factory=dict)
    started: asyncio.Event = field(default_factory=asyncio.Event)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when another waits for one of its workers, or when it ends."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Admission(SchedulerPlugin):
    """A client calls `admit`, submits the ranks, waits in `watch`, and always calls `dismiss`."""

    name = "gpuflow"
    idempotent = True

    def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._leases: dict[str, _Lease] = {}
        self._by_key: dict[Any, _Lease] = {}
        self._owners: set[str] = set()
        self._withdrawn: set[str] = set()
        """Leases whose dismissal overtook their request."""
        self._holding: set[str] = set()
        self._served: set[str] = set()
        """The workers that have been leased. Others may not know our messages."""
        self._membership = Membership(scheduler, self._lose)
        self._admitted = 0
        self._epochs = Epochs()
        scheduler.handlers.update(
            gpuflow_admit=self.admit,
            gpuflow_watch=self.watch,
            gpuflow_dismiss=self.dismiss,
            gpuflow_release=self.release,
            gpuflow_membership=self.call_roll,
            gpuflow_forget=self._epochs.forget,
        )
        scheduler.stream_handlers["gpuflow-failed"] = self._rank_failed
        scheduler.stream_handlers["gpuflow-holding"] = self._note_holding

    async def admit(
        self, name: str, owner: str, client: str, members: dict[str, str], keys: list[str]
    ) -> dict[str, Any]:
        """`members` has the id of the worker at each address."""
        if client not in self._scheduler.clients or name in self._withdrawn:  # none will dismiss it
            self._withdrawn.discard(name)
            return {"cancelled": True}
        lease = self._leases[name] = _Lease(name, client, owner, tuple(members), tuple(keys))
        self._by_key.update(dict.fromkeys(keys, lease))
        self._owners.add(client)
        self._served.update(self._scheduler.workers.keys() & members)
        for address, identity in members.items():
            if not self._membership.has(address, identity):
                self._end(lease, lost=address)
        self._admit_waiting()
        await lease.started.wait()
        return lease.outcome or {"lease": lease.number, "epoch": lease.epoch}

    async def watch(self, name: str, to_the_end: bool) -> dict[str, Any]:
        """The outcome is empty if the ranks have left in peace."""
        if not (lease := self._leases.get(name)):
            return {"cancelled": True}
        await (lease.ended if to_the_end else lease.wanted).wait()
        return lease.outcome if lease.ended.is_set() else {"wanted": True}

    def dismiss(self, name: str, is_idle: bool = False) -> None:
        """Ends a lease. Unless it `is_idle`, a gang may be running under it, and is aborted."""
        if lease := self._leases.pop(name, None):
            self._end(lease, **({} if is_idle else {"cancelled": True}))
            for key in lease.keys:
                del self._by_key[key]
        else:
            self._withdrawn.add(name)

    def call_roll(self, patience: float) -> dict[str, Any]:
        """Lists the serving workers, and ends each lease whose rank a paused worker won't start."""
        workers, tasks = self._scheduler.workers, self._scheduler.tasks
        for lease in list(self._leases.values()):
            if lease.number and not lease.ended.is_set() and monotonic() - lease.since > patience:
                for address, key in zip(lease.members, lease.keys, strict=True):
                    begun = key in lease.finished or tasks.get(key) in workers[address].long_running
                    if workers[address].status == Status.paused and not begun:
                        self._end(lease, paused=address)
        return self._membership.call(patience)

    def release(self, members: list[str], keys: list[str]) -> None:
        self._tell(members, op="gpuflow-release", keys=keys)

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        busy = {address for lease in self._leases.values() for address in lease.members}
        return [worker for worker in workers if worker.address not in busy | self._holding]

    def _note_holding(self, is_holding: bool, worker: str) -> None:
        (self._holding.add if is_holding else self._holding.discard)(worker)

    def _admit_waiting(self) -> None:
        """Admits leases in order of arrival, so that a large gang is not starved by small ones."""
        live = [lease for lease in self._leases.values() if not lease.ended.is_set()]
        taken = {address for lease in live if lease.number for address in lease.members}
        for lease in live:
            if not lease.number and taken.isdisjoint(lease.members):
                self._admitted += 1
                lease.number = self._admitted
                lease.epoch = self._epochs.for_lease(lease.owner, lease.members)
                lease.since = monotonic()
                lease.started.set()
            taken.update(lease.members)
        awaited = {address for lease in live if not lease.number for address in lease.members}
        for lease in live:
            if lease.number and not awaited.isdisjoint(lease.members):
                lease.wanted.set()

    def _end(self, lease: _Lease, **failure: Any) -> None:
        if lease.ended.is_set():
            return
        lease.outcome = failure
        for event in (lease.started, lease.wanted, lease.ended):
            event.set()
        if lease.number:
            if failure:
                self._epochs.advance()
            self._tell(lease.members, op="gpuflow-dismiss", lease=lease.number, reason=str(failure))
        self._admit_waiting()

    def _tell(self, addresses: Any, **message: Any) -> None:
        for address in addresses:
            if address in self._scheduler.workers:
                self._scheduler.worker_send(address, dict(message))

    def _rank_failed(self, lease: int, rank: int, error: str, worker: str) -> None:
        for each in list(self._leases.values()):
            if each.number == lease:
                self._end(each, failed=rank, error=error)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        lease = self._by_key.get(key)
        if lease and finish == "erred":
            self._end(lease, erred=lease.keys.index(key))
        elif lease and finish == "forgotten":
            self._end(lease, cancelled=True)
        elif lease and finish == "memory":
            lease.finished.add(key)
            if len(lease.finished) == len(lease.keys):
                self._end(lease)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self._holding.discard(worker)
        self._served.discard(worker)
        self._lose(worker)

    def _lose(self, worker: str) -> None:
        self._epochs.advance()
        for lease in list(self._leases.values()):
            if worker in lease.members:
                self._end(lease, lost=worker)

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client in self._owners:
            self._owners.remove(client)
            for name in [name for name, lease in self._leases.items() if lease.client == client]:
                self.dismiss(name)
            self._epochs.forget(f"{client}/")
            self._tell(list(self._served), op="gpuflow-release", prefix=f"{client}/")
