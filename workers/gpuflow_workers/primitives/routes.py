"""One rank's way between a split that has an order and the natural split of the same sizes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..contract.splits import Dealt, Split


@dataclass(frozen=True, eq=False)
class Side:
    """A rank's rows in one of the two splits, and where each lies in the other."""

    elsewhere: np.ndarray
    split: Split
    sort_by: np.ndarray | None
    """Both sides list the rows that pass between two ranks by their position in the order."""

    @cached_property
    def pack(self) -> np.ndarray:
        """The rows, grouped by the rank that holds them on the other side."""
        keys = self.split.owners(self.elsewhere) if self.sort_by is None else self.sort_by
        return np.argsort(keys, kind="stable").astype(np.int32)

    @cached_property
    def unpack(self) -> np.ndarray:
        return inverse(self.pack)

    @cached_property
    def runs(self) -> tuple[slice, ...]:
        """Each rank's group among the packed rows."""
        counts = np.bincount(self.split.owners(self.elsewhere), minlength=len(self.split.sizes))
        return Split(tuple(counts.tolist())).runs()


class Route:
    def __init__(self, split: Split, ids: np.ndarray, positions: np.ndarray) -> None:
        """`ids` are those of the rank's rows in `split`; `positions`, of its natural rows."""
        self.ids = ids.astype(np.int64, copy=False)
        self.positions = positions
        self._ordered = Side(ids, split, None)
        self._natural = Side(positions, split, positions)

    @classmethod
    def dealt(cls, split: Split, rank: int) -> "Route":
        assert isinstance(split.order, Dealt)
        width, ranks = split.order.width, len(split.sizes)
        round_, offset = np.divmod(np.arange(split.sizes[rank]), width)
        ids = (round_ * ranks + rank) * width + offset
        run, offset = np.divmod(split.positions(rank), width)
        return cls(split, ids, np.take(split.bounds, run % ranks) + run // ranks * width + offset)

    def side(self, ordered: bool) -> Side:
        return self._ordered if ordered else self._natural


def inverse(permutation: np.ndarray) -> np.ndarray:
    result = np.empty_like(permutation)
    result[permutation] = np.arange(len(permutation), dtype=permutation.dtype)
    return result
