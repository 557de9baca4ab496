"""The sends and receives that make up a transfer, as one rank sees it."""

from collections.abc import Iterator

from ..contract.ir import Equation, Gather, Halo, Shadow, Shift, Shuffle, Var
from ..contract.plan import Transfer
from ..contract.splits import Split, overlap
from ..transports.base import Message
from .frame import Frame

Runs = list[tuple[int, slice]]
"""Peers, each with a run of this rank's rows."""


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
    source, target = equation.args[-1], equation.result
    match equation.op:
        case Halo():
            halo = frame[equation.args[0]].halo
            return list(enumerate(halo.sends)), list(enumerate(halo.receives.runs()))
        case Shuffle(split, into):
            leaving, arriving = map(frame.route(split).side, (not into, into))
            return list(enumerate(leaving.runs)), list(enumerate(arriving.runs))
        case Shadow(shift):
            assert source.split
            return shadow_runs(shift, source.split, rank)
    return (
        [(peer, overlap(source.rows(rank), target.rows(peer))) for peer in range(ranks)],
        [(peer, overlap(target.rows(rank), source.rows(peer))) for peer in range(ranks)],
    )


def shadow_runs(shift: Shift, split: Split, rank: int) -> tuple[Runs, Runs]:
    """A shadow is a window on the array, which repeats on either side if it is periodic."""

    def window(own: slice, turn: int) -> slice:
        length = min(abs(shift.by), own.stop - own.start)
        start = (own.start if shift.by > 0 else own.stop - length) - shift.by + turn * split.total
        return slice(start, start + length)

    own, turns = split.rows(rank), (-1, 0, 1) if shift.periodic else (0,)
    others = [(peer, theirs, turn) for peer, theirs in enumerate(split.runs()) for turn in turns]
    return (
        [(peer, overlap(own, window(theirs, turn))) for peer, theirs, turn in others],
        [(peer, overlap(window(own, turn), theirs)) for peer, theirs, turn in others],
    )


def _by_column(var: Var, runs: Runs, frame: Frame, rank: int) -> Iterator[Message]:
    size, own = var.dtype.itemsize, var.rows(rank)
    for column in range(var.width):
        start = frame.address(var) + column * (own.stop - own.start) * size
        for peer, run in runs:
            yield Message(peer, start + run.start * size, (run.stop - run.start) * size)
