"""Decides when each equation runs, and so which equations share a kernel.

Every equation first goes as early as its operands allow. Row-wise work then sinks to a later
stage wherever that moves fewer bytes.
"""

from collections import Counter, defaultdict
from math import prod

from gpuflow_workers.contract.ir import Equation, Gather, Halo, Move, Put, Shadow, Shuffle, Var
from gpuflow_workers.contract.ops.calls import Call, Launch
from gpuflow_workers.contract.splits import Split

from ..ir.program import Loop, Program, has_effect
from .collectives import delayed_gathers
from .pair_reductions import delayed_pairs
from .timing import Phase, Time

TRANSFERS = (Move, Shuffle, Shadow, Halo, Gather)
STAGE_CAPACITY = 64
"""Keeps a kernel's arguments within CUDA's 4 KiB, and its compilation short."""
_HEAD_WORK = 64
"""The most terms of a scalar that every thread computes for itself."""


def time_equations(program: Program) -> list[Time]:
    timetable = _Timetable(program, {})
    delays: dict[int, int] = {}
    for rule in (delayed_pairs, delayed_gathers):
        if more := rule(program, timetable.times):
            delays |= more
            timetable = _Timetable(program, delays)
    for index in reversed(range(len(program.equations))):
        timetable.sink(index)
    return timetable.times


def fits_head(equation: Equation) -> bool:
    return not equation.result.shape and prod(equation.extents) <= _HEAD_WORK


def _reads_own_row(equation: Equation) -> bool:
    return not equation.gathers and not equation.is_tiled


class _Timetable:
    def __init__(self, program: Program, delays: dict[int, int]) -> None:
        self.times: list[Time] = []
        self._equations = program.equations
        self._outputs = {var.id for var in program.outputs}
        self._writer: dict[int, int] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._last_effect = 0
        self._load: Counter[int] = Counter()
        self._sweeps: dict[Split, Counter[int]] = defaultdict(Counter)
        self._updated = {e.args[0].id for e in program.equations if isinstance(e.op, Put)}
        for index, equation in enumerate(program.equations):
            earliest = self._earliest(equation)
            self.times.append(earliest._replace(stage=max(earliest.stage, delays.get(index, 0))))
            self._count(index, 1)
            self._writer.update({var.id: index for var in equation.results})
            for var in equation.args:
                self._readers[var.id].append(index)

    def _count(self, index: int, change: int) -> None:
        equation, (stage, phase) = self._equations[index], self.times[index]
        self._load[stage] += change * (phase != Phase.AFTER)
        if phase == Phase.SWEEP and equation.rows and not equation.is_tiled:
            self._sweeps[equation.rows.split][stage] += change

    def _ready(self, var: Var) -> Time:
        if var.id not in self._writer:
            return Time(0, Phase.HEAD)
        index = self._writer[var.id]
        stage, phase = self.times[index]
        if phase == Phase.AFTER:
            return Time(stage + 1, Phase.HEAD)
        return Time(stage, Phase.TAIL if self._equations[index].crosses_rows else phase)

    def _earliest(self, equation: Equation) -> Time:
        stage, phase = max(map(self._ready, equation.args), default=Time(0, Phase.HEAD))
        if has_effect(equation.op):
            stage = self._last_effect = max(stage, self._last_effect)
        if isinstance(equation.op, (*TRANSFERS, Launch, Call, Loop)):
            return Time(stage, Phase.AFTER)
        if equation.rows:
            in_time = phase == Phase.HEAD or (phase == Phase.SWEEP and _reads_own_row(equation))
            stage, phase = stage + (not in_time), Phase.SWEEP
        elif not fits_head(equation):
            phase = Phase.TAIL
        if isinstance(equation.op, Put):
            stage = max([stage, *map(self._after_reader, self._readers[equation.args[0].id])])
        while self._load[stage] >= STAGE_CAPACITY:
            stage += 1
        return Time(stage, phase)

    def _after_reader(self, index: int) -> int:
        """A `Put` waits for earlier readers of its array, so that it can be done in place."""
        stage, phase = self.times[index]
        return stage + (phase == Phase.AFTER or not _reads_own_row(self._equations[index]))

    def sink(self, index: int) -> None:
        equation = self._equations[index]
        if not self._can_sink(index):
            return
        assert equation.rows
        stage = self.times[index].stage
        later = sorted(s for s in +self._sweeps[equation.rows.split] if s > stage)
        readers = self._readers[equation.result.id]
        later = [s for s in later if all(s <= self._deadline(reader) for reader in readers)]
        groups = [self._with_feeders(index), [index]] if later else []
        moves = [
            (self._gain(group, target), group, target)
            for group in groups
            for target in {*later[:3], later[-1]}
            if self._load[target] + len(group) <= STAGE_CAPACITY
        ]
        gain, group, target = max(moves, key=lambda move: (move[0], -move[2]), default=(0, [], 0))
        if gain > 0:
            self._move(group, target)

    def _can_sink(self, index: int) -> bool:
        equation = self._equations[index]
        row_wise = self.times[index].phase == Phase.SWEEP and not equation.crosses_rows
        return row_wise and not any(var.id in self._updated for var in equation.args)

    def _deadline(self, reader: int) -> int:
        stage, phase = self.times[reader]
        return stage - (phase == Phase.SWEEP and not _reads_own_row(self._equations[reader]))

    def _with_feeders(self, index: int) -> list[int]:
        """The equation, and those of its kernel that exist only to feed it."""
        group = [index]
        for member in group:
            for var in self._equations[member].args:
                feeder = self._writer.get(var.id)
                if (
                    feeder is not None
                    and feeder not in group
                    and self.times[feeder] == self.times[index]
                    and self._can_sink(feeder)
                    and all(reader in group for reader in self._readers[var.id])
                ):
                    group.append(feeder)
        return group

    def _move(self, group: list[int], stage: int) -> None:
        for index in group:
            self._count(index, -1)
            self.times[index] = Time(stage, Phase.SWEEP)
            self._count(index, 1)

    def _gain(self, group: list[int], target: int) -> int:
        equations = [self._equations[index] for index in group]
        touched = {var for e in equations for var in (*e.args, e.result) if var.split}
        origin, before = self.times[group[0]].stage, sum(map(self._traffic, touched))
        self._move(group, target)
        after = sum(map(self._traffic, touched))
        self._move(group, origin)
        return before - after

    def _traffic(self, var: Var) -> int:
        """Its bytes moved: a load for each other kernel that reads it, and a store."""
        kernels = {self._kernel(reader) for reader in self._readers[var.id]}
        stores = 0
        if var.id in self._writer:
            kernels.discard(self._kernel(self._writer[var.id]))
            stores = bool(kernels) or var.id in self._outputs
        return (len(kernels) + stores) * var.size * var.dtype.itemsize

    def _kernel(self, index: int) -> object:
        equation, time = self._equations[index], self.times[index]
        if time.phase == Phase.SWEEP and equation.rows and not equation.is_tiled:
            return time.stage, equation.rows.split
        return index
