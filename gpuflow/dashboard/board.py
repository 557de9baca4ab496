"""The jobs, workers and recoveries of a scheduler, or of an engine in this process."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from gpuflow_workers.activity import Reading

from .jobs import JobRecord, Title

KEPT_JOBS = 32
KEPT_RECOVERIES = 16
_BRIEF_SECONDS = 1
"""A plain Python loop makes thousands of such jobs, which would push out all the others."""


class Board:
    """One thread at a time changes it, and any may read it."""

    def __init__(self) -> None:
        self.workers: dict[str, dict[str, float]] = {}
        """The latest metrics of each."""
        self.endings: Counter[str] = Counter()
        self.solves: Counter[bool] = Counter()
        """By whether they converged."""
        self.recovered = 0
        self._live: dict[str, JobRecord] = {}
        self._recent: dict[str, JobRecord] = {}
        """In order of ending."""
        self._recoveries: deque[dict[str, Any]] = deque(maxlen=KEPT_RECOVERIES)

    def submit(self, job: str, title: Title, owner: str, members: Sequence[str]) -> None:
        self._live[job] = JobRecord(job, title, owner, tuple(members))

    def start(self, job: str) -> None:
        self._live[job].state, self._live[job].started = "running", time.time()

    def note(self, job: str, worker: str, reading: dict[str, Any]) -> None:
        if record := self._live.get(job):
            record.note(worker, Reading(**reading))

    def end(self, job: str, state: str, outcome: str = "") -> None:
        record = self._live[job]
        record.end(state, outcome)
        self.endings[state] += 1
        recent = self._recent | {job: record}
        if _is_brief(record):
            for other in self._recent.values():
                if other.title == record.title and _is_brief(other):
                    record.runs += recent.pop(other.id).runs
        if len(recent) > KEPT_JOBS:
            del recent[next(iter(recent))]
        self._recent = recent
        del self._live[job]

    def conclude(self, job: str, outcome: str, converged: bool | None) -> None:
        """What only the client knows of a job that has ended. With None, a check has failed."""
        if converged is not None:
            self.solves[converged] += 1
        if record := self._recent.get(job):
            record.outcome, record.converged = outcome, converged
            record.state = "failed" if converged is None else record.state

    def note_recovery(self, lost: Sequence[str], workers: int, message: str) -> None:
        self.recovered += 1
        facts = {"time": time.time(), "lost": tuple(lost), "workers": workers, "message": message}
        self._recoveries.appendleft(facts)

    def live(self, owner: str | None = None) -> list[dict[str, Any]]:
        """The running jobs and then the waiting ones, from the oldest."""
        records = sorted(self._live.copy().values(), key=lambda record: record.state == "waiting")
        return [record.as_dict() for record in records if owner in (None, record.owner)]

    def history(self) -> dict[str, Any]:
        jobs = {job["id"]: job for job in self.live()}
        jobs |= {job: record.as_dict() for job, record in reversed(self._recent.items())}
        return {"jobs": list(jobs.values()), "recoveries": list(self._recoveries.copy())}


def _is_brief(record: JobRecord) -> bool:
    went_well = record.state == "done" and record.converged is not False
    return went_well and record.seconds < _BRIEF_SECONDS
