"""Operations at indices that are data: a gather, its transpose, and the update of one row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analyses import Gathering, Segments
from ..ir import REPLICATED, Axes, Axis, Equation, Layout, Op, Pin, Rows, StandaloneOp, Var
from ..rules import Index, Launcher, Namer, Placer, Writer
from ..sizes import even, first_row_in
from .elementwise import Const, Iota, Map, align
from .products import RowProduct, Semiring
from .reductions import Reduce, over_ranks
from .transfers import gathered, received


@dataclass(frozen=True)
class _AtIndex(Op):
    """An operation at an index, which is its second operand.

    The index is clipped to the axis, so that a bad one fails its check and crashes nothing.

    `steps` marks an axis that counts a loop's steps. Such an axis is never split.
    """

    axis: int
    steps: bool = False

    def pins(self, equation: Equation) -> Iterable[tuple[Axis, Pin]]:
        return [((equation.args[0], self.axis), "whole")] if self.steps else []

    def _position(self, writer: Writer, equation: Equation, index: Index) -> str:
        position = writer.operand(equation.args[1], self.operand_axes(equation)[1], index)
        return f"CLAMP({position}, {writer.length(equation.args[0], self.axis)} - 1)"

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"{type(self).__name__.lower()}({namer.names(equation.args)}, axis={self.axis})"


def _is_at(placer: Placer, index: Var, rows: Rows) -> Var:
    """A mask over the rows, true at `index`."""
    shape, layout = (rows.split.total,), Layout(0, rows.split)
    positions = placer.emit(Iota(), [], shape, index.dtype, layout)
    return placer.emit(Map("equal", ((0,), ())), [positions, index], shape, bool, layout)


@dataclass(frozen=True)
class Take(_AtIndex):
    """`np.take(x, index, axis)`, for a scalar or a vector of indices."""

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        axis, labels = self.axis, tuple(range(len(equation.result.shape)))
        if equation.args[1].shape:
            return (*labels[:axis], None, *labels[axis + 1 :]), (axis,)
        return (*labels[:axis], None, *labels[axis:]), ()

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return np.take(args[0], args[1], self.axis, mode="clip")

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        (x, ids), result = equation.args, equation.result
        if not (x.split and self.gathers(equation)):
            return super().place(placer, equation)
        if not ids.shape:
            return self._one_row(placer, equation)
        split = placer.inferred_split(result, self.axis) or ids.split or even(ids.shape[0])
        if placer.ranks == 1:
            return [placer.emit(self, [x, ids], result.shape, x.dtype, Layout(x.axis, split))]
        if (position := placer.resident(ids)) is None:
            return super().place(placer, equation)
        return [gathered(placer, x, Gathering(position, x.split, split), split)]

    def _one_row(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        """Takes one row of a split axis, by clearing the other rows and OR-ing the bits.

        A sum would lose the sign of -0.
        """
        (x, index), result = equation.args, equation.result
        assert x.split
        if x.is_wide and placer.ranks == 1 and (layout := placer.inferred_layout(result)).split:
            return [placer.emit(self, [x, index], result.shape, x.dtype, layout)]
        if x.is_wide and not x.split.order:  # the mask would cost a pass over all of it
            shape = (*x.shape[: self.axis], placer.ranks, *x.shape[self.axis + 1 :])
            layout = Layout(self.axis, even(placer.ranks))
            masked = placer.emit(OwnRow(self.axis), [x, index], shape, x.dtype, layout)
        else:
            mask = _is_at(placer, index, Rows(self.axis, x.split))
            zero = placer.emit(Const(0), [], (), x.dtype, REPLICATED)
            choose = Map("where", ((self.axis,), tuple(range(len(x.shape))), ()))
            masked = placer.emit(choose, [mask, x, zero], x.shape, x.dtype, x.layout)
        last = len(x.shape) - 1
        axes = tuple(last if label is None else label for label in self.operand_axes(equation)[0])
        union = Reduce("merge_bits", "copy", (axes,), (masked.shape[self.axis],))
        return union.place(placer, Equation(union, (masked,), equation.results))

    def gathers(self, equation: Equation) -> bool:
        x = equation.args[0]
        return bool(x.split) and x.axis == self.axis

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        position = self._position(writer, equation, index)
        return writer.operand(equation.args[0], self.operand_axes(equation)[0], index, position)

    def word(self, equation: Equation) -> str:
        return "gather" * self.gathers(equation)

    def share(self, equation: Equation, var: Var) -> float:
        is_narrower = var == equation.args[0] and not self.gathers(equation)
        return equation.result.width / max(1, var.width) if is_narrower else 1


@dataclass(frozen=True)
class OwnRow(_AtIndex):
    """Gives each rank the row at a scalar index if the rank holds it, and otherwise zeros."""

    is_traced = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        labels = range(len(equation.result.shape))
        return tuple(None if label == self.axis else label for label in labels), ()

    def gathers(self, equation: Equation) -> bool:
        return True

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        x, wanted = equation.args
        row, is_own = own_position(writer, x, self.axis, writer.element(wanted, []))
        value = writer.operand(x, self.operand_axes(equation)[0], index, row)
        return f"{is_own} ? {value} : {writer.constant(0, x.dtype)}"


def own_position(writer: Writer, x: Var, axis: int, index: str) -> tuple[str, str]:
    """C expressions for an index within the rank's part, and for whether it lies there."""
    first = writer.number(first_row_in(x.split)) if x.split and axis == x.axis else 0
    position = writer.let(f"CLAMP({index}, {writer.number(x.shape[axis])} - 1) - {first}")
    return position, f"{position} >= 0 && {position} < {writer.length(x, axis)}"


