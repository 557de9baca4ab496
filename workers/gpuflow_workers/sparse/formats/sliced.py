"""The sliced format, for rows of similar length.

Rows are grouped in slices. A slice is stored column by column and padded to its longest row, so
that neighbouring threads, or the lanes of a CPU's vector, read neighbouring addresses. With
slices of one row this is CSR. Columns take 16 bits if all fit, as they are or as offsets from the
row. Values are one-byte codes where few are distinct, and are not stored where all are equal.

A GPU skips the padding, but memory comes in sectors. So ragged rows take the lanes of their slice
from the longest to the shortest, which gathers the padding into sectors that are never read.

The lanes are sorted in that way if padding adds over a tenth. Columns fit in 16 bits if each is
within 32,735 of its row, or if there are at most 32,768.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.dialects import WARP
from ...codegen.ctext.source import Buffer, Routine, Source, c_type
from ...codegen.ctext.stand_ins import HasStandIn, LateArray, length_of
from ...contract.ops.products import ARITHMETIC
from ...devices.base import Device
from ...primitives.each import for_each
from .base import DenseOperand, DeviceCSR, Format, entry_in_data
from .values import StoredValues

_REACH = np.iinfo(np.int16).max - WARP
"""Padding borrows a column from another row of its slice, which must be within reach too."""
_RAGGED = 1.1
"""The ratio of places to entries from which lanes are sorted."""
_BATCH, _BATCH_BYTES = 12, 160
"""The most entries of a row that a GPU's thread loads at once, and the most bytes."""
_REPAYS_A_COPY = 3
"""From this many entries a column, a block is worth copying so that its rows are adjacent."""
_AHEAD = 256
"""How many entries ahead a CPU prefetches. Amid the gathers, it does too little by itself."""
_IN_FLIGHT = 24
"""The most values that a GPU's thread gathers at once, over all the columns."""
_SURVEY = f"""
    int width = 0;
    for (int row = at * height, stop = LESSER(row + height, rows); row < stop; row++) {{
      const int64 first = indptr[row], length = indptr[row + 1] - first;
      if (length > width) width = length;
      if (!length) continue;
      if (row - indices[first] > {_REACH} || indices[first + length - 1] - row > {_REACH})
        widths[count] = 1;
    }}
    widths[at] = width;
"""
"""The slices' widths, and then whether any column is far from its row."""


@dataclass(frozen=True)
class SliceSurvey:
    height: int
    starts: np.ndarray
    """Where each slice starts, in columns of a slice."""
    longest: int
    near: bool
    """Whether every column is within 16 bits of its row."""
    columns: int

    @property
    def entries(self) -> int:
        """The number of entries, with the padding."""
        return int(self.starts[-1]) * self.height


