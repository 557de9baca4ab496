"""Gives each variable a layout and each equation its rows, and moves rows where they disagree.

An equation runs over at most one split label. A replicated operand serves any equation, since
a rank can read its own rows from it. A split one must be split along that label.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat

from gpuflow_workers.contract.ir import (
    REPLICATED,
    Axes,
    Const,
    Equation,
    Iota,
    Layout,
    Map,
    Move,
    Pick,
    Product,
    Put,
    Reduce,
    Rows,
    Shift,
    Shuffle,
    Take,
    Var,
)
from gpuflow_workers.contract.ops.calls import Consume, Feed, Host, Launch, MapBlocks, RowWise, Tap
from gpuflow_workers.contract.splits import Split

from ..ir.program import Loop, Program, Resplit
from .builder import Builder
from .infer_splits import SplitInference


def place(program: Program, ranks: int) -> Program:
    wishes = SplitInference(program, ranks)
    inputs = [_laid_out(var, var.layout or _natural(wishes.layout(var))) for var in program.inputs]
    placer = _Placer(wishes, program, inputs)
    placed = placer.builder.program(inputs, placer.outputs())
    for equation in placed.walk():
        for var in (*equation.args, *equation.results):
            if var.is_array and var.shape:
                (var.split or Split((max(var.shape),))).require_within_limit()
    return placed


def _natural(layout: Layout) -> Layout:
    """Host data comes in by runs of rows, and only the workers know a relabelling."""
    return Layout(layout.axis, layout.split and layout.split.natural)


def _laid_out(var: Var, layout: Layout | None) -> Var:
    return replace(var, layout=layout) if var.is_array else var


class _Placer:
    def __init__(self, wishes: SplitInference, program: Program, inputs: Sequence[Var]) -> None:
        self.builder = Builder()
        self._wishes = wishes
        self._program = program
        self._placed = {var.id: var for var in inputs}
        self._moved: dict[tuple[int, Layout], Var] = {}

    def outputs(self) -> list[Var]:
        for equation in self._program.equations:
            args = tuple(self._placed[arg.id] for arg in equation.args)
            if isinstance(equation.op, Resplit):
                self._placed[equation.result.id] = self.coerce(
                    args[0], Layout(0, equation.op.split)
                )
                continue
            placed = self._equation(replace(equation, args=args))
            self.builder.keep(placed)
            self._placed.update({var.id: var for var in placed.results})
        return [self._placed[var.id] for var in self._program.outputs]

    def _equation(self, equation: Equation) -> Equation:
        op, args = equation.op, equation.args
        if isinstance(op, Loop):
            return self._loop(equation)
        if isinstance(op, RowWise):
            return self._row_wise(equation)
        if isinstance(op, Feed):
            results = (
                _laid_out(var, _natural(self._wishes.layout(var))) for var in equation.results
            )
            return Equation(op, args, tuple(results))
        if isinstance(op, Host | Tap):
            args = tuple(map(self._replicated, args)) if isinstance(op, Host) else args
            return Equation(op, args, tuple(_laid_out(var, REPLICATED) for var in equation.results))
        if isinstance(op, Product):
            matrix, x = args
            assert matrix.partition
            x = self.coerce(x, Layout(0, matrix.partition.columns))
            return _with_rows(replace(equation, args=(matrix, x)), Rows(0, matrix.partition.rows))
        if isinstance(op, Take) and args[0].split and args[0].axis == op.axis and not args[1].shape:
            return self._masked_take(equation)
        rows = next(self._candidate_rows(equation), None)
        if isinstance(op, Shift) and rows and rows.label == 0:
            rows = Rows(0, rows.split.natural)
        if isinstance(op, Put) and rows and rows.label == op.axis:
            equation = self._masked_put(equation, rows)
        pairs = zip(equation.args, equation.operand_axes(), strict=True)
        args = tuple(self._readable(var, axes, rows) for var, axes in pairs)
        return _with_rows(replace(equation, args=args), rows)

    def _row_wise(self, equation: Equation) -> Equation:
        """Every rank runs all of a short launch, which needs no exchange."""
        op, first = equation.op, equation.results[0]
        by_rows = list(zip(equation.args, chain(op.by_rows, repeat(False)), strict=False))
        given = (var.split for var, own in by_rows if own and var.split and not var.axis)
        wished = self._wishes.split(first, 0)
        split = next(given, wished) if isinstance(op, Consume) else wished or next(given, None)
        if not isinstance(op, Launch):
            split = split or Split.even(first.shape[0], self._wishes.ranks)
        layout = Layout(0, split)
        if isinstance(op, MapBlocks):
            layout = _natural(layout)
        args = tuple(
            self.coerce(var, layout)
            if own and split and (var.split or not isinstance(op, Launch))
            else self._replicated(var)
            for var, own in by_rows
        )
        return Equation(op, args, tuple(_laid_out(var, layout) for var in equation.results))

    def _candidate_rows(self, equation: Equation) -> Iterator[Rows]:
        """Best first: the largest split operand's, the result's wish, an operand's wish."""
        op, result, wishes = equation.op, equation.result, self._wishes
        barred = {None, *(op.limits if isinstance(op, Reduce) else ())}
        if isinstance(op, Put) and op.steps:
            barred.add(op.axis)
        operands = sorted(
            zip(equation.args, equation.operand_axes(), strict=True), key=lambda pair: -pair[0].size
        )
        layouts = [(var.layout, axes) for var, axes in operands]
        layouts.append((wishes.layout(result), tuple(range(len(result.shape)))))
        layouts += [(wishes.layout(var), axes) for var, axes in operands]
        for layout, axes in layouts:
            if layout and layout.split and (label := axes[layout.axis]) not in barred:
                assert label is not None
                wished = wishes.split(result, label) if label < len(result.shape) else None
                yield Rows(label, wished or layout.split)

    def _readable(self, var: Var, axes: Axes, rows: Rows | None) -> Var:
        if var.split and rows and axes[var.axis] == rows.label:
            return self.coerce(var, Layout(var.axis, rows.split))
        return self._replicated(var)

    def _replicated(self, var: Var) -> Var:
        return self.coerce(var, Layout(var.axis)) if var.split else var

    def coerce(self, var: Var, layout: Layout | None) -> Var:
        if layout is None or var.layout == layout:
            return var
        if (var.id, layout) not in self._moved:
            self._moved[var.id, layout] = self._move(var, layout)
        return self._moved[var.id, layout]

    def _move(self, var: Var, layout: Layout) -> Var:
        """Rows enter and leave an order only through the natural split of its sizes."""
        if not var.split or var.axis != layout.axis:
            return self.builder.copy(self._replicated(var), layout)
        natural = Layout(var.axis, var.split.natural)
        if var.split.order:
            if layout == natural:
                return self._shuffle(var, var.split, into=False)
            return self.coerce(self.coerce(var, natural), layout)
        if layout.split and layout.split.order:
            return self._shuffle(self.coerce(var, _natural(layout)), layout.split, into=True)
        return self.builder.emit(Move(), [var], var.shape, var.dtype, layout)

    def _shuffle(self, var: Var, split: Split, into: bool) -> Var:
        for op, target in (
            (Pick(split, not into, "pack"), split.natural),
            (Shuffle(split, into), split.natural),
            (Pick(split, into, "unpack"), split if into else split.natural),
        ):
            var = self.builder.emit(op, [var], var.shape, var.dtype, Layout(var.axis, target))
        return var

    def _loop(self, equation: Equation) -> Equation:
        body, carried = equation.op.body, equation.op.carried
        used = {*body.outputs, *(arg for inner in body.equations for arg in inner.args)}
        inputs = []
        for position, (inside, outside) in enumerate(zip(body.inputs, equation.args, strict=True)):
            as_it_is = position >= carried and not (outside.split and inside in used)
            inputs.append(
                _laid_out(inside, outside.layout if as_it_is else self._wishes.layout(inside))
            )
        inner = _Placer(self._wishes, body, inputs)
        outputs = [
            inner.coerce(new, old.layout) for new, old in zip(inner.outputs(), inputs, strict=False)
        ]
        return Equation(
            replace(equation.op, body=inner.builder.program(inputs, outputs)),
            tuple(self.coerce(a, var.layout) for a, var in zip(equation.args, inputs, strict=True)),
            tuple(
                _laid_out(r, var.layout) for r, var in zip(equation.results, inputs, strict=False)
            ),
        )

    def _is_at(self, index: Var, rows: Rows) -> Var:
        """A mask over the rows, true at `index`."""
        shape, layout = (rows.split.total,), Layout(0, rows.split)
        positions = self.builder.emit(Iota(), [], shape, index.dtype, layout)
        return self.builder.emit(Map("equal", ((0,), ())), [positions, index], shape, bool, layout)

    def _masked_take(self, equation: Equation) -> Equation:
        """One row of a split array is a sum in which the other rows count as zero."""
        (x, index), axis = equation.args, equation.op.axis
        assert x.split
        mask = self._is_at(index, Rows(axis, x.split))
        zero = self.builder.emit(Const(0), [], (), x.dtype)
        choose = Map("where", ((axis,), tuple(range(len(x.shape))), ()))
        masked = self.builder.emit(choose, [mask, x, zero], x.shape, x.dtype, x.layout)
        summed = len(x.shape) - 1
        axes = tuple(summed if a == axis else 0 for a in range(len(x.shape)))
        total = Reduce("add", "copy", (axes,), (x.shape[axis],))
        return _with_rows(Equation(total, (masked,), equation.results), Rows(summed, x.split))

    def _masked_put(self, equation: Equation, rows: Rows) -> Equation:
        x, index, value = equation.args
        x_axes, _, value_axes = equation.operand_axes()
        choose = Map("where", ((rows.label,), value_axes, x_axes))
        return Equation(choose, (self._is_at(index, rows), value, x), equation.results)


def _with_rows(equation: Equation, rows: Rows | None) -> Equation:
    split = rows and rows.label < len(equation.result.shape)
    layout = Layout(rows.label, rows.split) if rows and split else REPLICATED
    return replace(equation, results=(_laid_out(equation.result, layout),), rows=rows)
