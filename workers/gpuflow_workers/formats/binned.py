"""The binned format, for rows of very different lengths, such as a power-law graph's.

Rows are cut into pieces, and a piece is dealt out to 1 to 32 lanes by its length. The lanes,
longest first, are the rows of a sliced matrix, which therefore has almost no padding. Columns
are renumbered by falling use, so that the entries read most often share cache lines.

A product is three steps: gather the operand in that order, sum each piece, and, inside the
fused kernel, add up each row's pieces.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..codegen import scalars
from ..codegen.dialects import WARP
from ..codegen.source import ENDED, Buffer, Routine, Source
from ..codegen.tiles import each_column, each_tile
from ..devices.base import Device
from .base import DeviceCSR, Format, Operand
from .sliced import Sliced, survey_rows

_LANE_LENGTH = 32
"""A piece gets more lanes until each has at most this many entries."""
_PIECE_LENGTH = 64 * WARP


class Binned(Format):
    def __init__(self, matrix: DeviceCSR, device: Device, like: "Binned | None" = None) -> None:
        """`like` has the same structure, whose entries are then shared."""
        self._device = device
        xp = device.xp
        row_of_entry = _owners(xp, matrix.indptr, matrix.nnz)
        labels = self._renumber_columns(matrix)
        by_label = xp.argsort(row_of_entry * len(self._used) + labels)
        lane_starts, places = self._deal(matrix, row_of_entry)
        self._order = order = xp.empty(matrix.nnz, matrix.indptr.dtype)
        order[places] = by_label
        lanes = DeviceCSR(lane_starts, labels[order], matrix.data[order], len(self._used))
        survey = survey_rows(lanes, device, WARP)
        self._lanes: Sliced = Sliced(lanes, device, survey, like._lanes if like else None)

    @property
    def arrays(self) -> list[Any]:
        own = (self._used, self._first_piece, self._piece_of_lane, self._siblings, self._order)
        return [*self._lanes.arrays, *(array for array in own if array is not None)]

    @property
    def description(self) -> str:
        return self._lanes.description.replace(f"sliced by {WARP}", "binned")

    def refill(self, data: Any) -> bool:
        return self._lanes.refill(data[self._order])

    def seal(self) -> None:
        self._order = None
        self._lanes.seal()

    def _renumber_columns(self, matrix: DeviceCSR) -> Any:
        xp = self._device.xp
        uses = xp.bincount(matrix.indices, minlength=matrix.columns)
        self._used = _falling(xp, uses)[: int(xp.count_nonzero(uses))].astype(np.int32)
        label_of = xp.empty(matrix.columns, np.int32)
        label_of[self._used] = xp.arange(len(self._used), dtype=np.int32)
        return label_of[matrix.indices]

    def _deal(self, matrix: DeviceCSR, row_of_entry: Any) -> tuple[Any, Any]:
        """The offsets of the lanes, and each entry's place among them."""
        xp = self._device.xp
        row_lengths = xp.diff(matrix.indptr).astype(np.int64)
        first_piece = _offsets(xp, -(-row_lengths // _PIECE_LENGTH))
        self._pieces = pieces = int(first_piece[-1])
        row = _owners(xp, first_piece, pieces)
        earlier = (xp.arange(pieces) - first_piece[row]) * _PIECE_LENGTH
        lengths = xp.minimum(row_lengths[row] - earlier, _PIECE_LENGTH)
        thresholds = xp.asarray([_LANE_LENGTH << power for power in range(5)])
        siblings = 1 << xp.searchsorted(thresholds, lengths)

        # Powers of two in falling order: no piece's lanes straddle a warp.
        by_length = _falling(xp, lengths)
        lane_offsets = _offsets(xp, siblings[by_length])
        first_lane = xp.empty(pieces, np.int64)
        first_lane[by_length] = lane_offsets[:-1]
        lanes = int(lane_offsets[-1])
        piece = by_length[_owners(xp, lane_offsets, lanes)]
        lane_lengths = -((xp.arange(lanes) - first_lane[piece] - lengths[piece]) // siblings[piece])

        # Idle lanes fill the last warp, and sum into a spare piece.
        idle = (0, -lanes % WARP)
        lane_starts = _offsets(xp, xp.pad(lane_lengths, idle))
        self._piece_of_lane = xp.pad(piece, idle, constant_values=pieces).astype(np.int32)
        self._siblings = xp.pad(siblings[piece], idle, constant_values=1).astype(np.uint8)
        self._first_piece = first_piece.astype(np.int32)

        in_row = xp.arange(matrix.nnz) - matrix.indptr[row_of_entry]
        piece = first_piece[row_of_entry] + in_row // _PIECE_LENGTH
        in_piece, stride = in_row % _PIECE_LENGTH, siblings[piece]
        return lane_starts, lane_starts[first_lane[piece] + in_piece % stride] + in_piece // stride

    def stages(
        self, operand: Operand, scratch: Callable[[int], Buffer]
    ) -> tuple[list[Routine], Operand]:
        def like_operand(rows: int) -> Operand:
            buffer = scratch(rows * operand.width * operand.dtype.itemsize)
            return Operand(buffer, operand.dtype, rows, operand.width, by_rows=True)

        gathered, sums = like_operand(len(self._used)), like_operand(self._pieces + 1)
        return [self._gather(operand, gathered), self._sum_pieces(gathered, sums)], sums

    def _gather(self, operand: Operand, gathered: Operand) -> Routine:
        source = Source()
        with _each_element(source, gathered.rows, operand.width):
            used = f"READ_ONCE({self._device.argument(source, self._used)} + row)"
            source.write(f"""
                const int used = {used};
                {each_column(source, operand.width)}
                  *{gathered.at(source, "row")} = READ_OFTEN({operand.at(source, "used")});
            """)
        return source.finish(self._device.blocks_for(gathered.rows))

    def _sum_pieces(self, gathered: Operand, sums: Operand) -> Routine:
        source, argument = Source(), self._device.argument
        with _each_element(source, len(self._siblings), sums.width):
            source.write(f"""
                const int piece = READ_ONCE({argument(source, self._piece_of_lane)} + row);
                const int siblings = READ_ONCE({argument(source, self._siblings)} + row);
            """)
            totals = self._lanes.write_row(source, gathered, "row")
            add = scalars.function(source, "add", sums.dtype)
            with source.scope(each_column(source, sums.width)):
                target = f"*{sums.at(source, 'piece')}"
                source.write(f"SUM_LANES({target}, {totals}[c], row, siblings, {add});")
        return source.finish(self._device.blocks_for(len(self._siblings)))

    def write_row(self, source: Source, operand: Operand, row: str) -> str:
        sums = operand.zero_sums(source)
        first = self._device.argument(source, self._first_piece)
        piece = f"READ_OFTEN({operand.at(source, 'piece')})"
        source.write(f"""
            for (int piece = {first}[{row}], stop = {first}[{row} + 1]; piece < stop; piece++)
              {each_column(source, operand.width)}
                {sums}[c] = {scalars.call(source, "add", operand.dtype, f"{sums}[c]", piece)};
        """)
        return sums


@contextmanager
def _each_element(source: Source, rows: int, width: int) -> Iterator[None]:
    source.write(f"if ({ENDED}) return;")
    with (
        source.scope("EACH_BLOCK"),
        source.scope(f"EACH_ROW(int, row, {source.integer(rows)})"),
        each_tile(source, width),
    ):
        yield


def _offsets(xp: Any, counts: Any) -> Any:
    return xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(counts, dtype=np.int64)])


def _owners(xp: Any, offsets: Any, total: int) -> Any:
    """For each of `total` items, the run of `offsets` that it lies in."""
    return xp.searchsorted(offsets, xp.arange(total, dtype=offsets.dtype), side="right") - 1


def _falling(xp: Any, counts: Any) -> Any:
    return xp.argsort(-counts, kind="stable")
