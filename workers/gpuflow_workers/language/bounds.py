"""What is known of an integer's range, which spares tests and counts a loop's trips."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np


class Bounds(NamedTuple):
    low: int
    high: int

    def within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high

    def overlap(self, other: "Bounds") -> "Bounds | None":
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Bounds(low, high) if low <= high else None


UNKNOWN = Bounds(-(2**200), 2**200)
LENGTH = Bounds(0, 2**48)
INT64 = Bounds(-(2**63), 2**63 - 1)
UINT64 = Bounds(0, 2**64 - 1)
EXACT_IN_A_DOUBLE = Bounds(-(2**53), 2**53)


@cache
def limits(dtype: np.dtype) -> Bounds:
    if dtype.kind in "iu":
        return Bounds(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return Bounds(0, 1) if dtype.kind == "b" else UNKNOWN


def wrapped(bounds: Bounds | None, dtype: np.dtype) -> Bounds:
    """The bounds after a cast to `dtype`."""
    whole = limits(dtype)
    return bounds if bounds and dtype.kind in "biu" and bounds.within(whole) else whole


def union(several: Iterable[Bounds]) -> Bounds:
    lows, highs = zip(*several, strict=True)
    return Bounds(min(lows), max(highs))


def widened(old: Bounds, new: Bounds, dtype: np.dtype) -> Bounds:
    """An end that moves goes all the way, so that a loop settles in a few passes."""
    whole = limits(dtype)
    low = new.low if new.low >= old.low else 0 if new.low >= 0 else whole.low
    return Bounds(low, new.high if new.high <= old.high else whole.high)


def of_result(ufunc: str, a: Bounds, b: Bounds = UNKNOWN) -> Bounds | None:
    """The bounds of a ufunc's result before any wrapping, if they are known."""
    match ufunc:
        case "add":
            return Bounds(a.low + b.low, a.high + b.high)
        case "subtract":
            return Bounds(a.low - b.high, a.high - b.low)
        case "negative":
            return Bounds(-a.high, -a.low)
        case "absolute":
            return Bounds(0, max(-a.low, a.high))
        case "multiply":
            return _spanning([x * y for x in a for y in b])
        case "floor_divide" if b.low > 0:
            return _spanning([x // y for x in a for y in b])
        case "floor_divide" if a.low >= 0 and b.low >= 0:
            return Bounds(0, a.high)
        case "floor_divide":
            return _spanning([0, *a, *(-x for x in a if b.low < 0)])
        case "remainder":
            return Bounds(min(b.low + 1, 0), max(b.high - 1, 0))
        case "invert":
            return Bounds(~a.high, ~a.low)
        case "power" if b.within(Bounds(0, 64)):
            largest = max(-a.low, a.high, 1) ** b.high
            return Bounds(0 if a.low >= 0 or b == (2, 2) else -largest, largest)
        case "minimum" | "maximum":
            return Bounds(*map(min if ufunc == "minimum" else max, a, b))
        case "right_shift" if b.low >= 0:
            return _spanning([x >> min(y, 64) for x in a for y in b])
        case "left_shift" if b.within(Bounds(0, 63)):
            return _spanning([x << y for x in a for y in b])
        case "bitwise_and" if a.low >= 0 or b.low >= 0:
            return Bounds(0, min(each.high for each in (a, b) if each.low >= 0))
        case "bitwise_or" | "bitwise_xor" if a.low >= 0 and b.low >= 0:
            return Bounds(0, 2 ** max(a.high, b.high).bit_length() - 1)
    return None


def _spanning(values: list[int]) -> Bounds:
    return Bounds(min(values), max(values))