@dataclass(frozen=True)
class Gather(Op):
    """Takes `(x, *ids)`, and reads each axis of `x` that follows no label at the next ids.

    The ids are clipped. If some are for the split axis, every rank gets all of `x`.
    """

    axes: tuple[Axes, ...]

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return self.axes

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        (x, *given), shape = args, equation.result.shape
        ids = (align(*pair, len(shape)) for pair in zip(given, self.axes[1:], strict=True))
        labels, pairs = np.indices(shape, sparse=True), zip(self.axes[0], x.shape, strict=True)
        return x[tuple(np.clip(next(ids), 0, n - 1) if a is None else labels[a] for a, n in pairs)]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        (x, *ids), result = equation.args, equation.result
        layout = placer.inferred_layout(result)
        if placer.ranks == 1 and layout.split and x.split and self.gathers(equation):
            return [placer.emit(self, [x, *ids], result.shape, x.dtype, layout)]
        return super().place(placer, equation)

    def gathers(self, equation: Equation) -> bool:
        x = equation.args[0]
        return bool(x.split) and self.axes[0][x.axis] is None

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        x, *given = equation.args
        ids = (writer.operand(*pair, index) for pair in zip(given, self.axes[1:], strict=True))
        at = [
            writer.let(f"CLAMP({next(ids)}, {writer.length(x, axis)} - 1)")
            if a is None
            else index[a]
            for axis, a in enumerate(self.axes[0])
        ]
        return writer.element(x, at)

    def word(self, equation: Equation) -> str:
        return "gather"


@dataclass(frozen=True)
class Put(_AtIndex):
    """Takes `(x, index, value)`, and gives `x` with `value` at the scalar `index` of an axis.

    If the index `is_fixed`, the array is laid out as a grid with a boundary, and not as a Krylov
    basis.
    """

    is_fixed: bool = False
    is_in_place = True

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        labels = tuple(range(len(equation.result.shape)))
        return labels, (), labels[: self.axis] + labels[self.axis + 1 :]

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        result = args[0].copy()
        position = np.clip(args[1], 0, result.shape[self.axis] - 1)
        np.moveaxis(result, self.axis, 0)[position] = args[2]
        return result

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        rows = placer.rows_for(equation, barred=[self.axis] * self.steps)
        (x, index, value), (x_axes, _, value_axes) = equation.args, equation.operand_axes()
        result = equation.result.laid_out(rows_layout := rows and Layout(*rows))
        is_of_a_grid = self.is_fixed or len(x.shape) > 2 or (rows and rows.label == self.axis)
        if rows and result.is_wide and is_of_a_grid and not rows.split.order:
            axis = rows.label - (rows.label > self.axis)
            own = REPLICATED if rows.label == self.axis else Layout(axis, rows.split)
            value = placer.coerce(value, own) if own.split else placer.replicated(value)
            args = placer.coerce(x, rows_layout), index, value
            return placer.keep(Overwrite(self.axis), args, [result])
        if rows and rows.label == self.axis:
            choose = Map("where", ((rows.label,), value_axes, x_axes))
            equation = Equation(choose, (_is_at(placer, index, rows), value, x), equation.results)
        return [placer.aligned(equation, rows)]

    def write(self, writer: Writer, equation: Equation) -> None:
        (x, _, value), (x_axes, _, value_axes) = equation.args, equation.operand_axes()
        writer.fill(equation, lambda index: writer.operand(x, x_axes, index))
        if not equation.rows:
            writer.statement("BARRIER();")
        at = {self.axis: self._position(writer, equation, {})}
        writer.fill(equation, lambda index: writer.operand(value, value_axes, index), at)

    def share(self, equation: Equation, var: Var) -> float:
        if var == equation.result and self.axis != var.axis:
            return 1 / max(1, var.shape[self.axis])
        return var != equation.args[0]


