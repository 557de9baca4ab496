"""Finds the split that suits each axis of each variable.

Axes that an operation aligns are joined into a class. A class takes the split of a matrix that
it meets, else that of an input, else an even split if it is long. Classes that need different
splits stay apart, the outermost joins giving way first. Any answer is correct: `place` moves
rows wherever neighbours disagree.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress
from math import prod
from typing import Literal

from gpuflow_workers.contract.ir import REPLICATED, Equation, Layout, Product, Put, Take, Var
from gpuflow_workers.contract.ops.calls import Call, RowWise
from gpuflow_workers.contract.splits import Split

from ..ir.program import Loop, Program, Resplit

LONG_AXIS = 1024
_MANY_ELEMENTS = 16384
Axis = tuple[int, int]
"""A variable's id and one of its axes."""


class SplitInference:
    def __init__(self, program: Program, ranks: int) -> None:
        self.ranks = ranks
        self._parent: dict[Axis, Axis] = {}
        self._pins: dict[Axis, Split | Literal["whole"]] = {}
        levels = _innermost_first(program)
        equations = [equation for level in levels for equation in level.equations]
        for equation in equations:
            self._pin_needs(equation)
        for equation in equations:
            self._join_aligned(equation)
        for var in program.inputs:
            if var.split:
                self._pins.setdefault(self._root((var.id, var.axis)), var.split)
        for level in levels:
            results = [var for equation in level.equations for var in equation.results]
            for var in sorted([*level.inputs, *results], key=lambda var: -var.size):
                self._pin_if_large(var, ranks)

    def split(self, var: Var, axis: int) -> Split | None:
        pin = self._pins.get(self._root((var.id, axis)))
        return pin if isinstance(pin, Split) else None

    def layout(self, var: Var) -> Layout:
        for axis in sorted(range(len(var.shape)), key=lambda axis: -var.shape[axis]):
            if split := self.split(var, axis):
                return Layout(axis, split)
        return REPLICATED

    def _root(self, axis: Axis) -> Axis:
        while (parent := self._parent.get(axis, axis)) != axis:
            self._parent[axis] = self._parent.get(parent, parent)
            axis = parent
        return axis

    def _join(self, first: Axis, second: Axis) -> None:
        first, second = self._root(first), self._root(second)
        pins = {self._pins[root] for root in (first, second) if root in self._pins}
        if len(pins) < 2:
            self._parent[second] = first
            if pins:
                self._pins[first] = pins.pop()

    def _pin_needs(self, equation: Equation) -> None:
        op, args = equation.op, equation.args
        if isinstance(op, Product):
            assert args[0].partition
            self._pins.setdefault((args[1].id, 0), args[0].partition.columns)
            self._pins[equation.result.id, 0] = args[0].partition.rows
        elif isinstance(op, Resplit):
            self._pins[equation.result.id, 0] = op.split
        elif isinstance(op, Take | Put) and op.steps:
            self._pins[args[0].id, op.axis] = "whole"

    def _join_aligned(self, equation: Equation) -> None:
        if isinstance(equation.op, Loop):
            body = equation.op.body
            for outer in (body.outputs, equation.results, equation.args):
                for inside, outside in zip(body.inputs, outer, strict=False):
                    for axis in range(len(inside.shape) if inside.is_array else 0):
                        # What counts a loop's steps is an ordinary axis outside the loop.
                        if self._pins.get(self._root((inside.id, axis))) != "whole":
                            self._join((inside.id, axis), (outside.id, axis))
        elif isinstance(equation.op, Resplit):
            self._join((equation.result.id, 0), (equation.args[0].id, 0))
        elif isinstance(equation.op, RowWise):
            for var in (*compress(equation.args, equation.op.by_rows), *equation.results):
                self._join((equation.results[0].id, 0), (var.id, 0))
        elif not isinstance(equation.op, Call):
            for first, *others in _aligned(equation):
                for other in others:
                    self._join(first, other)

    def _pin_if_large(self, var: Var, ranks: int) -> None:
        if not var.is_array or self.layout(var).split:
            return
        roots = [(extent, self._root((var.id, axis))) for axis, extent in enumerate(var.shape)]
        free = [(extent, root) for extent, root in roots if root not in self._pins]
        if free:
            longest, root = max(free, key=lambda pair: pair[0])
            if longest > LONG_AXIS or prod(extent for extent, _ in free) > _MANY_ELEMENTS:
                self._pins[root] = Split.even(longest, ranks)


def _innermost_first(program: Program) -> list[Program]:
    loops = [equation.op for equation in program.walk() if isinstance(equation.op, Loop)]
    return [*(loop.body for loop in loops), program]


def _aligned(equation: Equation) -> Iterator[list[Axis]]:
    by_label = defaultdict(list)
    for axis in range(len(equation.result.shape)):
        by_label[axis].append((equation.result.id, axis))
    for var, axes in zip(equation.args, equation.operand_axes(), strict=True):
        for axis, label in enumerate(axes):
            if label is not None and var.is_array:
                by_label[label].append((var.id, axis))
    yield from by_label.values()
