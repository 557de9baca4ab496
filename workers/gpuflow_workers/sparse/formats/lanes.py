"""Sums pieces of rows, of any lengths, with all of a GPU's threads equally busy.

A piece is dealt out to 1 to 32 lanes by its length. The lanes, longest first, are the rows of a
sliced matrix, which therefore has almost no padding.
"""

from copy import copy
from dataclasses import replace
from heapq import heapify, heapreplace
from typing import Any, NamedTuple

import numpy as np

from ...codegen.ctext.dialects import WARP
from ...codegen.ctext.source import ENDED, Grid, Routine, Source, c_type
from ...codegen.ctext.stand_ins import HasStandIn, length_of
from ...primitives.arranging import Arranger
from .base import DenseOperand, DeviceCSR
from .sliced import Sliced, survey_rows

_LANE_COST = 12
"""A lane's overhead, as a number of entries."""


class Pieces(NamedTuple):
    """Runs of entries, by rising panel."""

    lengths: Any
    panels: Any
    """Each piece's panel: the run of `width` columns that holds all its entries."""
    slots: Any
    """Where each piece's sum goes. Slot 0 is spare."""
    columns: Any
    """Each entry's column, counted from its panel's first."""
    places: Any
    """Each entry's position among the matrix's values."""
    width: int


class Lanes(HasStandIn):
    def __init__(self, pieces: Pieces, matrix: DeviceCSR, lane_length: int, work: Arranger) -> None:
        """A piece gets more lanes until each has at most `lane_length` entries."""
        self._device = device = work.device
        first_lanes, siblings, lane_starts = self._deal(pieces, lane_length, work)
        piece, within = work.spread(pieces.lengths)
        stride = siblings[piece]
        order = work.inverse(lane_starts[first_lanes[piece] + within % stride] + within // stride)
        del piece, within, stride
        places = work.sent(pieces.places[order], np.int32 if matrix.nnz < 2**31 else np.int64)
        structure = work.sent(lane_starts, np.int64), work.sent(pieces.columns[order], np.int32)
        lanes = DeviceCSR(*structure, matrix.data, pieces.width, matrix.among_data(places, device))
        self.sliced = Sliced(lanes, device, survey_rows(lanes, device, WARP))

    def _deal(self, pieces: Pieces, lane_length: int, work: Arranger) -> tuple[Any, Any, Any]:
        """Each piece's first lane and its number of lanes, and where each lane's entries start."""
        xp, lengths = work.xp, pieces.lengths
        thresholds = xp.asarray([lane_length << power for power in range(5)])
        siblings = 1 << xp.searchsorted(thresholds, lengths)

        # Powers of two in falling order, and whole warps for a panel: no piece straddles a warp.
        by_length = dealing_order(lengths, pieces.panels, work)
        panels, counts = work.runs(pieces.panels)
        packed = work.offsets(siblings[by_length])
        panel_starts = packed[work.offsets(counts)]
        bounds = work.offsets(-(-xp.diff(panel_starts) // WARP) * WARP)
        first_lanes = packed[:-1] + (bounds - panel_starts)[work.spread(counts)[0]]
        first_lanes = first_lanes[work.inverse(by_length)]

        piece, sibling = work.spread(siblings)
        lanes, total = first_lanes[piece] + sibling, int(bounds[-1])

        def of_lanes(values: Any, idle: int) -> Any:
            result = xp.full(total, idle, np.int64)
            result[lanes] = values
            return result

        lane_starts = work.offsets(of_lanes(-((sibling - lengths[piece]) // siblings[piece]), 0))
        self._slots = work.sent(of_lanes(pieces.slots[piece], 0), np.int32)
        self._siblings = work.sent(of_lanes(siblings[piece], 1), np.uint8)
        costs = xp.diff(lane_starts[bounds] + _LANE_COST * bounds)
        shares = _shares(panels.tolist(), bounds.tolist(), costs.tolist(), work.device.processors)
        self._shares = work.device.to_device(shares)
        return first_lanes, siblings, lane_starts

    @property
    def read_arrays(self) -> list[Any]:
        return [*self.sliced.read_arrays, self._slots, self._siblings, self._shares]

    def with_values(self, data: Any) -> "Lanes":
        other = copy(self)
        other.sliced = self.sliced.with_values(data)
        return other

    def kernel(self, operand: DenseOperand, sums: DenseOperand) -> Routine:
        """The kernel for pieces that read the whole operand, and not a panel of it."""
        source, lanes = Source(), length_of(self._slots)
        source.write(f"if ({ENDED}) return;")
        with (
            source.scope("EACH_BLOCK"),
            source.scope(f"EACH_ROW(int, row, {source.integer(lanes)})"),
        ):
            self._write_lane(source, operand, sums)
        return self._device.routine(source, lanes, "sum pieces")

    def panels_kernel(self, operand: DenseOperand, sums: DenseOperand, panel_width: int) -> Routine:
        """The kernel in which a block works on one panel, held in shared memory if it fits."""
        source, type_, device = Source(), c_type(operand.dtype), self._device
        source.write(f"if ({ENDED}) return;")
        with source.scope("EACH_BLOCK"):
            width = source.integer(panel_width)
            source.write(f"""
                const int32 *share = {device.argument(source, self._shares)} + 5 * block;
                const int start = share[0] * {width}, first = share[1], lanes = share[2];
                const {type_} *rows = {source.pointer(operand.dtype, operand.buffer)};
                rows += {operand.offset("start")};
            """)
            fits = 0 < panel_width * operand.width * operand.dtype.itemsize <= device.shared_bytes
            if fits:
                count = f"LESSER({width}, {source.integer(operand.rows)} - start)"
                source.write(f"SHARE({type_}, shared, rows, {operand.offset(count)})")
            with source.scope():
                source.write("const int block = share[3], blocks = share[4];")
                with source.scope("EACH_ROW(int, own, lanes)"):
                    source.write("const int row = first + own;")
                    panel = replace(operand, local="shared" if fits else "rows")
                    self._write_lane(source, panel, sums)
        grid = Grid.WHOLE if fits else Grid.EXACT
        return source.finish(length_of(self._shares), grid, "sum panels")

    def _write_lane(self, source: Source, operand: DenseOperand, sums: DenseOperand) -> None:
        argument, add = self._device.argument, sums.adder(source)
        source.write(f"""
            const int slot = READ_ONCE({argument(source, self._slots)} + row);
            const int siblings = READ_ONCE({argument(source, self._siblings)} + row);
        """)
        totals = self.sliced.write_row(source, operand, "row")
        with source.scope(sums.each_column):
            target = f"*{sums.at(source, 'slot')}"
            source.write(f"SUM_LANES({target}, {totals}[c], row, siblings, {add});")


def dealing_order(lengths: Any, panels: Any, work: Arranger) -> Any:
    """The order of the pieces: panel by panel, and the longest first."""
    return work.rising(panels * (lengths.max() + 1) - lengths)


def _shares(panels: list[int], bounds: list[int], costs: list[int], blocks: int) -> np.ndarray:
    """For each block: its panel, that panel's first lane and lane count, and which of how many
    parts it takes.
    """
    loads = [(-float(cost), 1, number) for number, cost in enumerate(costs)]
    heapify(loads)
    for _ in range(blocks - len(panels)):
        _, parts, number = loads[0]
        heapreplace(loads, (-costs[number] / (parts + 1), parts + 1, number))
    rows = [
        (panels[number], bounds[number], bounds[number + 1] - bounds[number], part, parts)
        for _, parts, number in loads
        for part in range(parts)
    ]
    return np.array(rows, np.int32)
