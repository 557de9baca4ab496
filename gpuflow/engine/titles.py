"""What a job is called where it is watched, and which blocks of a program it belongs to."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.runtime.store import Job
from gpuflow_workers.support.urls import redact

from ..dashboard.board import KEPT_JOBS
from ..dashboard.jobs import Title
from ..lines import user_line

_LONGEST_NAME = 200
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
BACKUP = "backup"
"""The kind of a gang that is no job of the user's, and is not shown."""
SET_UP = "set-up"
_KINDS = {
    "store": "load",
    "take": "load",
    "generate": "load",
    "copy_from_device": "load",
    "describe": "prepare",
    "summarise": "summary",
    "back_up": BACKUP,
    "back_up_on_client": BACKUP,
}


class EndedJob(NamedTuple):
    gang: str
    fail: Callable[[BaseException], None]


@dataclass
class _SetUp:
    gang: str = ""
    """The set-up's latest gang. The next gang takes its place on the board."""
    is_over: bool = False


_set_up: ContextVar[_SetUp | None] = ContextVar("set-up", default=None)
_name: ContextVar[str] = ContextVar("name", default="")
_algorithm: ContextVar[str] = ContextVar("algorithm", default="")
_line: ContextVar[str] = ContextVar("line", default="")
_collectors: ContextVar[tuple[deque[EndedJob], ...]] = ContextVar("collectors", default=())


def job(name: str) -> AbstractContextManager[None]:
    """Names the work whose sync points are inside, for the dashboard and progress bars.

    Only the first 200 characters are kept, and no URL's secrets. If the block raises, its last job
    is shown as failed, with the innermost line of your code in the traceback. The command line
    names its jobs after their input.

    A job also has a kind: a solver's name, `loop`, `sync` for a sync point with no loop, or work
    on a matrix, such as `load` and `prepare`. Multigrid's whole set-up is one job of the kind
    `set-up`, which in `gf.solve` goes on as the solver's job.

    Dask's task stream shows only the kinds, as `gpuflow-cg` and so on, because Dask never forgets
    a task's name. There, `gpuflow-lease` is the time for which a client held the worker.

    >>> with gf.job("plate"):
    ...     int(gf.arange(4).sum())
    6
    """
    if not isinstance(name, str):
        raise InputError(f"a job's name must be a string, not {name!r}")
    return _named(printable(name)[:_LONGEST_NAME])


@contextmanager
def _named(name: str) -> Iterator[None]:
    with _setting(_name, name), blaming_last_job():
        yield


@contextmanager
def blaming_last_job() -> Iterator[None]:
    """An error that leaves the block becomes the outcome of the last job that ran inside it."""
    with collecting_jobs() as jobs:
        try:
            yield
        except Exception as error:
            if jobs:
                jobs[-1].fail(error)
            raise


@contextmanager
def collecting_jobs() -> Iterator[deque[EndedJob]]:
    """Gives the latest jobs of the block, as they end."""
    jobs: deque[EndedJob] = deque(maxlen=KEPT_JOBS)
    with _setting(_collectors, (*_collectors.get(), jobs)):
        yield jobs


def note_end(job: EndedJob) -> None:
    for jobs in _collectors.get():
        jobs.append(job)


def algorithm(name: str) -> AbstractContextManager[None]:
    """Marks the loops that run inside as those of gpuflow's algorithm of this name."""
    return _setting(_algorithm, name)


def setting_up() -> AbstractContextManager[None]:
    """Shows the gangs inside as one job, up to and including an algorithm's first loop."""
    return _setting(_set_up, _open_set_up() or _SetUp())


def _open_set_up() -> _SetUp | None:
    set_up = _set_up.get()
    return None if not set_up or set_up.is_over else set_up


def follow_set_up(gang: str, title: Title) -> str:
    """Makes a gang the latest of the open set-up, and returns the one before it, or ""."""
    if not (set_up := _open_set_up()) or title.kind == BACKUP:
        return ""
    earlier, set_up.gang, set_up.is_over = set_up.gang, gang, title.kind != SET_UP
    return earlier


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def as_titled_here(work: Callable[[], Any]) -> Callable[[], Any]:
    """Wraps `work` so that its jobs get this thread's name and line in another thread."""
    context = copy_context()
    context.run(_line.set, user_line())
    return partial(context.run, work)


def title_of(work: Job) -> Title:
    kind = work.function.__name__
    if kind == "run":
        kind = (_algorithm.get() or "loop") if work.args[0].has_loops else "sync"
    if _open_set_up() and kind != _algorithm.get() and _KINDS.get(kind) != BACKUP:
        kind = SET_UP
    return _title(_name.get(), kind, _line.get() or user_line())


@lru_cache
def _title(name: str, kind: str, line: str) -> Title:
    return Title(name, _KINDS.get(kind, kind.replace("_", "-")), printable(line))


def only_fetches_results(title: Title) -> bool:
    """Whether the job only fetches what an algorithm's loops have found."""
    return title.kind == "sync" and bool(_algorithm.get())


def printable(text: str) -> str:
    """The text without a URL's secrets, control characters or bytes that are not Unicode."""
    return _UNPRINTABLE.sub("?", redact(text))
