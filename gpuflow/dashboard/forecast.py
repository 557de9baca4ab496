"""From a rank's reading: is the job converging, how far has it come, and how long will it take."""

import math
from statistics import linear_regression
from typing import NamedTuple

from gpuflow_workers.contract.activity import Reading

_FEWEST_POINTS = 3
_NOTICEABLE = 0.02
"""A residual has stalled if the last third of its curve moves by fewer powers of ten than this."""


class Forecast(NamedTuple):
    progress: float | None = None
    seconds_left: float | None = None
    is_upper_bound: bool = False
    """Whether the time left is that until a limit on the steps, before which the loop may end."""


def trend(reading: Reading, is_algorithm: bool) -> tuple[str, float | None]:
    """A verdict on the curve, and the iterations to fall tenfold if it falls.

    A residual that falls is converging only if it will reach its target before the loop's limit.
    """
    word, tenfold = _slope(reading, is_algorithm)
    limit = reading.most_iterations if is_algorithm else not reading.is_nested and reading.steps
    if tenfold and limit and reading.target:
        iterations, residual = reading.curve[-1]
        if residual * 10 ** (min(iterations - limit, 0) / tenfold) > reading.target > 0:
            word = "stalled" if tenfold > limit else "too slow"
    return word, tenfold


def _slope(reading: Reading, is_algorithm: bool) -> tuple[str, float | None]:
    """A word for the last third of the curve, and the iterations to fall tenfold if it falls.

    Inside a user's outer loop the residual starts again at each step, so only the latest counts.
    """
    curve = [] if reading.is_past else reading.curve
    if curve and not math.isfinite(curve[-1][1]):
        return "not finite", None
    if curve and curve[-1][1] == 0:
        return "converging", None
    if reading.is_nested and reading.entered_at and curve and not is_algorithm:
        curve = [point for point in curve if point[0] > reading.entered_at]
        if len(curve) < 3 * _FEWEST_POINTS:
            return "repeating", None
    recent = [(x, math.log10(y)) for x, y in curve if 0 < y < math.inf]
    recent = recent[-max(_FEWEST_POINTS, len(recent) // 3) :]
    if len(recent) < _FEWEST_POINTS:
        return "", None
    slope = linear_regression(*zip(*recent, strict=True)).slope
    change = slope * (recent[-1][0] - recent[0][0])
    if abs(change) < _NOTICEABLE:
        return "stalled", None
    return ("rising", None) if change > 0 else ("converging", -1 / slope)


def forecast(reading: Reading, is_algorithm: bool) -> Forecast:
    """By whichever limit comes first. A residual counts only if it can end the outermost loop."""
    ends = [_by_count(reading.step, reading.steps, reading.step_seconds, reading.may_end_early)]
    can_end = is_algorithm or (reading.may_end_early and not reading.is_nested)
    if reading.curve and can_end and not reading.is_past:
        iterations, pace = reading.curve[-1][0], reading.iteration_seconds
        ends += [_by_count(iterations, reading.most_iterations, pace, True), _by_residual(reading)]
    progress = max((end.progress for end in ends if end.progress is not None), default=None)
    timed = [end for end in ends if end.seconds_left is not None]
    soonest = min(timed, key=lambda end: end.seconds_left or 0, default=Forecast())
    return soonest._replace(progress=progress)


def _by_count(done: int, most: int | None, pace: float | None, may_end_early: bool) -> Forecast:
    if not most or most < 0:
        return Forecast()
    return Forecast(min(done / most, 1), pace and max(most - done, 0) * pace, may_end_early)


def _by_residual(reading: Reading) -> Forecast:
    residuals = [y for _, y in reading.curve if 0 < y < math.inf]
    target, pace = reading.target, reading.iteration_seconds
    if not (residuals and target and 0 < target < residuals[0]):
        return Forecast()
    if min(residuals[:-_FEWEST_POINTS], default=target) < target:  # the loop waits for more
        return Forecast()
    first, least, latest, goal = map(
        math.log10, (residuals[0], min(residuals), residuals[-1], target)
    )
    _, tenfold = _slope(reading, True)
    left = max(latest - goal, 0) * tenfold * pace if tenfold and pace else None
    return Forecast(min((first - least) / (first - goal), 1) if first > goal else 1, left)
