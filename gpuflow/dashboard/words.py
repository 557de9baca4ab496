"""A job's record in words, for the page and for progress bars."""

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
