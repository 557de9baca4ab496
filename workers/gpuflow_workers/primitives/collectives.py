"""Moves host data between ranks by position. What takes a gang, all its ranks must call."""

from typing import Any

import numpy as np
from scipy import sparse

from ..contract.splits import Split
from ..transports.gang import Gang


def by_owner(positions: np.ndarray, split: Split) -> list[np.ndarray]:
    """For each rank, where its own are among `positions`."""
    ranks = len(split.sizes)
    owners = split.owners(positions).astype(np.min_scalar_type(ranks))
    stops = np.cumsum(np.bincount(owners, minlength=ranks))
    return np.split(np.argsort(owners, kind="stable"), stops[:-1])


def send_to_owners(
    positions: np.ndarray, columns: list[Any], split: Split, gang: Gang
) -> tuple[np.ndarray, list[Any]]:
    """Sends each row of the columns, arrays or CSR, to the rank that has its position.

    Returns the positions that arrived, counted from the rank's first, and their rows.
    """
    groups = by_owner(positions, split)
    arrived = gang.all_to_all([[each[g] for each in (positions, *columns)] for g in groups])
    positions, *columns = map(stacked, zip(*arrived, strict=True))
    return positions.astype(np.int64) - split.bounds[gang.rank], columns


def permute(items: Any, positions: np.ndarray, split: Split, gang: Gang) -> Any:
    """The items at this rank's positions. Each position is given once, on some rank."""
    arrived, (items,) = send_to_owners(positions, [items], split, gang)
    return items if (np.diff(arrived) > 0).all() else items[np.argsort(arrived)]


def look_up(own: np.ndarray, split: Split, wanted: np.ndarray, gang: Gang) -> np.ndarray:
    """`whole[wanted]`, of an array whose part on this rank is `own`."""
    needed, places = distinct(wanted, split.total)
    _, requests = ask(needed, split, gang)
    return stacked(gang.all_to_all([own[request] for request in requests]))[places]


def ask(needed: np.ndarray, split: Split, gang: Gang) -> tuple[Split, list[np.ndarray]]:
    """How many of these rising positions each rank has, and which of ours each rank needs."""
    groups = np.split(needed, np.searchsorted(needed, split.bounds[1:-1]))
    first = split.bounds[gang.rank]
    requests = [request.astype(np.int64) - first for request in gang.all_to_all(groups)]
    return Split(tuple(map(len, groups))), requests


def distinct(values: np.ndarray, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, for values below `stop`. Many values are not sorted."""
    if stop > 2 * len(values):
        return np.unique(values, return_inverse=True)
    occurs = np.zeros(stop, bool)
    occurs[values] = True
    return np.flatnonzero(occurs), (np.cumsum(occurs, dtype=values.dtype) - 1)[values]


def stacked(pieces: Any) -> Any:
    return sparse.vstack(pieces, "csr") if sparse.issparse(pieces[0]) else np.concatenate(pieces)
