"""A job's record in words, for the page and for progress bars."""

from collections.abc import Mapping
from typing import Any

from .jobs import Title

Record = dict[str, Any]
DOING_WORDS = {
    "compute": "computing",
    "peer": "waiting for other workers",
    "host": "in your host function",
    "feed": "waiting for the feed",
    "tap": "waiting for the tap",
    "copy": "copying in and out",
    "compile": "compiling",
    "prepare": "preparing",
}
_WORRYING_TRENDS = ("too slow", "stalled", "rising", "not finite")
_MOST_NAMED = 3
_UNITS = [
    ("µs", 1e-6, 999),
    ("ms", 1e-3, 999),
    ("s", 1, 120),
    ("min", 60, 120),
    ("h", 3600, 48),
    ("days", 86400, 365),
]


def title(job: Record) -> str:
    return Title(job["name"], job["kind"], job["line"]).shown


def foremost(jobs: list[Record]) -> Record | None:
    """The first job that has something to show. A brief sync point is passed over."""
    notable = (
        job
        for job in jobs
        if job["iterations"] or job["seconds"] > 0.5 or mood(job) in ("warn", "bad")
    )
    return next(notable, jobs[0] if jobs else None)


def mood(job: Record) -> str:
    """The class that gives a job its colour. Only "done" is green."""
    if job["state"] in ("diverged", "failed", "lost") or job["trend"] == "not finite":
        return "bad"
    return "warn" if job["state"] == "unconverged" or job["silent"] or worry(job) else job["state"]


def worry(job: Record) -> str:
    return job["trend"] if job["trend"] in _WORRYING_TRENDS else ""


def status(job: Record, names: Mapping[str, str]) -> str:
    running = ", ".join(filter(None, [worry(job), time_left(job)]))
    return job["outcome"] or silence(job, names) or running or job["state"]


def worker(address: str, names: Mapping[str, str]) -> str:
    return names.get(address, address).split("://")[-1]


def silence(job: Record, names: Mapping[str, str]) -> str:
    if not (silent := job["silent"]):
        return ""
    who = ", ".join(worker(address, names) for address in list(silent)[:_MOST_NAMED])
    more = f" and {len(silent) - _MOST_NAMED} more" * (len(silent) > _MOST_NAMED)
    seconds = duration(round(min(silent.values())))
    return f"no word from worker{'s' * (len(silent) > 1)} {who}{more} for {seconds}"


def duration(seconds: float) -> str:
    for unit, length, most in _UNITS:
        if (count := seconds / length) < most:
            return f"{count:.2g} {unit}" if count < 10 else f"{count:.0f} {unit}"
    return "over a year"


def time_left(job: Record) -> str:
    if (seconds := job["seconds_left"]) is None:
        return ""
    text = duration(max(1, round(seconds)))
    return f"{'at most ' * (job['is_upper_bound'] and text[0].isdigit())}{text} left"


def residual(job: Record) -> str:
    if not job["residuals"]:
        return ""
    target = f", target {job['target']:.1e}" if job["target"] else ""
    return f"residual {job['residuals'][-1][1]:.1e}{target}"
