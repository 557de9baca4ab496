"""The sliced format, for rows of similar length: a thread a row.

Rows are grouped in slices of the device's `slice_height`. A slice is stored column by column
and padded to its longest row, so that neighbouring threads read neighbouring addresses. With a
height of 1 this is CSR. Columns are 16-bit offsets from the row where all fit. Values are
one-byte codes where few are distinct, and are not stored where all are equal.
"""

from dataclasses import dataclass

import numpy as np

from ..codegen import scalars
from ..codegen.source import Source, c_type
from ..devices.base import Device
from .base import DeviceCSR, Format, Operand
from .values import distinct_values, word_type

_REACH = np.iinfo(np.int16).max
_BATCH = 8
"""The most entries of a row that a thread loads at once."""


@dataclass(frozen=True)
class Survey:
    starts: np.ndarray
    """Where each slice starts, in columns of a slice."""
    entries: int
    """With the padding."""
    longest: int
    near: bool
    """Whether every column is within 16 bits of its row."""


def survey_rows(matrix: DeviceCSR, device: Device) -> Survey:
    height = device.slice_height
    slices = -(-matrix.rows // height)
    widths, far = device.empty(slices, np.int32), device.to_device(np.zeros(1, np.int32))
    source = Source()
    indptr, indices = (device.argument(source, a) for a in (matrix.indptr, matrix.indices))
    source.write(f"""
        EACH_BLOCK {{
          EACH_ROW(int, slice, {source.integer(slices)}) {{
            const int stop = LESSER((slice + 1) * {height}, {source.integer(matrix.rows)});
            int width = 0;
            for (int row = slice * {height}; row < stop; row++) {{
              const int64 first = {indptr}[row], length = {indptr}[row + 1] - first;
              if (length > width) width = length;
              if (length && (row - {indices}[first] > {_REACH}
                             || {indices}[first + length - 1] - row > {_REACH}))
                *{device.argument(source, far)} = 1;
            }}
            {device.argument(source, widths)}[slice] = width;
          }}
        }}
    """)
    device.run(source, slices)
    widths = device.to_host(widths)
    total = int(widths.sum(dtype=np.int64))
    starts = np.zeros(slices + 1, np.int32 if total < 2**31 else np.int64)
    np.cumsum(widths, dtype=starts.dtype, out=starts[1:])
    return Survey(starts, total * height, int(widths.max(initial=0)), not device.to_host(far)[0])


class Sliced(Format):
    def __init__(self, matrix: DeviceCSR, device: Device, survey: Survey) -> None:
        self._device = device
        self._height = device.slice_height
        self._dtype = matrix.data.dtype
        self._near = survey.near
        self._padding = -_REACH - 1 if survey.near else -1
        self._batch = _batch(survey)
        self._starts = device.to_device(survey.starts)
        self._columns = device.empty(survey.entries, np.int16 if survey.near else np.int32)
        distinct = distinct_values(matrix.data, device) if matrix.nnz else None
        self._table = None if distinct is None else device.to_device(distinct)
        self._values = None
        if distinct is None or len(distinct) > 1:
            self._values = device.empty(survey.entries, self._dtype if distinct is None else "u1")
        self._fill(matrix)

        arrays = (self._starts, self._columns, self._table, self._values)
        self.nbytes = sum(array.nbytes for array in arrays if array is not None)
        values = "plain" if distinct is None else "coded" if len(distinct) > 1 else "equal"
        self.description = f"sliced, {8 * self._columns.itemsize}-bit columns, {values} values"

    def _open_row(self, source: Source, row: str) -> str:
        """C that sets `width`, and `at`, the place of the row's first entry."""
        starts, height = self._device.argument(source, self._starts), self._height
        slice_ = f"(uint32){row} / {height}"
        return (
            f"const int64 start = READ_OFTEN({starts} + {slice_});\n"
            f"const int width = READ_OFTEN({starts} + {slice_} + 1) - start;\n"
            f"const int64 at = start * {height} + (uint32){row} % {height};"
        )

    def _fill(self, matrix: DeviceCSR) -> None:
        device, source = self._device, Source()
        indptr, indices = (device.argument(source, a) for a in (matrix.indptr, matrix.indices))
        columns = device.argument(source, self._columns)
        with (
            source.scope("EACH_BLOCK"),
            source.scope(f"EACH_ROW(int, row, {source.integer(matrix.rows)})"),
        ):
            source.write(self._open_row(source, "row"))
            with source.scope("for (int k = 0; k < width; k++)"):
                source.write(f"""
                    const int64 entry = (int64){indptr}[row] + k, to = at + (int64)k * {self._height};
                    if (entry >= {indptr}[row + 1]) {{ {columns}[to] = {self._padding}; continue; }}
                    {columns}[to] = {indices}[entry]{" - row" if self._near else ""};
                """)
                if self._values is not None:
                    self._fill_value(source, matrix)
        device.run(source, matrix.rows)

    def _fill_value(self, source: Source, matrix: DeviceCSR) -> None:
        device = self._device
        values = device.argument(source, self._values)
        if self._table is None:
            source.write(f"{values}[to] = {device.argument(source, matrix.data)}[entry];")
            return
        word = word_type(self._dtype)
        data, table = (source.pointer(word, device.address(a)) for a in (matrix.data, self._table))
        source.write(f"""
            int low = 0, high = {source.integer(len(self._table))} - 1;
            while (low < high) {{
              const int middle = (low + high) / 2;
              if ({table}[middle] < {data}[entry]) low = middle + 1; else high = middle;
            }}
            {values}[to] = low;
        """)

    def write_row(self, source: Source, operand: Operand, row: str, column: str) -> str:
        total, dtype = source.name("sum"), operand.dtype
        source.write(f"{c_type(dtype)} {total} = {scalars.constant(source, '0', dtype)};")
        with source.scope():
            source.write(self._open_row(source, row))
            origin = f" + {row}" if self._near else ""
            source.write(f"const {c_type(dtype)} *x = {operand.column(source, column)}{origin};")
            self._write_entries(source, dtype, total)
        return total

    def _write_entries(self, source: Source, dtype: np.dtype, total: str) -> None:
        """A batch's matrix loads are issued together, then its gathers, then the arithmetic."""
        argument, batch = self._device.argument, self._batch
        place = f"at + (int64)(k + u) * {self._height}"
        each = f"UNROLL for (int u = 0; u < {batch}; u++)"
        # Padding is skipped, not multiplied by zero, which would turn an infinity into NaN.
        present = f"if (columns[u] != {self._padding})" if self._height > 1 else ""
        inside = "k + u < width" if batch > 1 else "1"
        value = "values[u]"
        if self._table is not None:
            code = "0" if self._values is None else value
            value = f"READ_OFTEN({argument(source, self._table)} + {code})"
        with source.scope(f"for (int k = 0; k < width; k += {batch})"):
            source.write(f"""
                int columns[{batch}];
                {c_type(dtype)} gathered[{batch}];
                {each} columns[u] = {inside}
                  ? READ_ONCE({argument(source, self._columns)} + {place}) : {self._padding};
            """)
            if self._values is not None:
                source.write(f"""
                    {c_type(self._values.dtype)} values[{batch}];
                    {each} if ({inside})
                      values[u] = READ_ONCE({argument(source, self._values)} + {place});
                """)
            term = scalars.multiply_add(source, value, self._dtype, "gathered[u]", total, dtype)
            source.write(f"""
                {each} {present} gathered[u] = READ_OFTEN(x + columns[u]);
                {each} {present} {total} = {term};
            """)


def _batch(survey: Survey) -> int:
    """Cuts the longest row into equal batches. Unpadded rows are taken an entry at a time."""
    if survey.entries == survey.starts[-1]:
        return 1
    batches = -(-survey.longest // _BATCH)
    return -(-survey.longest // batches) if batches <= 4 else _BATCH
