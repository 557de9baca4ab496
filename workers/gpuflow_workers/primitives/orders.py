"""The ids and the positions of rows, in splits that have an order. All ranks must call each."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..contract.splits import Dealt, Split
from .communicator import Communicator

Orders = Mapping[str, np.ndarray]
"""By a relabelling's key, the ids of the rank's rows."""


def own_ids(split: Split, rank: int, orders: Orders) -> np.ndarray:
    """The ids of a rank's rows. Unlike the other functions here, it needs no other rank."""
    if isinstance(split.order, Dealt):
        turn, offset = np.divmod(np.arange(split.sizes[rank]), split.order.width)
        return (turn * len(split.sizes) + rank) * split.order.width + offset
    return orders[split.order.key] if split.order else split.positions(rank)


def positions_of(comm: Communicator, ids: Any, split: Split, orders: Orders) -> Any:
    if not split.order:
        return ids
    if isinstance(split.order, Dealt):
        run, offset = comm.xp.divmod(ids, split.order.width)
        starts = comm.xp.asarray(split.bounds, ids.dtype)[run % comm.size]
        return starts + run // comm.size * split.order.width + offset
    own = comm.fetched(own_ids(split, comm.rank, orders))
    by_id = comm.permute(comm.positions(split), own, split.contiguous)
    return comm.look_up(by_id, split.contiguous, ids)


def redistributed(
    comm: Communicator, own: Any, source: Split | None, target: Split, orders: Orders
) -> Any:
    """A vector's rows in another split. With no `source`, every rank has all of them."""
    if source == target:
        return own
    own = comm.fetched(own)
    if source and source.order:
        own = comm.permute(own, comm.fetched(own_ids(source, comm.rank, orders)), source.contiguous)
    if not target.order:
        return comm.moved(own, source.contiguous, target) if source else own[target.rows(comm.rank)]
    ids = comm.fetched(own_ids(target, comm.rank, orders))
    return comm.look_up(own, source.contiguous, ids) if source else own[ids]
