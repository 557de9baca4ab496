"""The names that stand for sizes in a plan, so that one plan serves all sizes.

Each name also has a typical size, by which the compiler makes its choices. `Sizes` gives the true
one, and nothing else may be computed from the typical one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Protocol

from .splits import Split


class Extent(int):
    """`coefficient` times some of a run's numbers. A product of extents is an extent too."""

    factors: tuple[int, ...]
    coefficient: int

    def __new__(cls, typical: int, factors: tuple[int, ...] = (), coefficient: int = 1) -> "Extent":
        extent = super().__new__(cls, typical)
        extent.factors, extent.coefficient = factors, coefficient
        return extent

    def __mul__(self, other: Any) -> Any:
        if type(other) is Extent:
            factors, coefficient = self.factors + other.factors, other.coefficient
        elif type(other) is int:
            factors, coefficient = self.factors, other
        else:
            return NotImplemented
        return Extent(int(self) * int(other), factors, self.coefficient * coefficient)

    __rmul__ = __mul__

    def __neg__(self) -> "Extent":
        return self * -1


def collected(terms: Iterable[int]) -> tuple[int, ...]:
    """The same sum in fewer terms: extents that are multiples of one product become one."""
    sums: dict[tuple[int, ...], tuple[int, int]] = {}
    for term in terms:
        own = term if type(term) is Extent else Extent(term, (), term)
        typical, coefficient = sums.get(own.factors, (0, 0))
        sums[own.factors] = typical + own, coefficient + own.coefficient
    return tuple(Extent(typical, factors, times) for factors, (typical, times) in sums.items())


@dataclass(frozen=True)
class SplitName(Split):
    """Stands for `rule(sizes, *args)`. Its one size is the typical total."""

    rule: Callable[..., Split] = Split
    args: tuple[Any, ...] = ()
    unordered: "SplitName | None" = None

    def __hash__(self) -> int:
        return hash(self.sizes)

    @property
    def total(self) -> int:
        return self.sizes[0]

    @property
    def contiguous(self) -> Split:
        return self.unordered or self

    @cached_property
    def bounds(self) -> NoReturn:
        raise AssertionError("a plan's splits have no bounds until it is given its sizes")


class Resize(Protocol):
    """Maps the sizes in a program to their names, or those in a plan back."""

    def extent(self, number: int) -> int: ...
    def split(self, split: Split) -> Split: ...
