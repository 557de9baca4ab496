"""This process as a gang of one."""

from collections.abc import Sequence
from typing import Any

from gpuflow_workers.devices.local import cpu_threads
from gpuflow_workers.gang import Gang
from gpuflow_workers.runtime import Runtime
from gpuflow_workers.store import Job
from gpuflow_workers.transports.solo import SoloTransport

from .gangs import GangBackend


class LocalBackend(GangBackend):
    def __init__(self, device: str) -> None:
        super().__init__("local")
        self.device = device
        self._runtime = Runtime(device, cpu_threads())
        self._runtime.set_budget(self.budget)
        self._transport = SoloTransport(self._runtime.device)

    def launch(self, jobs: Sequence[Job]) -> list[Any]:
        return [self._runtime.perform(jobs[0], Gang(), self._transport)]

    def release(self, key: str) -> None:
        self._runtime.release(key)

    def stats(self) -> dict[str, dict[str, int]]:
        return {"local": self._runtime.stats()}

    def close(self) -> None:
        self._runtime.release_all(self.prefix)
