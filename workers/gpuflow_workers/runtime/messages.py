"""The sends and receives that make up a transfer, as one rank sees it."""

from collections.abc import Iterator

from ..contract.ir import Var
from ..contract.ops.transfers import Runs, TransferOp
from ..contract.plan import Transfer
from ..transports.base import Message
from .frame import Frame


def messages(transfer: Transfer, frame: Frame) -> tuple[list[Message], list[Message]]:
    sends: list[Message] = []
    receives: list[Message] = []
    sizes = frame.executable.sizes
    for equation in transfer.equations:
        op, (source, target) = equation.op, map(frame.typed, (*equation.args, equation.result))
        assert isinstance(op, TransferOp)
        outgoing, incoming = op.runs(sizes, source, target)
        whole = source.nbytes(sizes.rank) if op.sends_whole else None
        sends += _messages(source, outgoing, whole, frame)
        receives += _messages(target, incoming, whole, frame)
    return [m for m in sends if m.nbytes], [m for m in receives if m.nbytes]


def _messages(var: Var, runs: Runs, whole: int | None, frame: Frame) -> Iterator[Message]:
    """Each column has its own, unless the runs count copies of a `whole` array."""
    size, own = (
        var.dtype.itemsize if whole is None else whole,
        var.rows(frame.executable.sizes.rank),
    )
    for column in range(var.width if whole is None else 1):
        start = frame.address(var) + column * (own.stop - own.start) * size
        for peer, run in runs:
            yield Message(peer, start + run.start * size, (run.stop - run.start) * size)
