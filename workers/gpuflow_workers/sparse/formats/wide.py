"""A matrix times a wide, row-major block. A team of threads shares each row of the result.

It reads the CSR arrays directly. On a GPU no team may have a long row to itself, so a stage first
sums the aligned *chunks* of entries that lie inside one row, and later stages sum chunks of those
sums.

A chunk has 64 entries. No format is used, because a team gathers whole cache lines of the block,
which dwarf the matrix's bytes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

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
_BYTE = np.dtype(np.uint8)
_RESIDENT = 10, 8
"""Blocks on a processor, in single and in double precision."""
_WAVES = 32


def _depth(longest: int) -> int:
    """How many stages of chunks a row of this length takes."""
    return 0 if longest < 2 * _CHUNK else 1 + _depth(longest // _CHUNK)


def uneven_blocks(device: Device, teams: Teams) -> Any:
    """The blocks of a `Grid.UNEVEN`: enough that those with long rows are a small part."""
    return late(device.blocks_for, teams.work // _WAVES) * _WAVES


def resident_blocks(dtype: np.dtype) -> int:
    """The blocks wanted on a processor. Only many threads can hide the gathers' latency."""
    return _RESIDENT[dtype.itemsize > 4]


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
        """The sums that each stage writes."""
        self.stages: list[Routine] = []
        chunks = length_of(rows.places) // _CHUNK
        if depth := decide(late(_depth, rows.longest)):
            self._depths = scratch(chunks)
            self.stages.append(self._find_chunks(chunks, depth))
        for level in range(depth):
            self._sums.append(operand.scratch(chunks // _CHUNK**level, scratch))
            self.stages.append(self._stage(level))

    def _find_chunks(self, chunks: Any, depth: int) -> Routine:
        """A stage that counts, for each chunk, the levels at which it lies inside one row."""
        source = Source()
        starts = self._device.argument(source, self._rows.indptr)
        source.write(f"""
            if ({ENDED}) return;
            EACH_BLOCK {{ EACH_ROW(int64, chunk, {source.integer(chunks)}) {{
              int low = 0, high = {source.integer(length_of(self._rows.indptr) - 1)}, depth = 0;
              while (low < high) {{
                const int middle = low + (high - low) / 2;
                if ({starts}[middle] <= chunk * {_CHUNK}) low = middle + 1; else high = middle;
              }}
              for (int64 span = {_CHUNK}; depth < {depth}; span *= {_CHUNK}, depth++)
                if ({starts}[low] < chunk * {_CHUNK} + span) break;
              {source.pointer(_BYTE, self._depths)}[chunk] = depth;
            }} }}
        """)
        return self._device.routine(source, chunks, "find chunks")

    def _stage(self, level: int) -> Routine:
        source, sums = Source(), self._sums[level]
        shape = sums.rows, sums.width
        # A product of extents has no bound that is known here.
        is_short = is_short_line(shape, 0) and len(getattr(sums.width, "factors", ())) < 2
        is_short = is_short and getattr(sums.width, "coefficient", 1) == 1
        teams = Teams(
            source, shape, sums.width if is_short else None, sums.dtype.itemsize, self._decide
        )
        depth = f"{source.pointer(_BYTE, self._depths)}[line * {_CHUNK**level}]"
        source.write(f"if ({ENDED}) return;")
        with source.scope("EACH_BLOCK"), teams.each_line():
            source.write(f"""
                const int is_inside = is_line && {depth} > {level};
                const int64 first = line * {_CHUNK}, stop = first + {_CHUNK} * is_inside;
                const int64 head = stop, gap = 0;
            """)
            totals = teams.filled(c_type(sums.dtype), sums.identity(source))
            self._add(source, teams, level, "column", totals)
            with teams.each_value():
                target = f"{_start(source, sums, 'line')}[column]"
                source.write(f"if (is_inside && is_value) {target} = {totals}[v];")
        blocks = uneven_blocks(self._device, teams)
        return source.finish(blocks, Grid.UNEVEN, "sum chunks", resident_blocks(sums.dtype))

    def write_row(self, source: Source, teams: Teams, row: str, column: str) -> str:
        """Writes a row, and returns the array of a thread's values.

        `column` is a value's position in the whole row.
        """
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
        operand, lanes, values = self._operand, teams.lanes, None if level else self._operand.values
        batch = f"IN_FLIGHT({min(max(1, _IN_FLIGHT // teams.most_each), teams.most_lanes, 8)})"
        each, type_ = f"UNROLL for (int u = 0; u < {batch}; u++)", c_type(operand.dtype)
        block = self._sums[level - 1] if level else operand
        shared = {"row": (np.dtype(np.uint32), "(uint32)own")}
        added = f"{operand.adder(source)}({totals}[v], terms[u][v])"
        if not level:
            places = self._device.argument(source, self._rows.places)
            shared["row"] = self._rows.places.dtype, f"READ_ONCE({places} + own)"
            of = values.dtype if values else operand.dtype
            added = operand.with_term(source, f"{totals}[v]", "values[u]", of, "terms[u][v]")
        if values:
            start = self._device.argument(source, values)
            shared["value"] = values.dtype, f"READ_ONCE({start} + own)"
        # Each lane loads one entry for its team, so that the gathers wait for few other loads.
        loop = f"for (int64 at = first; ANY_LANE(at < stop - gap); at += {lanes})"
        with source.scope(f"SELDOM_REPEATED {loop}"):
            source.write(f"""
                const int count = LESSER(stop - gap - at, {lanes});
                const int64 own = at + lane + (at + lane < head ? 0 : gap);
            """)
            for name, (dtype, read) in shared.items():
                zero = scalars.constant(source, "0", dtype)
                source.write(f"const {c_type(dtype)} own_{name} = lane < count ? {read} : {zero};")
            with source.scope(
                f"SELDOM_REPEATED for (int k = 0; ANY_LANE(k < count); k += {batch})"
            ):
                for name, (dtype, _) in shared.items():
                    source.write(f"""
                        {c_type(dtype)} {name}s[{batch}];
                        {each} {name}s[u] = FROM_TEAM(own_{name}, k + u, {lanes});
                    """)
                # A lane with no entry gathers row 0, as loads behind a branch would go one by one.
                source.write(f"""
                    const {type_} *starts[{batch}];
                    {type_} terms[{batch}][{teams.each}];
                    {each} starts[u] = {_gathered(source, block)};
                """)
                with teams.each_value():
                    source.write(f"{each} terms[u][v] = starts[u][{column}];")
                with teams.each_value():
                    source.write(f"{each} {totals}[v] = k + u < count ? {added} : {totals}[v];")


def _gathered(source: Source, block: DenseOperand) -> str:
    near = _start(source, block, "rows[u]")
    if not block.halo:
        return near
    own = source.integer(block.rows)
    return f"rows[u] < {own} ? {near} : {_start(source, block.halo, f'(rows[u] - {own})')}"


def _start(source: Source, block: DenseOperand, row: str) -> str:
    first = source.pointer(block.dtype, block.buffer)
    return f"({first} + (uint64)(uint32){row} * (uint32){source.extent(block.width)})"
