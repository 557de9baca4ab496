"""What the workers derive from a plan's resident inputs before it runs, and keep for later runs.

Inputs are named by their positions. A result may have a sparse matrix to multiply by, and an
*exchange plan*: which rows each rank packs for which other, and where those that arrive belong.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .generic import Resize, SplitName
from .sizes import Sizes
from .splits import Split

ROWS, COLUMNS, ENTRIES, STORED_ROWS, STORED_ENTRIES = range(5)
"""The axes of a pattern that arrays can be aligned with."""


class Partition(NamedTuple):
    """How a pattern is split over the ranks."""

    rows: Split
    columns: Split
    entries: Split
    halo: str = ""
    """How any halo travels: "packed", "in runs" straight from the vector, or "all-gathered"."""

    def resized(self, resize: Resize) -> "Partition":
        return Partition(
            resize.split(self.rows),
            resize.split(self.columns),
            resize.split(self.entries),
            self.halo,
        )


class PatternType(NamedTuple):
    """What planning knows of a pattern."""

    input: int
    stored: Partition
    placed: Partition | None
    """Its partition for products, if it has any, in which rows may have moved or been reordered."""

    def resized(self, resize: Resize) -> "PatternType":
        stored = self.stored.resized(resize)
        if self.placed is self.stored:
            return PatternType(self.input, stored, stored)
        return PatternType(self.input, stored, self.placed and self.placed.resized(resize))


class PatternKeys(NamedTuple):
    """The keys by which a run finds a pattern on a worker."""

    block: str
    placement: str
    """The suffix of the keys of everything that is derived for its products."""


class Analysis:
    """The base of all analyses, each of which is a frozen dataclass."""


@dataclass(frozen=True)
class StoredRows(Analysis):
    """A pattern's rows as they are stored, with global columns."""

    pattern: int


@dataclass(frozen=True)
class PlacedRows(Analysis):
    """A pattern's rows for products. Its columns number the rank's own rows, and then the halo."""

    pattern: int
    partition: Partition = field(hash=False)
    by_lanes: bool = False


@dataclass(frozen=True)
class Formatted(Analysis):
    """A matrix in a format that is quick to multiply, as an inner and an outer part."""

    rows: PlacedRows
    format: str
    dtype: np.dtype
    values: int | None
    """The values' position among the inputs, or None if the plan fills them in."""
    tag: int = 0
    """Tells apart several formats that one plan fills."""


@dataclass(frozen=True)
class WalkedRows(Analysis):
    """A pattern's rows for users' kernels, which need each column's id, and rising ids in a row."""

    rows: PlacedRows


@dataclass(frozen=True)
class Traversed(Analysis):
    """The edges that end at a rank's nodes, grouped both by target (`rows`) and by source.

    On a single rank, the second grouping is just the rows of the `outgoing` pattern.
    """

    rows: PlacedRows
    outgoing: int


@dataclass(frozen=True)
class ProductPatterns(Analysis):
    """The patterns of two factors and their product, with the exchange of the right's values."""

    left: int
    right: int
    result: int


@dataclass(frozen=True)
class Gathering(Analysis):
    """The exchange for `x[ids]`."""

    ids: int
    source: Split
    result: Split


@dataclass(frozen=True)
class Segments(Analysis):
    """The transpose of a gather: for each row of the result, the items that have its id."""

    ids: int
    source: Split
    result: Split


@dataclass(frozen=True)
class Reordering(Analysis):
    """The exchange from the contiguous split of the same sizes `into` an ordered one, or back."""

    split: Split
    into: bool


@dataclass(frozen=True)
class RowIds(Analysis):
    """The user's id of each row of an ordered split."""

    split: Split


def exchanged(via: Analysis, side: str, typical: int) -> SplitName:
    """The split of the rows that an analysis has "sent" or "received", or its plan has "made"."""
    return SplitName((typical,), None, _exchanged, (via, side))


def _exchanged(sizes: Sizes, via: Analysis, side: str) -> Split:
    """Looks such a split up. A worker knows only its own count, and leaves the others at 0."""
    return getattr(sizes.analysed[via], side)
