"""Decides when each equation runs, and so which equations share a kernel.

Every equation first goes as early as its operands allow. Row-wise work then sinks to a later
stage wherever that moves fewer bytes.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import islice
from math import inf, prod

from gpuflow_workers.contract.ir import Equation, Kind, Var

from ..ir.program import Program
from .collectives import delayed_gathers
from .pair_reductions import delayed_pairs
from .timing import Phase, Time

STAGE_CAPACITY = 64
"""The most equations in a stage.

This keeps a kernel's arguments within CUDA's 4 KiB, and its compilation short.
"""
_HEAD_WORK = 64
"""The most terms of a scalar that every thread computes for itself."""


def time_equations(program: Program) -> list[Time]:
    timetable = _Timetable(program, {})
    delays: dict[int, int] = {}
    for rule in (delayed_pairs, delayed_gathers):
        if more := rule(program, timetable.times):
            delays |= more
            timetable = _Timetable(program, delays)
    timetable.sink_all()
    return timetable.times


def fits_head(equation: Equation) -> bool:
    return not equation.result.shape and prod(equation.extents) <= _HEAD_WORK


class _Timetable:
    def __init__(self, program: Program, delays: dict[int, int]) -> None:
        self.times: list[Time] = []
        self._equations = program.equations
        self._outputs = {var.id for var in program.outputs}
        self._writer: dict[int, int] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._last_effect = 0
        self._load: Counter[int] = Counter()
        self._sweeps: dict[Hashable, Counter[int]] = defaultdict(Counter)
        self._reading: dict[int, Counter[object]] = defaultdict(Counter)
        """By variable, how many of its readers each kernel has."""
        self._open_from: dict[int, int] = {}
        """For each full stage, a later one from which to look for room."""
        self._updated = {e.args[0].id for e in program.equations if e.op.is_in_place}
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
            self._sweeps[equation.domain][stage] += change
        kernel = self._kernel(index)
        for var in equation.args:
            reading = self._reading[var.id]
            reading[kernel] += change
            if not reading[kernel]:
                del reading[kernel]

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
        if equation.op.has_effect:
            stage = self._last_effect = max(stage, self._last_effect)
        is_fused = equation.op.kind is Kind.FUSED
        if is_fused and equation.rows:
            stage, phase = stage + (not self._is_in_time(equation, stage, phase)), Phase.SWEEP
        elif is_fused and not fits_head(equation):
            phase = Phase.TAIL
        if equation.op.is_in_place:
            readers = self._readers[equation.args[0].id]
            stage = max([stage, *(self._after_reader(equation, index) for index in readers)])
        if not is_fused:
            return Time(stage, Phase.AFTER)
        first = stage
        while self._load[stage] >= STAGE_CAPACITY:
            stage = self._open_from.get(stage, stage + 1)
        if stage > first:
            self._open_from[first] = stage
        return Time(stage, phase)

    def _is_in_time(self, equation: Equation, stage: int, phase: Phase) -> bool:
        """Whether an equation can join the sweep of the stage that makes its last operands."""
        if phase != Phase.SWEEP:
            return phase == Phase.HEAD
        last = (var for var in equation.args if self._ready(var) == (stage, phase))
        return all(equation.can_follow(self._equations[self._writer[var.id]]) for var in last)

    def _after_reader(self, update: Equation, index: int) -> int:
        """The first stage in which an update can run in place, after an earlier reader."""
        (stage, phase), reader = self.times[index], self._equations[index]
        if phase == Phase.AFTER or update.op.kind is not Kind.FUSED:
            return stage + (phase == Phase.AFTER)
        return stage + (not reader.can_follow(update))

    def sink_all(self) -> None:
        stages = {domain: sorted(sweeps) for domain, sweeps in self._sweeps.items()}
        for index, equation in reversed(list(enumerate(self._equations))):
            if equation.rows and self._can_sink(index):
                self._sink(index, stages[equation.domain], self._sweeps[equation.domain])

    def _sink(self, index: int, stages: list[int], sweeps: Counter[int]) -> None:
        """Moves an equation to the later stage that saves the most traffic, if any does.

        It tries the next three stages that sweep the same rows, and the last one before its
        readers.
        """
        readers = self._readers[self._equations[index].result.id]
        deadline = min((self._deadline(index, reader) for reader in readers), default=inf)
        later = range(bisect_right(stages, self.times[index].stage), bisect_right(stages, deadline))
        targets = {
            stage
            for way, count in ((later, 3), (later[::-1], 1))
            for stage in islice(filter(sweeps.get, map(stages.__getitem__, way)), count)
        }
        groups = [self._with_feeders(index), [index]] if targets else []
        moves = [
            (self._gain(group, target), group, target)
            for group in groups
            for target in targets
            if self._load[target] + len(group) <= STAGE_CAPACITY
        ]
        gain, group, target = max(moves, key=lambda move: (move[0], -move[2]), default=(0, [], 0))
        if gain > 0:
            self._move(group, target)

    def _can_sink(self, index: int) -> bool:
        equation = self._equations[index]
        row_wise = self.times[index].phase == Phase.SWEEP and not equation.crosses_rows
        return row_wise and not any(var.id in self._updated for var in equation.args)

    def _deadline(self, writer: int, reader: int) -> int:
        stage, phase = self.times[reader]
        if phase != Phase.SWEEP:
            return stage
        return stage - (not self._equations[reader].can_follow(self._equations[writer]))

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
        """A variable's bytes moved: a load by each other kernel that reads it, and a store."""
        reading = self._reading[var.id]
        loads, stores = len(reading), 0
        if var.id in self._writer:
            loads -= self._kernel(self._writer[var.id]) in reading
            stores = bool(loads) or var.id in self._outputs
        return (loads + stores) * int(var.size) * var.dtype.itemsize

    def _kernel(self, index: int) -> object:
        equation, time = self._equations[index], self.times[index]
        if time.phase == Phase.SWEEP and equation.rows and not equation.is_tiled:
            return time.stage, equation.domain
        return index
