"""The gpuflow tab as HTML. The browser asks for it again twice a second.

The page lists 64 workers, and draws the streams of 4. It turns grey if the scheduler is silent.

- A job is green if it is done or converging. It is amber if it is unconverged, red if it diverged,
  failed or was lost, and grey if it was cancelled.
- The memory that is shown leaves out the CUDA context, NCCL's buffers, the kept memory of small
  plans, and the free blocks of the allocator's pool.
- The sampled iteration is that of an innermost loop of up to 128 steps. Each worker times its own,
  by its own clock. On a GPU, reading the clock adds a few microseconds to each step. Under NCCL,
  the wait for exchanges is estimated from these samples.
"""

import time
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from dask.utils import format_bytes
from jinja2 import Environment, FileSystemLoader

from gpuflow_workers.contract.activity import DOINGS

from . import charts, words
from .board import Board
from .words import Record

_MOST_WORKERS, _MOST_TIMELINES = 64, 4
_NOTABLE_SHARE = 0.2


class Page:
    def __init__(
        self,
        board: Board,
        names: Callable[[], dict[str, str]],
        dasks_templates: Path,
        navigation: dict[str, Any],
    ) -> None:
        """`names` gives those of the scheduler's workers, by address."""
        self._board, self._names, self._navigation = board, names, navigation
        loader = FileSystemLoader([Path(__file__).with_name("templates"), dasks_templates])
        self._jinja = Environment(loader=loader, autoescape=True, auto_reload=False)
        self._jinja.filters.update(
            bytes=format_bytes,
            duration=words.duration,
            count="{:,}".format,
            percent="{:.0%}".format,
            file_name=lambda line: PurePath(line).name,
            sentence=lambda text: text[:1].upper() + text[1:],
        )

    def render(self, chosen: str) -> str:
        history, names = self._board.history(), self._names()
        jobs, chosen = history["jobs"], self._board.present_id(chosen)
        job = {job["id"]: job for job in jobs}.get(chosen) if chosen else words.foremost(jobs)
        shares = job["workers"] if job else {}
        addresses = list(dict.fromkeys([*shares, *sorted(names)]))
        sampled = [(a, share["timeline"]) for a, share in shares.items() if share["timeline"]]
        return self._jinja.get_template("page.html").render(
            **self._navigation,
            **history,
            job=job,
            is_chosen=bool(chosen),
            names=names,
            metrics=self._board.workers,
            silent=self._board.silent(addresses),
            addresses=addresses[:_MOST_WORKERS],
            more_workers=len(addresses[_MOST_WORKERS:]),
            curve=job and charts.curve(job["residuals"], job["target"]),
            timeline=sampled and charts.timeline(dict(sampled[:_MOST_TIMELINES])),
            spent=(spent := _fractions(list(shares.values()))),
            foremost_doing=_foremost_doing(spent),
            straggler=_straggler(shares),
            fractions=lambda share: _fractions([share]),
            words=words,
            now=time.time(),
        )


def _fractions(shares: list[Record]) -> dict[str, float]:
    """Each activity's share of these workers' time in a job, or of its last seconds if it runs."""
    clocks = [share["recent_seconds" if share["doing"] else "seconds"] for share in shares]
    seconds = {doing: sum(clock[doing] for clock in clocks) for doing in DOINGS}
    total = sum(seconds.values())
    return {doing: part / total for doing, part in seconds.items() if part}


def _foremost_doing(spent: dict[str, float]) -> str:
    others = {doing: part for doing, part in spent.items() if doing != "compute"}
    is_notable = sum(others.values()) >= _NOTABLE_SHARE
    return max(others, key=others.__getitem__) if is_notable else "compute"


def _straggler(shares: dict[str, Record]) -> tuple[str, str] | None:
    """The worker that the others wait for, if they wait much longer than it; and what it does."""
    each = {address: _fractions([share]) for address, share in shares.items()}
    waits = {address: spent.get("peer", 0) for address, spent in each.items() if spent}
    if not waits or max(waits.values()) - min(waits.values()) < _NOTABLE_SHARE:
        return None
    address = min(waits, key=waits.__getitem__)
    busy = {doing: part for doing, part in each[address].items() if doing != "peer"}
    return address, max(busy, key=busy.__getitem__)
