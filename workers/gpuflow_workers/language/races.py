"""Finds where a kernel's calls for different rows may use one cell while one of them writes it.

Such calls run at the same time, so the result would be a matter of luck. Most indices are linear in
the row, and are proved to keep calls apart. Where they are not, the order is harmless if the calls
only add integers, or only store one value. For any other array the calls claim each cell as they
use it, and a claim that meets another's is a fault.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import combinations_with_replacement, product
from typing import NamedTuple

from . import typed as t
from .bounds import Bounds
from .linear import Linear, Ranges, Unknown, range_of, span
from .proofs import Access, Proof


class ByteLayout(NamedTuple):
    """An array's layout, in bytes."""

    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def has_distinct_cells(self) -> bool:
        reach = self.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < reach:
                return False
            reach += stride * (length - 1)
        return True


class Races(NamedTuple):
    """The arrays that calls may race on, by their positions among the arguments."""

    summed: frozenset[int] = frozenset()
    """The calls only add integers to these, which they must do atomically."""
    claimed: tuple[int, ...] = ()


def find_races(
    typed: t.TypedFunction,
    proof: Proof,
    layouts: Mapping[int, ByteLayout],
    aliases: Mapping[tuple[int, int], int],
) -> Races:
    """`aliases` has the pairs of arrays that share memory, and how far the second starts after."""
    distances = {(position, position): 0 for position in layouts} | dict(aliases)
    pairs = [
        (a, b)
        for (a, b), distance in distances.items()
        if _may_race(proof, a, b, layouts[a], layouts[b], distance)
    ]
    claimed, summed = {position for a, b in pairs if a != b for position in (a, b)}, set()
    for position in {a for a, _ in pairs} - claimed:
        steps = [access.step for access in _accesses(proof, position)]
        if _only_add(typed, steps):
            summed.add(position)
        elif not _store_one_value(typed, steps):
            claimed.add(position)
    return Races(frozenset(summed), tuple(sorted(claimed)))


def _accesses(proof: Proof, position: int) -> list[Access]:
    return [access for access in proof.accesses if access.step.place.reference.path == (position,)]


def _only_add(typed: t.TypedFunction, steps: Sequence[t.Load | t.Store]) -> bool:
    """Only an update such as `+=` loads and stores one `Place`."""
    loaded = {id(step.place): step.target for step in steps if isinstance(step, t.Load)}
    stored = {id(step.place): step.value for step in steps if isinstance(step, t.Store)}
    sums = {
        step.target.number: step.operands[0].number
        for step in typed.sites
        if isinstance(step, t.Apply) and step.ufunc in ("add", "subtract")
    }
    dtype = steps[0].place.type.dtype
    if dtype.kind not in "iu" or dtype.itemsize < 4 or loaded.keys() != stored.keys():
        return False
    return all(sums.get(stored[place].number) == old.number for place, old in loaded.items())


def _store_one_value(typed: t.TypedFunction, steps: Sequence[t.Load | t.Store]) -> bool:
    """Whether all the steps store one constant, or one argument other than the row."""
    if not all(isinstance(step, t.Store) for step in steps):
        return False
    values = [step.value for step in steps if isinstance(step, t.Store)]
    if all(value.constant is not None for value in values):
        return len({repr(value.constant) for value in values}) == 1
    sources: dict[int | None, set[int | None]] = {}
    for step in typed.sites:
        if isinstance(step, t.Move):
            sources.setdefault(step.target.number, set()).add(step.value.number)
    origins = set().union(*(sources.get(value.number, {value.number}) for value in values))
    arguments = {p.number for p in typed.parameters[1:] if isinstance(p, t.Value)}
    return len(origins) == 1 and origins <= arguments


@lru_cache(maxsize=4096)
def _may_race(
    proof: Proof, a: int, b: int, of_a: ByteLayout, of_b: ByteLayout, distance: int
) -> bool:
    mine, theirs = _accesses(proof, a), _accesses(proof, b)
    pairs = combinations_with_replacement(mine, 2) if a == b else product(mine, theirs)
    for first, second in pairs:
        if isinstance(first.step, t.Load) and isinstance(second.step, t.Load):
            continue
        if of_a == of_b and not distance and of_a.has_distinct_cells:
            places, slack = list(zip(first.positions, second.positions, strict=True)), Bounds(0, 0)
        else:
            places = [(_address(first, of_a, 0), _address(second, of_b, distance))]
            slack = Bounds(1 - of_b.itemsize, of_a.itemsize - 1)
        meeting = _Meeting(places, slack, first.ranges, second.ranges)
        if meeting.is_possible([proof.row]) and _in_digits(meeting, proof):
            return True
    return False


def _address(access: Access, layout: ByteLayout, start: int) -> Linear:
    terms = zip(access.positions, layout.strides, strict=True)
    return sum((position * stride for position, stride in terms), Linear(start))


class _Meeting(NamedTuple):
    """Two calls' accesses of one cell: each pair of places differs by no more than `slack`."""

    places: list[tuple[Linear, Linear]]
    slack: Bounds
    mine: Ranges
    theirs: Ranges

    def is_possible(self, digits: list[Unknown]) -> bool:
        """The digits tell rows apart, so in two calls one of them is the first to differ."""
        for number, digit in enumerate(digits):
            a, b = range_of(digit, self.mine), range_of(digit, self.theirs)
            apart = span(0, [(1, a), (-1, b)])
            for side in (Bounds(1, apart.high), Bounds(apart.low, -1)):
                if gap := side.overlap(apart):
                    gaps = dict.fromkeys(digits[:number], Bounds(0, 0)) | {digit: gap}
                    if all(self._may_coincide(*pair, gaps) for pair in self.places):
                        return True
        return False

    def _may_coincide(self, a: Linear, b: Linear, gaps: Mapping[Unknown, Bounds]) -> bool:
        """Whether their difference can be 0, as a number and modulo each of its coefficients."""
        terms = [(1, self.slack), *self._difference(a, b, gaps)]
        low, high = span(a.offset - b.offset, terms)
        if not low <= 0 <= high:
            return False
        for modulus in {abs(c) for c, _ in terms}:
            low, high = span(a.offset - b.offset, (term for term in terms if term[0] % modulus))
            if high // modulus * modulus < low:
                return False
        return True

    def _difference(
        self, a: Linear, b: Linear, gaps: Mapping[Unknown, Bounds]
    ) -> Iterator[tuple[int, Bounds]]:
        """Each call has its own value of every unknown. Only those in `gaps` are related."""
        others = dict(b.terms)
        for unknown, c in a.terms:
            if unknown in gaps and others.get(unknown) == c:
                yield others.pop(unknown), gaps[unknown]
            else:
                yield c, range_of(unknown, self.mine)
        yield from ((-c, range_of(unknown, self.theirs)) for unknown, c in others.items())


def _in_digits(meeting: _Meeting, proof: Proof) -> bool:
    """Whether it is still possible with the row written as `w * (i // w) + i % w`."""
    digits, places = [proof.row], meeting.places
    while whole := next((digit for digit in digits if digit in proof.divisions), None):
        divisor, *parts = proof.divisions[whole]
        digits = [*(digit for digit in digits if digit != whole), *parts]
        change = Linear.of(parts[0]) * divisor + Linear.of(parts[1]) - Linear.of(whole)
        places = [
            (a + change * dict(a.terms).get(whole, 0), b + change * dict(b.terms).get(whole, 0))
            for a, b in places
        ]
    return meeting._replace(places=places).is_possible(digits)
