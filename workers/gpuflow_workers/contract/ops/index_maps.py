"""Slices, shifts, rolls, padding and reshapes: an operand that is read at computed positions.

Where a map crosses the split axis, a rank reads its own rows where they lie, and gets the rest of
its window as a *shadow*.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..generic import Resize, SplitName
from ..ir import Axes, Axis, Equation, Layout, Op, Shape, Var
from ..rules import Index, Namer, Placer, Writer
from ..sizes import Late, Sizes, even, first_row_in
from ..splits import Split, overlap
from .transfers import Runs, TransferOp

_NEAR = 4
_SPARSE_STEP = 16
"""With a longer step than this, a window would be mostly rows that nobody reads."""


class AxisMap(NamedTuple):
    """One axis of an operand is read at `(start + the sum of step * label) // divisor`."""

    steps: tuple[tuple[int, int], ...]
    """Labels with their steps. The first has the longest step."""
    start: int = 0
    divisor: int = 1
    beyond: Literal["never", "edge", "unused", "wrap", "modulo"] = "never"
    """What is read past the ends of the axis. "edge" is the nearest row, and "unused" any row,
    since nothing uses the value. "wrap" wraps around once, and "modulo" any number of times.
    """

    @classmethod
    def plain(cls, label: int) -> "AxisMap":
        return cls(((label, 1),))

    @property
    def label(self) -> int:
        return self.steps[0][0]

    @property
    def step(self) -> int:
        return self.steps[0][1]

    @property
    def is_shift(self) -> bool:
        return self.steps == ((self.label, 1),) and self.divisor == 1

    def resized(self, resize: Resize) -> "AxisMap":
        steps = tuple((label, resize.extent(step)) for label, step in self.steps)
        return AxisMap(steps, resize.extent(self.start), resize.extent(self.divisor), self.beyond)

    def at(self, labels: Any, length: int) -> Any:
        """The positions for given values of the labels, before any wrapping."""
        raw = (self.start + sum(step * labels[label] for label, step in self.steps)) // self.divisor
        return np.clip(raw, 0, length - 1) if self.beyond in ("edge", "unused") else raw


class Window(NamedTuple):
    """The run of an operand's split axis that each rank's rows of a result read."""

    map: AxisMap
    source: Split
    result: Split
    extents: Shape

    def of(self, sizes: Sizes, rank: int) -> slice:
        own, by = sizes.split(self.result).rows(rank), self.map.resized(sizes)
        runs = [slice(0, sizes.extent(n)) for n in self.extents]
        runs[by.label] = own
        if any(run.start == run.stop for run in runs):
            return slice(0, 0)
        ends, length = [], sizes.split(self.source).total
        for is_high in (False, True):
            corner = {
                a: runs[a].stop - 1 if (s > 0) == is_high else runs[a].start for a, s in by.steps
            }
            ends.append(int(by.at(corner, length)))
        return slice(ends[0], ends[1] + 1)

    def held(self, sizes: Sizes, rank: int) -> int:
        """How many of its window's rows a rank has itself."""
        common = overlap(self.of(sizes, rank), sizes.split(self.source).rows(rank))
        return common.stop - common.start


def _shadow_split(sizes: Sizes, window: Window) -> Split:
    runs = (window.of(sizes, rank) for rank in range(sizes.ranks))
    return Split(tuple(r.stop - r.start - window.held(sizes, k) for k, r in enumerate(runs)))


