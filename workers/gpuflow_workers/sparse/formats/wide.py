"""A matrix times a wide, row-major block. A team of threads shares each row of the result.

It reads the CSR arrays as they lie. On a GPU no team may have a long row to itself, so a stage
first sums the aligned *chunks* of entries that lie inside one row, and others chunks of those.
"""

from collections.abc import Callable
from typing import Any

from ...codegen.ctext import scalars
from ...codegen.ctext.source import ENDED, Buffer, Grid, Routine, Source, c_type
from ...codegen.ctext.stand_ins import length_of
from ...codegen.ctext.teams import Teams
from ...contract.ir import is_short_line
from ...contract.sizes import late
from ...devices.base import Device
from .base import DenseOperand
from .plain import PlainRows

_CHUNK = 64
_IN_FLIGHT = 16
"""The most values that a GPU's thread gathers at once."""
_MOST_ENTRIES = 8
_WAVES = 32


def _depth(longest: int) -> int:
    """How many stages it takes."""
    return 0 if longest < 2 * _CHUNK else 1 + _depth(longest // _CHUNK)


def uneven_blocks(device: Device, teams: Teams) -> Any:
    """For a `Grid.UNEVEN`: enough for those that have long rows to be a small part."""
    return late(device.blocks_for, teams.work // _WAVES) * _WAVES


class WideProduct:
    def __init__(
        self,
        rows: PlainRows,
        operand: DenseOperand,
        device: Device,
        scratch: Callable[[Any], Buffer],
        decide: Callable[[Any], Any],
    ) -> None:
        self._rows, self._operand, self._device, self._decide = rows, operand, device, decide
        self._sums: list[DenseOperand] = []
        """For each stage."""
        self.stages: list[Routine] = []
        for level in range(decide(late(_depth, rows.longest))):
            self._sums.append(
                operand.scratch(length_of(rows.places) // _CHUNK ** (level + 1), scratch)
            )
            self.stages.append(self._stage(level))

    def _stage(self, level: int) -> Routine:
        source, sums, span = Source(), self._sums[level], _CHUNK ** (level + 1)
        shape = sums.rows, sums.width
        # A product of extents has no bound that is known here.
        is_short = is_short_line(shape, 0) and len(getattr(sums.width, "factors", ())) < 2
        is_short = is_short and getattr(sums.width, "coefficient", 1) == 1
        teams = Teams(
            source, shape, sums.width if is_short else None, sums.dtype.itemsize, self._decide
        )
        starts = self._device.argument(source, self._rows.indptr)
        source.write(f"if ({ENDED}) return;")
        with source.scope("EACH_BLOCK"), teams.each_line():
            source.write(f"""
                int low = 0, high = {source.integer(length_of(self._rows.indptr) - 1)};
                while (low < high) {{
                  const int middle = low + (high - low) / 2;
                  if ({starts}[middle] <= line * {span}LL) low = middle + 1; else high = middle;
                }}
                if (!is_line || {starts}[low] < (line + 1) * {span}LL) continue;
                const int64 first = line * {_CHUNK}, stop = first + {_CHUNK}, head = stop, gap = 0;
            """)
            totals = teams.filled(c_type(sums.dtype), sums.identity(source))
            self._add(source, teams, level, "column", totals)
            with teams.each_value():
                source.write(
                    f"if (is_value) {_cell(source, sums, 'line', 'column')} = {totals}[v];"
                )
        return source.finish(uneven_blocks(self._device, teams), Grid.UNEVEN, "sum chunks")

    def write_row(self, source: Source, teams: Teams, row: str, column: str) -> str:
        """Returns the array of a thread's values. `column` is a value's place in the whole row."""
        operand, starts = self._operand, self._device.argument(source, self._rows.indptr)
        totals = teams.filled(c_type(operand.dtype), operand.identity(source))
        with source.scope():
            source.write(f"int64 first = {starts}[{row}], stop = {starts}[{row} + 1], head, gap;")
            for level in range(len(self._sums)):
                with source.scope():
                    source.write(f"""
                        const int64 low = (first + {_CHUNK - 1}) / {_CHUNK}, high = stop / {_CHUNK};
                        head = low * {_CHUNK}, gap = low < high ? (high - low) * {_CHUNK} : 0;
                    """)
                    self._add(source, teams, level, column, totals)
                    source.write("first = low, stop = gap ? high : low;")
            source.write("head = stop, gap = 0;")
            self._add(source, teams, len(self._sums), column, totals)
        return totals

    def _add(self, source: Source, teams: Teams, level: int, column: str, totals: str) -> None:
        """Adds the terms from `first` to `stop`, but for the `gap` that follows the `head`.

        Those of level 0 are entries, and the others are the sums of the stage before.
        """
        operand, argument = self._operand, self._device.argument
        batch = f"IN_FLIGHT({max(1, min(_IN_FLIGHT // teams.most_each, _MOST_ENTRIES))})"
        each, is_term = f"UNROLL for (int u = 0; u < {batch}; u++)", "at + u < stop - gap"
        term, values = "at + u + (at + u < head ? 0 : gap)", None if level else operand.values

        def load(name: str, dtype: Any, read: str) -> None:
            source.write(f"""
                {c_type(dtype)} {name}[{batch}];
                {each} {name}[u] = {is_term} ? {read} : {scalars.constant(source, "0", dtype)};
            """)

        with source.scope(
            f"SELDOM_REPEATED for (int64 at = first; at < stop - gap; at += {batch})"
        ):
            if level:
                cell = _cell(source, self._sums[level - 1], f"({term})", column)
                added = f"{operand.adder(source)}({totals}[v], terms[u])"
            else:
                places = self._rows.places
                load("rows", places.dtype, f"READ_OFTEN({argument(source, places)} + {term})")
                cell = self._gathered(source, column)
                of = values.dtype if values else operand.dtype
                added = operand.with_term(source, f"{totals}[v]", "values[u]", of, "terms[u]")
            if values:
                load("values", values.dtype, f"{argument(source, values)}[{term}]")
            with teams.each_value():
                load("terms", operand.dtype, cell)
                source.write(f"{each} if ({is_term}) {totals}[v] = {added};")

    def _gathered(self, source: Source, column: str) -> str:
        operand = self._operand
        if not operand.halo:
            return _cell(source, operand, "rows[u]", column)
        own = source.integer(operand.rows)
        near = _cell(source, operand, "rows[u]", "0")
        far = _cell(source, operand.halo, f"(rows[u] - {own})", "0")
        return f"(rows[u] < {own} ? &{near} : &{far})[{column}]"


def _cell(source: Source, block: DenseOperand, row: str, column: str) -> str:
    start = source.pointer(block.dtype, block.buffer)
    return f"({start} + (int64){row} * {source.extent(block.width)})[{column}]"
