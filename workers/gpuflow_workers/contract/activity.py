"""What one rank is doing in one gang. Its own thread writes, and any other may read."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

DOINGS = ("compute", "peer", "host", "feed", "tap", "copy", "compile", "prepare")
MOST_POINTS = 256
DIVERGED = "diverged"

Span = tuple[int, str, str, float, float]
"""A stream, one of `DOINGS`, a label, and a start and an end in seconds into an iteration."""


@dataclass
class Reading:
    """A rank's progress as plain data, which travels to the scheduler as a dict."""

    seconds: dict[str, float] = field(default_factory=dict)
    doing: str = ""
    bytes_moved: int = 0
    rows: int = 0
    entries: int = 0
    halo_bytes: int = 0
    timeline: list[Span] = field(default_factory=list)
    iterations: int = 0
    """The iterations of innermost loops."""

    step: int = 0
    """This and the next three fields describe the running outermost loop, or queue."""
    steps: int | None = None
    may_end_early: bool = False
    step_seconds: float | None = None

    curve: list[tuple[int, float]] = field(default_factory=list)
    """Iterations of the watched loop, each with its residual."""
    target: float | None = None
    is_target_tested: bool = False
    """Whether the loop itself compares that residual with that target, to know when to end."""
    most_iterations: int | None = None
    iteration_seconds: float | None = None
    is_nested: bool = False
    """Whether the watched loop is inside another."""
    entered_at: int = 0
    """The iteration at which the watched loop last began."""
    is_past: bool = False
    """Whether the curve is of an earlier outermost loop than the running one."""

    shortfall: str = ""
    """In words, how an outermost loop has ended badly, if one has."""


_OF_ONE_GANG = "seconds", "doing", "bytes_moved", "rows", "entries", "halo_bytes", "timeline"


class _Pace:
    """Times the steps from the first count that it sees, which leaves out the set-up."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None

    def seconds_each(self, count: int) -> float | None:
        now = perf_counter()
        since, before = self._first = self._first or (now, count)
        return (now - since) / (count - before) if count > before else None


class Activity:
    def __init__(self) -> None:
        self.reading = Reading()
        self.exchanges_waited: Callable[[], float] = float
        """Gives the seconds, counted as computing, in which kernels waited for other ranks."""
        self._clock = dict.fromkeys(DOINGS, 0.0), "prepare", perf_counter()
        """The totals, the present activity and its start.

        One tuple, so that readers see it whole.
        """
        self._steps, self._iterations = _Pace(), _Pace()
        self.latest: tuple[int, float] | None = None
        """The curve's last point, which thinning may have left out of it."""
        self._stride = 1
        self.is_resuming = False
        """After a checkpoint, the rest of the inner loops runs first, outside their outer loop."""

    def resume(self, snapshot: dict[str, Any]) -> None:
        """Goes on with the counts and the curve that an earlier gang had at its checkpoint."""
        vars(self.reading).update({k: x for k, x in snapshot.items() if k not in _OF_ONE_GANG})
        self.is_resuming, self.reading.curve = True, list(snapshot["curve"])
        if curve := self.reading.curve:
            self.latest, self._stride = curve[-1], curve[-1][0] // len(curve)

    def switch(self, doing: str) -> str:
        """Starts to time another activity, or none for "". Returns the previous activity."""
        (seconds, was, since), now = self._clock, perf_counter()
        self._clock = seconds | {was: seconds[was] + now - since} if was else seconds, doing, now
        return was

    @contextmanager
    def spending(self, doing: str) -> Iterator[None]:
        was = self.switch(doing)
        try:
            yield
        finally:
            self.switch(was)

    def include(self, step: "Activity") -> None:
        """Reassigns the time that a step of this job took to the step's own activities."""
        doing, of_step = self.switch("prepare"), step.seconds()
        seconds, _, since = self._clock
        seconds = {what: spent + of_step[what] for what, spent in seconds.items()}
        seconds[doing] = max(seconds[doing] - sum(of_step.values()), 0)
        self._clock = seconds, doing, since
        self.reading.iterations += step.reading.iterations
        self.reading.bytes_moved += step.reading.bytes_moved

    def spent(self, doing: str) -> float:
        seconds, now_doing, since = self._clock
        return seconds[doing] + (perf_counter() - since) * (now_doing == doing)

    def end(self) -> None:
        waited = self.exchanges_waited()
        self.exchanges_waited = lambda: waited  # let go of the run's memory
        self.switch("")

    def seconds(self) -> dict[str, float]:
        waited, (seconds, doing, since) = self.exchanges_waited(), self._clock
        if doing:
            seconds = seconds | {doing: seconds[doing] + perf_counter() - since}
        waited = min(waited, seconds["compute"])
        return seconds | {"compute": seconds["compute"] - waited, "peer": seconds["peer"] + waited}

    def begin_steps(self) -> None:
        self._steps, self.reading.is_past = _Pace(), True

    def begin_curve(self, is_nested: bool) -> None:
        """Notes that the watched loop begins. Inside one outermost loop, its curve goes on."""
        reading = self.reading
        if reading.is_past:
            self._iterations, self.latest, self._stride = _Pace(), None, 1
            reading.curve, reading.is_past = [], False
        reading.entered_at, reading.is_nested = self.latest[0] if self.latest else 0, is_nested

    def reach(self, step: int, steps: int | None, may_end_early: bool = False) -> None:
        reading = self.reading
        reading.step, reading.steps, reading.may_end_early = step, steps, may_end_early
        reading.step_seconds = self._steps.seconds_each(step)

    def plot(self, more_iterations: int, residual: float) -> None:
        """Adds to the curve, which keeps evenly spaced points and drops every other when full."""
        reading = self.reading
        iteration = more_iterations + (self.latest[0] if self.latest else 0)
        reading.iteration_seconds = self._iterations.seconds_each(iteration)
        self.latest, curve = (iteration, residual), reading.curve
        if not curve or iteration - curve[-1][0] >= self._stride:
            curve.append(self.latest)
        if len(curve) >= MOST_POINTS:
            reading.curve = curve[::2]
            self._stride = math.ceil(2 * iteration / MOST_POINTS)

    def snapshot(self) -> dict[str, Any]:
        curve, latest = list(self.reading.curve), self.latest
        if curve and latest and latest[0] > curve[-1][0]:
            curve.append(latest)
        changing = {"seconds": self.seconds(), "doing": self._clock[1], "curve": curve}
        return vars(self.reading) | changing
