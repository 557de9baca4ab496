"""Finds a matrix's distinct values, so that a few of them can be stored as one-byte codes."""

from typing import Any

import numpy as np

from ..codegen.source import Source
from ..devices.base import Device

MOST_CODES = 255
"""One more code is kept for the padding."""
_SLOTS = 1024
_VACANT = np.iinfo(np.uint64).max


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
