"""A client's hold on its workers, under which its gangs pay no round through the scheduler.

A lease is one Dask task on each worker, which runs the jobs that the client sends over Dask's
comms. A plan's steps are sent only once in a lease. The client ends the lease when it is idle, when
the scheduler says that another client waits, and after 1.5 seconds. A rank leaves by itself after
twice that time, so a client that hangs holds nothing.

A job that finds a rank gone runs under a new lease. So does a job whose inputs are futures, because
only a new task can depend on them. A gang starts once its Dask inputs are ready, and launches its
kernels once all ranks have their memory.
"""

import asyncio
import math
import pickle
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from distributed import Client, Future
from distributed.protocol.pickle import dumps

from gpuflow_workers.contract.errors import Error, OutOfMemory, Unreachable
from gpuflow_workers.service.plans import PlanSender
from gpuflow_workers.service.plugin import run_rank
from gpuflow_workers.service.protocol import TERM_SECONDS, Order, Reply, Ticket

from .routes import Routes

NEWS_SECONDS = 1.5
"""How long after its peers the scheduler may notice that a worker has died."""
_IDLE_SECONDS = 0.25
_WANTED_TERM_SECONDS, _WANTED_IDLE_SECONDS = 0.05, 0.005
"""A lease's limits on its whole time and on its idle time, while another client waits."""
_RANK_PRIORITY = 1 << 20
"""Ranks go ahead of ordinary tasks, since all the others idle while one of them waits."""


class GangCancelled(Error):
    """Dask cancels every task when it restarts a cluster, before the workers go."""


class Lapsed(Error):
    """A rank had left when its order came, so the gang must be run under a new lease."""


