"""A matrix's values: plain, as one-byte codes if few are distinct, or as one if all are equal.

Codes serve up to 255 distinct values, of at most 8 bytes each.
"""

from typing import Any

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.source import Source
from ...codegen.ctext.stand_ins import HasStandIn, LateArray
from ...devices.base import Device
from .distinct import WordSet

MOST_CODES = 255
"""One more code is kept for the padding."""


class StoredValues(HasStandIn):
    """`stored` has a place for each entry, unless all are equal. `table` decodes the codes."""

    sizes = "_places", "_last_code"

    def __init__(self, data: Any, places: int, device: Device, may_code: bool = True) -> None:
        self._device = device
        self._places, self._last_code = places, 0
        self.table: Any = None
        self.stored: Any = None
        if not may_code or (distinct := distinct_values(data, device)) is None:
            self._make_plain(data.dtype)
            return
        self.kind = "equal" if len(distinct) == 1 else "coded"
        if self.kind == "coded":
            self.stored = device.empty(places, np.uint8)
        self.table = self._table_of(distinct)

    def make_room(self, data: Any) -> bool:
        """Returns whether new values fit as the old ones did. If not, they are plain for good."""
        if self.table is None:
            return True
        distinct = distinct_values(data, self._device)
        if distinct is None or (self.kind == "equal" and len(distinct) > 1):
            self._make_plain(data.dtype)
            return False
        self.table[...] = self._table_of(distinct)
        return True

    def _make_plain(self, dtype: np.dtype) -> None:
        self.kind, self.table = "plain", None
        self.stored = self._device.empty(self._places, dtype)

    def _table_of(self, distinct: np.ndarray) -> Any:
        """The table on the device. It has room for every code, so that new values never move it."""
        self._last_code = len(distinct)
        if self.kind == "coded":
            distinct = np.pad(distinct, (1, MOST_CODES - len(distinct)))
        return self._device.to_device(distinct)

    def write_store(self, source: Source, data: Any, entry: str, place: str, real: str) -> None:
        """Stores an entry of `data` if it is `real`. Padding is zero, whose code is 0."""
        if self.stored is None:
            return
        device = self._device
        target = f"{device.argument(source, self.stored)}[{place}]"
        if self.table is None:
            zero = scalars.constant(source, "0", data.dtype)
            source.write(f"{target} = {real} ? {device.argument(source, data)}[{entry}] : {zero};")
            return
        word = word_type(data.dtype)
        words, table = (source.pointer(word, device.address(a)) for a in (data, self.table))
        source.write(f"""
            int low = 0, high = {real} ? {source.integer(self._last_code)} : 0;
            while (low < high) {{
              const int middle = (low + high) / 2;
              if ({table}[middle] < {words}[{entry}]) low = middle + 1; else high = middle;
            }}
            {target} = low;
        """)

    def decoded(self, source: Source, stored: str) -> str:
        """The value that an element of `stored` stands for."""
        if self.table is None:
            return stored
        table = self._device.argument(source, self.table)
        return f"READ_OFTEN({table} + {0 if self.stored is None else stored})"


def word_type(dtype: np.dtype) -> np.dtype:
    """The unsigned type by which values are compared, which keeps -0.0 apart from 0.0."""
    return np.dtype(f"u{dtype.itemsize}")


def distinct_values(data: Any, device: Device) -> np.ndarray | None:
    """The values in the order of their bits, or None if there are too many to code."""
    if isinstance(data, LateArray) or data.dtype.itemsize > 8 or not len(data):
        return None
    source = Source()
    words = source.pointer(word_type(data.dtype), device.address(data))
    distinct = WordSet(device, source, MOST_CODES)
    each_entry = f"EACH_ROW(int64, entry, {source.integer(len(data))})"
    with source.scope("EACH_BLOCK"), source.scope(each_entry):
        distinct.write_insert(f"{words}[entry]")
    device.run(source, len(data))
    bits = distinct.words()
    return None if bits is None else bits.astype(word_type(data.dtype)).view(data.dtype)
