"""Finds a matrix's diagonals, which rows have an entry on each, and how their values repeat."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...codegen.ctext.source import Source, c_type
from ...codegen.ctext.stand_ins import HasStandIn
from ...devices.base import Device
from .base import DeviceCSR, entry_in_data
from .distinct import WordSet

MOST_DIAGONALS = 32
_BIAS = 1 << 32


def diagonal_offsets(matrix: DeviceCSR, device: Device) -> list[int] | None:
    """The diagonals' offsets, column minus row, in rising order, or None if there are too many."""
    if matrix.nnz > MOST_DIAGONALS * matrix.rows:
        return None
    source = Source()
    indptr, indices = (device.argument(source, a) for a in (matrix.indptr, matrix.indices))
    offsets = WordSet(device, source, MOST_DIAGONALS)
    with (
        source.scope("EACH_BLOCK"),
        source.scope(f"EACH_ROW(int, row, {source.integer(matrix.rows)})"),
    ):
        source.write(f"if (!({offsets.has_room})) break;")
        with source.scope(f"for (int64 at = {indptr}[row]; at < {indptr}[row + 1]; at++)"):
            offsets.write_insert(f"{_BIAS}LL + {indices}[at] - row")
    device.run(source, matrix.rows)
    words = offsets.words()
    return None if words is None else [word - _BIAS for word in words.tolist()]


class Traits(NamedTuple):
    """How each diagonal's values repeat, when compared by their bits."""

    is_constant: tuple[bool, ...]
    is_mirrored: tuple[bool, ...]
    """Whether it lies below the main diagonal, and each entry equals its mirror image."""


class Bands(HasStandIn):
    """The structure: bit k of a row's mask says whether it has an entry on diagonal k."""

    sizes = "offsets", "rows", "columns"

    def __init__(self, matrix: DeviceCSR, offsets: list[int], device: Device) -> None:
        self.offsets, self.rows, self.columns = offsets, matrix.rows, matrix.columns
        self._device, self.indptr, self.entries = device, matrix.indptr, matrix.entries
        is_square = matrix.rows == matrix.columns
        self.mirrors = [
            offsets.index(-o) if is_square and o < 0 and -o in offsets else -1 for o in offsets
        ]
        self.masks = device.empty(matrix.rows, np.min_scalar_type(2 ** len(offsets) - 1))
        self.table = device.to_device(np.array([offsets, self.mirrors, [-1] * len(offsets)]).T)
        """For each diagonal: its offset, its mirror, and the place of any one of its entries."""
        self._fill_masks(matrix)

    def _fill_masks(self, matrix: DeviceCSR) -> None:
        source = Source()
        arrays = matrix.indptr, matrix.indices, self.masks, self.table
        indptr, indices, masks, table = map(partial(self._device.argument, source), arrays)
        entry = entry_in_data(source, self.entries, "at", self._device)
        source.write(f"""
            EACH_BLOCK {{
              EACH_ROW(int, row, {source.integer(self.rows)}) {{
                uint32 mask = 0, k = 0;
                for (int64 at = {indptr}[row]; at < {indptr}[row + 1]; at++) {{
                  while ({table}[3 * k] != (int64){indices}[at] - row) k++;
                  mask |= 1u << k;
                  if ({table}[3 * k + 2] < 0) {table}[3 * k + 2] = {entry};
                }}
                {masks}[row] = mask;
              }}
            }}
        """)
        self._device.run(source, self.rows)

    def write_places(self, source: Source) -> str:
        """Defines `PLACE(row, k)`, where an entry lies among the values, and names the masks."""
        starts, masks = (self._device.argument(source, a) for a in (self.indptr, self.masks))
        own = f"(int64){starts}[row] + ONES({masks}[row] & ((1u << (k)) - 1))"
        place = entry_in_data(source, self.entries, own, self._device)
        source.write(f"#define PLACE(row, k) ((int64)({place}))")
        return masks

    def traits(self, data: Any, constants: Any) -> Traits:
        """Finds the diagonals' traits, and leaves a value of each diagonal in `constants`."""
        device, source, count = self._device, Source(), len(self.offsets)
        word = np.dtype(f"u{min(data.dtype.itemsize, 8)}")
        width = data.dtype.itemsize // word.itemsize
        words, kept = (source.pointer(word, device.address(a)) for a in (data, constants))
        refuted = device.to_device(np.zeros((count, 2), np.int32))
        table, flags = (device.argument(source, a) for a in (self.table, refuted))
        masks = self.write_places(source)
        source.write(f"""
            EACH_BLOCK {{
              EACH_ROW(int, row, {source.integer(self.rows)})
              for (int k = 0; k < {source.integer(count)}; k++) if ({masks}[row] >> k & 1) {{
                const int64 at = PLACE(row, k), column = row + {table}[3 * k];
                const int64 mirror = {table}[3 * k + 1], example = {table}[3 * k + 2];
                const int has_image = mirror >= 0 && {masks}[column] >> mirror & 1;
                const int64 image = has_image ? PLACE(column, mirror) : at;
                for (int w = 0; w < {width}; w++) {{
                  const {c_type(word)} own = {words}[{width} * at + w];
                  if (at == example) {kept}[{width} * k + w] = own;
                  if (!{flags}[2 * k] && own != {words}[{width} * example + w]) {flags}[2 * k] = 1;
                  if (!{flags}[2 * k + 1] && (!has_image || own != {words}[{width} * image + w]))
                    {flags}[2 * k + 1] = 1;
                }}
              }}
            }}
        """)
        device.run(source, self.rows)
        return Traits(*map(tuple, (device.to_host(refuted).T == 0).tolist()))
