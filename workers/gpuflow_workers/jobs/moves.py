"""Brings a value from the workers that have it to an even split over a new gang.

`was` is the rank that this worker had when the value was made, or None if it has joined since.
"""

import numpy as np
from scipy.sparse import csr_array

from ..contract.csr import assembled, index_dtype
from ..contract.ir import Layout, Var
from ..contract.pieces import flatten, unflatten
from ..contract.splits import Split
from ..primitives.orders import own_ids
from ..runtime.store import Rank, Store
from ..sparse.patterns import LocalRows, permuted
from .matrices import StoredRowsInfo, store


def move_array(rank: Rank[Store], key: str, of: str, var: Var, was: int | None) -> None:
    assert var.split
    rows = np.empty((0, *np.delete(var.shape, var.axis)), var.dtype)
    ids = np.empty(0, np.int64)
    if was is not None:
        rows = np.moveaxis(unflatten(rank.store.on_host(of, was), var, was), var.axis, 0)
        ids = own_ids(var.split, was, rank.store.orders).astype(np.int64)
    split = Split.even(var.split.total, rank.gang.size)
    rows = np.moveaxis(rank.communicator().permute(rows, ids, split), 0, var.axis)
    rank.store.keep(key, flatten(rows, var.laid_out(Layout(var.axis, split))))


def copy_array(rank: Rank[Store], key: str, of: str, sender: int) -> None:
    """For one that is replicated."""
    own = rank.store.on_host(of) if rank.gang.rank == sender else None
    rank.store.keep(key, rank.gang.all_gather(own)[sender])


def move_rows(
    rank: Rank[Store],
    key: str,
    split: Split,
    of: str,
    columns: int,
    dtype: np.dtype,
    was: int | None,
) -> StoredRowsInfo:
    old, ids = csr_array((0, columns), dtype=dtype), np.empty(0, np.int64)
    if was is not None:
        old, ids = rank.store.rows(of), rank.store.block(of).split.positions(was)
    own = LocalRows(old.indptr, old.indices.astype(index_dtype(columns), copy=False), old.data)
    indptr, indices, data = permuted(rank.communicator(), own, ids, split)
    return store(rank, key, split, assembled(data, indices, indptr, columns))
