"""How far a sync point has come: its program, or what a checkpoint has left of that."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.pieces import Piece
from gpuflow_workers.contract.plan import Plan, loops_of
from gpuflow_workers.runtime.checkpoints import Saved, Schedule
from gpuflow_workers.support.host_memory import memory_limit

from ...compiler.resume import Path, remainder
from ...ir.program import Program
from ...lines import warn
from ..data import Resident
from ..lineage import has_source
from ..pieces import joined
from ..port_threads import PortThreads

_COPIES = 4
"""Two checkpoints while one replaces the other, and what a recovery joins and sends."""


class Compiled(NamedTuple):
    plan: Plan
    resumable: Program | None


class Progress:
    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        remember: Callable[[Resident, np.ndarray], None],
    ) -> None:
        self.program, self.inputs = program, list(inputs)
        self.saved_at: float | None = None
        self.port_threads: PortThreads | None = None
        """Those of the latest attempt."""
        self._remember = remember
        self._latest: tuple[Compiled, list[Saved]] | None = None
        self._reading: dict[str, Any] | None = None
        """The counts and the curve up to where the program now starts."""

    def schedule(self, compiled: Compiled, interval: float) -> Schedule | None:
        """None if the run is to take no checkpoints."""
        if not compiled.resumable:
            return None
        plan = compiled.plan
        unsourced = tuple(
            position
            for position, given in enumerate(self.inputs)
            if isinstance(given, Resident) and not has_source(given)
        )
        live = (var for loop in loops_of(plan.body) for var in (*loop.state, *loop.captured))
        own = {b for var in live if (b := plan.buffer_of[var.id]) >= len(plan.inputs)}
        kept = (plan.sizes.var(plan.buffers[buffer]) for buffer in (*own, *unsourced))
        nbytes = sum(var.size * var.dtype.itemsize for var in kept)
        if nbytes < 2**20 or _COPIES * nbytes < memory_limit():
            return Schedule(interval, unsourced, self._reading)
        warn(f"gpuflow takes no checkpoints of this loop: the client cannot keep {nbytes:,} bytes")
        return None

    def keeper(self, compiled: Compiled) -> Callable[[list[Saved]], None]:
        """Takes the checkpoints of one attempt, on the client's event loop."""
        inputs = self.inputs

        def keep(parts: list[Saved]) -> None:
            if self.inputs is inputs:
                for buffer, pieces in _by_buffer(parts).items():
                    if buffer < len(inputs):
                        var = compiled.plan.inputs[buffer]
                        self._remember(inputs[buffer], joined(pieces, var))
                self._latest, self.saved_at = (compiled, parts), time.monotonic()

        return keep

    def advance(self) -> list[Any]:
        """To the latest checkpoint. Returns the inputs from there on."""
        latest, self._latest = self._latest, None
        if latest:
            (plan, program), parts = latest
            assert program
            loops, pieces = {loop.path: loop for loop in loops_of(plan.body)}, _by_buffer(parts)

            def saved(path: Path, position: int) -> Any:
                var = (loops[path].captured if position < 0 else loops[path].state)[position]
                buffer = plan.buffer_of[var.id]
                return (
                    self.inputs[buffer]
                    if buffer < len(plan.inputs)
                    else joined(pieces[buffer], plan.sizes.var(var))
                )

            self.program, self.inputs = remainder(program, self.inputs, parts[0].path, saved)
            self._reading = parts[0].reading
        return self.inputs


def _by_buffer(parts: list[Saved]) -> dict[int, list[Piece]]:
    pieces = defaultdict(list)
    for part in parts:
        for buffer, piece in part.pieces.items():
            pieces[buffer].append(piece)
    return dict(pieces)
