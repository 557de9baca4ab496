"""A rank's side of checkpoints: all ranks stop between the same two iterations, and copy out.

Clocks differ, so the ranks count the turns of their loops, and at agreed counts they vote.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..contract.pieces import Piece
from ..contract.plan import Repeat
from ..devices.base import Device
from ..transports.base import Transport
from ..transports.gang import Gang
from ..transports.votes import ballots
from .frame import Frame

_SHARE_OF_TIME = 0.02
"""The most that goes to copying and sending. The interval stretches to keep to it."""
_VOTES_AN_INTERVAL = 8
_LEAST_VOTE_SECONDS = 0.05
"""A vote lets the device idle for a tenth of a millisecond."""
_FIRST_VOTE, _GROWTH, _MOST_TURNS = 4, 4, 256
"""Turns between votes. The most bounds the delay when turns become slower."""


class Schedule(NamedTuple):
    interval: float
    inputs: tuple[int, ...]
    """The positions of inputs that have no other copy, and go with the first checkpoint."""
    reading: dict[str, Any] | None
    """That of the checkpoint from which the run goes on, if it does."""


class Saved(NamedTuple):
    path: tuple[int, ...]
    """That of the innermost running loop."""
    pieces: dict[int, Piece]
    """By buffer. Only rank 0 sends what is replicated."""
    reading: dict[str, Any]
    """A snapshot of the rank's activity, so that the job's record can go on from here too."""


class Checkpoints:
    def __init__(
        self, schedule: Schedule, frame: Frame, device: Device, gang: Gang, transport: Transport
    ) -> None:
        self._interval, self._inputs, reading = schedule
        if reading:
            gang.activity.resume(reading)
        self._frame, self._device, self._gang, self._transport = frame, device, gang, transport
        self._turns = self._turns_left = _FIRST_VOTE
        self._voted_at = self._saved_at = time.monotonic()
        self._pause = 0.0

    def count_turn(self) -> bool:
        """Whether it is time to vote. The answer is the same on all ranks."""
        self._turns_left -= 1
        return self._turns_left <= 0

    def vote(self, loops: Sequence[Repeat], drain: Callable[[], None]) -> None:
        """Between two iterations of the last of the running loops, with the device idle."""
        now, collected = time.monotonic(), self._gang.inbox.outbox.collected_at
        cost = self._pause and self._pause + collected - self._saved_at
        wait = max(self._interval, cost / _SHARE_OF_TIME)
        is_due = now - self._saved_at >= wait and collected < math.inf
        turn = (now - self._voted_at) / self._turns
        spacing = max(self._interval / _VOTES_AN_INTERVAL, _LEAST_VOTE_SECONDS)
        turns = min(spacing / turn, _GROWTH * self._turns, _MOST_TURNS)
        table = ballots(self._device, self._gang, self._transport, [is_due, max(turns, 1)])
        drain()
        agreed, self._turns = table.min(axis=0).tolist()
        if agreed:
            with self._gang.activity.spending("copy"):
                self._save(loops)
        self._turns_left, self._voted_at = self._turns, time.monotonic()

    def _save(self, loops: Sequence[Repeat]) -> None:
        start, frame, plan = time.monotonic(), self._frame, self._frame.executable.plan
        live = [*loops[-1].state, *(var for loop in loops for var in loop.captured)]
        by_buffer = {
            buffer: var
            for var in [*live, *(plan.inputs[position] for position in self._inputs)]
            if (buffer := plan.buffer_of[var.id]) >= len(plan.inputs) or buffer in self._inputs
            if var.split or not self._gang.rank
        }
        variables = list(by_buffer.values())
        pieces = map(frame.piece, variables, frame.read(variables))
        reading = self._gang.activity.snapshot()
        saved = Saved(loops[-1].path, dict(zip(by_buffer, pieces, strict=True)), reading)
        self._inputs, self._saved_at = (), time.monotonic()
        self._pause = self._saved_at - start
        self._gang.inbox.outbox.put(saved)
        self._device.metrics.checkpoints += 1
        self._device.metrics.bytes_saved += sum(p.values.nbytes for p in saved.pieces.values())
