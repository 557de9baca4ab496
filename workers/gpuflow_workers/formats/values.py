"""A matrix's values: plain, as one-byte codes if few are distinct, or as one if all are equal."""

from typing import Any

import numpy as np

from ..codegen import scalars
from ..codegen.source import Source
from ..devices.base import Device

MOST_CODES = 255
"""One more code is kept for the padding."""
_SLOTS = 1024
_VACANT = np.iinfo(np.uint64).max


class StoredValues:
    """`stored` has a place for each entry, unless all are equal. `table` is what codes mean."""

    def __init__(self, data: Any, places: int, device: Device) -> None:
        self._device = device
        self._places = places
        self.table: Any = None
        self.stored: Any = None
        if (distinct := distinct_values(data, device)) is None:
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
        """It has room for every code, so that new values never move it."""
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
    """Values are compared by their bits, which keeps -0.0 apart from 0.0."""
    return np.dtype(f"u{dtype.itemsize}")


def distinct_values(data: Any, device: Device) -> np.ndarray | None:
    """The values in the order of their bits, or None if there are too many to code."""
    if data.dtype.itemsize > 8 or not len(data):
        return None
    table = device.to_device(np.full(_SLOTS, _VACANT))
    found = device.to_device(np.zeros(1, np.int32))
    source = Source()
    words = source.pointer(word_type(data.dtype), device.address(data))
    slots, count = device.argument(source, table), device.argument(source, found)
    # A hash set, read before it is written, so that a repeated value costs no atomic operation.
    source.write(f"""
        EACH_BLOCK {{
          EACH_ROW(int64, entry, {source.integer(len(data))}) {{
            const uint64 word = {words}[entry];
            uint32 slot = (word * 0x9e3779b97f4a7c15ULL) >> 54;
            if (word == ~0ULL) *{count} = {_SLOTS};
            while ({slots}[slot] != word && *(volatile int32 *){count} <= {MOST_CODES}) {{
              const uint64 old = COMPARE_AND_SWAP({slots} + slot, ~0ULL, word);
              if (old == ~0ULL) COUNT({count});
              if (old == ~0ULL || old == word) break;
              slot = (slot + 1) % {_SLOTS};
            }}
          }}
        }}
    """)
    device.run(source, len(data))
    if device.to_host(found)[0] > MOST_CODES:
        return None
    bits = np.sort(device.to_host(table))
    return bits[bits != _VACANT].astype(word_type(data.dtype)).view(data.dtype)
