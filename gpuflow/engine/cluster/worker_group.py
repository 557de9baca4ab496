"""The workers that an engine's rows are split over, and the waits that losing one must end."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from distributed import Client, Future
from distributed.comm import CommClosedError

from gpuflow_workers.contract.errors import Error, InputError, Unreachable, WorkerLost
from gpuflow_workers.support.settings import setting

from ...lines import user_line, warn
from ..futures import result_of
from .inquiry import Unfit, WorkerFacts, inquire, worker_names
from .membership import worker_ttl
from .survey import choose_device, choose_transport, memory_sharers, require_compatible

RESTARTED = "the Dask scheduler has been replaced, and knows nothing of this engine; open a new one"
GLANCE_SECONDS = 0.05
_ROLL_CALL_SECONDS = 0.5
_FIRST_WORKER_SECONDS = 30
_FROZEN_SECONDS = 60
_REPLACEMENT_SECONDS = 3
"""How long to wait when no worker is left, unless a nanny is starting one."""
_RESTART_SECONDS = 120


class WorkerGroup:
    """Workers go by id, since a restarted one may have the same address and none of our data."""

    def __init__(self, client: Client, device: str, raise_if_cancelled: Callable[[], None]) -> None:
        self._client = client
        self._raise_if_cancelled = raise_if_cancelled
        self._patience = _frozen_after(client)
        self.addresses: dict[str, str] = {}
        """The address of every worker that was ever seen, by its id."""
        self.departed: set[str] = set()
        self.members: dict[str, WorkerFacts] = {}
        """The workers by id, in the order of the ranks. The dict is replaced, and never changed."""
        self._refused: set[str] = set()
        self._asked_transport = setting("gpuflow.transport")
        self.last_lost: list[WorkerFacts] = []
        self._watchers: set[object] = set()
        self._watching: Any = None
        for waited in self._waiting():
            found, unfit = self._survey()
            if unfit:
                raise Error(_summary(list(unfit.values())))
            if found:
                break
            if waited > _FIRST_WORKER_SECONDS:
                raise Error(f"no worker has joined the cluster in {_FIRST_WORKER_SECONDS} s")
        self.device = choose_device(device, found.values())
        self._install(found)

    def _install(self, members: dict[str, WorkerFacts]) -> None:
        members = dict(sorted(members.items(), key=lambda pair: pair[1].address))  # by host
        workers = members.values()
        self.transport = choose_transport(self._asked_transport, self.device, workers).transport
        self.sharers = memory_sharers(self.device, workers)
        self.members = members

    @property
    def lost(self) -> list[str]:
        """The addresses of the members that are known to have gone."""
        return [member.address for who, member in self.members.items() if who in self.departed]

    @property
    def present(self) -> dict[str, str]:
        return {who: m.address for who, m in self.members.items() if who not in self.departed}

    def regroup(self, needs_more: bool, is_idle: bool) -> list[str]:
        """Drops the members that have gone, whose addresses it returns, and takes on newcomers.

        It waits for a nanny's replacement only if no worker is left, or the work `needs_more`.
        """
        patience = _FIRST_WORKER_SECONDS if is_idle else _REPLACEMENT_SECONDS
        enough = len(self.members) + 1 if needs_more else 1
        for waited in self._waiting():
            if len(members := self._with_newcomers()) >= enough:
                break
            is_early = not members and waited < patience
            if not (is_early or (waited < _RESTART_SECONDS and self._is_restarting(members))):
                break
        if not members:
            raise WorkerLost(f"{named(self.lost)} lost, and no other is there; add one and go on")
        gone = [member for who, member in self.members.items() if who not in members]
        self.last_lost = gone or self.last_lost
        self._install(members)
        return [member.address for member in gone]

    def _is_restarting(self, members: dict[str, WorkerFacts]) -> bool:
        """Whether a nanny of ours lives and has no worker yet."""
        nannies = {member.nanny for member in (*self.members.values(), *self.last_lost)}
        serving = {
            nanny
            for who, (_, nanny, _) in self.call_roll().items()
            if who in members or who in self._refused
        }
        return any(self.wait(partial(self._answer, nannies - serving - {None}), needed=()))

    def _waiting(self) -> Iterator[float]:
        """The seconds so far, before each look for workers."""
        start = time.monotonic()
        yield 0
        _demand = self._client.submit(int, pure=False)  # an adaptive cluster grows for a task
        while True:
            time.sleep(2 * GLANCE_SECONDS)
            yield time.monotonic() - start

    def _with_newcomers(self) -> dict[str, WorkerFacts]:
        """The living members and the new workers, less any that cannot run what the others do."""
        newcomers, refusals = self._survey()
        members = {who: self.members[who] for who in self.present}
        for who, member in newcomers.items():
            try:
                require_compatible(self._asked_transport, self.device, [*members.values()], member)
                members[who] = member
            except Error as error:
                refusals[who] = (
                    str(error) if str(member) in str(error) else f"with {member}, {error}"
                )
        self._refused.update(refusals)
        for refusal in refusals.values():
            warn(f"a new worker is left out: {refusal}")
        return members

    def _survey(self) -> tuple[dict[str, WorkerFacts], dict[str, str]]:
        """Of the workers that are new to us, those with our version, and what ails the others."""
        while True:
            new = {
                who: (address, nanny)
                for who, (address, nanny, is_running) in self.call_roll().items()
                if is_running and who not in self.members and who not in self._refused
            }
            if not new:
                return {}, {}
            with suppress(Unreachable), self.watched():
                found, unfit = self.wait(partial(self._inquire, new), needed=new)
                self.call_roll()
                return (
                    {who: member for who, member in found.items() if who not in self.departed},
                    {who: fault for who, fault in unfit.items() if who not in self.departed},
                )

    async def _inquire(
        self, workers: dict[str, tuple[str, str | None]]
    ) -> tuple[dict[str, WorkerFacts], dict[str, str]]:
        """The fit workers, and the faults of the unfit. One that is dying is in neither."""
        names, found, unfit = await worker_names(self._client), {}, {}

        async def ask(who: str, address: str, nanny: str | None) -> None:
            name = names.get(address, address)
            try:
                found[who] = WorkerFacts(
                    address, name, nanny, await inquire(self._client, address, name)
                )
            except Unfit as fault:
                unfit[who] = str(fault)
            except CommClosedError:
                pass

        await asyncio.gather(*(ask(who, *where) for who, where in workers.items()))
        return found, unfit

    async def _answer(self, nannies: Collection[Any]) -> list[bool]:
        asked = (asyncio.wait_for(self._client.rpc(nanny).identity(), 1) for nanny in nannies)
        return [isinstance(x, dict) for x in await asyncio.gather(*asked, return_exceptions=True)]

    def call_roll(self) -> dict[str, Any]:
        self.raise_if_stopped()
        try:
            return self.wait(self._call_roll, needed=())
        except OSError as error:
            raise WorkerLost(f"the Dask scheduler cannot be reached: {error}") from error

    async def _call_roll(self) -> dict[str, Any]:
        earlier = set(self.addresses)
        membership = await self._client.scheduler.gpuflow_membership(patience=self._patience)
        if membership is None:  # Dask's answer to what it does not know
            raise WorkerLost(RESTARTED)
        self.departed |= earlier - set(membership)
        self.addresses.update({who: address for who, (address, *_) in membership.items()})
        return membership

    def has_lost(self, within: float) -> bool:
        deadline = time.monotonic() + within
        while self.call_roll() is not None and not self.lost and time.monotonic() < deadline:
            time.sleep(GLANCE_SECONDS)
        return bool(self.lost)

    def has_a_dying_member(self, within: float) -> bool:
        """Waits for a loss. A dying worker's links to its peers may break long before Dask's."""
        with suppress(Unreachable, OSError):
            self.run_on(self.present, int)  # it ends with every answer, or with a loss
        return self.has_lost(within)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Calls the roll meanwhile, which is what ends the waits for a lost or frozen worker."""

        self._watchers.add(watcher := object())
        try:
            if not self._watching:
                self._watching = self.start(partial(_watch, weakref.ref(self)))
            yield
        finally:
            self._watchers.discard(watcher)

    async def call_roll_if_watched(self) -> None:
        if self._watchers:
            with suppress(OSError, WorkerLost, RuntimeError):  # a closing client raises the last
                await self._call_roll()

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()

    def start(self, begin: Callable[[], Awaitable[Any]]) -> Any:
        """Starts a coroutine on the client's event loop, and returns its future."""

        async def run() -> Any:
            return await begin()

        self.raise_if_stopped()
        return asyncio.run_coroutine_threadsafe(run(), self._client.loop.asyncio_loop)

    def wait(
        self,
        begin: Callable[[], Awaitable[Any]],
        futures: Sequence[Future] = (),
        needed: Collection[str] | None = None,
    ) -> Any:
        """Dask would wait for ever for a pinned task whose worker has died, or that it refused."""
        running, needed = self.start(begin), self.members if needed is None else needed
        try:
            while not wait([running], timeout=GLANCE_SECONDS).done:
                self.raise_if_stopped(needed)
                for future in futures:
                    if future.status in ("error", "cancelled"):
                        result_of(future)
            return running.result()
        finally:
            running.cancel()

    def run_on(self, workers: dict[str, str], *call: Any, **options: Any) -> dict[str, Any]:
        """Calls a function on workers, outside any gang. `workers` has the address of each id."""
        run = partial(self._client.run, *call, workers=list(workers.values()), **options)
        return self.wait(run, needed=workers) if workers else {}

    def raise_if_stopped(self, needed: Collection[str] = ()) -> None:
        self._raise_if_cancelled()
        if self._client.status != "running":
            raise WorkerLost("the Dask client is closed, or has lost its scheduler")
        if gone := [self.addresses[who] for who in needed if who in self.departed]:
            raise Unreachable(f"{named(gone)} lost")


