"""The steps that the host drives: users' functions, feeds and taps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from typing import Any, ClassVar

import numpy as np

from ...support.arrays import is_cupy
from ..host_calls import call_on_blocks, call_on_host
from ..ir import REPLICATED, Axis, Equation, Kind, Layout, Op, Var
from ..rules import Placer
from ..sizes import even
from ..splits import Split


@dataclass(frozen=True)
class RowWise(Op):
    """An operation in which each rank makes its own rows of every result."""

    by_rows: tuple[bool, ...]
    """For each argument, whether a rank needs only its own rows of it, or all of it."""

    def faults(self, equation: Equation) -> Iterator[str]:
        own = (*compress(equation.args, self.by_rows), *equation.results)
        if len({var.shape[0] for var in own}) > 1:
            yield "its arrays differ in their rows"

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        own = (*equation.results, *compress(equation.args, self.by_rows))
        return [[(var, 0) for var in own]]

    def splits(self, placer: Placer, equation: Equation) -> tuple[Split | None, Split | None]:
        """The split that suits the results, and that of the first row-wise argument with one."""
        own = compress(equation.args, self.by_rows)
        given = next((var.split for var in own if var.split and not var.axis), None)
        return placer.inferred_split(equation.results[0], 0), given

    def place_in(self, placer: Placer, equation: Equation, split: Split | None) -> Sequence[Var]:
        layout = Layout(0, split or even(equation.results[0].shape[0]))
        pairs = zip(equation.args, chain(self.by_rows, repeat(False)), strict=False)
        args = [placer.coerce(x, layout) if own else placer.replicated(x) for x, own in pairs]
        return placer.keep(self, args, [var.laid_out(layout) for var in equation.results])


@dataclass(frozen=True)
class Call(Op):
    """An operation that the host drives. If `guarded`, its last argument is the checks' status."""

    guarded: bool = field(default=False, kw_only=True)
    kind = Kind.HOST
    name: ClassVar[str]
    """The name of the gpuflow function that the user called."""
    spends: ClassVar[str] = "host"
    """The activity that its time counts as."""

    def word(self, equation: Any) -> str:
        return self.name


@dataclass(frozen=True)
class _OnWholeArrays(Call):
    def faults(self, equation: Equation) -> Iterator[str]:
        if equation.args[0].is_array:
            yield "its first operand is not a function or a port"

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        return ()

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        return placer.keep(self, equation.args, [v.laid_out(REPLICATED) for v in equation.results])


@dataclass(frozen=True)
class Host(_OnWholeArrays):
    """Rank 0 calls its first argument on the rest, and sends every rank the results."""

    name = "on_host"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return call_on_host(args[0], [x.copy() for x in args[1:]], equation.results)

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        args = tuple(map(placer.replicated, equation.args))
        return super().place(placer, Equation(self, args, equation.results))


@dataclass(frozen=True)
class MapBlocks(Call, RowWise):
    """Each rank calls its first argument on the rest."""

    keeps_order: bool = False
    """Whether its copies lie as the arrays do. To give them C's order, CuPy compiles a kernel."""
    name = "map_blocks"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        results = [np.zeros(var.shape, var.dtype) for var in equation.results]
        if len(results[0]):
            call_on_blocks(args[0], [x.copy()[()] for x in args[1:]], results, np)
        return results

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        inferred, given = self.splits(placer, equation)
        return self.place_in(placer, equation, (split := inferred or given) and split.contiguous)


@dataclass(frozen=True)
class Feed(_OnWholeArrays):
    """The next item from the client, through the port that is its argument."""

    name = spends = "feed"
    has_effect = True

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return [x.get() if is_cupy(x) else x.copy() for x in next(args[0])]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        results = [var.laid_out(from_host(placer.inferred_layout(var))) for var in equation.results]
        return placer.keep(self, equation.args, results)


@dataclass(frozen=True)
class Tap(_OnWholeArrays):
    """Sends arrays through the port that is its first argument. Its result holds nothing.

    If `conditional`, the second argument says whether to send them.
    """

    conditional: bool
    name = spends = "tap"
    has_effect = True

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        if not self.conditional or args[1]:
            args[0](*(x.copy()[()] for x in args[1 + self.conditional :]))
        return [np.zeros((), bool)]


def from_host(layout: Layout) -> Layout:
    """The layout in which host data arrives: contiguous, since only workers know a relabelling."""
    return Layout(layout.axis, layout.split and layout.split.contiguous)
