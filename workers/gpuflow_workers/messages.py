"""The sends and receives that make up a transfer, as one rank sees it."""

from collections.abc import Iterator

from .frame import Frame
from .ir import Equation, Gather, Halo, Split, Var
from .plan import Transfer
from .transports.base import Message

Runs = list[slice]
"""For each peer, a run of this rank's rows."""


def messages(
    transfer: Transfer, frame: Frame, rank: int, ranks: int
) -> tuple[list[Message], list[Message]]:
    sends: list[Message] = []
    receives: list[Message] = []
    for equation in transfer.equations:
        source, target = equation.args[-1], equation.result
        if isinstance(equation.op, Gather):
            nbytes, into = source.nbytes(rank), frame.address(target)
            sends += [Message(peer, frame.address(source), nbytes) for peer in range(ranks)]
            receives += [Message(peer, into + peer * nbytes, nbytes) for peer in range(ranks)]
        else:
            outgoing, incoming = _runs(equation, frame, rank, ranks)
            sends += _by_column(source, outgoing, frame, rank)
            receives += _by_column(target, incoming, frame, rank)
    return [m for m in sends if m.nbytes], [m for m in receives if m.nbytes]


def _runs(equation: Equation, frame: Frame, rank: int, ranks: int) -> tuple[Runs, Runs]:
    if isinstance(equation.op, Halo):
        halo = frame[equation.args[0]].halo
        return _each_run(halo.sends), _each_run(halo.receives)
    source, target = equation.args[0], equation.result
    return (
        [_overlap(source.rows(rank), target.rows(peer)) for peer in range(ranks)],
        [_overlap(target.rows(rank), source.rows(peer)) for peer in range(ranks)],
    )


def _each_run(split: Split) -> Runs:
    return [split.rows(peer) for peer in range(len(split.sizes))]


def _overlap(own: slice, other: slice) -> slice:
    start = max(own.start, other.start)
    return slice(start - own.start, max(start, min(own.stop, other.stop)) - own.start)


def _by_column(var: Var, runs: Runs, frame: Frame, rank: int) -> Iterator[Message]:
    size, own = var.dtype.itemsize, var.rows(rank)
    for column in range(var.width):
        start = frame.address(var) + column * (own.stop - own.start) * size
        for peer, run in enumerate(runs):
            yield Message(peer, start + run.start * size, (run.stop - run.start) * size)