def _image_split(sizes: Sizes, by: AxisMap, source: Split, total: int) -> Split:
    """The split that puts each row of a result on the rank of the first row that it reads."""
    by, total = by.resized(sizes), sizes.extent(total)
    cuts = (-((by.start - bound * by.divisor) // by.step) for bound in sizes.split(source).bounds)
    return Split.between([0, *np.clip(list(cuts)[1:-1], 0, total), total])


@dataclass(frozen=True)
class Shadow(TransferOp):
    """Brings each rank the rows of its window that it does not hold, in their order."""

    window: Window

    def runs(self, sizes: Sizes, source: Var, result: Var) -> tuple[Runs, Runs]:
        assert source.split
        rank, window, total = sizes.rank, self.window, source.split.total
        own, mine, held = source.rows(rank), window.of(sizes, rank), window.held(sizes, rank)
        sends, receives = [], []
        for peer, theirs in enumerate(source.split.runs()):
            wanted = window.of(sizes, peer)
            for turn in (-total, 0, total) if window.map.beyond == "wrap" else (0,):
                if turn or peer != rank:
                    sends.append((peer, overlap(own, _moved(wanted, -turn))))
                    piece = overlap(mine, _moved(theirs, turn))
                    is_after = mine.start + piece.start >= own.stop
                    receives.append((peer, _moved(piece, -held * is_after)))
        return sends, receives

    def word(self, equation: Equation) -> str:
        return "halo"


def _moved(run: slice, by: int) -> slice:
    return slice(run.start + by, run.stop + by)


@dataclass(frozen=True)
class Reindex(Op):
    """Reads each axis of its operand by a map. With a `window`, a second operand is the shadow."""

    maps: tuple[AxisMap, ...]
    window: Window | None = None

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        shape = equation.result.shape
        axes = tuple(
            by.label if by == AxisMap.plain(by.label) and shape[by.label] == length else None
            for by, length in zip(self.maps, equation.args[0].shape, strict=True)
        )
        return (axes,) * len(equation.args)

    def resized(self, resize: Resize) -> "Reindex":
        return Reindex(tuple(by.resized(resize) for by in self.maps))

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        (x,), shape = args, equation.result.shape
        if not equation.result.size:
            return np.empty(shape, x.dtype)
        labels = np.indices(shape, sparse=True)
        return x[tuple(by.at(labels, n) % n for by, n in zip(self.maps, x.shape, strict=True))]

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        x, result = equation.args[0], equation.result
        for axis, by in enumerate(self.maps):
            if by.is_shift and x.shape[axis] == result.shape[by.label]:
                yield [(result, by.label), (x, axis)]

    def suggestion(self, equation: Equation, layout: Layout, ranks: int) -> Layout | None:
        by, x = self.maps[layout.axis], equation.args[0]
        if not layout.split or by.beyond == "modulo":
            return None
        source, total = layout.split.contiguous, equation.result.shape[by.label]
        if by.is_shift and total == x.shape[layout.axis]:
            return Layout(by.label, source)
        if ranks == 1 or by.step < 0:
            return Layout(by.label, even(total))
        return Layout(by.label, SplitName((total,), None, _image_split, (by, source, total)))

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        x, result = equation.args[0], equation.result
        suggested = (
            x.layout
            and self.gathers(equation)
            and self.suggestion(equation, x.layout, placer.ranks)
        )
        if not (x.split and suggested and suggested.split):
            return super().place(placer, equation)
        by, source, split = self.maps[x.axis], x.split.contiguous, suggested.split
        x = placer.coerce(x, Layout(x.axis, source))
        if (
            inferred := placer.inferred_split(result, by.label)
        ) and by.step <= _SPARSE_STEP * by.divisor:
            split = inferred.contiguous
        op, args = self, [x]
        is_local = len(by.steps) == 1 and by.beyond == "never" and by.step > 0
        if placer.ranks > 1 and not (is_local and split == suggested.split):
            op = Reindex(self.maps, window := Window(by, source, split, result.shape))
            layout = Layout(x.axis, SplitName((1,), None, _shadow_split, (window,)))
            shape = (*x.shape[: x.axis], 1, *x.shape[x.axis + 1 :])
            args.append(placer.emit(Shadow(window), [x], shape, x.dtype, layout))
        return [placer.emit(op, args, result.shape, result.dtype, Layout(by.label, split))]

    def gathers(self, equation: Equation) -> bool:
        x = equation.args[0]
        return bool(x.split) and self.operand_axes(equation)[0][x.axis] is None

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        x, *shadow = equation.args
        at = [
            self._position(writer, x, axis, index) if label is None else index[label]
            for axis, label in enumerate(self.operand_axes(equation)[0])
        ]
        if not (x.split and self.gathers(equation)):
            return writer.element(x, at)
        position = at[x.axis]
        start = writer.number(first_row_in(x.split), ("first", x.split))
        type_ = "int" if x.row_major and not self.window else "int64"
        at[x.axis] = own = writer.let(f"{position} - {start}", type_)
        near = writer.element(x, at)
        if not (window := self.window):
            return near
        first = writer.number(Late(lambda sizes: window.of(sizes, sizes.rank).start))
        held = writer.number(Late(lambda sizes: window.held(sizes, sizes.rank)))
        at[x.axis] = f"({position} - {first} - ({own} < 0 ? 0 : {held}))"
        is_own = f"{own} >= 0 && {own} < {writer.length(x, x.axis)}"
        return f"{is_own} ? {near} : {writer.element(shadow[0], at)}"

    def _position(self, writer: Writer, x: Var, axis: int, index: Index) -> str:
        """The C expression for the position read along an axis.

        Offsets are kernel arguments, so a new one compiles nothing, except for those of a grid's
        near neighbours.
        """
        by, terms = self.maps[axis], []
        is_near = x.row_major and by.is_shift and abs(by.start) <= _NEAR
        # Addresses take most of a stencil's time, and 32 bits suffice along an axis that is not
        # split.
        type_ = "int" if is_near and not (axis == x.axis and writer.has_peers) else "int64"
        for label, step in by.steps:
            factor = {1: "+", -1: "-"}.get(step) or f"+ {writer.number(step)} *"
            terms.append(f"{factor} ({type_}){writer.id_of(index[label])}")
        raw = f"({by.start if is_near else writer.number(by.start)} {' '.join(terms)})"
        raw = writer.let(raw if by.divisor == 1 else f"{raw} / {writer.number(by.divisor)}", type_)
        if by.beyond == "never" or (by.beyond == "wrap" and self.window and axis == x.axis):
            return raw
        length = f"({type_}){writer.extent(x.shape[axis])}"
        bounded = {
            "edge": f"LESSER({raw} < 0 ? 0 : {raw}, {length} - 1)",
            "wrap": f"{raw} + ({raw} < 0 ? {length} : {raw} >= {length} ? -{length} : 0)",
            "modulo": f"{raw} % {length}",
        }
        return writer.let(bounded.get(by.beyond, bounded["edge"]), type_)

    def word(self, equation: Equation) -> str:
        return "shift" * self.gathers(equation)

    def share(self, equation: Equation, var: Var) -> float:
        is_narrower = var == equation.args[0] and not self.gathers(equation)
        return min(1, equation.result.width / max(1, var.width)) if is_narrower else 1

    def text(self, namer: Namer, equation: Equation) -> str:
        def position(by: AxisMap) -> str:
            terms = [
                f"{namer.extent(step)}{namer.label(label)}".removeprefix("1" * (step == 1))
                for label, step in by.steps
            ]
            start, divisor = namer.extent(by.start), namer.extent(by.divisor)
            text = " + ".join(terms) + f" {'-' if start < 0 else '+'} {abs(start)}" * bool(start)
            text = text if divisor == 1 else f"({text}) // {divisor}"
            return text if by.beyond in ("never", "unused") else f"{by.beyond}({text})"

        x, *shadow = map(namer.name, equation.args)
        return " or ".join([f"{x}[{', '.join(map(position, self.maps))}]", *shadow])
