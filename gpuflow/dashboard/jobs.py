"""One gang, from its arrival to its outcome."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuflow_workers.activity import Reading

from .forecast import Forecast, forecast, trend

ENDINGS = ("done", "failed", "cancelled", "lost")
_LATELY_SECONDS = 5
_KEPT_TIMELINES = 8
"""Of an ended job's workers."""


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
    title: Title
    owner: str
    members: tuple[str, ...]
    state: str = "waiting"
    """Then "running", and one of `ENDINGS`."""
    outcome: str = ""
    converged: bool | None = None
    runs: int = 1
    """How many like it this one stands for."""
    submitted: float = field(default_factory=time.time)
    started: float | None = None
    ended: float | None = None
    readings: dict[str, Reading] = field(default_factory=dict)
    _earlier: dict[str, deque[tuple[float, dict[str, float]]]] = field(default_factory=dict)
    """Each worker's clocks at the start of each of the last few seconds."""

    @property
    def lead(self) -> Reading:
        """Rank 0's."""
        return self.readings.get(self.members[0]) or Reading()

    @property
    def seconds(self) -> float:
        return (self.ended or time.time()) - self.started if self.started else 0.0

    def note(self, worker: str, reading: Reading) -> None:
        now, start = time.monotonic(), (0.0, dict.fromkeys(reading.seconds, 0.0))
        earlier = self._earlier.setdefault(worker, deque([start], _LATELY_SECONDS))
        if now - earlier[-1][0] >= 1:
            earlier.append((now, reading.seconds))
        self.readings[worker] = reading

    def end(self, state: str, outcome: str) -> None:
        self.state, self.outcome, self.ended = state, outcome or state, time.time()
        for address in self.members[_KEPT_TIMELINES:]:
            if address in self.readings:
                self.readings[address].timeline = []

    def as_dict(self) -> dict[str, Any]:
        lead, now = self.lead, self.ended or time.time()
        ahead = Forecast(1.0) if self.state == "done" else forecast(lead, self.title.kind != "loop")
        word, tenfold = ("", None) if self.ended else trend(lead)
        return {
            "id": self.id,
            **self.title._asdict(),
            "state": self.state,
            "outcome": self.outcome,
            "converged": self.converged,
            "runs": self.runs,
            "submitted": self.submitted,
            "seconds_waited": (self.started or now) - self.submitted,
            "seconds": self.seconds,
            "progress": ahead.progress,
            "seconds_left": None if self.ended else ahead.seconds_left,
            "is_upper_bound": ahead.is_upper_bound,
            "iterations": lead.curve[-1][0] if lead.curve else lead.iterations,
            "residuals": tuple(map(tuple, lead.curve)),
            "target": lead.target,
            "trend": word,
            "tenfold_iterations": tenfold,
            "workers": {
                address: self._share(address)
                for address in self.members
                if address in self.readings
            },
        }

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