class Lease:
    """Its coroutines are for the client's event loop, and the rest for the thread with the turn."""

    def __init__(self, client: Client, routes: Routes, members: Mapping[str, str]) -> None:
        self.members = members
        """The id of the worker at each address, in the order of the ranks."""
        self.futures: list[Future] = []
        self.readings: dict[str, Any] = {}
        """Each rank's last reading in the latest gang."""
        self._client, self._routes = client, routes
        self._name = f"gpuflow-lease-{uuid.uuid4().hex}"
        self._number = self._gangs = 0
        self.plans = PlanSender()
        self._term, self._idle = TERM_SECONDS, _IDLE_SECONDS
        self._began = self._idle_since = math.inf
        self._claims = [None]
        """Whoever pops the item may use or end the lease. Ctrl-C could leave a true lock held."""
        self._outcome: asyncio.Task[dict[str, Any]] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._ending: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        has_failed = self._outcome and self._outcome.done()
        return not (self._ending or has_failed) and monotonic() - self._began < self._term

    def claim(self) -> tuple[int, int] | None:
        """The number of a new gang, which must be followed by `run` or `end`."""
        try:
            self._claims.pop()
        except IndexError:
            return None
        self._gangs += 1
        return self._number, self._gangs

    async def begin(
        self, owner: str, ticket: Callable[..., Ticket], awaited: Sequence[dict[int, Future]]
    ) -> None:
        """Waits for its turn. `ticket` takes the numbers of the lease, the epoch and the rank."""
        client, members = self._client, self.members
        keys = [f"{self._name}-{rank}" for rank in range(len(members))]
        admitted = await client.scheduler.gpuflow_admit(
            name=self._name, owner=owner, client=client.id, members=members, keys=keys
        )
        _raise_for(admitted)
        self._number = admitted["lease"]
        for rank, (key, address) in enumerate(zip(keys, members, strict=True)):
            own = ticket(self._number, admitted["epoch"], rank)
            where = {"key": key, "workers": [address], "priority": _RANK_PRIORITY}
            self.futures.append(client.submit(run_rank, own, awaited[rank], **where))
        if any(awaited):  # the tasks would keep their data
            self._term = 0
        self._outcome = asyncio.create_task(self._watch())
        await self._routes.find(members)

    async def _watch(self) -> dict[str, Any]:
        watch = self._client.scheduler.gpuflow_watch
        try:
            if "wanted" not in (outcome := await watch(name=self._name, to_the_end=False)):
                return outcome
            self._term, self._idle = min(self._term, _WANTED_TERM_SECONDS), _WANTED_IDLE_SECONDS
            self._end_if_idle()
            return await watch(name=self._name, to_the_end=True)
        except (OSError, RuntimeError) as error:  # a closing client raises the second
            return {"unreachable": f"the Dask scheduler cannot be reached: {error}"}

    async def ask(self, handler: str, gang: tuple[int, int], requests: Sequence[Any]) -> list[Any]:
        pairs = zip(self.members, requests, strict=True)
        return await asyncio.gather(*(self._routes.ask(at, handler, gang, x) for at, x in pairs))

    async def run(self, gang: tuple[int, int], orders: Sequence[Order]) -> list[Any]:
        """Each rank's result, or the error of the first to fail."""
        assert self._outcome
        self._began, self.readings = min(self._began, monotonic()), {}
        settled = asyncio.get_running_loop().create_future()
        replies: dict[str, Reply] = {}

        def settle(_: object = None) -> None:
            if not settled.done():
                settled.set_result(None)

        async def order(address: str, own: Order) -> Reply:
            try:
                reply = await self._routes.ask(address, "gpuflow_job", gang, own)
            except Exception as error:
                reply = Reply(pickled_error=dumps(error))
            self.readings[address] = reply.reading
            if not (reply.pickled_error or reply.is_too_late):
                replies[address] = reply
            if address not in replies or len(replies) == len(orders):
                settle()
            return reply

        pending = [asyncio.create_task(order(*x)) for x in zip(self.members, orders, strict=True)]
        self._outcome.add_done_callback(settle)
        try:
            await settled
            if len(replies) < len(orders):
                await self._raise_any_cause(pending)
        finally:
            self._outcome.remove_done_callback(settle)
            for task in pending:
                task.cancel()
        self._idle_since = monotonic()
        self._claims.append(None)
        if not (self._timer and self.is_open and self._idle == _IDLE_SECONDS):
            self._end_if_idle()
        return [replies[address].result for address in self.members]

    async def _raise_any_cause(self, pending: Sequence[asyncio.Task[Reply]]) -> None:
        """The scheduler knows which rank failed first, or that a worker is lost."""
        assert self._outcome
        if not any(task.done() and task.result().is_too_late for task in pending):
            await asyncio.wait([self._outcome], timeout=NEWS_SECONDS)
        if self._outcome.done():
            _raise_for(outcome := self._outcome.result())
            if "erred" in outcome:
                await self.futures[outcome["erred"]]
            if "failed" in outcome:
                pending = [pending[outcome["failed"]]]
            await asyncio.wait(pending)  # ranks that have left may still be sending results
        replies = [task.result() for task in pending if task.done()]
        for pickled in filter(None, (reply.pickled_error for reply in replies)):
            raise pickle.loads(pickled)
        if any(reply.is_too_late for reply in replies):
            raise Lapsed("the workers waited too long for their work; raise gpuflow.timeout")

    def _end_if_idle(self) -> None:
        """Ends the lease if its time is up, or sets a timer. A running gang calls it at its end."""
        if self._timer:
            self._timer.cancel()
        self._timer = None
        left = min(self._idle_since + self._idle, self._began + self._term) - monotonic()
        if self._claims and 0 < left < math.inf:
            self._timer = asyncio.get_running_loop().call_later(left, self._end_if_idle)
        elif left <= 0 and not self._ending and self.claim():
            self._ending = asyncio.create_task(self._dismiss(is_idle=True))

    async def end(self, is_idle: bool) -> None:
        """Ends the lease. Unless it `is_idle`, its gang is aborted."""
        self._ending = self._ending or asyncio.create_task(self._dismiss(is_idle))
        await asyncio.shield(self._ending)

    async def _dismiss(self, is_idle: bool) -> None:
        with suppress(OSError, RuntimeError):
            await self._client.scheduler.gpuflow_dismiss(name=self._name, is_idle=is_idle)
        self.plans = PlanSender()
        while self.futures:  # the traceback of a failed gang may hold them
            self.futures.pop().release()


def _raise_for(outcome: dict[str, Any]) -> None:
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
