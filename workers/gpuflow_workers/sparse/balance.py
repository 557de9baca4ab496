"""Cuts rows into runs of equal cost. Every rank of the gang must call each function."""

import numpy as np

from ..contract.splits import Split
from ..transports.gang import Gang

_ROW_COST = 6
"""A row costs as much as this many entries: a solver also passes over its vectors."""


def row_costs(indptr: np.ndarray) -> np.ndarray:
    return np.diff(indptr).astype(np.int64) + _ROW_COST


def is_balanced(costs: np.ndarray, tolerance: float, gang: Gang) -> bool:
    """Whether no rank's cost exceeds the mean by more than `tolerance` of it, plus one row."""
    totals, heaviest = zip(*gang.all_gather((costs.sum(), costs.max(initial=0))), strict=True)
    return bool(max(totals) <= (1 + tolerance) * np.mean(totals) + max(heaviest))


def balanced(costs: np.ndarray, gang: Gang) -> Split:
    """The split of equal costs. `costs` are those of this rank's run of rows, in any split."""
    totals = gang.all_gather(int(costs.sum()))
    middles = sum(totals[: gang.rank]) + np.cumsum(costs) - costs / 2
    targets = sum(totals) * np.arange(1, gang.size + 1) / gang.size
    stops = sum(gang.all_gather(np.searchsorted(middles, targets)))
    return Split(tuple(np.diff(stops, prepend=0).tolist()))
