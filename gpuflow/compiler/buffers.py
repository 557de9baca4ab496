"""Puts variables in buffers, so that updates are in place and dead memory is used again.

A part of a loop's state is overwritten in place if its old value is dead by then. Otherwise it
has two buffers, which trade places after each iteration. Inputs are never overwritten.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush

from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.plan import DeviceStep

from ..ir.program import Program
from .fuse import FusedLoop, Step
from .lifetimes import Lifetime, Moment, lifetimes


@dataclass
class Buffers:
    types: list[Var] = field(default_factory=list)
    of: dict[int, int] = field(default_factory=dict)
    swaps: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The two buffers of each part of state that is not updated in place, by its input's id."""

    def add(self, like: Var) -> int:
        self.types.append(like)
        return len(self.types) - 1


@dataclass(eq=False)
class _Group:
    """Variables that share a buffer, one after another."""

    lives: list[Lifetime]
    state: int | None = None
    """The position in the loop's state whose old or new value it holds."""

    def __post_init__(self) -> None:
        self.like, self.start, self.end = self.lives[0].var, self.lives[0].start, self.lives[0].end
        self.type = self.like.shape, self.like.dtype, self.like.layout

    def fits(self, other: "_Group") -> bool:
        are_apart = self.end < other.start or other.end < self.start
        return (
            self.type == other.type
            and (self.state is None or other.state in (None, self.state))
            and (are_apart or not any(x.overlaps(y) for x in self.lives for y in other.lives))
        )

    def absorb(self, other: "_Group") -> None:
        self.lives += other.lives
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        self.state = other.state if self.state is None else self.state


def assign_buffers(program: Program, steps: Sequence[Step]) -> Buffers:
    buffers = Buffers()
    buffers.of.update({var.id: buffers.add(var) for var in program.inputs})
    _assign(buffers, program, steps, carried=0)
    return buffers


def _assign(buffers: Buffers, program: Program, steps: Sequence[Step], carried: int) -> None:
    """Assigns buffers to a program's variables. Its inputs must have theirs already."""
    group_of = _coalesce(program, steps, carried)
    placed: dict[_Group, int] = {}
    for old, new in zip(program.inputs[:carried], program.outputs, strict=False):
        first = placed[group_of[old.id]] = buffers.of[old.id]
        if group_of[new.id] not in placed:
            spare = placed[group_of[new.id]] = buffers.add(new)
            buffers.swaps[old.id] = (first, spare)

    placed |= _pooled(buffers, [g for g in dict.fromkeys(group_of.values()) if g not in placed])
    buffers.of.update({var_id: placed[group] for var_id, group in group_of.items()})

    for step in steps:
        if isinstance(step, FusedLoop):
            loop = step.loop
            for inside, outside in zip(loop.body.inputs, step.equation.args, strict=True):
                buffers.of[inside.id] = buffers.of[outside.id]
            _assign(buffers, loop.body, step.steps, loop.carried)


def _coalesce(program: Program, steps: Sequence[Step], carried: int) -> dict[int, _Group]:
    read_only = {var.id for var in program.inputs[carried:]}
    lives = lifetimes(program, steps)
    group_of = {id_: _Group([life]) for id_, life in lives.items() if id_ not in read_only}
    state = list(zip(program.inputs[:carried], program.outputs, strict=False))
    for position, (old, new) in enumerate(state):
        group_of[old.id].state = group_of[new.id].state = position
    # These results must not share the state's buffers; see `isolate_state`.
    equations = [e for step in steps if isinstance(step, DeviceStep) for e in step.equations]
    apart = {e.result.id for e in equations if e.op.runs_after_end}

    def merge(first: Var, second: Var) -> None:
        if first.id in group_of and second.id in group_of and first.id not in apart:
            group, other = group_of[first.id], group_of[second.id]
            if group.fits(other):
                group.absorb(other)
                group_of.update({life.var.id: group for life in other.lives})

    for step in steps:
        if isinstance(step, FusedLoop):
            for start, result in zip(step.equation.args, step.equation.results, strict=False):
                merge(start, result)
                assert group_of[start.id] is group_of[result.id]
    for equation in equations:
        if len(equation.results) > 1 or (equation.is_update and not equation.in_registers):
            for at in range(equation.op.updates(equation)):
                merge(equation.args[at], equation.results[at])
    for old, new in state:
        merge(old, new)
    return group_of


def _pooled(buffers: Buffers, groups: list[_Group]) -> dict[_Group, int]:
    """Gives each group the buffer freed last, which is the likeliest to be in the cache."""
    placed: dict[_Group, int] = {}
    busy: list[tuple[Moment, int, _Group]] = []
    free: dict[object, list[int]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: group.start):
        while busy and busy[0][0] < group.start:
            _, index, ended = heappop(busy)
            free[ended.type].append(index)
        placed[group] = free[group.type].pop() if free[group.type] else buffers.add(group.like)
        if group.like.shape:
            heappush(busy, (group.end, placed[group], group))
    return placed