@dataclass(frozen=True)
class Overwrite(StandaloneOp):
    """A `Put` into a wide array, whose threads run over the new values alone."""

    axis: int
    is_traced = False
    is_in_place = True

    def faults(self, equation: Equation) -> Iterator[str]:
        x, _, value = equation.args
        if value.shape != x.shape[: self.axis] + x.shape[self.axis + 1 :] or not x.split:
            yield "the values do not fit a split array"

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.overwrite(equation, self.axis)

    def share(self, equation: Equation, var: Var) -> float:
        return var == equation.args[2]

    def word(self, equation: Equation) -> str:
        return "put"


@dataclass(frozen=True)
class SegmentReduce(Op):
    """Takes `(values, ids)`, and folds each row of `values` into the result's row of its id.

    A row that no id names gets the identity of `combine`, which for a sum is -0.0. If
    `is_analysed`, the ids are constant, and are sorted once. If `is_short`, every rank has room for
    all of the result.
    """

    combine: str
    is_analysed: bool
    is_short: bool = False
    is_placed = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return (None, *range(1, len(equation.result.shape))), (None,)

    def faults(self, equation: Equation) -> Iterator[str]:
        yield from super().faults(equation)
        values, ids = equation.args
        if values.shape[:1] != ids.shape or ids.dtype.kind != "i":
            yield "it needs one whole id for each row of values"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        (values, ids), result = args, equation.result
        folded = np.full(result.shape, Semiring(self.combine, "second").identity(result.dtype))
        getattr(np, self.combine).at(folded, np.clip(ids, 0, len(folded) - 1), values)
        return folded

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        return [*super().aligned(equation), [(var, 0) for var in equation.args]]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        (values, ids), result = equation.args, equation.result
        inferred, is_alone = placer.inferred_split(result, 0), placer.ranks == 1
        source = (not values.axis and values.split) or placer.inferred_split(values, 0)
        position = placer.resident(ids) if self.is_analysed else None
        if position is not None and (inferred or is_alone):
            source, split = source or even(ids.shape[0]), inferred or even(result.shape[0])
            via, args = (
                Segments(position, source, split),
                [placer.coerce(values, Layout(0, source))],
            )
            if not is_alone:
                args.append(received(placer, args[0], via, source.total, is_halo=True))
            op = RowProduct(via, Semiring(self.combine, "second"), False, not is_alone)
            return [placer.emit(op, args, result.shape, result.dtype, Layout(0, split))]
        inferred = None if self.is_short and not is_alone else inferred
        # A short result is the sum of each rank's own. For a long one, every rank sees all items.
        items = Layout(0, source if is_alone or not inferred else None)
        args = [placer.coerce(var, items) for var in equation.args]
        layout = Layout(0, inferred and inferred.contiguous)
        (own,) = placer.keep(Scatter(self.combine), args, [result.laid_out(layout)])
        return [over_ranks(placer, own, self.combine) if items.split and not inferred else own]

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"segment_{self.combine}({namer.names(equation.args)})"


@dataclass(frozen=True)
class Scatter(StandaloneOp):
    """A `SegmentReduce` of one rank's items into its rows, by ids that are not sorted first."""

    combine: str
    is_traced = False

    def faults(self, equation: Equation) -> Iterator[str]:
        values, ids = equation.args
        if values.split != ids.split or values.axis or equation.result.axis:
            yield "its rows do not lie as its ids do"

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.scatter(equation, self.combine)

    def word(self, equation: Equation) -> str:
        return "scatter"

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"scatter_{self.combine}({namer.names(equation.args)})"
