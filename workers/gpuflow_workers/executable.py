"""A plan made ready for one rank: its kernels compiled for the rank's sizes and formats."""

from collections.abc import Mapping

import numpy as np

from .cache import PreparedMatrix
from .codegen.emitter import Surroundings, emit
from .codegen.source import Buffer, Routine, Source
from .devices.base import Device, Recording
from .lru import Recent
from .plan import Kernel, Plan, Segment, steps_of

_ENDLESS = 1 << 62
_KEPT_GRAPHS = 32


class Executable:
    """It holds addresses but no memory, so it is cheap to keep."""

    def __init__(
        self, plan: Plan, device: Device, rank: int, matrices: Mapping[int, PreparedMatrix]
    ) -> None:
        self.plan = plan
        self.scratch: list[int] = []
        """The bytes of each buffer that follows the plan's own."""
        self.graphs: Recent[Recording] = Recent(_KEPT_GRAPHS)
        self.limit = self._add_scratch(8)
        self.enter, self.advance = _limit_kernels()
        surroundings = Surroundings(
            device,
            rank,
            plan.buffer_of,
            lambda matrix, part: matrices[plan.buffer_of[matrix.id]].parts[part],
            self._add_scratch,
        )
        kernels = [step for step in steps_of(plan.body) if isinstance(step, Kernel)]
        self._routines = {id(kernel): emit(kernel, surroundings) for kernel in kernels}
        self._named: dict[int, list[int]] = {}
        routines = [routine for group in self._routines.values() for routine in group]
        device.load(routine.code for routine in [*routines, self.enter, self.advance])

    def _add_scratch(self, nbytes: int) -> Buffer:
        self.scratch.append(nbytes)
        return Buffer(len(self.plan.buffers) + len(self.scratch) - 1)

    def routines(self, kernel: Kernel) -> list[Routine]:
        return self._routines[id(kernel)]

    def buffers_named(self, segment: Segment) -> list[int]:
        """The buffers whose addresses a graph of the segment holds."""
        if id(segment) not in self._named:
            named = {self.limit.index}
            for step in steps_of((segment,)):
                named.update(self.plan.buffer_of[var.id] for var in step.reads + step.writes)
                for routine in self._routines.get(id(step), ()):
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
