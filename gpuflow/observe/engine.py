"""An engine's summary: its workers' memory and counters, and the way to its dashboard."""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..engine.backend import Backend
from ..engine.summary_timeout import Unavailable, beside_jobs
from .html import render

if TYPE_CHECKING:
    from ..engine.engine import Engine

_MEMORY = {"arrays": "array_bytes", "matrices": "matrix_bytes", "running plan": "working_bytes"}


def engine_html(engine: "Engine", backend: Backend | None) -> str:
    stats: dict[str, dict[str, float]] = {}
    transport = link = None
    if backend is None:
        note = "It is closed, and its values are gone."
    else:
        transport = getattr(backend, "transport", None)
        note = "NumPy and SciPy interpret the graph, and keep no counters." * (not transport)
        try:
            stats, link = beside_jobs(lambda: (engine.stats(), engine.dashboard_link))
        except Unavailable as why:
            note = f"No counters: {why}."
    memory = {
        worker: {use: counters[name] for use, name in _MEMORY.items()}
        for worker, counters in stats.items()
    }
    return render(
        "engine",
        engine=engine,
        transport=transport,
        link=link if link and urlsplit(link).scheme in ("", "http", "https") else None,
        stats=stats,
        memory=memory,
        uses=list(_MEMORY),
        note=note,
    )
