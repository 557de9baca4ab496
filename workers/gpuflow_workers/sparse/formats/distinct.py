"""Finds the distinct words among many, on the device, and gives up once there are too many."""

import numpy as np

from ...codegen.ctext.source import Source
from ...devices.base import Device

_SLOT_BITS = 10
_SLOTS = 1 << _SLOT_BITS
_VACANT = np.iinfo(np.uint64).max


class WordSet:
    """A hash set, read before it is written, so that a repeated word costs no atomic operation."""

    def __init__(self, device: Device, source: Source, most: int) -> None:
        self._device, self._source, self._most = device, source, most
        self._table = device.to_device(np.full(_SLOTS, _VACANT))
        self._found = device.to_device(np.zeros(1, np.int32))
        self._slots, self._count = (device.argument(source, a) for a in (self._table, self._found))
        self.has_room = f"*(volatile int32 *){self._count} <= {most}"

    def write_insert(self, word: str) -> None:
        """Writes the code that inserts a word. It breaks out of its loop if the set is full."""
        slots, count = self._slots, self._count
        self._source.write(f"""
            const uint64 word = {word};
            uint32 slot = (word * 0x9e3779b97f4a7c15ULL) >> {64 - _SLOT_BITS};
            if (word == ~0ULL) *{count} = {_SLOTS};
            while ({slots}[slot] != word && {self.has_room}) {{
              const uint64 old = COMPARE_AND_SWAP({slots} + slot, ~0ULL, word);
              if (old == ~0ULL) COUNT({count});
              if (old == ~0ULL || old == word) break;
              slot = (slot + 1) % {_SLOTS};
            }}
            if ({slots}[slot] != word && !({self.has_room})) break;
        """)

    def words(self) -> np.ndarray | None:
        """The words in rising order, or None if there are too many. The kernel must have run."""
        if self._device.to_host(self._found)[0] > self._most:
            return None
        words = np.sort(self._device.to_host(self._table))
        return words[words != _VACANT]
