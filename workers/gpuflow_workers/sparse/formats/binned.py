"""The binned format, for rows that are long or of very different lengths, as a power-law graph's.

Rows are cut into pieces, which stages of their own sum (`lanes`). The fused kernel then adds up
each row's pieces. Where a few columns have most of the entries, the operand is first gathered in
the order of falling use. Its first *panels* then serve from shared memory, several times faster
than the cache, every row that has enough entries in one for a piece. So do panels of the columns as
they are, if long rows have much of the matrix.

Columns are renumbered by use if an eighth of them have half of the entries. There are then up to 22
panels. A panel needs 8 entries a column, and serves the rows that have 4 or more entries in it.
Columns that are not renumbered get up to 64 panels, if those hold a third of the entries.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from math import isqrt
from typing import Any, Self

import numpy as np

from ...codegen.ctext.dialects import WARP
from ...codegen.ctext.source import Buffer, Routine, Source, c_type
from ...codegen.ctext.stand_ins import HasStandIn
from ...contract.ops.products import ARITHMETIC, Semiring
from ...devices.base import Device
from ...primitives.arranging import Arranger
from .base import DenseOperand, DeviceCSR, Format
from .lanes import Lanes, Pieces, dealing_order

_SHORTEST_LANE, _LONGEST_LANE = 8, 32
_LANES_WANTED = 1 << 18
"""Lanes are short until there are enough to fill a GPU."""
_POPULAR_SHARE = 1 / 8
"""Columns are renumbered if this share of them has half of the entries."""
_MOST_PANELS, _MOST_POPULAR_PANELS = 64, 22
_LEAST_IN_PANELS = 1 / 3
"""Columns that are not renumbered get panels only if those hold this share of the entries."""
_PANEL_USES = 8
"""A panel is worth loading if it has this many entries for each column."""
_FEWEST_USES = 64
"""The same for the whole matrix, to repay one more launch."""
_SHORTEST_PIECE = 4
"""The fewest entries of a piece in a panel. Its sum costs about this many cache reads."""
_MOST_PIECES = 32
"""The most pieces that one thread adds up. A row with more has them folded first."""
_BATCH = 4
_MOST_SCATTERED = 16
"""With more than this many panels' worth of sums, they are written in the lanes' order, and looked
up through a table.
"""


class Binned(Format, HasStandIn):
    sizes = "_rows", "_slots", "_lane_length"

    def __init__(self, matrix: DeviceCSR, device: Device) -> None:
        self._device, self._rows = device, matrix.rows
        self._panel_width = device.shared_bytes // 8
        lane_length = min(max(matrix.nnz // _LANES_WANTED, _SHORTEST_LANE), _LONGEST_LANE)
        self._lane_length = 1 << lane_length.bit_length() - 1
        self._lanes: dict[str, Lanes] = {}
        work = Arranger(device, matrix.nnz)
        ones = replace(matrix, data=device.to_device(np.ones(1, bool)), entries=None)
        for kind, pieces in self._cut(matrix, work).items():
            of = ones if kind == "folds" else matrix
            self._lanes[kind] = Lanes(pieces, of, self._lane_length, work)

    def _cut(self, matrix: DeviceCSR, work: Arranger) -> dict[str, Pieces]:
        """The pieces in the panels, the rest, and the folds, in the order of their stages."""
        xp, width = work.xp, self._panel_width
        rows, columns = work.owners(work.fetched(matrix.indptr)), self._renumber(matrix, work)
        places = (
            xp.arange(matrix.nnz)
            if self._used is None
            else xp.argsort(rows * len(self._used) + columns)
        )
        panels = self._panels(rows, columns[places], matrix.columns, work)
        if bool((panels < _MOST_PANELS).any()):
            order = work.rising(panels)
            rows, places, panels = rows[order], places[order], panels[order]
        columns = columns[places]
        keys, counts = work.runs(panels * matrix.rows + rows)
        # For a very long row, a lane of a piece and a lane of the fold are equally long.
        longest = max(WARP * self._lane_length, isqrt(int(counts.max())))
        run, earlier = work.spread(-(-counts // longest))
        lengths = xp.minimum(counts[run] - earlier * longest, longest)
        panels, rows = keys[run] // matrix.rows, keys[run] % matrix.rows
        slots, folds = self._assign_slots(rows, work)
        self._table = None
        if len(slots) > _MOST_SCATTERED * width:
            slots, folds = self._in_order(slots, folds, dealing_order(lengths, panels, work), work)

        near = int(xp.count_nonzero(panels < _MOST_PANELS))
        held = int(lengths[:near].sum())
        total = matrix.columns if self._used is None else len(self._used)
        own = lengths[:near], panels[:near], slots[:near], columns[:held] % width, places[:held]
        rest = lengths[near:], 0 * panels[near:], slots[near:], columns[held:], places[held:]
        pieces = {"panels": Pieces(*own, width), "rest": Pieces(*rest, total), "folds": folds}
        return {kind: some for kind, some in pieces.items() if len(some.lengths)}

    def _renumber(self, matrix: DeviceCSR, work: Arranger) -> Any:
        """Each entry's column, in the operand that the lanes read."""
        self._used, columns = None, work.fetched(matrix.indices)
        if matrix.columns <= self._panel_width:
            return columns
        uses = work.counts(columns, matrix.columns)
        by_use = work.rising(-uses)
        if 2 * int(uses[by_use[: int(_POPULAR_SHARE * matrix.columns)]].sum()) < matrix.nnz:
            return columns
        self._used = work.sent(by_use[: int(work.xp.count_nonzero(uses))], np.int32)
        return work.inverse(by_use).astype(np.int32)[columns]

    def _panels(self, rows: Any, columns: Any, count: int, work: Arranger) -> Any:
        """Each entry's panel, or `_MOST_PANELS` if it reads the whole operand of `count` rows."""
        xp, width, is_renumbered = work.xp, self._panel_width, self._used is not None
        if len(rows) < _FEWEST_USES * width or count <= width:
            return xp.full(len(rows), _MOST_PANELS)
        panels = (columns // width).astype(np.int64)
        panels[panels >= (_MOST_POPULAR_PANELS if is_renumbered else _MOST_PANELS)] = _MOST_PANELS
        _, counts = work.runs(rows * (_MOST_PANELS + 1) + panels)
        panels[(counts < _SHORTEST_PIECE)[work.owners(work.offsets(counts))]] = _MOST_PANELS
        uses = xp.bincount(panels, minlength=_MOST_PANELS + 1)
        repays = uses >= _PANEL_USES * width
        repays &= is_renumbered or (uses * repays)[:-1].sum() >= _LEAST_IN_PANELS * len(rows)
        return xp.where(repays[panels], panels, _MOST_PANELS)

    def _assign_slots(self, rows: Any, work: Arranger) -> tuple[Any, Pieces]:
        """Each piece's slot, and the folds. Rows' slots are in order, and those to fold follow."""
        xp = work.xp
        counts = work.counts(rows, self._rows)
        is_folded = counts > _MOST_PIECES
        first = 1 + work.offsets(xp.where(is_folded, 1, counts))
        spilled = first[-1] + work.offsets(counts * is_folded)
        self._first_slot, self._slots = work.sent(first, np.int32), int(spilled[-1])

        moves = xp.where(is_folded, spilled[:-1], first[:-1]) - work.offsets(counts)[:-1]
        slots = work.inverse(work.rising(rows)) + moves[rows]
        lengths, folded = counts[is_folded], xp.arange(int(first[-1]), self._slots)
        folds = Pieces(lengths, 0 * lengths, first[:-1][is_folded], folded, 0 * folded, self._slots)
        return slots, folds

    def _in_order(
        self, slots: Any, folds: Pieces, order: Any, work: Arranger
    ) -> tuple[Any, Pieces]:
        """Moves the slots so that neighbouring lanes write neighbours."""
        xp = work.xp
        moved = work.inverse(xp.concatenate([xp.zeros(1, np.int64), slots[order], folds.slots]))
        self._table = work.sent(moved[: self._slots - len(folds.columns)], np.int32)
        return moved[slots], folds._replace(slots=moved[folds.slots], columns=moved[folds.columns])

    @property
    def read_arrays(self) -> list[Any]:
        of_lanes = (array for lanes in self._lanes.values() for array in lanes.read_arrays)
        return [self._first_slot, self._table, self._used, *of_lanes]

    @property
    def refill_arrays(self) -> list[Any]:
        return [array for lanes in self._lanes.values() for array in lanes.sliced.refill_arrays]

    @property
    def description(self) -> str:
        traits = {
            "renumbered": self._used is not None,
            "panels": "panels" in self._lanes,
            "folded": "folds" in self._lanes,
        }
        storage = self._lanes.get("rest") or self._lanes["panels"]
        return ", ".join(["binned", storage.sliced.storage, *filter(traits.get, traits)])

    @property
    def _with_entries(self) -> dict[str, Lanes]:
        return {kind: lanes for kind, lanes in self._lanes.items() if kind != "folds"}

    def with_values(self, data: Any) -> Self:
        other, new = copy(self), {k: v.with_values(data) for k, v in self._with_entries.items()}
        other._lanes = self._lanes | new
        return other

    def refill(self, data: Any) -> bool:
        in_place = [lanes.sliced.refill(data) for lanes in self._with_entries.values()]
        return all(in_place)

    def refill_kernels(self, data: Any) -> list[Routine]:
        each = (lanes.sliced.refill_kernels(data) for lanes in self._with_entries.values())
        return [routine for routines in each for routine in routines]

    def stages(
        self, operand: DenseOperand, scratch: Callable[[Any], Buffer]
    ) -> tuple[list[Routine], DenseOperand]:
        stages, x, sums = [], operand, operand.scratch(self._slots, scratch)
        if self._used is not None or operand.width > 1:
            copy, x = operand.copied_by_rows(scratch, self._device, self._used)
            stages.append(copy)
        if panels := self._lanes.get("panels"):
            stages.append(panels.panels_kernel(x, sums, self._panel_width))
        if rest := self._lanes.get("rest"):
            stages.append(rest.kernel(x, sums))
        if folds := self._lanes.get("folds"):
            is_plain = sums.semiring == ARITHMETIC
            folding = sums.semiring if is_plain else Semiring(sums.semiring.add, "second")
            stages.append(folds.kernel(replace(sums, semiring=folding), sums))
        return stages, sums

    def is_light(self, operand: DenseOperand) -> bool:
        return operand.width * operand.dtype.itemsize <= 8

    def write_row(self, source: Source, operand: DenseOperand, row: str) -> str:
        sums, dtype, argument = operand.start_sums(source), operand.dtype, self._device.argument
        first, slot = argument(source, self._first_slot), "(at + u)"
        if self._table is not None:
            slot = f"READ_OFTEN({argument(source, self._table)} + at + u)"
        each, zero = (
            f"UNROLL for (int u = 0; u < {_BATCH}; u++)",
            operand.identity(source),
        )
        source.write(f"""
            SELDOM_REPEATED
            for (int at = {first}[{row}], stop = {first}[{row} + 1]; at < stop; at += {_BATCH}) {{
              int slots[{_BATCH}];
              {each} slots[u] = at + u < stop ? {slot} : 0;
              {operand.each_column} {{
                {c_type(dtype)} pieces[{_BATCH}];
                {each} pieces[u] = slots[u] ? *{operand.at(source, "slots[u]")} : {zero};
                {each} {sums}[c] = {operand.adder(source)}({sums}[c], pieces[u]);
              }}
            }}
        """)
        return sums
