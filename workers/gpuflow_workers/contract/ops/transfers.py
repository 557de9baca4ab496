"""Operations that send rows between ranks, and the kernels on either side of an exchange plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..analyses import Analysis, exchanged
from ..generic import Resize
from ..ir import AnalysedOp, Axes, Axis, Equation, Kind, Layout, Op, Pin, Var
from ..rules import ROW, Index, Placer, Writer
from ..sizes import Sizes
from ..splits import Split, overlap

Runs = list[tuple[int, slice]]
"""Peers, each with a run of this rank's rows. Between two ranks, both list them in one order."""


@dataclass(frozen=True)
class Resplit(Op):
    """Its operand, with the first axis in this split."""

    split: Split
    is_placed = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return (tuple(range(len(equation.result.shape))),)

    def resized(self, resize: Resize) -> "Resplit":
        return Resplit(resize.split(self.split))

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return args[0]

    def pins(self, equation: Equation) -> Iterable[tuple[Axis, Pin]]:
        return [((equation.result, 0), self.split)]

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        return [[(equation.result, 0), (equation.args[0], 0)]]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        return [placer.coerce(equation.args[0], Layout(0, self.split))]


class TransferOp(Op):
    kind = Kind.TRANSFER
    runs_after_end = True
    is_traced = False
    sends_whole: ClassVar[bool] = False
    """Whether its runs count copies of the whole operand, and not rows."""

    @property
    def brings_halo(self) -> bool:
        """Whether its reader has rows that can start without it."""
        return False

    def faults(self, equation: Equation) -> Iterator[str]:
        (source,), result = equation.args, equation.result
        if (source.dtype, source.axis, source.width) != (result.dtype, result.axis, result.width):
            yield "the rows that arrive are not like those that leave"

    def runs(self, sizes: Sizes, source: Var, result: Var) -> tuple[Runs, Runs]:
        """What the rank sends and what it receives. The variables have their true sizes."""
        raise NotImplementedError

    def crossing(self, sizes: Sizes, source: Var, result: Var) -> int:
        """How many values leave one rank for another, over all ranks."""
        sends = (
            run.stop - run.start
            for rank in range(sizes.ranks)
            for peer, run in self.runs(sizes.on_rank(rank, sizes.analysed), source, result)[0]
            if peer != rank
        )
        return sum(sends) * (source.size if self.sends_whole else source.width)

    def word(self, equation: Equation) -> str:
        return "redistribute"


@dataclass(frozen=True)
class Move(TransferOp):
    """From a contiguous split to another, or to every rank."""

    def runs(self, sizes: Sizes, source: Var, result: Var) -> tuple[Runs, Runs]:
        has, needs, peers = source.rows(sizes.rank), result.rows(sizes.rank), range(sizes.ranks)
        return (
            [(peer, overlap(has, result.rows(peer))) for peer in peers],
            [(peer, overlap(needs, source.rows(peer))) for peer in peers],
        )


@dataclass(frozen=True)
class AllGather(TransferOp):
    """Stacks every rank's partial result along a new last axis."""

    sends_whole = True

    def faults(self, equation: Equation) -> Iterator[str]:
        if equation.result.shape[:-1] != equation.args[0].shape or equation.args[0].split:
            yield "the result is not a stack of whole operands"

    def runs(self, sizes: Sizes, source: Var, result: Var) -> tuple[Runs, Runs]:
        peers = range(sizes.ranks)
        return [(peer, slice(0, 1)) for peer in peers], [(p, slice(p, p + 1)) for p in peers]

    def word(self, equation: Equation) -> str:
        return "all-gather"


@dataclass(frozen=True)
class Exchange(AnalysedOp, TransferOp):
    """Brings each rank the rows that an exchange plan names, from the array or from its `Pack`."""

    is_halo: bool

    @property
    def brings_halo(self) -> bool:
        return self.is_halo

    def runs(self, sizes: Sizes, source: Var, result: Var) -> tuple[Runs, Runs]:
        plan = sizes.analysed[self.via].exchange
        return list(enumerate(plan.sends)), list(enumerate(plan.receives.runs()))

    def crossing(self, sizes: Sizes, source: Var, result: Var) -> int:
        return result.size

    def word(self, equation: Equation) -> str:
        return "halo" if self.is_halo else "gather"


@dataclass(frozen=True)
class _ByTable(AnalysedOp):
    """Picks rows of its operands by a table of an exchange plan."""

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        result = equation.result
        axes = tuple(None if axis == result.axis else axis for axis in range(len(result.shape)))
        return (axes,) * len(equation.args)

    def gathers(self, equation: Equation) -> bool:
        return True


@dataclass(frozen=True)
class Pack(_ByTable):
    """The rows that other ranks need, grouped by rank."""

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        row = f"{writer.table(self.via, 'pack')}[{ROW}]"
        return writer.operand(equation.args[0], self.operand_axes(equation)[0], index, row)

    def word(self, equation: Equation) -> str:
        return "pack"


@dataclass(frozen=True)
class Unpack(_ByTable):
    """Each row of a gather, from the rank's own rows or from those that it has received."""

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        (own, received), (axes, _) = equation.args, self.operand_axes(equation)
        place = writer.let(f"{writer.table(self.via, 'places')}[{ROW}]")
        count = writer.length(own, own.axis)
        near = writer.operand(own, axes, index, place)
        far = writer.operand(received, axes, index, f"({place} - {count})")
        return f"{place} < {count} ? {near} : {far}"

    def word(self, equation: Equation) -> str:
        return "gather"


def received(
    placer: Placer, x: Var, via: Analysis, typical: int, is_halo: bool = False, packs: bool = True
) -> Var:
    """Emits the exchange that brings each rank its rows of `x`. `typical` guesses their number."""

    def emit(op: Op, source: Var, side: str) -> Var:
        shape = (*x.shape[: x.axis], typical, *x.shape[x.axis + 1 :])
        layout = Layout(x.axis, exchanged(via, side, typical))
        return placer.emit(op, [source], shape, x.dtype, layout)

    return emit(Exchange(via, is_halo), emit(Pack(via), x, "sent") if packs else x, "received")


def gathered(placer: Placer, x: Var, via: Analysis, split: Split) -> Var:
    """Emits the gather of the rows of `x` that an exchange plan picks, into this split."""
    shape = (*x.shape[: x.axis], split.total, *x.shape[x.axis + 1 :])
    args = [x, received(placer, x, via, split.total)]
    return placer.emit(Unpack(via), args, shape, x.dtype, Layout(x.axis, split))
