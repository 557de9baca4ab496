"""The scheduler's side: admits one gang at a time on a worker, and ends a gang when a rank fails.

Dask schedules the ranks as unrelated tasks. Left alone, two gangs can each hold a worker that
the other waits for, and the peers of a dead rank wait for ever.
"""

import asyncio
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from distributed import SchedulerPlugin
from distributed.core import Status

from gpuflow_workers.contract.errors import Unreachable

from ...dashboard.jobs import Title
from ...dashboard.monitor import Monitor
from .epochs import Epochs
from .membership import Membership


@dataclass(eq=False)
class _Gang:
    name: str
    client: str
    owner: str
    members: tuple[str, ...]
    keys: tuple[str, ...]
    attempt: int = 0
    """0 until it is admitted."""
    epoch: int = 0
    since: float = 0
    finished: set[str] = field(default_factory=set)
    outcome: dict[str, Any] = field(default_factory=dict)
    started: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


async def deliver(rpc: Any, attempt: int, jobs: dict[str, Any]) -> None:
    """Sends the workers their jobs, by address."""

    async def send(address: str) -> None:
        try:
            await rpc(address).gpuflow_job(attempt=attempt, job=jobs[address])
        except OSError as error:
            raise Unreachable(f"worker {address} cannot be sent its work: {error}") from error

    await asyncio.gather(*map(send, jobs))


def _ending(failure: dict[str, Any]) -> tuple[str, str]:
    """A failed gang's last state, and its outcome in words."""
    match failure:
        case {"lost": address}:
            return "lost", f"lost worker {address}"
        case {"unreachable": cause}:
            return "lost", cause
        case {"paused": address}:
            return "failed", f"Dask has paused worker {address}"
        case {"error": str(error)} if error.startswith("Unreachable"):
            return "lost", error.partition(": ")[2]
    if "failed" in failure or failure.get("error"):
        return "failed", failure.get("error", "")
    return "cancelled", ""


