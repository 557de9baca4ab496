"""One job, from its arrival to its outcome."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuflow_workers.contract.activity import DIVERGED, Reading

from .forecast import Forecast, forecast, trend

_RAN_TO_THE_END = ("done", "unconverged", "diverged")
ENDINGS = (*_RAN_TO_THE_END, "failed", "cancelled", "lost")
SILENT_SECONDS = 3
"""A rank reports four times a second, and Dask's heartbeat comes twice."""
_LATELY_SECONDS = 5
_KEPT_TIMELINES = 8
"""An ended job keeps the timelines of only this many workers."""


class Title(NamedTuple):
    name: str
    """The user's, or empty."""
    kind: str
    """One of a few words of gpuflow's own, so it can be in a task's name."""
    line: str

    @property
    def shown(self) -> str:
        return f"{self.name}: {self.kind}" if self.name else self.kind


@dataclass(eq=False)
class JobRecord:
    id: str
    """The name of its first gang."""
    gang: str
    """The name of its latest gang."""
    title: Title
    owner: str
    members: tuple[str, ...]
    heartbeat_age: Callable[[str], float]
    state: str = "waiting"
    """Then "running", and one of `ENDINGS`."""
    outcome: str = ""
    converged: bool | None = None
    raised_at: str | None = None
    recoveries: int = 0
    runs: int = 1
    """How many brief jobs of this title the record stands for."""
    absorbed: "JobRecord | None" = None
    """The record of the earlier runs, kept in case this one goes badly and needs its own row."""
    submitted: float = field(default_factory=time.time)
    started: float | None = None
    ended: float | None = None
    readings: dict[str, Reading] = field(default_factory=dict)
    _heard: dict[str, float] = field(default_factory=dict)
    """When each of the readings came."""
    _interrupted: Reading | None = None
    """The last reading of the gang that this one resumes."""
    _earlier: dict[str, deque[tuple[float, dict[str, float]]]] = field(default_factory=dict)
    """Each worker's clocks at the start of each of the last few seconds."""

    @property
    def lead(self) -> Reading:
        """Rank 0's reading. After a recovery, the earlier one stands in until the loop resumes."""
        reading = self.readings.get(self.members[0]) or Reading()
        return reading if reading.iterations else self._interrupted or reading

    @property
    def has_overflowed(self) -> bool:
        return any(not math.isfinite(residual) for _, residual in self.lead.curve[-1:])

    @property
    def seconds(self) -> float:
        return (self.ended or time.time()) - self.started if self.started else 0.0

    def resume(self, earlier: "JobRecord", is_recovery: bool) -> None:
        self.id, self.submitted, self.started = earlier.id, earlier.submitted, earlier.started
        self.recoveries = earlier.recoveries + is_recovery
        self._interrupted = earlier.lead if is_recovery else None

    def start(self, at: float) -> None:
        self.state, self.started = "running", self.started or at

    def note(self, worker: str, reading: Reading) -> None:
        now, start = time.monotonic(), (0.0, dict.fromkeys(reading.seconds, 0.0))
        earlier = self._earlier.setdefault(worker, deque([start], _LATELY_SECONDS))
        if now - earlier[-1][0] >= 1:
            earlier.append((now, reading.seconds))
        self._heard[worker], self.readings[worker] = now, reading

    def end(self, state: str, outcome: str, at: float) -> None:
        if state == "done" and self.title.kind == "loop" and self.lead.shortfall:
            outcome, self.converged = self.lead.shortfall, False
            state = "diverged" if outcome == DIVERGED else "unconverged"
        self.state, self.outcome, self.ended = state, outcome or state, at
        for address in self.members[_KEPT_TIMELINES:]:
            if address in self.readings:
                self.readings[address].timeline = []

    def as_dict(self) -> dict[str, Any]:
        lead, now = self.lead, self.ended or time.time()
        is_algorithm = self.title.kind != "loop"
        ahead = Forecast(1.0) if self.state in _RAN_TO_THE_END else forecast(lead, is_algorithm)
        curve = [] if lead.is_past and not is_algorithm and not self.ended else lead.curve
        silent = self._silent()
        is_iterating = not silent and self._is_at_work(self.members[0])
        word, tenfold = trend(lead, is_algorithm) if is_iterating else ("", None)
        return {
            "id": self.id,
            **self.title._asdict(),
            "state": self.state,
            "outcome": self.outcome,
            "converged": self.converged,
            "raised_at": self.raised_at,
            "runs": self.runs,
            "recoveries": self.recoveries,
            "silent": silent,
            "submitted": self.submitted,
            "seconds_waited": (self.started or now) - self.submitted,
            "seconds": self.seconds,
            "progress": ahead.progress,
            "seconds_left": ahead.seconds_left if is_iterating else None,
            "is_upper_bound": ahead.is_upper_bound,
            "iterations": curve[-1][0] if curve else lead.iterations,
            "residuals": tuple(map(tuple, curve)),
            "target": lead.target,
            "trend": word,
            "tenfold_iterations": tenfold,
            "workers": {
                address: self._share(address)
                for address in self.members
                if address in self.readings
            },
        }

    def _is_at_work(self, worker: str) -> bool:
        return not self.ended and worker in self.readings and bool(self.readings[worker].doing)

    def _silent(self) -> dict[str, float]:
        """The seconds since each worker that is overdue was heard from.

        One that has yet to start its rank, or has finished it, sends only Dask's heartbeat.
        """
        now = time.monotonic()
        ages = {
            worker: now - self._heard[worker]
            if self._is_at_work(worker)
            else self.heartbeat_age(worker)
            for worker in (() if self.ended else self.members)
        }
        return {worker: age for worker, age in ages.items() if age > SILENT_SECONDS}

    def _share(self, worker: str) -> dict[str, Any]:
        reading, (_, before) = self.readings[worker], self._earlier[worker][0]
        computing = reading.seconds["compute"]
        return {
            "doing": "" if self.ended else reading.doing,
            "seconds": dict(reading.seconds),
            "recent_seconds": {key: max(0, x - before[key]) for key, x in reading.seconds.items()},
            "rows": reading.rows,
            "entries": reading.entries,
            "halo_bytes": reading.halo_bytes,
            "bytes_moved": reading.bytes_moved,
            "bandwidth": reading.bytes_moved / computing if computing else 0.0,
            "timeline": tuple(map(tuple, reading.timeline)),
        }
