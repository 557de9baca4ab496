"""Running sums along an axis. Each rank scans its own rows, and then adds the earlier ranks'."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import REPLICATED, Axes, Equation, Layout, Op, StandaloneOp, Var
from ..rules import Index, Launcher, Namer, Placer, Writer
from ..sizes import Late
from .transfers import AllGather


def running_type(dtype: np.dtype) -> np.dtype:
    return np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype


@dataclass(frozen=True)
class CumSum(Op):
    """`np.cumsum(x, axis, x.dtype)`, with the running sum in double precision."""

    axis: int
    is_placed = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return (tuple(range(len(equation.result.shape))),)

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return np.cumsum(args[0], self.axis, running_type(equation.result.dtype))

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        (x,), axis = equation.args, self.axis
        if split := x.axis == axis and x.split:
            x = placer.coerce(x, Layout(axis, split.contiguous))
        if not split or placer.ranks == 1:
            return [placer.emit(Scan(axis), [x], x.shape, x.dtype, x.layout)]
        lines = x.shape[:axis] + x.shape[axis + 1 :]
        results = placer.new(x.shape, x.dtype, x.layout), placer.new(lines, x.dtype, REPLICATED)
        own, totals = placer.keep(Scan(axis), [x], results)
        totals = placer.emit(AllGather(), [totals], (*lines, placer.ranks), x.dtype, REPLICATED)
        return [placer.emit(AddEarlierRanks(), [own, totals], x.shape, x.dtype, x.layout)]

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"cumsum({namer.names(equation.args)}, axis={self.axis})"


@dataclass(frozen=True)
class Scan(StandaloneOp):
    """A `CumSum` of what one rank holds. A second result has the last sum of each line."""

    axis: int
    is_traced = False

    def faults(self, equation: Equation) -> Iterator[str]:
        (x,), sums = equation.args, equation.results[0]
        if (x.shape, x.dtype, x.layout) != (sums.shape, sums.dtype, sums.layout):
            yield "the sums do not lie as their terms do"
        elif x.axis == self.axis and x.split and x.split.order:
            yield "the terms are out of order"

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.scan(equation, self.axis)

    def word(self, equation: Equation) -> str:
        return "cumsum"

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"scan({namer.names(equation.args)}, axis={self.axis})"


@dataclass(frozen=True)
class AddEarlierRanks(Op):
    """Of `(sums, totals)`, with a total for each line and rank.

    What a rank starts from is, bit for bit, what the one before it ends with. So sums of terms
    that are not negative never fall.
    """

    is_traced = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        labels, axis = tuple(range(len(equation.result.shape))), equation.result.axis
        return labels, (*labels[:axis], *labels[axis + 1 :], None)

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        (sums, totals), (labels, lines) = equation.args, self.operand_axes(equation)
        dtype, peer, rank = sums.dtype, writer.let("0"), writer.number(Late(lambda s: s.rank))
        start = f"start_{peer}"
        minus_zero = writer.call("negative", dtype, writer.constant(0, dtype))
        added = writer.call("add", dtype, start, writer.operand(totals, lines, index, peer))
        writer.statement(f"{dtype.name} {start} = {minus_zero};")
        writer.statement(f"for (; {peer} < {rank}; {peer}++) {start} = {added};")
        return writer.call("add", dtype, start, writer.operand(sums, labels, index))

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"add_earlier_ranks({namer.names(equation.args)})"
