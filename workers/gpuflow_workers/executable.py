"""A plan made ready for one rank: its kernels compiled for the rank's sizes and formats."""

from collections.abc import Mapping

import numpy as np

from .codegen.emitter import Surroundings
from .codegen.launches import Launches, launches
from .codegen.source import Buffer, Routine, Source
from .devices.base import Device, Recording
from .ir import Pick
from .lru import Recent
from .plan import Kernel, Plan, Segment, Transfer, segments_of, steps_of
from .prepared import PreparedMatrix
from .splits import Split

_ENDLESS = 1 << 62
KEPT_GRAPHS = 32


class Executable:
    """It holds addresses but no memory, so it is cheap to keep."""

    def __init__(
        self, plan: Plan, device: Device, rank: int, matrices: Mapping[int, PreparedMatrix]
    ) -> None:
        self.plan = plan
        self.scratch: list[int] = []
        """The bytes of each buffer that follows the plan's own."""
        self.tables: dict[tuple[Split, Pick | None], Buffer] = {}
        """The scratch buffers that hold a route's table, or its ids."""
        self._rank = rank
        self.graphs: Recent[Recording] = Recent(KEPT_GRAPHS)
        self.limit = self._add_scratch(8)
        self.enter, self.advance = _limit_kernels()
        surroundings = Surroundings(
            device,
            rank,
            plan.buffer_of,
            lambda matrix, part: matrices[plan.buffer_of[matrix.id]].parts[part].descriptor,
            lambda matrix: matrices[plan.buffer_of[matrix.id]].halo.interior,
            self._add_scratch,
            self._table,
        )
        self._launches: dict[int, Launches] = {}
        for segment in segments_of(plan.body):
            for placed in segment.steps:
                if isinstance(placed.step, Kernel):
                    beside = None if placed.beside is None else segment.steps[placed.beside].step
                    assert isinstance(beside, Transfer | None)
                    self._launches[id(placed.step)] = launches(placed.step, beside, surroundings)
        self._named: dict[int, list[int]] = {}
        routines = [routine for early, late in self._launches.values() for routine in early + late]
        device.load(r.code for r in [*routines, self.enter, self.advance] if isinstance(r, Routine))

    def _add_scratch(self, nbytes: int) -> Buffer:
        self.scratch.append(nbytes)
        return Buffer(len(self.plan.buffers) + len(self.scratch) - 1)

    def _table(self, split: Split, pick: Pick | None) -> Buffer:
        if (split, pick) not in self.tables:
            nbytes = (4 if pick else 8) * split.sizes[self._rank]
            self.tables[split, pick] = self._add_scratch(nbytes)
        return self.tables[split, pick]

    def launches(self, kernel: Kernel) -> Launches:
        return self._launches[id(kernel)]

    def buffers_named(self, segment: Segment) -> list[int]:
        """The buffers whose addresses a graph of the segment holds."""
        if id(segment) not in self._named:
            named = {self.limit.index}
            for step in steps_of((segment,)):
                named.update(self.plan.buffer_of[var.id] for var in step.reads + step.writes)
                early, late = self._launches.get(id(step), ([], []))
                for routine in early + late:
                    named.update(a.index for a in routine.arguments if isinstance(a, Buffer))
            self._named[id(segment)] = sorted(named)
        return self._named[id(segment)]


def _limit_kernels() -> tuple[Routine, Routine]:
    """One sets a loop's limit from its first condition; one lowers it by a finished run."""
    enter, advance = Source(), Source()
    go = enter.pointer(np.dtype(bool), 0)
    enter.write(f"if (THREAD == 0) *limit = *{go} ? {_ENDLESS}LL : 0;")
    advance.write("if (THREAD == 0) *limit -= position;")
    return enter.finish(1), advance.finish(1)
