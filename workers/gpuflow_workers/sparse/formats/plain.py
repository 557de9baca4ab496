"""A pattern's CSR arrays, unformatted, for products that would not repay a format.

The values are an operand of the plan. A thread takes a row, unless a GPU has long ones: then one
stage sums the aligned chunks that lie inside a row, and another has a few lanes for each row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.dialects import WARP
from ...codegen.ctext.source import ENDED, Buffer, Routine, Source, c_type
from ...codegen.ctext.stand_ins import HasStandIn, length_of
from ...devices.base import Device
from ...primitives.each import for_each
from .base import DenseOperand, Kernels

_LONG_ROW = 64
_CHUNK = 256
_FEWEST_LANES = 4
_IN_FLIGHT = 8
"""The most values that a GPU's thread gathers at once."""
_MOST_ON_HOST = 1 << 19


def longest_row(indptr: Any, device: Device, on_host: np.ndarray | None = None) -> int:
    """The length of the longest row. It may be 0 where the length does not matter.

    On a CPU, a thread takes long runs of rows, which evens out their lengths.
    """
    if device.slice_height != WARP:
        return 0
    if on_host is not None and len(on_host) <= _MOST_ON_HOST:
        return int(np.diff(on_host).max(initial=0))
    found, length = device.xp.zeros(1, np.int64), "starts[at + 1] - starts[at]"
    statement = f"if ({length} > {_LONG_ROW}) ATOMIC_MAX(found, {length});"
    for_each(device, len(indptr) - 1, statement, starts=indptr, found=found)
    return int(device.to_host(found)[0])


