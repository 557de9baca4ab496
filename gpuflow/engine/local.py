"""This process as a gang of one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from gpuflow_workers.devices.local import cpu_threads
from gpuflow_workers.errors import Aborted
from gpuflow_workers.gang import Gang
from gpuflow_workers.runtime import Runtime
from gpuflow_workers.store import Job
from gpuflow_workers.transports.solo import SoloTransport

from .data import Resident
from .gangs import GangBackend
from .pumps import Pumps


class LocalBackend(GangBackend):
    def __init__(self, device: str) -> None:
        super().__init__("local")
        self.device = device
        self._runtime = Runtime(device, cpu_threads())
        self._runtime.set_budget(self.budget)
        self._runtime.transfers.stripes = self.stripes
        self._transport = SoloTransport(self._runtime.device)

    def launch(self, jobs: Sequence[Job], pumps: Pumps | None = None) -> list[Any]:
        gang = Gang()
        inbox = gang.inbox
        self.background.on_cancel(partial(inbox.abort, Aborted("the sync point was cancelled")))
        try:
            if pumps:
                stop = partial(inbox.abort, Aborted("a feed or a tap failed"))
                pumps.start(lambda requests: [inbox.serve(*requests[0])], stop)
            return [self._runtime.perform(jobs[0], gang, self._transport)]
        finally:
            inbox.publish(None)

    def take_in(self, given: Any) -> Resident | None:
        array = self.resident(given.shape, given.dtype)
        return array if self._runtime.take_in(array.key, given) else None

    def release(self, key: str) -> None:
        self._runtime.release(key)

    def stats(self) -> dict[str, dict[str, int]]:
        return {"local": self._runtime.stats()}

    def close(self) -> None:
        self._runtime.release_all(self.prefix)
