"""Integers as linear forms in unknowns, and what is known of their ranges."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from .bounds import Bounds, union


class Unknown(NamedTuple):
    number: int
    bounds: Bounds


Terms = tuple[tuple[Unknown, int], ...]
"""Unknowns in order, each with its coefficient."""
Ranges = Mapping[Terms, Bounds]
"""What a path has learnt. The keys have no common factor, and start with a positive coefficient."""


@dataclass(frozen=True)
class Linear:
    offset: int
    terms: Terms = ()

    @classmethod
    def of(cls, unknown: Unknown) -> "Linear":
        return cls(0, ((unknown, 1),))

    def __add__(self, other: "Linear") -> "Linear":
        sums = dict(self.terms)
        for unknown, coefficient in other.terms:
            sums[unknown] = sums.get(unknown, 0) + coefficient
        return Linear(self.offset + other.offset, tuple(sorted(t for t in sums.items() if t[1])))

    def __sub__(self, other: "Linear") -> "Linear":
        return self + other * -1

    def __mul__(self, factor: int) -> "Linear":
        terms = tuple((unknown, c * factor) for unknown, c in self.terms if factor)
        return Linear(self.offset * factor, terms)

    def within(self, ranges: Ranges) -> Bounds:
        """Its bounds, on a path that has learnt these ranges."""
        terms = ((c, range_of(unknown, ranges)) for unknown, c in self.terms)
        known = span(self.offset, terms)
        if len(self.terms) > 1:
            key, factor = _reduced(self.terms)
            if key in ranges:
                return known.overlap(span(self.offset, [(factor, ranges[key])])) or known
        return known

    def narrowed(self, ranges: Ranges, wanted: Bounds) -> Ranges | None:
        """The ranges, on learning that it is as `wanted`. None if it cannot be."""
        before = self.within(ranges)
        after = before.overlap(wanted)
        if after is None or after == before:
            return after and ranges
        key, factor = _reduced(self.terms)
        low, high = (end - self.offset for end in (after if factor > 0 else after[::-1]))
        low, high = -(-low // factor), high // factor
        return {**ranges, key: Bounds(low, high)} if low <= high else None


def range_of(unknown: Unknown, ranges: Ranges) -> Bounds:
    return ranges.get(((unknown, 1),), unknown.bounds)


def span(offset: int, terms: Iterable[tuple[int, Bounds]]) -> Bounds:
    """The bounds of a sum, from each term's coefficient and range."""
    low = high = offset
    for c, known in terms:
        low += c * (known.low if c > 0 else known.high)
        high += c * (known.high if c > 0 else known.low)
    return Bounds(low, high)


def either(several: Iterable[Ranges | None]) -> Ranges | None:
    """What holds on all the paths that are possible."""
    paths = [ranges for ranges in several if ranges is not None]
    if len(paths) < 2:
        return paths[0] if paths else None
    shared = (key for key in paths[0] if all(key in ranges for ranges in paths))
    return {key: union(ranges[key] for ranges in paths) for key in shared}


def both(first: Ranges, second: Ranges | None) -> Ranges | None:
    """What holds if both sets of ranges do, or None if they contradict each other."""
    if second is None:
        return None
    ranges = dict(first)
    for key, known in second.items():
        if not (overlap := known.overlap(ranges.get(key, known))):
            return None
        ranges[key] = overlap
    return ranges


def _reduced(terms: Terms) -> tuple[Terms, int]:
    factor = gcd(*(c for _, c in terms)) * (1 if terms[0][1] > 0 else -1)
    return tuple((unknown, c // factor) for unknown, c in terms), factor
