"""Sends plans to the ranks. A plan's steps, which are most of it, travel once for all its sizes."""

import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from distributed.protocol.pickle import dumps

from ..contract.plan import KEPT_PLANS, Plan
from ..runtime.store import Job
from ..support.lru import LRUCache

# These outlast senders and receivers, since a solver's plan takes milliseconds to pickle.
_pickled: LRUCache[bytes] = LRUCache(KEPT_PLANS)
_unpickled: LRUCache[Plan] = LRUCache(KEPT_PLANS)


class SentOnce(NamedTuple):
    """Stands for a plan, and carries those of its parts that the ranks have not had yet."""

    number: int
    key: str
    steps: bytes | None
    """A pickled plan with this key. Such plans differ only in their inputs, outputs and sizes."""
    ends: bytes | None


class PlanSender:
    def __init__(self) -> None:
        self._sent: dict[int | str, Plan] = {}

    def packed(self, jobs: Sequence[Job]) -> list[Job]:
        """Returns one gang's jobs with stand-ins for their plans. Every receiver must get one."""
        plans = {id(x): self._once(x) for x in jobs[0].args if type(x) is Plan}
        return [Job(job.function, tuple(plans.get(id(x), x) for x in job.args)) for job in jobs]

    def _once(self, plan: Plan) -> SentOnce:
        steps = ends = None
        if plan.key not in self._sent:
            steps = _pickled.get(plan.key, partial(dumps, plan))
        if id(plan) not in self._sent:
            ends = dumps((plan.inputs, plan.outputs, plan.sizes))
        self._sent[id(plan)] = self._sent[plan.key] = plan
        return SentOnce(id(plan), plan.key, steps, ends)


class PlanReceiver:
    def __init__(self) -> None:
        self._plans: dict[int | str, Plan] = {}

    def unpacked(self, arg: Any) -> Any:
        """Returns the plan that a job's argument stands for, or any other argument as it is."""
        if not isinstance(arg, SentOnce):
            return arg
        if arg.steps:
            self._plans[arg.key] = _unpickled.get(arg.key, partial(pickle.loads, arg.steps))
        if arg.ends:
            self._plans[arg.number] = self._plans[arg.key].with_ends(*pickle.loads(arg.ends))
        return self._plans[arg.number]
