"""Running sums, products and extremes. A rank scans its rows, then takes in earlier ranks'."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import REPLICATED, Axes, Equation, Layout, Op, StandaloneOp, Var
from ..rules import Index, Launcher, Namer, Placer, Writer
from ..sizes import Late
from .products import Semiring
from .transfers import AllGather


def running_type(dtype: np.dtype) -> np.dtype:
    return np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype


def before_all(combine: str, dtype: np.dtype) -> Any:
    """The value that a scan starts from."""
    return Semiring(combine, "second").identity(dtype).item()


@dataclass(frozen=True)
class Accumulate(Op):
    """`combine.accumulate(x, axis, x.dtype)`, with the running value in double precision."""

    combine: str
    axis: int
    is_placed = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return (tuple(range(len(equation.result.shape))),)

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        dtype = running_type(equation.result.dtype)
        return getattr(np, self.combine).accumulate(args[0], self.axis, dtype)

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        (x,), axis, scan = equation.args, self.axis, Scan(self.combine, self.axis)
        if split := x.axis == axis and x.split:
            x = placer.coerce(x, Layout(axis, split.contiguous))
        if not split or placer.ranks == 1:
            return [placer.emit(scan, [x], x.shape, x.dtype, x.layout)]
        lines = x.shape[:axis] + x.shape[axis + 1 :]
        results = placer.new(x.shape, x.dtype, x.layout), placer.new(lines, x.dtype, REPLICATED)
        own, totals = placer.keep(scan, [x], results)
        totals = placer.emit(AllGather(), [totals], (*lines, placer.ranks), x.dtype, REPLICATED)
        op = AfterEarlierRanks(self.combine)
        return [placer.emit(op, [own, totals], x.shape, x.dtype, x.layout)]

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"{self.combine}.accumulate({namer.names(equation.args)}, axis={self.axis})"


@dataclass(frozen=True)
class Scan(StandaloneOp):
    """An `Accumulate` of what one rank holds. A second result has the last value of each line."""

    combine: str
    axis: int
    is_traced = False

    def faults(self, equation: Equation) -> Iterator[str]:
        (x,), sums = equation.args, equation.results[0]
        if (x.shape, x.dtype, x.layout) != (sums.shape, sums.dtype, sums.layout):
            yield "the sums do not lie as their terms do"
        elif x.axis == self.axis and x.split and x.split.order:
            yield "the terms are out of order"

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.scan(equation, self.combine, self.axis)

    def word(self, equation: Equation) -> str:
        return "scan"

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"scan_{self.combine}({namer.names(equation.args)}, axis={self.axis})"


@dataclass(frozen=True)
class AfterEarlierRanks(Op):
    """Takes `(sums, totals)`, and adds the earlier ranks' totals for each line to a rank's sums.

    What a rank starts from is, bit for bit, what the one before it ends with. So sums of terms
    that are not negative never fall.
    """

    combine: str
    is_traced = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        labels, axis = tuple(range(len(equation.result.shape))), equation.result.axis
        return labels, (*labels[:axis], *labels[axis + 1 :], None)

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        (sums, totals), (labels, lines) = equation.args, self.operand_axes(equation)
        dtype, peer, rank = sums.dtype, writer.let("0"), writer.number(Late(lambda s: s.rank))
        start, first = f"start_{peer}", writer.constant(before_all(self.combine, dtype), dtype)
        added = writer.call(self.combine, dtype, start, writer.operand(totals, lines, index, peer))
        writer.statement(f"{dtype.name} {start} = {first};")
        writer.statement(f"for (; {peer} < {rank}; {peer}++) {start} = {added};")
        return writer.call(self.combine, dtype, start, writer.operand(sums, labels, index))

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"after_earlier_ranks({namer.names(equation.args)})"
