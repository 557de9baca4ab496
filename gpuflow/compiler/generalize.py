"""Replaces a program's sizes by names, so that its plan serves every program of its *form*.

Programs have one form if they differ only in sizes that are in the same order and the same ranges.
A name's typical size follows from those alone, so a plan never depends on which size came first.
"""

from bisect import bisect_left
from collections.abc import Hashable, Mapping
from math import inf
from typing import Any

from gpuflow_workers.contract.analyses import PatternType
from gpuflow_workers.contract.generic import Extent
from gpuflow_workers.contract.ir import REGISTER_WIDTH, Var
from gpuflow_workers.contract.sizes import Sizes, even, given
from gpuflow_workers.contract.splits import Split

from ..ir.program import Loop, Program
from ..ir.subprograms import inlined
from .infer_splits import LONG_AXIS
from .merge import SMALL_ROWS

_SHORT_RANGES = 32, 64, 128, 256, 512, LONG_AXIS
_MIDDLES = *(3 * stop // 4 for stop in _SHORT_RANGES), SMALL_ROWS // 4
_LARGE_ROWS = 1 << 20


class Form:
    """A program's form. Programs with one `key` share a plan, and `sizes` are this program's."""

    def __init__(self, program: Program, patterns: Mapping[int, PatternType], ranks: int) -> None:
        self._program, self._patterns = program, patterns
        self._numbering = numbering = _Numbering(ranks)
        skeleton = (
            numbering.extent(ranks),
            numbering.program(program),
            *(pattern.resized(numbering) for pattern in patterns.values()),
        )
        self.sizes = Sizes(tuple(numbering.numbers), tuple(numbering.splits), ranks)
        entries = {pattern.stored.entries.total for pattern in patterns.values()}
        self._typical = _typical(self.sizes.numbers, entries, ranks)
        self.key: Hashable = self._typical, skeleton

    def generalized(self) -> tuple[Program, dict[int, PatternType], int]:
        """Returns the arguments of `compile_program`."""
        naming = _Naming(self._numbering, self._typical)
        patterns = {at: pattern.resized(naming) for at, pattern in self._patterns.items()}
        return inlined(self._program).resized(naming), patterns, naming.extent(self.sizes.ranks)


def _typical(numbers: tuple[int, ...], entries: set[int], ranks: int) -> tuple[int, ...]:
    """Chooses a typical size for each number. They are distinct, and in the numbers' order.

    Counts of `entries` come last in their range, in any order, and long ones share one range.
    Otherwise a multigrid would need a new plan whenever a level's entries passed a limit or
    another level's rows.
    """
    stops, middles = (*_SHORT_RANGES, SMALL_ROWS * ranks), (*_MIDDLES, _LARGE_ROWS * ranks)
    typical, last = {}, 0
    ranges = {n: bisect_left(stops, inf if n > LONG_AXIS and n in entries else n) for n in numbers}
    for number in sorted(numbers, key=lambda n: (ranges[n], inf if n in entries else n)):
        typical[number] = last = max(last + 1, middles[ranges[number]])
    return tuple(map(typical.__getitem__, numbers))


class _Numbering:
    """Numbers sizes and splits in order of appearance, to make a program's key quickly."""

    def __init__(self, ranks: int) -> None:
        self.numbers: dict[int, int] = {}
        self.splits: dict[Split, int] = {}
        self._ranks = ranks
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {(): ()}

    def extent(self, number: int) -> int:
        """A size's code in the key. Short extents keep their values, since kernels unroll them."""
        if number > REGISTER_WIDTH:
            return REGISTER_WIDTH + 1 + self.numbers.setdefault(number, len(self.numbers))
        return -self.extent(-number) if number < 0 else number

    def is_even(self, split: Split) -> bool:
        return self._ranks == 1 or split == Split.even(split.total, self._ranks)

    def split(self, split: Split) -> Any:
        total = self.extent(sum(split.sizes))
        if self._ranks == 1 or self.is_even(split):
            return total
        unordered = self.split(split.contiguous) if split.order else None
        return total, self.splits.setdefault(split, len(self.splits)), unordered

    def program(self, program: Program) -> Hashable:
        places: dict[int, int] = {}
        shapes = self._shapes
        key: list[Any] = []

        def define(var: Var) -> None:
            places[var.id] = len(places)
            if (shape := shapes.get(var.shape)) is None:
                shape = shapes[var.shape] = tuple(map(self.extent, var.shape))
            key.append((shape, var.dtype))

        for var in program.inputs:
            define(var)
            if var.layout:
                axis, split, row_major = var.layout
                key.append(("layout", axis, split and ("split", self.split(split)), row_major))
        for equation in program.equations:
            if isinstance(op := equation.op, Loop):
                key.append((self.program(op.body), op.gauges, op.path))
            else:
                key.append(op.resized(self))
            key.append(tuple([places[var.id] for var in equation.args]))
            for var in equation.results:
                define(var)
        return *key, tuple([places[var.id] for var in program.outputs])


class _Naming:
    def __init__(self, numbering: _Numbering, typical: tuple[int, ...]) -> None:
        self._numbering, self._typical = numbering, typical

    def extent(self, number: int) -> int:
        if abs(number) <= REGISTER_WIDTH:
            return number
        position = self._numbering.numbers[abs(number)]
        return Extent(self._typical[position], (position,)) * (1 if number > 0 else -1)

    def split(self, split: Split) -> Split:
        total = self.extent(split.total)
        if self._numbering.is_even(split):
            return even(total)
        unordered = self.split(split.contiguous) if split.order else None
        return given(total, self._numbering.splits[split], unordered)
