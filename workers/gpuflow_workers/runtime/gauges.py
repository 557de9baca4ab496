"""Reads a loop's progress and residual from the scalars that the host copies anyway.

The functions here are given the running loops, from the outermost, and concern the last of them.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..contract.activity import DIVERGED, Activity
from ..contract.plan import Repeat
from .frame import Frame

_ENDLESS = 1 << 53
_DIVERGENT_GROWTH = 10


def enter_loop(loops: Sequence[Repeat], activity: Activity) -> None:
    if len(loops) == 1:
        if not activity.is_resuming:
            activity.begin_steps()
        elif "steps" in loops[0].gauges or "most_steps" in loops[0].gauges:
            activity.is_resuming = False  # only a loop that was written outermost has these
    if _is_watched(loops, activity):
        activity.begin_curve(_is_nested(loops, activity))


def read_gauges(
    loops: Sequence[Repeat], iterations: int, frame: Frame, cells: np.ndarray, activity: Activity
) -> None:
    """Updates the activity from the loop's gauges, after some more iterations."""
    is_nested, plots = _is_nested(loops, activity), iterations and _is_watched(loops, activity)
    if is_nested and not plots:
        return
    values = {name: frame.number(cells, var) for name, var in loops[-1].gauges.items()}
    if not is_nested:
        steps = values.get("steps", values.get("most_steps"))
        activity.reach(values["count"], _known(steps), "most_steps" in values)
    if plots:
        reading = activity.reading
        reading.target = values.get("target", values.get("stated_target"))
        reading.is_target_tested = "target" in values
        reading.most_iterations = _known(values.get("most_iterations"))
        activity.plot(iterations, values["residual"])


def leave_loop(loops: Sequence[Repeat], activity: Activity) -> None:
    """Records how a loop ended. A later loop that ends well does not hide a bad ending."""
    if not _is_nested(loops, activity) and activity.reading.shortfall != DIVERGED:
        activity.reading.shortfall = _shortfall(activity) or activity.reading.shortfall


def _shortfall(activity: Activity) -> str:
    """How the outermost loop that has just ended fell short, if it did."""
    reading = activity.reading
    is_spent = bool(reading.steps) and reading.step == reading.steps
    at_limit = "stopped at its step limit" * (is_spent and reading.may_end_early)
    if reading.is_past or not activity.latest:
        return at_limit
    first, (_, last), target = reading.curve[0][1], activity.latest, reading.target
    if target is not None and last <= target:
        return ""
    if not math.isfinite(last) or (not reading.is_nested and 0 < _DIVERGENT_GROWTH * first < last):
        return DIVERGED
    # `gf.watch` often gets the residual from before the step, which `until` has gone beyond.
    if target is not None and (reading.is_target_tested or is_spent):
        return "stopped short of its target"
    return at_limit


def _is_nested(loops: Sequence[Repeat], activity: Activity) -> bool:
    return len(loops) > 1 or activity.is_resuming


def _is_watched(loops: Sequence[Repeat], activity: Activity) -> bool:
    """Whether the innermost running loop is the outermost one that has a residual."""
    if activity.is_resuming and not (activity.reading.is_past or activity.reading.is_nested):
        return False
    for loop in loops:
        if "residual" in loop.gauges:
            return loop is loops[-1]
    return False


def _known(count: int | None) -> int | None:
    return count if count is not None and count < _ENDLESS else None
