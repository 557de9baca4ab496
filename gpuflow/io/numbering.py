"""Numbers ids by their place in sorted order, without bringing them together.

P parts are merged in √P groups. The groups are cut into √P ranges of ids, each range is merged,
and the answers return the same way. So there are O(P) tasks, and each sees about 1/√P of the ids.
Inputs are passed one by one, since Dask optimizes the whole graph anew for each list of them.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from dask import delayed
from dask.delayed import Delayed
from scipy import sparse

from gpuflow_workers.contract.errors import WorkerLost

from .tasks import Scheduler, compute, persist

SAMPLES_PER_RANGE = 16

Merged = tuple[pd.Index, list[np.ndarray]]
"""Sorted distinct ids, and for each input the places of its ids among them."""


class SortedIds(NamedTuple):
    """Distinct ids in ranges, which the workers hold."""

    ranges: list[Delayed]
    counts: list[int]
    bounds: Delayed

    @property
    def total(self) -> int:
        return sum(self.counts)

    def joined(self) -> Delayed:
        return delayed(_joined)(*self.ranges)

    def find(self, parts: list[Delayed]) -> list[Delayed]:
        """For each of these Indexes, the numbers of its ids, with -1 for one that has none."""
        groups, firsts = _grouped(parts), accumulate(self.counts, initial=0)
        pieces = _scatter(groups, self.bounds, len(self.ranges))
        found = zip(self.ranges, firsts, pieces, strict=False)
        return _gather(groups, [delayed(_find)(ids, first, *own) for ids, first, own in found])


class Numbering:
    """Each of the `parts` computes to an Index of distinct ids. All have one type."""

    def __init__(self, parts: list[Delayed], scheduler: Scheduler) -> None:
        groups = _grouped(parts)
        samples = [delayed(_sample)(group, len(groups)) for group, _ in groups]
        bounds = delayed(_bounds)(len(groups), *samples)
        merged = [delayed(_merge)(*pieces) for pieces in _scatter(groups, bounds, len(groups))]
        ranges = [each[0] for each in merged]
        sizes = delayed(_sizes)(*map(delayed(len), ranges))
        answers = [delayed(_positions)(each, sizes, k) for k, each in enumerate(merged)]
        sizes, bounds, *kept = persist(
            [sizes, bounds, *ranges, *_gather(groups, answers)], scheduler
        )
        ranges, self.positions = kept[: len(ranges)], kept[len(ranges) :]
        """For each part, the numbers of its ids."""
        counts, *digests = compute([sizes, *map(delayed(_digest), ranges)], scheduler)
        sealed = persist(list(map(delayed(_unchanged), ranges, digests)), scheduler)
        self.ids = SortedIds(sealed, counts.tolist(), bounds)


def _grouped(parts: list[Delayed]) -> list[tuple[Delayed, int]]:
    """Runs of parts, merged, and how many each holds."""
    count = math.ceil(math.sqrt(len(parts)))
    cuts = [len(parts) * k // count for k in range(count + 1)]
    return [(delayed(_merge)(*parts[start:stop]), stop - start) for start, stop in pairwise(cuts)]


def _scatter(
    groups: list[tuple[Delayed, int]], bounds: Delayed, ranges: int
) -> list[list[Delayed]]:
    """For each range, its piece of every group."""
    pieces = [delayed(_cut)(group, bounds) for group, _ in groups]
    return [[each[k] for each in pieces] for k in range(ranges)]


def _gather(groups: list[tuple[Delayed, int]], answers: list[Delayed]) -> list[Delayed]:
    """From each range's answers about its pieces to the answers about each part."""
    by_part = []
    for k, (group, members) in enumerate(groups):
        spread = delayed(_spread)(group, *(each[k] for each in answers))
        by_part += [spread[member] for member in range(members)]
    return by_part


def _merge(*inputs: pd.Index) -> Merged:
    ids = inputs[0].append(list(inputs[1:]))
    if len(inputs) == 1 and ids.is_monotonic_increasing and ids.is_unique:
        return ids, [np.arange(len(ids))]
    places, ids = ids.factorize(sort=True)
    places = places.astype(sparse.get_index_dtype(maxval=len(ids)))
    return ids, np.split(places, np.cumsum([len(each) for each in inputs[:-1]], dtype=int))


def _sample(group: Merged, ranges: int) -> pd.Index:
    ids = group[0]
    return ids.take(np.arange(0, len(ids), 1 + len(ids) // (SAMPLES_PER_RANGE * ranges)))


def _bounds(ranges: int, *samples: pd.Index) -> pd.Index:
    ids = _merge(*samples)[0]
    return ids.take(len(ids) * np.arange(1, ranges) // ranges)


def _cut(group: Merged, bounds: pd.Index) -> list[pd.Index]:
    ids = group[0]
    cuts = ids.searchsorted(bounds.to_numpy()) if len(bounds) else []
    return [ids[start:stop] for start, stop in pairwise([0, *cuts, len(ids)])]


def _sizes(*sizes: int) -> np.ndarray:
    return np.array(sizes)


def _positions(merged: Merged, sizes: np.ndarray, k: int) -> list[np.ndarray]:
    kind = sparse.get_index_dtype(maxval=sizes.sum())
    return [places.astype(kind) + kind(sizes[:k].sum()) for places in merged[1]]


def _find(ids: pd.Index, first: int, *pieces: pd.Index) -> list[np.ndarray]:
    found = map(ids.copy().get_indexer, pieces)  # the copy takes its hash table with it
    return [np.where(places < 0, -1, first + places) for places in found]


def _spread(group: Merged, *answers: np.ndarray) -> list[np.ndarray]:
    joined = np.concatenate(answers)
    return [joined[places] for places in group[1]]


def _digest(ids: pd.Index) -> int:
    return int(pd.util.hash_array(ids.to_numpy(), categorize=False).sum())


def _unchanged(ids: pd.Index, digest: int) -> pd.Index:
    """Dask reads the source again for a range that was lost."""
    if _digest(ids) != digest:
        raise WorkerLost("an edge list's ids were lost with a worker, and its source has changed")
    return ids


def _joined(*ranges: pd.Index) -> np.ndarray:
    return np.concatenate([ids.to_numpy() for ids in ranges])
