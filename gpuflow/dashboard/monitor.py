"""The scheduler plugin that keeps the board, and shows it on the scheduler's web server."""

import pickle
from dataclasses import asdict
from time import time as wall_time
from typing import Any

from distributed import SchedulerPlugin
from distributed.metrics import time

from gpuflow_workers.contract.metrics import Metrics

from .board import Board


class Monitor(SchedulerPlugin):
    name = "gpuflow-monitor"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        # Only a scheduler needs these, and its libraries are slow to import.
        from .prometheus import Collector
        from .tab import add_tab

        self.board = board = Board(self._heartbeat_age)
        self._scheduler = scheduler
        place = add_tab(scheduler, board)
        scheduler.stream_handlers["gpuflow-pulse"] = self._pulse
        scheduler.handlers.update(
            gpuflow_history=board.history,
            gpuflow_live=board.live,
            gpuflow_news=self._news,
            gpuflow_silent=self._last_metrics,
            gpuflow_place=lambda: place,
        )
        self._collector = Collector(board)
        self._collector.register()

    async def close(self) -> None:
        self._collector.unregister()

    def _news(self, client: str, sent: float, items: bytes) -> None:
        """Pickled calls of the board's methods, with times by the client's clock."""
        from .tab import add_to_task_stream

        ahead = wall_time() - sent
        for method, details in pickle.loads(items) if client in self._scheduler.clients else ():
            if "at" in details:
                details["at"] += ahead
            if ended := getattr(self.board, method)(**details):
                add_to_task_stream(self._scheduler, ended)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self.board.abandon(f"{client}/")

    def _heartbeat_age(self, address: str) -> float:
        worker = self._scheduler.workers.get(address)
        return time() - worker.last_seen if worker else 0

    def _last_metrics(self, workers: list[str]) -> dict[str, dict[str, float]]:
        """The last metrics of those among these workers that are silent."""
        silent = self.board.silent(workers)
        return {worker: self.board.workers.get(worker) or asdict(Metrics()) for worker in silent}

    def _pulse(
        self, worker: str, metrics: dict[str, float], job: str = "", reading: Any = None
    ) -> None:
        if worker in self._scheduler.workers:
            self.board.workers[worker] = metrics
            self.board.note(job, worker, reading)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self.board.workers.pop(worker, None)
