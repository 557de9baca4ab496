"""Chooses a pattern's splits, and brings each rank its rows with their columns as positions.

Every rank of the gang must call each function. Those that find or follow an order work on the host.

Rows enter and leave an order through the contiguous split of the same sizes.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.csr import index_dtype
from ..contract.splits import Relabelled, Split
from ..primitives.communicator import Communicator
from ..primitives.exchange import own_and_remote
from ..primitives.orders import Orders, positions_of
from .balance import balanced, is_balanced, row_costs
from .patterns import LocalRows, moved, permuted
from .relabel import candidates

_NOT_WORTH_MOVING = 0.03
_WORTH_SHARING = 0.1
"""The imbalance that is accepted so that vectors need not move between two matrices."""
_FEWEST_RELABELLED = 1024
_WORTH_TRYING = 0.1
"""Relabelling is tried if more than this share of entries is in other ranks' columns."""
_WORTH_RELABELLING = 0.8
"""A new order must cut the halos' weight, their mean plus their largest, to this share."""


class Placement(NamedTuple):
    own: LocalRows
    """If a split has an order, its data are the numbers of the entries as they are stored."""
    rows: Split
    columns: Split
    ids: np.ndarray | None = None
    """The ids of the rank's rows, in a new relabelling."""


def place(
    comm: Communicator, own: LocalRows, stored: Split, rows: Split, columns: Split, orders: Orders
) -> Placement:
    rows.require_within_limit()
    if not (rows.order or columns.order):
        return Placement(moved(comm, own, stored, rows), rows, columns)
    counts = Split(tuple(comm.gang.all_gather(len(own.indices))))
    own = own._replace(data=comm.positions(counts))
    if rows.order:
        own = permuted(comm, own, positions_of(comm, comm.positions(stored), rows, orders), rows)
    else:
        own = moved(comm, own, stored, rows)
    if columns.order:
        positions = positions_of(comm, own.indices, columns, orders)
        new = csr_array((own.data, positions, own.indptr), (len(own.indptr) - 1, columns.total))
        new.sort_indices()
        own = LocalRows(
            own.indptr, new.indices.astype(index_dtype(columns.total), copy=False), new.data
        )
    return Placement(own, rows, columns)


def suits(comm: Communicator, placed: Placement) -> bool:
    """Whether splits that were chosen for another pattern serve this one."""
    costs = row_costs(comm.on_host(placed.own.indptr))
    return placed.rows != placed.columns or is_balanced(costs, _WORTH_SHARING, comm.gang)


def by_cost(comm: Communicator, own: LocalRows, stored: Split) -> Split:
    costs = row_costs(comm.on_host(own.indptr))
    return (
        stored if is_balanced(costs, _NOT_WORTH_MOVING, comm.gang) else balanced(costs, comm.gang)
    )


def halo_to_beat(comm: Communicator, placed: Placement, method: str) -> float:
    """The halo weight that another order must get under, or 0 if none is worth trying."""
    if placed.rows != placed.columns or method == "none" or not placed.rows.total:
        return 0
    if method != "auto":
        return np.inf
    if placed.rows.total < _FEWEST_RELABELLED:
        return 0
    entries, remote, halo = _cut_sizes(comm, placed)
    return _WORTH_RELABELLING * halo if remote > _WORTH_TRYING * entries else 0


def relabelled(
    comm: Communicator, own: LocalRows, stored: Split, method: str, key: str, to_beat: float
) -> Placement | None:
    """The placement in the order with the smallest halo, if that is under `to_beat`."""
    best = None
    for order in candidates(comm, own, stored, method):
        split = Split(order.sizes, Relabelled(key, order.method))
        ids = comm.permute(comm.positions(stored), order.positions.astype(np.int64), split)
        placed = place(comm, own, stored, split, split, {key: ids})
        if (halo := _cut_sizes(comm, placed)[2]) < to_beat:
            best, to_beat = placed._replace(ids=ids), halo
    return best


def _cut_sizes(comm: Communicator, placed: Placement) -> tuple[int, int, float]:
    """Over all ranks: the entries, those in other ranks' columns, and the halos' weight."""
    columns = placed.own.indices
    remote = columns[own_and_remote(comm, columns, placed.columns)[1]]
    counts = [len(columns), len(remote), len(comm.distinct(remote, placed.columns.total)[0])]
    entries, remotes, halos = np.transpose(comm.gang.all_gather(counts))
    return entries.sum(), remotes.sum(), halos.mean() + halos.max()
