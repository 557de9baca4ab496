"""Sorting, and searching what is sorted. NaN comes last, as in NumPy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import Axes, Equation, Layout, Op, Var
from ..rules import Index, Placer, Writer
from .calls import Call


@dataclass(frozen=True)
class Sort(Call):
    """The sorted values along an axis, or their stable order, by CuPy's or NumPy's sort."""

    axis: int
    gives_order: bool
    name, spends = "sort", "compute"

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return tuple(tuple(range(len(var.shape))) for var in equation.args)

    def faults(self, equation: Equation) -> Iterator[str]:
        if equation.args[0].shape != equation.result.shape:
            yield "the result is not of the operand's shape"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return [self.of(args[0], np)]

    def of(self, x: Any, xp: Any) -> Any:
        if self.gives_order:
            return xp.argsort(x, self.axis, kind="stable")
        return xp.sort(x, self.axis)

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        """The ranks sort a vector together. Any other array must be whole along the axis."""
        x, *status = equation.args
        if x.split and x.axis == self.axis:
            is_in_parts = len(x.shape) == 1 or placer.ranks == 1
            x = placer.coerce(x, Layout(x.axis, x.split.contiguous if is_in_parts else None))
        return placer.keep(self, [x, *status], [equation.result.laid_out(x.layout)])


@dataclass(frozen=True)
class SearchSorted(Op):
    """Takes `(a, v)`, and gives `np.searchsorted(a, v, side)`. Every rank has all of `a`."""

    side: str

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return (None,), tuple(range(len(equation.result.shape)))

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return np.searchsorted(args[0], args[1], "left" if self.side == "left" else "right")

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        (a, v), is_left = equation.args, self.side == "left"
        low, high = writer.let("0"), writer.let(writer.length(a, 0))
        pair = (
            writer.element(a, ["middle"]),
            writer.operand(v, self.operand_axes(equation)[1], index),
        )
        is_before = writer.call("precedes", a.dtype, *(pair if is_left else pair[::-1]))
        writer.statement(f"""
            while ({low} < {high}) {{
              const int64 middle = ({low} + {high}) / 2;
              if ({"" if is_left else "!"}{is_before}) {low} = middle + 1; else {high} = middle;
            }}
        """)
        return low