class PlainRows(Kernels, HasStandIn):
    sizes = "_lanes", "_chunks", "longest"

    def __init__(self, indptr: Any, places: Any, longest: int | None, device: Device) -> None:
        """`places` count through the operand's own rows, and then through its halo.

        With no `longest` row, all are taken to be of middling lengths.
        """
        self.indptr, self.places, self._device = indptr, places, device
        self.is_staged = device.slice_height == WARP and (longest is None or longest > _LONG_ROW)
        self._has_chunks = self.is_staged and (longest or 0) >= _CHUNK
        mean = len(places) // max(1, len(indptr) - 1)
        self._lanes = min(max(1 << mean.bit_length() >> 2, _FEWEST_LANES), WARP)
        self._chunks, self.longest = len(places) // _CHUNK, longest or 0

    @property
    def read_arrays(self) -> list[Any]:
        return [self.indptr, self.places]

    @property
    def description(self) -> str:
        return "unformatted CSR" + ", with lanes for each row" * self.is_staged

    def write_row(self, source: Source, operand: DenseOperand, row: str) -> str:
        """Writes a row.

        The halo's terms are summed apart, as in a format, to give the same bits.
        """
        sums, each = operand.start_sums(source), operand.each_column
        if operand.origin:
            source.write(f"{each} {sums}[c] = *{operand.at(source, row)};")
            return sums
        far = operand.start_sums(source) if operand.halo else sums
        starts = self._device.argument(source, self.indptr)
        self._write_terms(
            source, operand, f"{starts}[{row}]", f"{starts}[{row} + 1]", "1", sums, far
        )
        if operand.halo:
            source.write(f"{each} {sums}[c] = {operand.adder(source)}({sums}[c], {far}[c]);")
        return sums

    def _write_terms(
        self, source: Source, operand: DenseOperand, first: str, stop: str, step: str, *sums: str
    ) -> None:
        """Writes the loop over entries.

        The first of `sums` takes own columns, the last the halo's.
        """
        is_gpu, values = self._device.slice_height == WARP, operand.values
        batch = max(1, _IN_FLIGHT // max(1, operand.width)) if is_gpu else 1
        each, entry = f"UNROLL for (int u = 0; u < {batch}; u++)", f"at + u * {step}"

        def load(name: str, dtype: np.dtype, read: str) -> None:
            source.write(f"""
                {c_type(dtype)} {name}[{batch}];
                {each} {name}[u] = {entry} < end ? {read} : {scalars.constant(source, "0", dtype)};
            """)

        reads_x, own = operand.semiring.multiply != "first", ""
        loop = f"for (int64 at = {first}, end = {stop}; at < end; at += {batch} * {step})"
        with source.scope(loop):
            if values:
                load("values", values.dtype, f"{self._device.argument(source, values)}[{entry}]")
            if reads_x:
                places = self._device.argument(source, self.places)
                load("columns", self.places.dtype, f"READ_OFTEN({places} + {entry})")
            with source.scope(operand.each_column):
                if reads_x:
                    at = operand.at(source, "columns[u]")
                    if operand.halo:
                        own = source.integer(operand.rows)
                        beyond = operand.halo.at(source, f"(columns[u] - {own})")
                        at = f"(columns[u] < {own} ? {at} : {beyond})"
                    load("gathered", operand.dtype, f"*{at}")
                of = values.dtype if values else operand.dtype
                term = partial(operand.with_term, source, value="values[u]", of=of, x="gathered[u]")
                near, far = (f"{s}[c] = {term(total=f'{s}[c]')};" for s in (sums[0], sums[-1]))
                added = near if near == far else f"if (columns[u] < {own}) {near} else {far}"
                source.write(f"{each} if ({entry} < end) {{ {added} }}")

    def stages(
        self, operand: DenseOperand, scratch: Callable[[Any], Buffer]
    ) -> tuple[list[Routine], DenseOperand]:
        if not self.is_staged:
            return [], operand
        sums = operand.scratch(length_of(self.indptr) + WARP, scratch)
        chunks = operand.scratch(self._chunks, scratch) if self._has_chunks else sums
        first = [self._sum_chunks(operand, chunks)] if self._has_chunks else []
        return [*first, self._sum_rows(operand, chunks, sums)], sums

    def _sum_chunks(self, operand: DenseOperand, chunks: DenseOperand) -> Routine:
        """The stage in which a warp sums each chunk that no row starts inside."""
        source, threads = Source(), self._chunks * WARP
        starts = self._device.argument(source, self.indptr)
        source.write(f"if ({ENDED}) return;")
        each = f"EACH_ROW(int64, thread, {source.integer(threads)})"
        with source.scope("EACH_BLOCK"), source.scope(each):
            source.write(f"""
                const int64 chunk = thread / {WARP}, first = chunk * {_CHUNK};
                int low = 0, high = {source.integer(length_of(self.indptr) - 1)};
                while (low < high) {{
                  const int middle = low + (high - low) / 2;
                  if ({starts}[middle] <= first) low = middle + 1; else high = middle;
                }}
                if ({starts}[low] < first + {_CHUNK}) continue;
            """)
            sums, own = operand.start_sums(source), f"first + thread % {WARP}"
            self._write_terms(source, operand, own, f"first + {_CHUNK}", str(WARP), sums)
            _sum_lanes(source, chunks, "chunk", sums, str(WARP))
        return self._device.routine(source, threads, "sum chunks")

    def _sum_rows(
        self, operand: DenseOperand, chunks: DenseOperand, results: DenseOperand
    ) -> Routine:
        source, rows = Source(), length_of(self.indptr) - 1
        threads = (rows * self._lanes + WARP - 1) // WARP * WARP
        starts, count = self._device.argument(source, self.indptr), source.integer(rows)
        source.write(f"if ({ENDED}) return;\nconst int lanes = {source.integer(self._lanes)};")
        each = f"EACH_ROW(int64, thread, {source.integer(threads)})"
        with source.scope("EACH_BLOCK"), source.scope(each):
            source.write(f"""
                const int row = thread >> ONES(lanes - 1), lane = thread & (lanes - 1);
                const int64 first = {starts}[LESSER(row, {count})];
                const int64 stop = {starts}[LESSER(row + 1, {count})];
                const int64 low = (first + {_CHUNK - 1}) / {_CHUNK};
                const int64 high = {f"stop / {_CHUNK}" if self._has_chunks else 0};
                const int64 head = low < high ? low * {_CHUNK} : stop;
                const int64 tail = low < high ? high * {_CHUNK} : stop;
            """)
            sums, add = operand.start_sums(source), operand.adder(source)
            self._write_terms(source, operand, "first + lane", "head", "lanes", sums)
            source.write(f"""
                for (int64 chunk = low + lane; chunk < high; chunk += lanes)
                  {operand.each_column}
                    {sums}[c] = {add}({sums}[c], *{chunks.at(source, "chunk")});
            """)
            self._write_terms(source, operand, "tail + lane", "stop", "lanes", sums)
            _sum_lanes(source, results, "row", sums, "lanes")
        return self._device.routine(source, threads, "sum rows")


def _sum_lanes(source: Source, results: DenseOperand, row: str, sums: str, lanes: str) -> None:
    with source.scope(results.each_column):
        target, add = f"*{results.at(source, row)}", results.adder(source)
        source.write(f"SUM_LANES({target}, {sums}[c], thread, {lanes}, {add});")
