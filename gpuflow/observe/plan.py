"""A plan's summary, which a notebook shows in place of its text."""

from collections.abc import Iterator, Sequence

from ..ir.outline import Entry, as_text
from .html import render


def plan_html(entries: Sequence[Entry]) -> str:
    heading = next((entry for entry in entries if entry.kind == "plan"), None)
    steps = [entry for entry in entries if entry is not heading]
    kinds = [entry.kind for entry in _walk(steps)]
    totals = {kind: kinds.count(kind) for kind in ("kernel", "exchange", "loop") if kind in kinds}
    return render("plan", heading=heading, steps=steps, totals=totals)


def _walk(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yields the entries and those in loops. Merged kernels count as one."""
    for entry in entries:
        yield entry
        yield from _walk(entry.children) if entry.kind == "loop" else ()


def display_plan(entries: Sequence[Entry]) -> None:
    """Publishes the plan as both text and HTML, for IPython's front end to choose from."""
    from IPython.display import publish_display_data

    publish_display_data({"text/plain": as_text(entries), "text/html": plan_html(entries)})