async def _watch(living: Callable[[], WorkerGroup | None]) -> None:
    """Calls the roll while the group lives, so that quick sync points need not each start that."""
    while group := living():
        await group.call_roll_if_watched()
        del group
        await asyncio.sleep(_ROLL_CALL_SECONDS)


def _frozen_after(client: Client) -> float:
    """Dask has a limit of its own on a worker's silence, and ours must come first."""
    ttl = client.run_on_scheduler(worker_ttl)
    seconds = setting("gpuflow.frozen-after") or min(_FROZEN_SECONDS, ttl / 2)
    if seconds > ttl:
        raise InputError(
            f"gpuflow.frozen-after is {seconds:g} s for the engine of {user_line()}, but this "
            f"scheduler drops a worker that is silent for {ttl:g} s; lower it, or start the "
            "scheduler with a longer distributed.scheduler.worker-ttl"
        )
    return seconds


def named(addresses: Sequence[str]) -> str:
    return (
        f"worker {addresses[0]} was"
        if len(addresses) == 1
        else f"workers {', '.join(addresses)} were"
    )


def _summary(faults: list[str]) -> str:
    first, *others = sorted(faults)
    more = f" ({len(others)} more cannot serve: `gpuflow info --scheduler` lists them)"
    return first + (more if others else "")
