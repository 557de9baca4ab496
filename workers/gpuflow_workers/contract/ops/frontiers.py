"""A step of a graph traversal, whose cost is in proportion to its frontier's edges."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..analyses import COLUMNS, ENTRIES, ROWS, STORED_ENTRIES, PlacedRows, Traversed
from ..errors import InputError
from ..ir import REPLICATED, AnalysedOp, Axis, Equation, Layout, StandaloneOp, Var
from ..rules import Launcher, Placer
from .products import Semiring, halo_of
from .reductions import over_ranks

_TYPICAL_SHARE = 1 / 64


@dataclass(frozen=True)
class Advance(StandaloneOp):
    """Advances a frontier.

    It takes `(incoming, outgoing, values, marks, notes, cutoff, *weights)`, of which the first two
    are the patterns of the graph's transpose and of the graph. It gives the next frontier's arrays,
    size and best value.

    Each marked node whose value is no worse than `cutoff` makes an offer along each of its edges,
    and loses its mark. A node takes its best offer, and a mark, if that is better than its value.
    The `weights` are the values of the two patterns, or one scalar for all edges.

    The `notes` change no result. A rank may list its marked nodes in them, to save a search.
    """

    semiring: Semiring
    is_placed = False

    def faults(self, equation: Equation) -> Iterator[str]:
        if {var.shape[:1] for var in equation.args[:5]} != {equation.args[0].shape[1:]}:
            yield "the arrays are not over the graph's nodes"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        incoming, _, values, marks, notes, cutoff, weights, *_ = args
        is_least, worst = self.semiring.add == "minimum", self.semiring.identity(values.dtype)
        is_better, fold = (np.less, np.fmin) if is_least else (np.greater, np.fmax)
        waits = (marks != 0) & is_better(cutoff, values)
        offers, is_sent = values[incoming.indices], ((marks != 0) & ~waits)[incoming.indices]
        if self.semiring.multiply != "second":
            with np.errstate(all="ignore"):
                offers = getattr(np, self.semiring.multiply)(weights.astype(values.dtype), offers)
        targets = np.repeat(np.arange(len(values)), np.diff(incoming.indptr))
        best = np.full_like(values, worst)
        fold.at(best, targets[is_sent], offers[is_sent] + 0)
        values = np.where(improves := is_better(best, values), best, values)
        marks = (improves | waits).astype(marks.dtype)
        return [values, marks, notes, marks.sum(), fold.reduce(values[marks != 0], initial=worst)]

    def multiplied(self, equation: Equation) -> Iterable[Var]:
        return equation.args[:1]

    def bound(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        incoming, outgoing, *rest = equation.args
        nodes = [(var, 0) for var in (*rest[:3], *equation.results[:3])]
        entries = zip(((incoming, ENTRIES), (outgoing, STORED_ENTRIES)), rest[4:], strict=False)
        weights = [[axis, (var, 0)] for axis, var in entries if var.shape]
        return [[(incoming, ROWS), (incoming, COLUMNS), *nodes], *weights]

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        return ()

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        incoming, outgoing = map(placer.pattern, equation.args[:2])
        partition, (cutoff, *weights) = incoming.placed, equation.args[5:]
        assert partition
        if partition.rows != partition.columns:
            raise InputError("a graph's rows and columns must have the same split")
        via = Traversed(PlacedRows(incoming.input, partition), outgoing.input)
        nodes = Layout(0, partition.rows)
        arrays = [placer.coerce(var, nodes) for var in equation.args[2:5]]
        if weights[0].shape:
            entries = [partition.entries, *[outgoing.stored.entries] * (placer.ranks == 1)]
            weights = list(map(placer.coerce, weights, (Layout(0, split) for split in entries)))
        halos = [halo_of(placer, var, via, partition) for var in arrays[:2] if partition.halo]
        results = [var.laid_out(nodes if var.shape else REPLICATED) for var in equation.results]
        op = Relax(via, self.semiring, bool(halos))
        *arrays, size, best = placer.keep(op, [*arrays, cutoff, *halos, *weights], results)
        return [*arrays, over_ranks(placer, size, "add"), over_ranks(placer, best, op.semiring.add)]


class RelaxOperands(NamedTuple):
    cutoff: Var
    halos: Sequence[Var]
    """The halos of the values and the marks, or none."""
    weights: Sequence[Var]
    """With several ranks, there are only the incoming edges' weights."""


@dataclass(frozen=True)
class Relax(AnalysedOp, StandaloneOp):
    """An `Advance` into a rank's own nodes, in place. Its size and best value are per rank."""

    via: Traversed
    semiring: Semiring
    has_halo: bool

    def operands(self, equation: Equation) -> RelaxOperands:
        cutoff, *rest = equation.args[3:]
        return RelaxOperands(cutoff, rest[: 2 * self.has_halo], rest[2 * self.has_halo :])

    def faults(self, equation: Equation) -> Iterator[str]:
        if len({var.split for var in (*equation.args[:3], *equation.results[:3])}) != 1:
            yield "the arrays are not split alike"

    def updates(self, equation: Equation) -> int:
        return 3

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.relax(equation)

    def share(self, equation: Equation, var: Var) -> float:
        return _TYPICAL_SHARE

    def word(self, equation: Equation) -> str:
        return "advance"
