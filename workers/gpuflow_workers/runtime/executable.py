"""A plan made ready for one rank: its kernels compiled for the rank's sizes and formats."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ..codegen.costs import halo_bytes, label, most_rows, traffic
from ..codegen.ctext.merging import merge
from ..codegen.ctext.source import Buffer, Routine, Source
from ..codegen.emitter import EmitContext
from ..codegen.launches import Launches, launches
from ..codegen.user_kernels import emit_launch
from ..contract.ir import Pick, Var
from ..contract.plan import (
    DeviceStep,
    Kernel,
    Merged,
    Plan,
    Segment,
    Transfer,
    UserKernel,
    loops_of,
    segments_of,
    steps_of,
)
from ..contract.splits import Split
from ..devices.base import Device, Recording
from ..language.faults import FAULT_WORDS
from ..language.typed import TypedFunction
from ..support.lru import LRUCache
from .prepared import PreparedMatrix
from .timeline import STAMP, STAMP_BYTES

_ENDLESS = 1 << 62
KEPT_GRAPHS = 32
_GRAPHS_A_SEGMENT = 4
CELL = 16
"""The bytes of the largest scalar."""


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
        self.constants: dict[Buffer, np.ndarray] = {}
        """What some scratch buffers start as."""
        self.faults: Buffer | None = None
        """Where the `checked` kernels report a fault. It lies among the scalars."""
        self.checked: list[TypedFunction] = []
        self._rank = rank
        self.limit = self._add_scratch(8)
        self.enter, self.advance = _limit_kernels()
        context = EmitContext(
            device,
            rank,
            plan.buffer_of,
            lambda matrix, part: matrices[plan.buffer_of[matrix.id]].parts[part].descriptor,
            lambda matrix: matrices[plan.buffer_of[matrix.id]].halo.interior,
            self._add_scratch,
            self._table,
        )

        def part_bytes(matrix: Var, part: str) -> int:
            return sum(array.nbytes for array in context.format_of(matrix, part).arrays)

        self.rows, self.halo_bytes = most_rows(plan, rank), halo_bytes(plan, rank)
        self.labels = {id(step): label(step) for step in steps_of(plan.body)}
        self.traffic: dict[int, int] = {}
        """By the id of a segment, the bytes that it moves."""
        self.stamps = self._add_scratch(STAMP_BYTES) if any(loops_of(plan.body)) else None
        self._launches: dict[int, Launches] = {}
        for segment in segments_of(plan.body):
            steps = steps_of((segment,))
            self.traffic[id(segment)] = sum(traffic(step, rank, part_bytes) for step in steps)
            for placed in segment.steps:
                if not isinstance(placed.step, Transfer):
                    beside = None if placed.beside is None else segment.steps[placed.beside].step
                    assert isinstance(beside, Transfer | None)
                    self._launches[id(placed.step)] = self._emit(placed.step, beside, context)
        self.graphs: LRUCache[Recording] = LRUCache(
            KEPT_GRAPHS + _GRAPHS_A_SEGMENT * len(self.traffic)
        )
        self.count = len(plan.buffers) + len(self.scratch)
        self._note_inputs()
        self.sizes = {
            index: var.nbytes(rank) // var.dtype.itemsize
            for index, var in enumerate(plan.buffers)
            if index >= len(plan.inputs) and not var.is_scalar
        }
        """Of the arrays that a run allocates, by buffer."""
        self.nbytes = sum(var.nbytes(rank) for var in plan.buffers[len(plan.inputs) :])
        self.nbytes += sum(self.scratch)
        self._named: dict[int, Callable[[list[int]], Any]] = {}
        routines = [routine for early, late in self._launches.values() for routine in early + late]
        routines += [self.enter, self.advance, STAMP] if self.stamps else []
        device.load(routine.code for routine in routines if isinstance(routine, Routine))

    def _note_inputs(self) -> None:
        inputs = self.plan.inputs
        self._scalars = [at for at, var in enumerate(inputs) if var.is_scalar]
        self._dtypes = [inputs[at].dtype for at in self._scalars]
        places = [at * CELL + k for at in self._scalars for k in range(inputs[at].dtype.itemsize)]
        self._places = np.array(places, np.intp)
        self.scalar_bytes = len(places)
        ends = (*inputs, *self.plan.outputs)
        self.passing = [var.nbytes(self._rank) for var in ends if var.is_array and var.shape]
        """The bytes of each array that comes in or goes out."""

    def place_scalars(self, inputs: Sequence[Any], cells: np.ndarray) -> None:
        """Writes those among the inputs into the bytes of their cells, on the host."""
        values = map(np.asarray, map(inputs.__getitem__, self._scalars), self._dtypes)
        cells[self._places] = np.frombuffer(b"".join(map(np.ndarray.tobytes, values)), np.uint8)

    def _emit(
        self, step: Kernel | UserKernel | Merged, beside: Transfer | None, around: EmitContext
    ) -> Launches:
        if isinstance(step, Kernel):
            return launches(step, beside, around)
        if isinstance(step, UserKernel):
            return Launches([], [emit_launch(step.equation, around, self._faults_of)])
        each = [self._emit(member, None, around).late for member in step.members]
        stages = [routine for own in each for routine in own[:-1]]
        members = [routine for *_, routine in each if isinstance(routine, Routine)]
        rows = sum(member.split.sizes[self._rank] for member in step.members if member.split)
        return Launches([], [*stages, merge(members, rows, self._add_constant)])

    def _faults_of(self, typed: TypedFunction) -> Buffer:
        """Neighbouring cells, so that the copy of the scalars after each run brings them too."""
        self.checked.append(typed)
        if not self.faults:
            self.faults, *_ = [self._add_scratch(CELL) for _ in range(8 * FAULT_WORDS // CELL)]
        return self.faults

    def _add_constant(self, words: np.ndarray) -> Buffer:
        buffer = self._add_scratch(words.nbytes)
        self.constants[buffer] = words
        return buffer

    def _add_scratch(self, nbytes: int) -> Buffer:
        self.scratch.append(nbytes)
        return Buffer(len(self.plan.buffers) + len(self.scratch) - 1)

    def _table(self, split: Split, pick: Pick | None) -> Buffer:
        if (split, pick) not in self.tables:
            nbytes = (4 if pick else 8) * split.sizes[self._rank]
            self.tables[split, pick] = self._add_scratch(nbytes)
        return self.tables[split, pick]

    def launches(self, step: DeviceStep) -> Launches:
        return self._launches[id(step)]

    def named_by(self, segment: Segment, addresses: list[int]) -> Any:
        """Those of the buffers' addresses that a graph of the segment holds."""
        if id(segment) not in self._named:
            named = {self.limit.index}
            for step in steps_of((segment,)):
                named.update(self.plan.buffer_of[var.id] for var in step.reads + step.writes)
                early, late = self._launches.get(id(step), ([], []))
                for routine in early + late:
                    named.update(a.index for a in routine.arguments if isinstance(a, Buffer))
            self._named[id(segment)] = itemgetter(*named)
        return self._named[id(segment)](addresses)


def _limit_kernels() -> tuple[Routine, Routine]:
    """One sets a loop's limit from its first condition; one lowers it by a finished run."""
    enter, advance = Source(), Source()
    go = enter.pointer(np.dtype(bool), 0)
    enter.write(f"if (THREAD == 0) *limit = *{go} ? {_ENDLESS}LL : 0;")
    advance.write("if (THREAD == 0) *limit -= position;")
    return enter.finish(1), advance.finish(1)
