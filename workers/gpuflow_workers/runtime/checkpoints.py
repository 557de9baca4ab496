"""A rank's side of checkpoints: all ranks stop between the same two iterations, and copy out.

Clocks differ, so the ranks count the turns of their loops, and at agreed counts they vote.

A replayed run counts as one turn. The vote goes over the ranks' transport, and decides whether a
checkpoint is due and when to vote next. The ranks back up the split arrays, and send the client the
scalars and the counts of fed items and of taps. They keep the previous checkpoint until the client
has heard from them all.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..contract.ir import Var
from ..contract.pieces import Piece
from ..contract.plan import Repeat
from ..transports.votes import ballots
from . import backups
from .backups import Part
from .frame import Frame
from .ports import Ports
from .store import Rank

SHARE_OF_TIME = 0.02
"""The most time that copying and sending may take. The interval stretches to keep to it."""
_VOTES_AN_INTERVAL = 8
_LEAST_VOTE_SECONDS = 0.05
"""A vote lets the device idle for a tenth of a millisecond."""
_FIRST_VOTE, _GROWTH, _MOST_TURNS = 4, 4, 256
"""Turns between votes. The cap bounds the delay when turns become slower."""


class Schedule(NamedTuple):
    interval: float
    key: str
    """The key of the backups, each of which is named by its checkpoint's number and its buffer."""
    keepers: tuple[int, ...]
    most_for_client: int
    """The bytes that the client can keep, if there is no other rank to do so."""
    replayed: dict[int, int]
    """By port, the bytes of a feed's item that the client keeps until the next checkpoint."""
    most_replayed: int
    reading: dict[str, Any] | None
    """The `Reading` of the checkpoint from which the run resumes, if it does."""


class Saved(NamedTuple):
    number: int
    path: tuple[int, ...]
    """The path of the innermost running loop."""
    pieces: dict[int, Piece] | None
    """By buffer, what the client is to keep, all from rank 0. None if there was no room."""
    passed: dict[int, int]
    """By port, the items and the taps of this run so far."""
    reading: dict[str, Any]
    """A snapshot of the rank's activity, so that the job's record can go on from here too."""


class Checkpoints:
    def __init__(
        self, schedule: Schedule, rank: Rank[Any], frame: Frame, ports: Ports | None
    ) -> None:
        self._schedule, self._rank, self._frame, self._ports = schedule, rank, frame, ports
        self._gang, self._outbox = rank.gang, rank.gang.inbox.outbox
        if schedule.reading:
            rank.gang.activity.resume(schedule.reading)
        self._kept: backups.Backups = {}
        if rank.gang.size > 1:
            rank.store.backups[schedule.key] = self._kept
        self._turns = self._turns_left = _FIRST_VOTE
        self._voted_at = self._saved_at = time.monotonic()
        self._pause = 0.0
        self._number = 0
        self._passed: dict[int, int] = {}

    def count_turn(self) -> bool:
        """Counts a turn, and says whether it is time to vote. All ranks get the same answer."""
        self._turns_left -= 1
        return self._turns_left <= 0 or self._is_forced

    @property
    def _is_forced(self) -> bool:
        """Whether the client keeps too many of the feeds' items."""
        if not (self._ports and self._schedule.replayed):
            return False
        now, before, sizes = self._ports.passed, self._passed, self._schedule.replayed
        kept = sum(nbytes * (now[port] - before.get(port, 0)) for port, nbytes in sizes.items())
        return kept >= self._schedule.most_replayed

    def vote(self, loops: Sequence[Repeat], drain: Callable[[], None]) -> None:
        """Votes on a checkpoint, and takes one if it is due.

        The device must be idle, between two iterations of the innermost loop.
        """
        (store, gang, transport), interval = self._rank, self._schedule.interval
        assert transport
        if is_forced := self._is_forced:
            self._await_client()
        now, collected = time.monotonic(), self._outbox.collected_at
        cost = self._pause and self._pause + collected - self._saved_at
        is_due = now - self._saved_at >= max(interval, cost / SHARE_OF_TIME)
        turn = (now - self._voted_at) / max(self._turns - self._turns_left, 1)
        spacing = max(interval / _VOTES_AN_INTERVAL, _LEAST_VOTE_SECONDS)
        turns = max(min(spacing / turn, _GROWTH * self._turns, _MOST_TURNS), 1)
        table = ballots(store.device, gang, transport, [collected < math.inf, is_due, turns])
        drain()
        is_collected, is_due, self._turns = table.min(axis=0).tolist()
        if is_collected:
            self._drop_all_but_the_latest()
        if is_collected and (is_due or is_forced):
            with gang.activity.spending("copy"):
                self._save(loops)
        self._turns_left, self._voted_at = self._turns, time.monotonic()

    def _await_client(self) -> None:
        deadline = time.monotonic() + self._gang.timeout
        while self._outbox.collected_at == math.inf:
            self._gang.inbox.raise_if_aborted()
            if time.monotonic() > deadline:
                raise self._gang.timed_out("its client")
            time.sleep(0.001)

    def _drop_all_but_the_latest(self) -> None:
        names: list[Any] = list(self._kept)
        for name in names:
            if name[0] < names[-1][0]:
                self._kept.pop(name, None)

    def _save(self, loops: Sequence[Repeat]) -> None:
        if self._ports:
            self._ports.flush()  # a tap from before the checkpoint will not be sent again
            self._passed = dict(self._ports.passed)
        start, plan, gang = time.monotonic(), self._frame.executable.plan, self._gang
        live = [*loops[-1].state, *(var for loop in loops for var in loop.captured)]
        by_buffer = {b: var for var in live if (b := plan.buffer_of[var.id]) >= len(plan.inputs)}
        self._number += 1
        pieces = self._stored(by_buffer)
        saved = Saved(self._number, loops[-1].path, pieces, self._passed, gang.activity.snapshot())
        self._saved_at = time.monotonic()
        self._pause = self._saved_at - start
        self._outbox.put(saved)

    def _stored(self, by_buffer: dict[int, Var]) -> dict[int, Piece] | None:
        """Backs up what is split over several ranks, and returns the rest, if there is room."""
        (store, gang, _), frame, schedule = self._rank, self._frame, self._schedule
        split = {b: var for b, var in by_buffer.items() if var.split and gang.size > 1}
        rest = {b: var for b, var in by_buffer.items() if b not in split and not gang.rank}
        nbytes = sum(frame.typed(var).nbytes(gang.rank) for var in by_buffer.values())
        if gang.size == 1:
            if nbytes > schedule.most_for_client:
                return None
        elif not backups.has_room(self._rank, nbytes, schedule.keepers):
            return None
        if split:
            pieces = self._read(split).items()
            parts: Any = {(self._number, b): Part.of(piece, split[b].axis) for b, piece in pieces}
            self._kept.update(backups.shared(self._rank, parts, schedule.keepers))
            gang.lasting.add(schedule.key)
        store.metrics.checkpoints += 1
        for_client = self._read(rest)
        store.metrics.bytes_saved += sum(piece.values.nbytes for piece in for_client.values())
        return for_client

    def _read(self, by_buffer: dict[int, Var]) -> dict[int, Piece]:
        variables = list(by_buffer.values())
        pieces = map(self._frame.piece, variables, self._frame.read(variables))
        return dict(zip(by_buffer, pieces, strict=True))
