"""Now and then, times one iteration of an innermost loop, with a clock read on its streams.

The reads are tiny kernels. They are in a graph of their own, so other iterations pay nothing.

NCCL needs all ranks to launch graphs of the same capture. So with NCCL, the ranks choose the
iterations to time by count and not by the clock.
"""

from collections.abc import Iterator
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from ..codegen.costs import label
from ..codegen.ctext.source import ENDED, Code, Routine
from ..contract.activity import Activity, Span
from ..contract.plan import HostCall, Placed, Repeat, Segment, Transfer
from ..devices.base import Device, Event
from ..transports.base import Transport

_FIRST_SECONDS, _EVERY_SECONDS = 0.15, 1
_FIRST_TURN = 32
_MOST_STEPS = 128
START, EARLY_END, LATE_START, END = range(4)
"""A step's stamps. Only a kernel that starts beside its halo has the middle two."""
STAMP_BYTES = 8 * 4 * _MOST_STEPS

_CLOCK = """
#ifdef __CUDA_ARCH__
FUNCTION int64 nanoseconds() {
  int64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#else
#include <time.h>
FUNCTION int64 nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}
#endif
"""
_BODY = f"  if (THREAD == 0) *stamp = {ENDED} ? 0 : nanoseconds();"
STAMP = Routine(Code((("int64 *", "stamp"),), (_CLOCK,), _BODY), (), 1)


class Stamps:
    """The clock readings of one iteration of a loop."""

    def __init__(self, steps: list[Placed | HostCall], device: Device, address: int) -> None:
        self.steps, self.address, self._device = steps, address, device
        self._numbers = {id(step): number for number, step in enumerate(steps)}

    def take(
        self, step: Placed | HostCall, which: int, stream: Any, limit: int = 0, position: int = 0
    ) -> None:
        address = self.address + 8 * (4 * self._numbers[id(step)] + which)
        self._device.launch(STAMP, [limit, position, address], stream)

    def spans(self, nanoseconds: np.ndarray) -> Iterator[Span]:
        stamps = nanoseconds[: 4 * len(self.steps)].reshape(-1, 4)
        seconds = (1e-9 * (stamps - stamps[:, START].min())).tolist()
        for step, (start, early_end, late_start, end) in zip(self.steps, seconds, strict=True):
            if isinstance(step, HostCall):
                yield 0, step.op.spends, step.op.name, start, end
                continue
            name = label(step.step)
            if step.beside is not None:
                yield step.stream, "compute", f"{name}, before the halo", start, early_end
                start = late_start
            doing = "peer" if isinstance(step.step, Transfer) else "compute"
            yield step.stream, doing, name, start, end


class Sampler:
    def __init__(
        self,
        device: Device,
        transport: Transport,
        activity: Activity,
        address: int,
        seconds: dict[int, float],
    ) -> None:
        self._seconds = seconds
        self._device, self._transport = device, transport
        self._activity, self._address = activity, address
        self._started, self._computed = perf_counter(), 0.0
        self._guessed, self._turns = 0.0, 0
        self._due = _FIRST_SECONDS
        self._coming: tuple[Stamps, Event] | None = None
        self._waiting_share = 0.0
        self.waited = 0.0
        """The time that kernels would have waited for exchanges, had all turns been as sampled."""

    @cached_property
    def _host(self) -> np.ndarray:
        return self._device.pinned(STAMP_BYTES // 8, np.int64)

    def turn(self, loop: Repeat, iterations: int) -> Stamps | None:
        """Called before each turn of an innermost loop. Returns stamps if it is to be timed."""
        computed = self._activity.spent("compute")
        self.waited += self._waiting_share * (computed - self._computed)
        self._computed = computed
        self._guessed += iterations * self._seconds[id(loop)]
        self.collect()
        self._turns += 1
        elapsed, is_due = perf_counter() - self._started, False
        if self._transport.is_in_step:  # no clock may decide, and the guess may be far too low
            elapsed = self._guessed
            is_due = self._turns >= _FIRST_TURN and self._turns.bit_count() == 1
        if elapsed < self._due and not is_due:
            return None
        self._due, self._coming, steps = elapsed + _EVERY_SECONDS, None, _steps(loop)
        return Stamps(steps, self._device, self._address) if len(steps) <= _MOST_STEPS else None

    def fetch(self, stamps: Stamps) -> None:
        device = self._device
        device.copy(self._host.ctypes.data, self._address, 32 * len(stamps.steps))
        self._coming = stamps, device.mark(device.stream)

    def collect(self) -> None:
        """Turns any stamps that have arrived into a timeline.

        They are zero if the loop had ended.
        """
        if self._coming and self._coming[1].done:
            (stamps, _), self._coming = self._coming, None
            if self._host[START]:
                spans = self._activity.reading.timeline = list(stamps.spans(self._host))
                self._waiting_share = waiting_share(spans)


def _steps(loop: Repeat) -> list[Placed | HostCall]:
    steps: list[Placed | HostCall] = []
    for item in loop.body:
        assert not isinstance(item, Repeat)
        steps += item.steps if isinstance(item, Segment) else [item]
    return steps


def waiting_share(spans: list[Span]) -> float:
    """The fraction of an iteration in which an exchange runs with nothing beside it."""
    whole = max(end for *_, end in spans)
    alone = _covered(spans) - _covered([span for span in spans if span[1] != "peer"])
    return alone / whole if whole else 0


def _covered(spans: list[Span]) -> float:
    total = reached = 0.0
    for start, end in sorted(span[3:] for span in spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
