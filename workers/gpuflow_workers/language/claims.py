"""Checks, as a kernel runs, that no cell is written by one call and used by another.

Each cell of a claimed array has a word, which starts as 0. It then holds the one call that has used
the cell and whether that wrote it, or else says that several calls have read it.
"""

from collections.abc import Iterator, Mapping
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..codegen.ctext.source import Source
from ..contract.errors import InputError

CLAIM = np.dtype(np.uint32)
MOST_CALLS = 2**31 - 2

_CLAIM = """\
FUNCTION bool8 claim(uint32 *word, int64 row, uint32 writes) {
  const uint32 mine = 2 * (uint32)(row + 1), read_by_several = ~1u;
  for (uint32 seen = 0, now;; seen = now) {
    const bool8 is_alone = !seen || (seen & ~1u) == mine;
    if (!is_alone && (writes | (seen & 1))) return 0;
    const uint32 wanted = is_alone ? mine | writes | (seen & 1) : read_by_several;
    if (wanted == seen || (now = COMPARE_AND_SWAP(word, seen, wanted)) == seen) return 1;
  }
}"""


def claim(source: Source, word: str, row: str, writes: bool) -> str:
    """A C expression, which is false if the claim meets another."""
    return f"{source.helper('claim', _CLAIM)}(&{word}, {row}, {int(writes)})"


class ClaimedWords(NamedTuple):
    """Where an array's words lie among all of them."""

    start: int
    strides: list[int]


def lay_out(arrays: Mapping[str, np.ndarray]) -> tuple[int, dict[str, ClaimedWords]]:
    """Returns the number of words, and each array's. Arrays that overlap share theirs."""
    total, found = 0, {}
    for names, low, high in _overlapping(arrays):
        starts = {name: arrays[name].ctypes.data - low for name in names}
        strides = {
            name: [
                s * (n > 1) for s, n in zip(arrays[name].strides, arrays[name].shape, strict=True)
            ]
            for name in names
        }
        widest = max(arrays[name].itemsize for name in names)
        cell = gcd(*starts.values(), *(s for each in strides.values() for s in each)) or widest
        if cell < widest:
            raise InputError(f"the elements of {' and '.join(names)} partly overlap; pass a copy")
        for name in names:
            found[name] = ClaimedWords(
                total + starts[name] // cell, [s // cell for s in strides[name]]
            )
        total += -((low - high) // cell)
    return total, found


def _overlapping(arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[list[str], int, int]]:
    """Groups of arrays, each with the bounds of its memory."""
    names: list[str] = []
    low = high = 0
    for (start, stop), name in sorted((byte_bounds(a), name) for name, a in arrays.items()):
        if names and start >= high:
            yield names, low, high
            names = []
        low, high = (low, max(high, stop)) if names else (start, stop)
        names.append(name)
    if names:
        yield names, low, high
