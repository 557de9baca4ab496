"""This process as a gang of one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import Aborted, Error
from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.pieces import unflatten
from gpuflow_workers.runtime.store import Job, Rank
from gpuflow_workers.runtime.worker import Runtime
from gpuflow_workers.support.settings import setting
from gpuflow_workers.transports.gang import Gang
from gpuflow_workers.transports.solo import SoloTransport

from ..dashboard.board import Board
from .backend import T
from .data import Resident
from .gangs import GangBackend
from .port_threads import PortThreads


class LocalBackend(GangBackend):
    def __init__(self, device: str) -> None:
        super().__init__("local")
        self.device = device
        self._runtime = Runtime(device, setting("gpuflow.cpu.threads"))
        self._runtime.set_budget(self.budget)
        self._runtime.transfers.stripes = self.stripes
        self._transport = SoloTransport(self._runtime.device)
        self._board = Board()
        self._running: tuple[Gang, ...] = ()
        """The running gangs. There are several while a host call uses this engine."""
        self._driving: Rank[Runtime] | None = None

    def drive_here(self, driver: Callable[[], T]) -> T:
        def drive(rank: Rank[Runtime]) -> T:
            self._driving = rank
            try:
                return driver()
            finally:
                self._driving = None

        with self.sync_order.take():
            return driver() if self._driving else self.ask(drive)[0]

    def launch(self, jobs: Sequence[Job], port_threads: PortThreads | None = None) -> list[Any]:
        if self._driving and not (port_threads and port_threads.has_ports):
            return [self._runtime.perform_step(jobs[0], self._driving)]
        with self._runtime.device.lock, self._recorded(jobs[0]) as (name, title, follows):
            gang, board = Gang(name=name, title=title.shown), self._board
            outer, ending = self._running, "done"
            if not (outer or board.is_idle):  # Ctrl-C came between this method's steps
                board.abandon(self.prefix)
            board.submit(name, title, self.prefix, gang.members, follows=follows)
            board.start(name)
            try:
                self._running = (*outer, gang)
                return [self._perform(jobs[0], gang, port_threads)]
            except BaseException as error:
                is_stopped = isinstance(error, Aborted | KeyboardInterrupt)
                ending = "cancelled" if is_stopped else "failed"
                raise
            finally:
                self._running = outer
                self._note(gang)
                board.end(name, ending)

    def _perform(self, job: Job, gang: Gang, port_threads: PortThreads | None) -> Any:
        inbox = gang.inbox
        self.sync_order.on_cancel(partial(inbox.abort, Aborted("the sync point was cancelled")))
        try:
            if port_threads and port_threads.has_ports:
                stop = partial(inbox.abort, Error("a feed or a tap failed"))
                device = self._runtime.device
                port_threads.start(lambda requests: [inbox.serve(*requests[0])], stop, device)
            return self._runtime.perform(job, gang, self._transport)
        finally:
            inbox.publish(None)

    def can_read(self, array: Any) -> bool:
        return self._runtime.device.can_read(array)

    def take_in(self, given: Any) -> Resident | None:
        array = self.resident(given.shape, given.dtype)
        return array if self._runtime.take_in(array.key, given) else None

    def copy_on_device(self, array: np.ndarray | Resident) -> Any:
        device = self._runtime.device
        if not isinstance(array, Resident):
            return device.xp.array(array)
        var = Var(0, array.shape, array.dtype, array.layout)
        held = self._runtime.arrays[array.key]
        own = unflatten(getattr(held, "nearest", held), var, 0)
        if isinstance(own, device.xp.ndarray) and (
            own.flags.c_contiguous or own.flags.f_contiguous
        ):
            copy, stream = device.xp.empty_like(own), device.current_stream()
            device.copy(device.address(copy), device.address(own), own.nbytes, stream)
        else:
            copy = device.xp.array(own)
        device.current_stream().synchronize()  # the original may be freed at once
        return copy

    def release(self, key: str) -> None:
        self._runtime.release(key)

    def stats(self) -> dict[str, dict[str, float]]:
        return {"local": self._runtime.stats()}

    def history(self) -> dict[str, Any]:
        self._note(*self._running)
        return self._board.history()

    def live_jobs(self, ended: Sequence[str] = ()) -> list[dict[str, Any]]:
        self._note(*self._running)
        return self._board.live(ended=ended)

    def _tell_board(self, news: str, **details: Any) -> None:
        getattr(self._board, news)(**details)

    def _note(self, *gangs: Gang) -> None:
        for gang in gangs:
            self._board.note(gang.name, "local", gang.activity.snapshot())

    def close(self) -> None:
        self._runtime.release_all(self.prefix)
