"""The sends and receives that make up a transfer, as one rank sees it.

A run of rows is one stretch of memory if the split axis is the slowest, and else a stretch of each
*column*. Each stretch is a message. Many short ones would each pay a message's latency, so those
are copied to scratch and travel as one.

That is done for a run with over 16 columns and under 4,096 rows.
"""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..codegen.context import EmitContext
from ..codegen.ctext.source import Buffer, Code, Routine, c_type
from ..contract.ir import Equation, Var
from ..contract.ops.transfers import Runs, TransferOp
from ..contract.plan import Transfer
from ..contract.sizes import Late, Sizes, late
from ..devices.base import Device
from ..transports.base import Message

_FEW_COLUMNS = 16
_LONG_STRETCH = 1 << 12
"""Stretches of this many rows are sent in place, which bounds the scratch."""


class _Stretch(NamedTuple):
    peer: int
    buffer: int
    offset: int
    nbytes: int


class _Joined(NamedTuple):
    """The stretches of one run, in an array and in scratch."""

    copy: Code
    array: int
    offset: int
    pitch: int
    """The rows from one column of the array to the next."""
    rows: int
    columns: int
    message: _Stretch


class _Side:
    """What a rank sends, or what it receives."""

    def __init__(self, scratch: Buffer | None, scratch_start: int = 0) -> None:
        self.stretches: list[_Stretch] = []
        self.joined: list[_Joined] = []
        self._scratch, self.scratch_end = scratch, scratch_start

    def add(self, op: TransferOp, var: Var, array: int, runs: Runs, rank: int, joins: bool) -> None:
        own, columns, size = var.rows(rank), _columns(var), var.dtype.itemsize
        inner = var.width // max(columns, 1)
        pitch = (own.stop - own.start) * inner
        if op.sends_whole:
            columns, inner, size = 1, 1, var.nbytes(rank)
        for peer, run in runs:
            rows, offset = (run.stop - run.start) * inner, run.start * inner * size
            if not rows * columns * size:
                continue
            if joins and rows < _LONG_STRETCH:
                assert self._scratch
                one = _Stretch(peer, self._scratch.index, self.scratch_end, rows * columns * size)
                self.scratch_end += -(-one.nbytes // 16) * 16  # any dtype may come next
                copy = _copy_columns(var.dtype)
                self.joined.append(_Joined(copy, array, offset, pitch, rows, columns, one))
                self.stretches.append(one)
            else:
                starts = (offset + column * pitch * size for column in range(columns))
                self.stretches += (_Stretch(peer, array, at, rows * size) for at in starts)

    def messages(self, addresses: Sequence[int]) -> list[Message]:
        return [Message(peer, addresses[buffer] + at, n) for peer, buffer, at, n in self.stretches]

    def copy(self, device: Device, addresses: Sequence[int], stream: Any, is_sent: bool) -> None:
        for copy, array, offset, pitch, rows, columns, message in self.joined:
            apart = addresses[array] + offset, pitch
            together = addresses[message.buffer] + message.offset, rows
            ends = (*together, *apart) if is_sent else (*apart, *together)
            routine = Routine(copy, (), device.blocks_for(rows * columns))
            device.launch(routine, [0, 0, *ends, rows, rows * columns], stream)


class Route(NamedTuple):
    """A transfer with its true sizes."""

    sent: _Side
    received: _Side


class Router:
    """Makes a transfer's route for any sizes."""

    def __init__(self, transfer: Transfer, context: EmitContext) -> None:
        self._equations = transfer.equations
        self._buffers = {var: context.buffer(var).index for var in transfer.reads + transfer.writes}
        self.codes = [_copy_columns(e.result.dtype) for e in transfer.equations if _is_wide(e)]
        self.route = Late(self._route)
        nbytes = late(lambda route: route.received.scratch_end, self.route)
        self.scratch = context.scratch(nbytes) if self.codes else None

    def _route(self, sizes: Sizes) -> Route:
        sent, arriving = _Side(self.scratch), []
        for equation in self._equations:
            op, (source,), target = equation.op, equation.args, equation.result
            assert isinstance(op, TransferOp)
            ends, joins = (sizes.var(source), sizes.var(target)), _is_wide(equation)
            outgoing, incoming = op.runs(sizes, *ends)
            sent.add(op, ends[0], self._buffers[source], outgoing, sizes.rank, joins)
            unit = ends[0] if op.sends_whole else ends[1]
            arriving.append((op, unit, self._buffers[target], incoming, sizes.rank, joins))
        received = _Side(self.scratch, sent.scratch_end)
        for each in arriving:
            received.add(*each)
        return Route(sent, received)


def _is_wide(equation: Equation) -> bool:
    assert isinstance(equation.op, TransferOp)
    return not equation.op.sends_whole and _columns(equation.result) > _FEW_COLUMNS


def _columns(var: Var) -> int:
    return prod(var.shape[: var.axis]) if var.row_major else var.width


@cache
def _copy_columns(dtype: np.dtype) -> Code:
    pointer = f"{c_type(dtype)} *"
    ends = (pointer, "to"), ("int64 ", "to_pitch"), (pointer, "from"), ("int64 ", "from_pitch")
    body = """
  EACH_BLOCK { EACH_ROW(int64, item, count) {
    const int64 column = item / rows, row = item - column * rows;
    to[column * to_pitch + row] = from[column * from_pitch + row];
  } }"""
    return Code((*ends, ("int64 ", "rows"), ("int64 ", "count")), (), body, name="copy columns")