class Admission(SchedulerPlugin):
    """A client calls `admit`, submits the ranks, waits in `watch`, and always calls `dismiss`."""

    name = "gpuflow"
    idempotent = True

    def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._board = scheduler.plugins[Monitor.name].board
        self._gangs: dict[str, _Gang] = {}
        self._by_key: dict[Any, _Gang] = {}
        self._owners: set[str] = set()
        self._withdrawn: set[str] = set()
        """Gangs whose dismissal overtook their request."""
        self._holding: set[str] = set()
        self._served: set[str] = set()
        """The workers that have been in a gang. Others may not know our messages."""
        self._membership = Membership(scheduler, self._lose)
        self._attempts = 0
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
        self,
        name: str,
        title: list[str],
        owner: str,
        client: str,
        members: dict[str, str],
        keys: list[str],
        jobs: dict[str, Any],
        resumes: str,
    ) -> dict[str, Any]:
        """`members` has the id of the worker at each address, and `resumes` may name a gang."""
        if client not in self._scheduler.clients or name in self._withdrawn:  # none will dismiss it
            self._withdrawn.discard(name)
            return {"cancelled": True}
        gang = self._gangs[name] = _Gang(name, client, owner, tuple(members), tuple(keys))
        self._board.submit(name, Title(*title), owner, gang.members, resumes)
        self._by_key.update(dict.fromkeys(keys, gang))
        self._owners.add(client)
        self._served.update(self._scheduler.workers.keys() & members)
        for address, identity in members.items():
            if not self._membership.has(address, identity):
                self._end(gang, lost=address)
        self._admit_waiting()
        await gang.started.wait()
        if not gang.outcome:
            try:
                await deliver(self._scheduler.rpc, gang.attempt, jobs)
            except Unreachable as error:
                self._end(gang, unreachable=str(error))
        return gang.outcome or {"attempt": gang.attempt, "epoch": gang.epoch}

    async def watch(self, name: str) -> dict[str, Any]:
        if not (gang := self._gangs.get(name)):
            return {"cancelled": True}
        await gang.ended.wait()
        return gang.outcome

    def dismiss(self, name: str, error: str = "") -> None:
        """A gang that went well is done only now, when its client has the results."""
        if gang := self._gangs.pop(name, None):
            self._end(gang, cancelled=True, error=error)
            if not gang.outcome:
                self._board.end(name, "done" if gang.client in self._owners else "cancelled")
            for key in gang.keys:
                del self._by_key[key]
        else:
            self._withdrawn.add(name)

    def call_roll(self, patience: float) -> dict[str, Any]:
        """It also ends the gangs that wait for a rank which a paused worker will not start."""
        workers, tasks = self._scheduler.workers, self._scheduler.tasks
        for gang in list(self._gangs.values()):
            if gang.attempt and not gang.ended.is_set() and monotonic() - gang.since > patience:
                for address, key in zip(gang.members, gang.keys, strict=True):
                    begun = key in gang.finished or tasks.get(key) in workers[address].long_running
                    if workers[address].status == Status.paused and not begun:
                        self._end(gang, paused=address)
        return self._membership.call(patience)

    def release(self, members: list[str], keys: list[str]) -> None:
        self._tell(members, op="gpuflow-release", keys=keys)

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        busy = {address for gang in self._gangs.values() for address in gang.members}
        return [worker for worker in workers if worker.address not in busy | self._holding]

    def _note_holding(self, is_holding: bool, worker: str) -> None:
        (self._holding.add if is_holding else self._holding.discard)(worker)

    def _admit_waiting(self) -> None:
        """In order of arrival, so that a large gang is not starved by small ones."""
        live = [gang for gang in self._gangs.values() if not gang.ended.is_set()]
        taken = {address for gang in live if gang.attempt for address in gang.members}
        for gang in live:
            if not gang.attempt and taken.isdisjoint(gang.members):
                self._attempts += 1
                gang.attempt = self._attempts
                gang.epoch = self._epochs.for_gang(gang.owner, gang.members)
                gang.since = monotonic()
                self._board.start(gang.name)
                gang.started.set()
            taken.update(gang.members)

    def _end(self, gang: _Gang, **failure: Any) -> None:
        if gang.ended.is_set():
            return
        gang.outcome = failure
        if failure:
            self._board.end(gang.name, *_ending(failure))
        gang.started.set()
        gang.ended.set()
        if failure and gang.attempt:
            self._epochs.advance()
            self._tell(gang.members, op="gpuflow-abort", attempt=gang.attempt, reason=str(failure))
        self._admit_waiting()

    def _tell(self, addresses: Any, **message: Any) -> None:
        for address in addresses:
            if address in self._scheduler.workers:
                self._scheduler.worker_send(address, dict(message))

    def _rank_failed(self, attempt: int, rank: int, error: str, worker: str) -> None:
        for gang in list(self._gangs.values()):
            if gang.attempt == attempt:
                self._end(gang, failed=rank, error=error)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        gang = self._by_key.get(key)
        if gang and finish == "erred":
            self._end(gang, failed=gang.keys.index(key))
        elif gang and finish == "forgotten":
            self._end(gang, cancelled=True)
        elif gang and finish == "memory":
            gang.finished.add(key)
            if len(gang.finished) == len(gang.keys):
                self._end(gang)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self._holding.discard(worker)
        self._served.discard(worker)
        self._lose(worker)

    def _lose(self, worker: str) -> None:
        self._epochs.advance()
        for gang in list(self._gangs.values()):
            if worker in gang.members:
                self._end(gang, lost=worker)

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client in self._owners:
            self._owners.remove(client)
            for name in [name for name, gang in self._gangs.items() if gang.client == client]:
                self.dismiss(name)
            self._epochs.forget(f"{client}/")
            self._tell(list(self._served), op="gpuflow-release", prefix=f"{client}/")
