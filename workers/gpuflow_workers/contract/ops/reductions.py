"""Folds over whole axes: sums, extremes and dense products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..generic import Resize
from ..ir import REPLICATED, Axes, Equation, Op, Rows, Shape, StandaloneOp, Var
from ..rules import Index, Launcher, Namer, Placer, Writer
from ..splits import Split
from .elementwise import align
from .transfers import AllGather

FEW_TERMS = 9
"""A sum of up to this many terms is written out in the kernel that uses it."""
_OF_BOOLS = {"minimum": "logical_and", "maximum": "logical_or"}


@dataclass(frozen=True)
class Reduce(Op):
    """Folds `function` of the operands with the ufunc `combine`, over labels of extents `over`.

    `function` is "copy", "multiply" or "vdot". Each label in `limits` stops at a scalar, given
    after the operands; the result is zero past a limit.
    """

    combine: str
    function: str
    axes: tuple[Axes, ...]
    over: Shape
    limits: tuple[int, ...] = ()

    @property
    def summed(self) -> Shape:
        return self.over

    @property
    def limited(self) -> tuple[int, ...]:
        return self.limits

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return self.axes + ((),) * len(self.limits)

    def resized(self, resize: Resize) -> "Reduce":
        over = tuple(map(resize.extent, self.over))
        return Reduce(self.combine, self.function, self.axes, over, self.limits)

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        extents, kept = equation.extents, len(equation.result.shape)
        window = [slice(None)] * len(extents)
        for label, limit in zip(self.limits, args[len(self.axes) :], strict=True):
            window[label] = slice(max(0, int(limit)))
        aligned = [align(*pair, len(extents)) for pair in zip(args, self.axes, strict=False)]
        if self.function == "vdot":
            aligned[0] = aligned[0].conj()
        whole = (x if x.shape == extents else np.broadcast_to(x, extents) for x in aligned)
        terms = [array[tuple(window)] for array in whole]
        result = np.zeros(equation.result.shape, equation.result.dtype)
        if self.function == "copy":
            fold = getattr(np, _OF_BOOLS[self.combine] if result.dtype == bool else self.combine)
            folded = fold.reduce(terms[0], axis=tuple(range(kept, len(extents))))
        else:
            every = list(range(len(extents)))
            folded = np.einsum(terms[0], every, terms[1], every, every[:kept], dtype=result.dtype)
        result[tuple(window[:kept])] = folded
        return result

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        rows = placer.rows_for(equation, barred=self.limits)
        result = placer.aligned(equation, rows)
        crosses_rows = rows and rows.label >= len(result.shape)
        return [over_ranks(placer, result, self.combine) if crosses_rows else result]

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        return writer.reduced(equation, index)

    def word(self, equation: Equation) -> str:
        return ("reduce" if self.function == "copy" else "dot") * equation.crosses_rows

    def share(self, equation: Equation, var: Var) -> float:
        """A traced number of columns counts as half of the most, which is its mean in a basis."""
        return 0.5 if self.limits and var.width > 1 and var in equation.args else 1

    def text(self, namer: Namer, equation: Equation) -> str:
        labels = "".join(map(namer.label, range(len(equation.result.shape), len(equation.extents))))
        return f"{self.combine}_{labels} {self.function}({namer.indexed(equation)})"


@dataclass(frozen=True)
class Unfused(StandaloneOp):
    """A `Reduce` over these rows, with kernels of its own."""

    reduce: Reduce
    rows: Rows
    is_traced = False

    def fused(self, equation: Equation) -> Equation:
        return Equation(self.reduce, equation.args, equation.results, self.rows)

    def faults(self, equation: Equation) -> Iterator[str]:
        return self.reduce.faults(self.fused(equation))

    def text(self, namer: Namer, equation: Equation) -> str:
        return self.reduce.text(namer, self.fused(equation))


@dataclass(frozen=True)
class FoldRows(Unfused):
    """A reduction over the rows, with so many results that each thread can have its own."""

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.fold_rows(self.fused(equation))

    def word(self, equation: Equation) -> str:
        return "reduce"


def over_ranks(placer: Placer, own: Var, combine: str) -> Var:
    """Combines the ranks' partial results. Each gathers them all in rank order, so all agree."""
    if placer.ranks == 1:
        return own
    parts = placer.emit(AllGather(), [own], (*own.shape, placer.ranks), own.dtype, REPLICATED)
    fold = Reduce(combine, "copy", (tuple(range(len(parts.shape))),), (placer.ranks,))
    return placer.emit(fold, [parts], own.shape, own.dtype, REPLICATED)


@dataclass(frozen=True)
class Finish(Op):
    """Combines the partial results that the blocks of an earlier sweep over `split` left."""

    combine: str
    split: Split
    is_traced = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return ((),)

    def write(self, writer: Writer, equation: Equation) -> None:
        writer.finished(equation, self.combine, self.split)
