"""Finds the split that suits each axis of each array and each pattern.

Axes that an operation aligns are joined into a class. A class takes the split of a pattern that it
meets, else that of an input, else that of what it is sliced from, else an even split if it is long.
Classes that need different splits stay apart, the outermost joins giving way first. Any answer is
correct: `place` moves rows wherever neighbours disagree.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod

from gpuflow_workers.contract.analyses import (
    COLUMNS,
    ROWS,
    STORED_ENTRIES,
    STORED_ROWS,
    Partition,
    PatternType,
)
from gpuflow_workers.contract.ir import REPLICATED, Axis, Equation, Kind, Layout, Pin, Var
from gpuflow_workers.contract.sizes import even
from gpuflow_workers.contract.splits import Split

from ..ir.program import Loop, Program, origins

LONG_AXIS = 1024
FEW_ELEMENTS = 4096
"""The most elements of an array that stays replicated, for one block to work through.

With several ranks the limit is four times this.
"""
_FAR_LONGER = 16

_Key = tuple[int, int]
Prepare = Callable[[int, Split | None, Split | None], Partition]
"""Has the workers partition a pattern, with the given row and column splits if they suit."""


class _Classes:
    """A union-find over a simplified program's axes. The axes of a class share a split."""

    def __init__(self, program: Program) -> None:
        self.program, self.origins = program, origins(program)
        loops = [equation.op for equation in program.walk() if isinstance(equation.op, Loop)]
        self.levels = [*(loop.body for loop in loops), program]
        self.equations = [equation for level in self.levels for equation in level.equations]
        """All the equations, from the innermost loops outward."""
        self._parent: dict[_Key, _Key] = {}
        self._pins: dict[_Key, Pin] = {}

    def root(self, var: Var, axis: int) -> _Key:
        key = self.program.inputs[self.origins[var.id]].id if var.is_pattern else var.id, axis
        while (parent := self._parent.get(key, key)) != key:
            self._parent[key] = self._parent.get(parent, parent)
            key = parent
        return key

    def split(self, var: Var, axis: int) -> Split | None:
        pin = self._pins.get(self.root(var, axis))
        return pin if isinstance(pin, Split) else None

    def is_free(self, var: Var, axis: int) -> bool:
        return self.root(var, axis) not in self._pins

    def pin(self, var: Var, axis: int, pin: Pin) -> None:
        self._pins.setdefault(self.root(var, axis), pin)

    def join(self, first: Axis, second: Axis) -> None:
        a, b = self.root(*first), self.root(*second)
        pins = {self._pins[root] for root in (a, b) if root in self._pins}
        if len(pins) < 2:
            self._parent[b] = a
            if pins:
                self._pins[a] = pins.pop()

    def join_all(self) -> None:
        for equation in self.equations:
            self._join_groups(equation, equation.op.bound(equation))
        for equation in self.equations:
            self._join_groups(equation, equation.op.aligned(equation))

    def _join_groups(self, equation: Equation, groups: Iterable[Sequence[Axis]]) -> None:
        for first, *others in groups:
            # An axis that counts a loop's steps is an ordinary axis outside the loop.
            if equation.op.kind is not Kind.LOOP or self._pins.get(self.root(*first)) != "whole":
                for other in others:
                    self.join(first, other)


def partition_patterns(
    program: Program,
    placed: Mapping[int, Partition],
    pending: Sequence[int],
    prepare: Prepare,
) -> None:
    """Partitions each `pending` pattern, with the splits of patterns that its vectors meet."""
    classes = _Classes(program)

    def pin(position: int, partition: Partition) -> None:
        for axis in (ROWS, COLUMNS):
            classes.pin(program.inputs[position], axis, partition[axis])  # type: ignore[arg-type]

    for var in map(program.inputs.__getitem__, pending):
        if var.shape[0] == var.shape[1]:
            classes.join((var, ROWS), (var, COLUMNS))
    for position, partition in placed.items():
        pin(position, partition)
    classes.join_all()
    for var in program.inputs:
        if var.split and var.split.order:  # an earlier pattern chose it
            classes.pin(var, var.axis, var.split)
    for position in pending:
        var = program.inputs[position]
        pin(position, prepare(position, classes.split(var, ROWS), classes.split(var, COLUMNS)))


class SplitInference(_Classes):
    """Chooses every axis's split, in a program whose patterns are already partitioned."""

    def __init__(self, program: Program, patterns: Mapping[int, PatternType], ranks: int) -> None:
        super().__init__(program)
        self._few = FEW_ELEMENTS * (1 if ranks == 1 else 4)
        for position, (_, stored, placed) in patterns.items():
            splits = {STORED_ROWS: stored.rows, STORED_ENTRIES: stored.entries}
            for axis, split in [*splits.items(), *enumerate(placed[:3] if placed else ())]:
                self.pin(program.inputs[position], axis, split)
        for equation in self.equations:
            for axis_of, pin in equation.op.pins(equation):
                self.pin(*axis_of, pin)
        self.join_all()
        for var in program.inputs:
            if var.split:
                self.pin(var, var.axis, var.split)
        for equation in self.equations if ranks > 1 else ():
            self._follow_operand(equation, ranks)
        for level in self.levels:
            # Choose all outputs' layouts before adopting any. Otherwise one's first axis could
            # split another's second, since a grid's coordinates can run along both.
            kept = [var for var in level.outputs if var.is_array and len(var.shape) > 1]
            for var, layout in [(var, self._layout_or_even(var)) for var in kept]:
                self._adopt(var, layout)
            results = [var for equation in level.equations for var in equation.results]
            for var in sorted([*level.inputs, *results], key=lambda var: -var.size):
                if var.shape and var.is_array:
                    self._adopt(var, self._layout_or_even(var))

    def layout(self, var: Var) -> Layout:
        for axis in _by_preference(var):
            if split := self.split(var, axis):
                return Layout(axis, split)
        return REPLICATED

    def alias(self, new: Var, old: Var) -> None:
        """Gives a variable that placement has made the splits of the one that it replaces."""
        for axis in range(len(new.shape) if new.id > old.id else 0):
            self._parent.setdefault((new.id, axis), self.root(old, axis))

    def _adopt(self, var: Var, layout: Layout) -> None:
        if layout.split:
            self.pin(var, layout.axis, layout.split)

    def _layout_or_even(self, var: Var) -> Layout:
        free = [axis for axis in _by_preference(var) if self.is_free(var, axis)]
        if (layout := self.layout(var)).split or not free:
            return layout
        extents = [int(var.shape[axis]) for axis in free]
        is_large = max(extents) > LONG_AXIS or prod(extents) > self._few
        return Layout(free[0], even(var.shape[free[0]])) if is_large else REPLICATED

    def _follow_operand(self, equation: Equation, ranks: int) -> None:
        if len(equation.args) != 1 or len(equation.results) != 1 or not equation.args[0].shape:
            return
        (operand,), result = equation.args, equation.result
        layout = self._layout_or_even(operand)
        suggested = equation.op.suggestion(equation, layout, ranks)
        if suggested and result.size <= operand.size and result.shape[suggested.axis] > LONG_AXIS:
            self._adopt(operand, layout)
            self._adopt(result, suggested)


def _by_preference(var: Var) -> list[int]:
    """The axes in order of preference for a split: the first, unless another is far longer."""
    least = max(var.shape, default=0) / _FAR_LONGER
    return sorted(range(len(var.shape)), key=lambda axis: -min(int(var.shape[axis]), least))
