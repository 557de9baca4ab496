"""`gf.progress`: a bar for the running job, in a terminal or a notebook."""

import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from gpuflow_workers.contract.errors import Error

from ..dashboard import words
from ..dashboard.jobs import SILENT_SECONDS
from ..engine.backend import Backend
from ..engine.engine import current_backend
from ..engine.titles import EndedJob, collecting_jobs

_REFRESH_SECONDS = 0.25
_BAR = "{desc} {percentage:3.0f}%|{bar}| {unit}"
_NO_BAR = "{desc} {unit}"
_UNFINISHED = 0.99
"""A notebook turns a full bar green when it closes, and keeps any other in red."""


@contextmanager
def progress(
    *, file: TextIO | None = None, leave: bool = False, disable: bool | None = False
) -> Iterator[None]:
    """Shows a bar for the current engine's running job, until the block ends.

    It has the iterations, the residual and the time left. The arguments are `tqdm`'s.

    >>> with gf.progress(disable=None):  # only on a terminal
    ...     int(gf.loop(lambda x: 2 * x, 1, steps=10))
    1024
    """
    with warnings.catch_warnings(action="ignore"):  # tqdm warns if a notebook has no widgets
        from tqdm.auto import tqdm

    backend = current_backend()
    options: dict[str, Any] = {"file": file, "leave": leave, "disable": disable}
    with (
        tqdm(**options, total=1, bar_format=_NO_BAR, unit="starting") as bar,
        collecting_jobs() as ended,
    ):
        follower = _Follower(backend, bar, ended)
        try:
            yield
        except BaseException as error:
            follower.stop(patience=0)
            follower.close("failed" if isinstance(error, Exception) else "cancelled")
            raise
        follower.stop(patience=SILENT_SECONDS)
        follower.close(follower.trouble())


class _Follower:
    """Updates a bar. One thread polls and another draws, so a silent scheduler cannot freeze it."""

    def __init__(self, backend: Backend, bar: Any, ended: deque[EndedJob]) -> None:
        self._backend, self._bar, self._ended = backend, bar, ended
        self._jobs: list[words.Record] = []
        self._heard_at = time.monotonic()
        self._finished, self._is_up_to_date = threading.Event(), False
        self._asking = threading.Thread(target=self._keep_asking, daemon=True)
        self._drawing = threading.Thread(target=self._keep_drawing, daemon=True)
        self._asking.start()
        self._drawing.start()

    def _keep_asking(self) -> None:
        with suppress(Error, OSError):  # the job's own error says why
            while not self._is_up_to_date:
                is_last = self._finished.wait(_REFRESH_SECONDS)
                self._jobs = self._backend.live_jobs([job.gang for job in self._ended.copy()])
                self._heard_at, self._is_up_to_date = time.monotonic(), is_last

    def _keep_drawing(self) -> None:
        while not self._finished.wait(_REFRESH_SECONDS):
            if (age := time.monotonic() - self._heard_at) > SILENT_SECONDS:
                self._bar.unit = f"no word from the scheduler for {words.duration(round(age))}"
            elif self._jobs:
                self._show(self._jobs[0])
            self._bar.refresh()

    def _show(self, job: words.Record) -> None:
        bar = self._bar
        bar.bar_format = _NO_BAR if job["progress"] is None else _BAR
        bar.desc, bar.n, bar.unit = words.title(job), job["progress"] or 0, _facts(job)

    def stop(self, patience: float) -> None:
        self._finished.set()
        self._drawing.join()
        self._asking.join(patience)

    def trouble(self) -> str:
        """What became of the block's last job of any note, unless it went well."""
        if not self._is_up_to_date:
            return "no word from the scheduler"
        if job := words.foremost([job for job in self._jobs if job["outcome"]]):
            self._show(job)
        return _facts(job) if job and job["state"] != "done" else ""

    def close(self, trouble: str) -> None:
        self._bar.n = min(self._bar.n, _UNFINISHED) if trouble else 1
        self._bar.unit = trouble or "done"


def _facts(job: words.Record) -> str:
    doing = next((share["doing"] for share in job["workers"].values()), "")
    facts = [
        job["outcome"] or words.silence(job, {}) or words.worry(job),
        f"{job['iterations']:,} iterations" if job["iterations"] else words.DOING_WORDS.get(doing),
        "waiting for its turn" * (job["state"] == "waiting"),
        f"residual {job['residuals'][-1][1]:.1e}" if job["residuals"] else "",
        words.time_left(job) or words.duration(job["seconds"] or job["seconds_waited"]),
    ]
    return ", ".join(filter(None, facts))
