"""Gives each variable a layout and each equation its rows, and moves rows where they disagree.

An equation runs over at most one split label. A replicated operand serves any equation, since
a rank can read its own rows from it. A split one must be split along that label. Each operation's
`place` rule says what it needs, and spells out what crosses between ranks.

A product gets an exchange of its halo, and a slice gets its *shadow*, the rows of other ranks that
it reads. A reduction gets a gather and a sum in rank order. `Accumulate` becomes a `Scan` of each
rank's rows and an `AfterEarlierRanks`, and `Advance` becomes a `Relax` of each rank's nodes. A
`Move` joins neighbouring equations whose splits disagree. Of the transfers, only `Resplit` comes
from tracing.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from gpuflow_workers.contract.analyses import PatternType, Reordering
from gpuflow_workers.contract.ir import REPLICATED, Axes, Equation, Layout, Op, Rows, Shape, Var
from gpuflow_workers.contract.ops.calls import from_host
from gpuflow_workers.contract.ops.elementwise import identity
from gpuflow_workers.contract.ops.products import UNFORMATTED, Product
from gpuflow_workers.contract.ops.transfers import Move, gathered
from gpuflow_workers.contract.splits import Split

from ..ir.program import Loop, Program
from .builder import Builder, fresh
from .infer_splits import SplitInference


def place(
    program: Program, patterns: Mapping[int, PatternType], ranks: int, narrow: int
) -> Program:
    splits = SplitInference(program, patterns, ranks)
    inputs = [
        var.laid_out(Layout(var.axis, var.split) if var.layout else from_host(splits.layout(var)))
        for var in program.inputs
    ]
    placer = _Placer(splits, patterns, ranks, narrow)
    return placer.builder.program(inputs, placer.outputs(program, inputs))


class _Placer:
    """For one level of a program. `rules.Placer` says what its methods do."""

    def __init__(
        self, splits: SplitInference, patterns: Mapping[int, PatternType], ranks: int, narrow: int
    ) -> None:
        self.builder, self.ranks, self.narrow = Builder(), ranks, narrow
        self.inferred_split, self.inferred_layout = splits.split, splits.layout
        self._splits, self._patterns = splits, patterns
        self._emitted: dict[object, Var] = {}
        self._formats: dict[tuple[int | None, ...], str] | None = None

    def outputs(self, program: Program, inputs: Sequence[Var]) -> list[Var]:
        placed = {var.id: var for var in inputs}
        for old in program.equations:
            op = old.op
            new = Equation(op, tuple([placed[arg.id] for arg in old.args]), old.results)
            results = self._loop(op, new) if isinstance(op, Loop) else op.place(self, new)
            for before, after in zip(old.results, results, strict=True):
                placed[before.id] = after
                self._splits.alias(after, before)
        return [placed[var.id] for var in program.outputs]

    def _loop(self, loop: Loop, equation: Equation) -> Sequence[Var]:
        """It captures arrays as they lie. What moves them is then hoisted out of it."""
        body, carried = loop.body, loop.carried
        layouts = [*map(self.inferred_layout, body.inputs[:carried])]
        layouts += [arg.layout for arg in equation.args[carried:]]  # type: ignore[misc]
        inputs = list(map(Var.laid_out, body.inputs, layouts))
        inner = _Placer(self._splits, self._patterns, self.ranks, self.narrow)
        outputs = list(map(inner.coerce, inner.outputs(body, inputs), layouts))
        return self.keep(
            replace(loop, body=inner.builder.program(inputs, outputs)),
            list(map(self.coerce, equation.args, layouts)),
            list(map(Var.laid_out, equation.results, layouts)),
        )

    def emit(
        self, op: Op, args: Sequence[Var], shape: Shape, dtype: DTypeLike, layout: Layout | None
    ) -> Var:
        key = op, tuple(args), shape, dtype, layout
        if key not in self._emitted:
            self._emitted[key] = self.builder.emit(op, args, shape, dtype, layout)
        return self._emitted[key]

    def new(self, shape: Shape, dtype: DTypeLike, layout: Layout | None) -> Var:
        return fresh(Var(0, shape, np.dtype(dtype), layout))

    def keep(self, op: Op, args: Sequence[Var], results: Sequence[Var]) -> Sequence[Var]:
        self.builder.keep(Equation(op, tuple(args), tuple(results)))
        return results

    def rows_for(self, equation: Equation, barred: Collection[int] = ()) -> Rows | None:
        """Best first: the largest split operand's, then the result's or an operand's inferred."""
        result, pairs = equation.result, zip(equation.args, equation.operand_axes(), strict=True)
        operands = sorted((pair for pair in pairs if pair[1]), key=lambda pair: -pair[0].size)
        own = result, tuple(range(len(result.shape)))
        for at, (var, axes) in enumerate([*operands, own, *operands]):
            layout = var.layout if at < len(operands) else self.inferred_layout(var)
            label = axes[layout.axis] if layout and layout.split else None
            if layout and layout.split and label is not None and label not in barred:
                inferred = self.inferred_split(result, label) if label < len(result.shape) else None
                return Rows(label, inferred or layout.split)
        return None

    def aligned(self, equation: Equation, rows: Rows | None) -> Var:
        def readable(var: Var, axes: Axes) -> Var:
            if var.split and rows and axes[var.axis] == rows.label:
                return self.coerce(var, Layout(var.axis, rows.split))
            return self.replicated(var)

        args = tuple(map(readable, equation.args, equation.operand_axes()))
        is_split = rows and rows.label < len(equation.result.shape)
        result = equation.result.laid_out(Layout(*rows) if rows and is_split else REPLICATED)
        self.builder.keep(Equation(equation.op, args, (result,), rows))
        return result

    def replicated(self, var: Var) -> Var:
        return self.coerce(var, Layout(var.axis)) if var.split else var

    def coerce(self, var: Var, layout: Layout | None) -> Var:
        """Rows enter and leave an order only through the contiguous split of its sizes."""
        if layout is None or var.layout == layout:
            return var
        shape, dtype = var.shape, var.dtype
        if not var.split or var.axis != layout.axis:
            return self.emit(identity(len(shape)), [self.replicated(var)], shape, dtype, layout)
        if var.split.order:
            return self.coerce(self._reordered(var, var.split, into=False), layout)
        if layout.split and layout.split.order:
            return self._reordered(self.coerce(var, from_host(layout)), layout.split, into=True)
        return self.emit(Move(), [var], shape, dtype, layout)

    def _reordered(self, var: Var, split: Split, into: bool) -> Var:
        return gathered(self, var, Reordering(split, into), split if into else split.contiguous)

    def resident(self, var: Var) -> int | None:
        position = self._splits.origins.get(var.id)
        is_held = position is not None and self._splits.program.inputs[position].layout
        return position if is_held else None

    def pattern(self, var: Var) -> PatternType:
        return self._patterns[self._splits.origins[var.id]]

    def format_in_use(self, pattern: Var, values: Var) -> str | None:
        def matrix(*args: Var) -> tuple[int | None, ...]:
            return self.pattern(args[0]).input, self.resident(args[1])

        if self._formats is None:
            self._formats = {
                matrix(*e.args): e.op.format
                for e in self._splits.equations
                if isinstance(e.op, Product) and e.op.format not in UNFORMATTED
                if self.resident(e.args[1]) is not None
            }
        return self._formats.get(matrix(pattern, values))
