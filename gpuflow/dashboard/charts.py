"""The geometry of the page's charts, in per cent of their boxes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuflow_workers.contract.activity import Span

_MOST_TICKS = 8


class Curve(NamedTuple):
    points: list[tuple[float, float]]
    """From the top left."""
    target: float | None
    across: list[tuple[float, int]]
    """Each tick's place and its iteration."""
    down: list[tuple[float, int]]
    """Each tick's place and its power of ten."""


class Bar(NamedTuple):
    left: float
    width: float
    doing: str
    label: str
    seconds: float


def curve(residuals: Sequence[tuple[int, float]], target: float | None) -> Curve | None:
    """On a log scale, which has no place for zero, NaN or infinity."""
    logs = [(x, math.log10(y)) for x, y in residuals if 0 < y < math.inf]
    if not logs:
        return None
    goal = [math.log10(target)] if target and 0 < target < math.inf else []
    heights = [*(y for _, y in logs), *goal]
    top, bottom = math.floor(max(heights)) + 1, math.ceil(min(heights) - 1e-9) - 1
    iterations = ticks(residuals[-1][0], whole=True)

    def down(power: float) -> float:
        return round(100 * (top - power) / (top - bottom), 2)

    def across(iteration: float) -> float:
        return round(100 * iteration / iterations[-1], 2)

    return Curve(
        [(across(x), down(y)) for x, y in logs],
        down(*goal) if goal else None,
        [(across(x), int(x)) for x in iterations],
        [(down(y), y) for y in range(top, bottom - 1, -math.ceil((top - bottom) / _MOST_TICKS))],
    )


def ticks(most: float, whole: bool = False) -> list[float]:
    """Round numbers from 0 to the first that reaches `most`."""
    least = max(most / _MOST_TICKS, 1 if whole else 1e-9)
    power = 10 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return [step * count for count in range(max(1, math.ceil(most / step)) + 1)]


def timeline(workers: dict[str, Sequence[Span]]) -> dict[str, Any]:
    """Each worker's bars by stream, on one scale."""
    scale = ticks(max(span[-1] for spans in workers.values() for span in spans))
    percent = 100 / scale[-1]
    lanes: dict[str, dict[int, list[Bar]]] = {worker: {} for worker in workers}
    for worker, spans in workers.items():
        for stream, doing, label, start, end in sorted(spans):
            bar = Bar(start * percent, (end - start) * percent, doing, label, end - start)
            lanes[worker].setdefault(stream, []).append(bar)
    return {"lanes": lanes, "ticks": [(seconds * percent, seconds) for seconds in scale]}