def survey_rows(matrix: DeviceCSR, device: Device, height: int) -> SliceSurvey:
    slices = -(-matrix.rows // height)
    widths = device.xp.zeros(slices + 1, np.int32)
    arrays = {"indptr": matrix.indptr, "indices": matrix.indices, "widths": widths}
    for_each(device, slices, _SURVEY, **arrays, height=height, rows=matrix.rows)
    widths, (is_far,) = np.split(device.to_host(widths), [slices])
    starts = np.zeros(slices + 1, np.int32 if widths.sum(dtype=np.int64) < 2**31 else np.int64)
    np.cumsum(widths, dtype=starts.dtype, out=starts[1:])
    return SliceSurvey(height, starts, int(widths.max(initial=0)), not is_far, matrix.columns)


class Sliced(Format, HasStandIn):
    def __init__(
        self, matrix: DeviceCSR, device: Device, survey: SliceSurvey, may_code: bool = True
    ) -> None:
        self._device = device
        self._dtype = matrix.data.dtype
        self._height = survey.height
        self._near = survey.near
        self._is_scattered = not survey.near and matrix.nnz >= _REPAYS_A_COPY * matrix.columns
        self._batch = min(survey.longest, _BATCH) if survey.height == WARP else 1
        is_ragged = survey.height == WARP and survey.entries > _RAGGED * matrix.nnz
        structure = _structure(survey, is_ragged, device)
        self._starts, self._lengths, self._columns, self._lanes = structure
        self._indptr, self._entries = matrix.indptr, matrix.entries
        self._values = StoredValues(matrix.data, survey.entries, device, may_code)
        data = None if isinstance(matrix.data, LateArray) else matrix.data
        device.start(self._fill(data, matrix.indices))

    @property
    def read_arrays(self) -> list[Any]:
        structure = self._starts, self._lengths, self._columns, self._lanes
        return [*structure, self._values.table, self._values.stored]

    @property
    def refill_arrays(self) -> list[Any]:
        return [self._indptr, self._entries]

    @property
    def description(self) -> str:
        return (
            f"sliced by {self._height}, {self.storage}{'' if self._lanes is None else ', sorted'}"
        )

    @property
    def storage(self) -> str:
        return f"{8 * self._columns.itemsize}-bit columns, {self._values.kind} values"

    def with_values(self, data: Any) -> Self:
        other = copy(self)
        other._dtype, other._values = (
            data.dtype,
            StoredValues(data, len(self._columns), self._device),
        )
        if not isinstance(data, LateArray):
            self._device.start(*other.refill_kernels(data))
        return other

    def refill(self, data: Any) -> bool:
        in_place = self._values.make_room(data)
        self._device.start(*self.refill_kernels(data))
        return in_place

    def refill_kernels(self, data: Any) -> list[Routine]:
        return [] if self._values.stored is None else [self._fill(data)]

    def _locate(self, source: Source, row: str, lane: str = "") -> str:
        """Writes `at`, the place of the row's first entry, and returns its slice's width."""
        starts, height = self._device.argument(source, self._starts), self._height
        lane = lane or f"(uint32){row} % {height}"
        source.write(f"""
            const uint32 slice = (uint32){row} / {height}, lane = {lane};
            const int64 at = (int64)READ_OFTEN({starts} + slice) * {height} + lane;
        """)
        return f"{starts}[slice + 1] - {starts}[slice]"

    def _fill(self, data: Any, indices: Any = None) -> Routine:
        """The kernel that writes any values, and with `indices` the structure."""
        source, height, rows = Source(), self._height, length_of(self._indptr) - 1
        argument = partial(self._device.argument, source)
        indptr, count = argument(self._indptr), source.integer(rows)
        with (
            source.scope("EACH_BLOCK"),
            source.scope(f"EACH_ROW(int, row, {source.integer(length_of(self._lengths))})"),
        ):
            source.write(f"""
                #define LENGTH(row) (row < {count} ? {indptr}[row + 1] - {indptr}[row] : 0)
                const int length = LENGTH(row);
            """)
            if self._lanes is not None and indices is None:
                source.write(f"const int longer = {argument(self._lanes)}[row];")
            elif self._lanes is not None:
                source.write(f"""
                    int longer = 0;
                    for (int other = row / {WARP} * {WARP}; other < (row | {WARP - 1}) + 1; other++)
                      longer += LENGTH(other) + (other < row) > length;
                    {argument(self._lanes)}[row] = longer;
                """)
            width = self._locate(source, "row", "" if self._lanes is None else "longer")
            if indices is not None:
                source.write(f"{argument(self._lengths)}[row] = length;")
            with source.scope(f"for (int k = 0, width = {width}; k < width; k++)"):
                source.write(f"""
                    const int64 to = at + (int64)k * {height};
                    const int64 entry =
                      k < length ? (int64){indptr}[row] + k : {indptr}[slice * {height}];
                """)
                if indices is not None:
                    column = f"{argument(indices)}[entry]{' - row' if self._near else ''}"
                    source.write(f"{argument(self._columns)}[to] = {column};")
                if data is not None:
                    entry = entry_in_data(source, self._entries, "entry", self._device)
                    self._values.write_store(source, data, entry, "to", "k < length")
        return self._device.routine(source, length_of(self._lengths), "fill")

    def _point_at(self, source: Source, operand: DenseOperand, row: str) -> None:
        """Writes `x`, the address that the row's columns count from."""
        origin = operand.at(source, row if self._near else "0")
        source.write(f"const {c_type(operand.dtype)} *x = {origin};")

    def _add_term(
        self, source: Source, stored: str, x: str, total: str, operand: DenseOperand
    ) -> str:
        value = self._values.decoded(source, stored)
        return f"{total} = {operand.with_term(source, total, value, self._dtype, x)};"

    def is_empty(self, source: Source, row: str) -> str:
        return f"!{self._lengths_pointer(source)}[{row}]"

    def _lengths_pointer(self, source: Source) -> str:
        address = self._device.locate(self._lengths)
        return source.pointer(self._lengths.dtype, address, key=(self, "lengths"))

    def stages(
        self, operand: DenseOperand, scratch: Callable[[Any], Buffer]
    ) -> tuple[list[Routine], DenseOperand]:
        if operand.width < 2 or not self._is_scattered:
            return [], operand
        stage, copy = operand.copied_by_rows(scratch, self._device)
        return [stage], copy

    def write_row(self, source: Source, operand: DenseOperand, row: str) -> str:
        sums = operand.start_sums(source)
        stored = self._values.stored
        entry_bytes = operand.dtype.itemsize + (0 if stored is None else stored.itemsize)
        batch = min(self._batch, _BATCH_BYTES // entry_bytes, _IN_FLIGHT // max(1, operand.width))
        batch = max(1, batch)
        with source.scope():
            lanes = self._lanes is not None and self._device.argument(source, self._lanes)
            self._locate(source, row, f"READ_ONCE({lanes} + {row})" if lanes else "")
            source.write(f"const int length = READ_ONCE({self._lengths_pointer(source)} + {row});")
            with source.scope(f"for (int k = 0; k < length; k += {batch})"):
                self._write_batch(source, operand, row, batch, sums)
        return sums

    def _write_batch(
        self, source: Source, operand: DenseOperand, row: str, batch: int, sums: str
    ) -> None:
        """Writes a batch of entries: the matrix's loads, then the gathers, then the arithmetic."""
        each, inside = f"UNROLL for (int u = 0; u < {batch}; u++)", "k + u < length"

        def load(name: str, dtype: np.dtype, read: str) -> None:
            source.write(f"""
                {c_type(dtype)} {name}[{batch}];
                {each} {name}[u] = {inside} ? {read} : {scalars.constant(source, "0", dtype)};
            """)

        def stored(array: Any) -> str:
            start = f"{self._device.argument(source, array)} + at + (int64)k * {self._height}"
            return f"READ_ONCE({start} + u * {self._height})"

        load("columns", np.dtype(np.int32), stored(self._columns))
        if (values := self._values.stored) is not None:
            load("values", values.dtype, stored(values))
        if operand.by_rows and operand.width > 1:
            type_, own = operand.row_type(source), f"({row if self._near else 0} + columns[u])"
            start = operand.at(source, f"({inside} ? {own} : 0)", "0")
            add = self._add_term(source, "values[u]", "gathered[u].of[c]", f"{sums}[c]", operand)
            source.write(f"""
                {type_} gathered[{batch}];
                {each} gathered[u] = *({type_} *){start};
                {each} if ({inside}) {operand.each_column} {add}
            """)
            return
        with source.scope(operand.each_column):
            self._point_at(source, operand, row)
            offset = operand.offset("columns[u]")
            load("gathered", operand.dtype, f"x[{offset}]")
            add = self._add_term(source, "values[u]", "gathered[u]", f"{sums}[c]", operand)
            # In arithmetic, the terms past the row's end add a finite value times zero.
            guard = "" if operand.semiring == ARITHMETIC else f"if ({inside}) "
            source.write(f"{each} {guard}{add}")

    def write_group(
        self, source: Source, operand: DenseOperand, first: str, stop: str
    ) -> str | None:
        """A CPU takes a slice at a time, padding and all, with no branch to mispredict."""
        stored = self._values.stored
        is_plain = operand.width == 1 and operand.semiring == ARITHMETIC
        if self._height in (1, WARP) or stored is None or not is_plain:
            return None
        sums, dtype, height = source.name("sums"), operand.dtype, self._height
        columns, values = (self._device.argument(source, a) for a in (self._columns, stored))
        each = f"UNROLL for (int u = 0; u < {height}; u++)"
        gathered = f"x[{'u + ' if self._near else ''}(int64){columns}[place + u]]"
        add_term = self._add_term(source, f"{values}[place + u]", gathered, "sum[u]", operand)
        source.write(f"{c_type(dtype)} {sums}[GROUP];")
        with source.scope(f"for (int top = {first}; top < {stop}; top += {height})"):
            width = self._locate(source, "top")
            self._point_at(source, operand, "top")
            source.write(f"""
                {c_type(dtype)} sum[{height}] = {{0}};
                for (int64 k = {width}, place = at; k > 0; k--, place += {height}) {{
                  __builtin_prefetch({values} + place + {_AHEAD});
                  __builtin_prefetch({columns} + place + {_AHEAD});
                  {each} {add_term}
                }}
                {each} {sums}[top - {first} + u] = sum[u];
            """)
        if dtype.kind in "fc":
            self._write_repair(source, operand, sums, first, stop)
        return sums

    def _write_repair(
        self, source: Source, operand: DenseOperand, sums: str, first: str, stop: str
    ) -> None:
        """Redoes the rows that came to NaN without the padding, which times an infinity is NaN."""
        is_nan = scalars.call(source, "isnan", operand.dtype, f"{sums}[redo - {first}]")
        each = f"for (int redo = {first}; redo < {stop}; redo++)"
        with source.scope():
            source.write(f"int64 nans = 0;\n{each} nans += {is_nan};")
            with source.scope(f"if (nans) {each} if ({is_nan})"):
                exact = self.write_row(source, operand, "redo")
                source.write(f"{sums}[redo - {first}] = {exact}[0];")


def _structure(survey: SliceSurvey, is_ragged: bool, device: Device) -> tuple[Any, ...]:
    rows = (len(survey.starts) - 1) * survey.height
    return (
        device.to_device(survey.starts),
        device.empty(rows, np.uint8 if survey.longest < 256 else np.int32),
        device.empty(
            survey.entries, np.int16 if survey.near or survey.columns <= 2**15 else np.int32
        ),
        device.empty(rows, np.uint8) if is_ragged else None,
    )
