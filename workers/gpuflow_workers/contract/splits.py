"""How the rows of an array or a matrix lie on the ranks.

A row has an *id*, by which the user knows it, and a *position*. Each rank holds a run of
positions. In a contiguous split the two are the same; otherwise the split's `order` relates them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from .errors import InputError

MOST_ROWS = 2**31 - 2**24
"""The most rows on one rank. Local indices have 32 bits, and a thread steps past the last row."""


@dataclass(frozen=True)
class Dealt:
    """Runs of `width` rows are dealt to the ranks in turn."""

    width: int


@dataclass(frozen=True)
class Relabelled:
    """An order that was chosen for a matrix's rows or entries. The ranks keep it under `key`."""

    key: str
    method: str


@dataclass(frozen=True)
class Split:
    """The number of rows on each rank, which may be 0, and their order."""

    sizes: tuple[int, ...]
    order: Dealt | Relabelled | None = None

    def __hash__(self) -> int:
        return hash(self.sizes)

    @classmethod
    def even(cls, rows: int, ranks: int) -> "Split":
        if ranks == 1:
            return cls((rows,))
        width = -(-rows // ranks)
        return cls(tuple(max(0, min(width, rows - rank * width)) for rank in range(ranks)))

    @classmethod
    def between(cls, bounds: Iterable[int]) -> "Split":
        return cls(tuple(int(stop - start) for start, stop in pairwise(bounds)))

    @classmethod
    def cyclic(cls, rows: int, ranks: int, width: int) -> "Split":
        rounds, rest = divmod(rows, width * ranks)
        sizes = (rounds * width + max(0, min(width, rest - rank * width)) for rank in range(ranks))
        return cls(tuple(sizes), Dealt(width) if ranks > 1 and rows > width * ranks else None)

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        return (0, *accumulate(self.sizes))

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def contiguous(self) -> "Split":
        return Split(self.sizes) if self.order else self

    def rows(self, rank: int) -> slice:
        return slice(self.bounds[rank], self.bounds[rank + 1])

    def runs(self) -> tuple[slice, ...]:
        return tuple(map(self.rows, range(len(self.sizes))))

    def positions(self, rank: int) -> np.ndarray:
        return np.arange(self.bounds[rank], self.bounds[rank + 1])

    def ids(self, rank: int) -> tuple[range, ...]:
        """The runs of ids that a rank holds, unless they are relabelled."""
        if not isinstance(self.order, Dealt):
            return (range(*self.bounds[rank : rank + 2]),) * bool(self.sizes[rank])
        width = self.order.width
        starts = range(rank * width, self.total, width * len(self.sizes))
        return tuple(range(start, min(start + width, self.total)) for start in starts)

    def owners(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds[1:], positions, side="right")

    def require_within_limit(self) -> None:
        if max(self.sizes) > MOST_ROWS:
            raise InputError(
                f"{max(self.sizes):,} rows or columns on one worker are past the limit of "
                f"{MOST_ROWS:,}; use more workers"
            )

    def __str__(self) -> str:
        match self.order:
            case Dealt(width):
                return f"{self.sizes}, cyclic by {width}"
            case Relabelled(_, method):
                return f"{self.sizes}, relabelled by {method}"
        return str(self.sizes)


def overlap(own: slice, other: slice) -> slice:
    """The rows in both runs, counted from the start of `own`."""
    start = min(max(own.start, other.start), own.stop)
    return slice(start - own.start, max(start, min(own.stop, other.stop)) - own.start)
