"""The jobs, workers and recoveries of a scheduler, or of an engine in this process."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gpuflow_workers.contract.activity import Reading

from .jobs import SILENT_SECONDS, JobRecord, Title

KEPT_JOBS = 32
KEPT_RECOVERIES = 16
_BRIEF_SECONDS = 1
"""Shorter jobs of one title share a row. A Python loop makes thousands, which would fill it up."""


class Board:
    """One thread at a time changes it, and any may read it. Jobs go by their gangs' names.

    `at` is the time of an event that is reported late.
    """

    def __init__(self, heartbeat_age: Callable[[str], float] = lambda worker: 0) -> None:
        self._heartbeat_age = heartbeat_age
        """The seconds since Dask last heard from a worker."""
        self.workers: dict[str, dict[str, float]] = {}
        """Each worker's latest metrics."""
        self.endings: Counter[str] = Counter()
        self.solves: Counter[bool] = Counter()
        """The number of solves, by whether they converged."""
        self.recovered = 0
        self._live: dict[str, JobRecord] = {}
        self._recent: dict[str, JobRecord] = {}
        """The ended jobs, in the order in which they ended."""
        self._recoveries: deque[dict[str, Any]] = deque(maxlen=KEPT_RECOVERIES)

    @property
    def is_idle(self) -> bool:
        return not self._live

    def submit(
        self,
        gang: str,
        title: Sequence[str],
        owner: str,
        members: Sequence[str],
        resumes: str = "",
        follows: str = "",
        at: float = 0,
    ) -> None:
        """If it `resumes` a gang that was interrupted, or `follows` a set-up, they are one job."""
        record = JobRecord(gang, gang, Title(*title), owner, tuple(members), self._heartbeat_age)
        record.submitted = at or record.submitted
        if (before := resumes or follows) and (earlier := self._set_apart(before)):
            self.endings["done"] -= earlier.state == "done"  # the job has not ended after all
            record.resume(earlier, is_recovery=bool(resumes))
            self._keep({name: each for name, each in self._recent.items() if name != before})
        self._live[gang] = record

    def start(self, gang: str, at: float = 0) -> None:
        self._live[gang].start(at or time.time())

    def note(self, gang: str, worker: str, reading: dict[str, Any]) -> None:
        if record := self._live.get(gang):
            record.note(worker, Reading(**reading))

    def end(self, gang: str, state: str, outcome: str = "", at: float = 0) -> JobRecord:
        record = self._live[gang]
        record.end(state, outcome, at or time.time())
        self.endings[record.state] += 1
        recent = self._recent | {gang: record}
        if _is_brief(record):
            for other in self._recent.values():
                if other.title == record.title and _is_brief(other):
                    record.id, record.runs = other.id, 1 + other.runs
                    record.absorbed, other.absorbed = recent.pop(other.gang), None
                    break
        self._keep(recent)
        del self._live[gang]
        return record

    def abandon(self, prefix: str) -> None:
        """Ends the live jobs of the owners with this prefix."""
        for gang, record in list(self._live.items()):
            if record.owner.startswith(prefix):
                self.end(gang, "cancelled")

    def conclude(self, gang: str, outcome: str, converged: bool) -> None:
        """Takes a solver's verdict, which its client reads from the results of the job."""
        self.solves[converged] += 1
        record = self._recent.get(gang) if converged else self._set_apart(gang)
        if record and record.state == "done":
            if not converged:
                self.solves[True] -= bool(record.converged)  # a stricter test has overruled it
                self._restate(record, "diverged" if record.has_overflowed else "unconverged")
            record.outcome, record.converged = outcome, converged

    def fail(self, gang: str, outcome: str, raised_at: str | None) -> None:
        """Takes an error that the client has met. A job that was lost, say, stays so."""
        if (record := self._set_apart(gang)) and record.state in ("done", "failed"):
            record.outcome, record.raised_at = outcome, raised_at
            self._restate(record, "failed")

    def _restate(self, record: JobRecord, state: str) -> None:
        self.endings[record.state] -= 1
        self.endings[state] += 1
        record.state = state

    def _set_apart(self, gang: str) -> JobRecord | None:
        """An ended job, in a row of its own even if it has been counted with others like it."""
        if (own := self._recent.get(gang)) and not own.absorbed:
            return own
        for row in self._recent.values():
            if row.absorbed and gang in (row.gang, row.absorbed.gang):
                record, rest = (row, row.absorbed) if gang == row.gang else (row.absorbed, row)
                rest.runs, record.runs, row.absorbed = row.runs - 1, 1, None
                rest.id, record.id = rest.gang if rest.id == gang else rest.id, gang
                rows = sorted({*self._recent.values(), record, rest}, key=lambda x: x.ended or 0)
                self._keep({each.gang: each for each in rows})
                return record
        return self._recent.get(gang)

    def _keep(self, recent: dict[str, JobRecord]) -> None:
        if len(recent) > KEPT_JOBS:
            del recent[next(iter(recent))]
        self._recent = recent

    def note_recovery(self, lost: Sequence[str], workers: int, message: str) -> None:
        self.recovered += 1
        facts = {"time": time.time(), "lost": tuple(lost), "workers": workers, "message": message}
        self._recoveries.appendleft(facts)

    def silent(self, workers: Sequence[str]) -> dict[str, float]:
        """Of these workers, those whose heartbeat is overdue, each with its age."""
        ages = {worker: self._heartbeat_age(worker) for worker in workers}
        return {worker: age for worker, age in ages.items() if age > SILENT_SECONDS}

    def live(self, owner: str | None = None, ended: Collection[str] = ()) -> list[dict[str, Any]]:
        """The running jobs and then the waiting ones, from the oldest.

        Those of the `ended` gangs follow, from the latest.
        """
        records = sorted(self._live.copy().values(), key=lambda record: record.state == "waiting")
        records += [record for gang, record in reversed(self._recent.items()) if gang in ended]
        return [record.as_dict() for record in records if owner in (None, record.owner)]

    def history(self) -> dict[str, Any]:
        jobs = {job["id"]: job for job in self.live()}
        jobs |= {record.id: record.as_dict() for record in reversed(self._recent.values())}
        return {"jobs": list(jobs.values()), "recoveries": list(self._recoveries.copy())}

    def present_id(self, job: str) -> str:
        """A brief job takes the id of those that it is counted with, once it has ended."""
        return record.id if (record := self._recent.get(job)) else job


def _is_brief(record: JobRecord) -> bool:
    return record.state == "done" and not record.recoveries and record.seconds < _BRIEF_SECONDS
