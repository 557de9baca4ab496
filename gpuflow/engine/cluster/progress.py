"""How far a sync point has come: its program, or what a checkpoint has left of that."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuflow_workers.contract.errors import WorkerLost
from gpuflow_workers.contract.plan import Plan, loops_of
from gpuflow_workers.runtime.checkpoints import Saved, Schedule

from ...compiler.resume import Path, remainder, resumable
from ...ir.program import Program
from ...ir.subprograms import inlined
from ...lines import user_line
from ..data import Backup, Token
from ..port_threads import PortThreads
from ..ports import End, Feeding, open_ports


class Compiled(NamedTuple):
    plan: Plan
    resumable: Program | None
    """If the plan saves checkpoints, the program whose resumable form it runs."""


class _Start(NamedTuple):
    """A point from which the work can go on."""

    program: Program
    inputs: list[Any]
    passed: dict[End, int]
    """How many items each feed and tap had passed by this point."""
    reading: dict[str, Any] | None = None
    """The loop's counts and its curve of residuals up to this point."""
    saved_at: float | None = None


class Progress:
    def __init__(self, program: Program, inputs: Sequence[Any], may_replay: bool) -> None:
        self.ends = open_ports(inputs, may_replay)
        self._first = self.start = _Start(program, list(inputs), {})
        self._latest: Callable[[], _Start] | None = None
        self.port_threads: PortThreads | None = None
        """The threads that serve the latest attempt's feeds and taps."""
        self.saved_at: float | None = None
        self.was_refused = False
        """Whether there has been no room for a checkpoint."""

    def keeper(
        self, compiled: Compiled, schedule: Schedule, token: Token
    ) -> Callable[[list[Saved]], None]:
        """Takes the checkpoints of one attempt, on the client's event loop."""
        assert self.port_threads
        start, ends = self.start, self.port_threads.ends

        def keep(parts: list[Saved]) -> None:
            saved = parts[0]
            if self.start is not start:
                return
            passed = {end: end.first for end in self.ends.values()}
            passed |= {ends[port]: ends[port].first + n for port, n in saved.passed.items()}
            if saved.pieces is None:
                self.was_refused = True
            else:
                self.saved_at = saved_at = time.monotonic()
                self._latest = lambda: _Start(
                    *_rest(compiled, start.inputs, saved, token, schedule.keepers),
                    passed,
                    saved.reading,
                    saved_at,
                )
            for end, number in passed.items():
                if isinstance(end, Feeding):
                    end.forget(number)

        return keep

    def advance(self, is_lost: Callable[[Backup], Any]) -> list[Any]:
        """Moves to the latest checkpoint, or the beginning if that is lost. Returns its inputs."""
        if self.port_threads:
            self.port_threads.settle()
        latest, self._latest = self._latest, None
        self.start = latest() if latest else self.start._replace()
        if any(map(is_lost, self.backups)):
            self.start = self._first._replace()
        self.saved_at = self.start.saved_at
        for end in self.ends.values():
            end.first = self.start.passed.get(end, 0)
            if isinstance(end, Feeding) and not end.can_replay:
                raise WorkerLost(
                    f"the loop of {user_line()} has lost a worker, and has no checkpoint left from "
                    "which its feed could go on"
                )
        return self.start.inputs

    @property
    def backups(self) -> list[Backup]:
        return [given for given in self.start.inputs if isinstance(given, Backup)]


def _rest(
    compiled: Compiled, inputs: list[Any], saved: Saved, token: Token, keepers: tuple[int, ...]
) -> tuple[Program, list[Any]]:
    plan, program = compiled
    assert program and saved.pieces is not None
    loops, pieces = {loop.path: loop for loop in loops_of(plan.body)}, saved.pieces

    def value(path: Path, position: int) -> Any:
        var = (loops[path].captured if position < 0 else loops[path].state)[position]
        if (buffer := plan.buffer_of[var.id]) < len(plan.inputs):
            return inputs[buffer]
        if buffer in pieces:
            return pieces[buffer].values
        var = plan.sizes.var(var)
        assert var.layout
        facts = var.layout, False, keepers, var.size * var.dtype.itemsize, (saved.number, buffer)
        return Backup(token, var.shape, var.dtype, *facts, origin=user_line())

    return remainder(resumable(inlined(program)), inputs, saved.path, value)
