"""Brings a value from the workers that have it to an even split over a new gang.

`was` is the rank that this worker had when the value was made, or None if it has joined since.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ..contract.ir import Layout, Var
from ..contract.splits import Split
from ..primitives.collectives import permute
from ..runtime.frame import flatten, unflatten
from ..runtime.store import Rank, Store
from ..sparse.block import Block, assembled
from .matrices import Summary


def move_array(rank: Rank[Store], key: str, of: str, var: Var, was: int | None) -> None:
    store, gang, _ = rank
    assert var.split
    rows = np.empty((0, *np.delete(var.shape, var.axis)), var.dtype)
    ids = np.empty(0, np.int64)
    if was is not None:
        rows = np.moveaxis(unflatten(store.on_host(of), var, was), var.axis, 0)
        ids = store.route(was, var.split).ids if var.split.order else var.split.positions(was)
    moved = replace(var, layout=Layout(var.axis, split := Split.even(var.split.total, gang.size)))
    store.keep(key, flatten(np.moveaxis(permute(rows, ids, split, gang), 0, var.axis), moved))


def copy_array(rank: Rank[Store], key: str, of: str, sender: int) -> None:
    """For one that is replicated."""
    store, gang, _ = rank
    own = store.on_host(of) if gang.rank == sender else None
    store.keep(key, gang.all_gather(own)[sender])


def move_rows(
    rank: Rank[Store],
    key: str,
    home: Split,
    of: str,
    columns: int,
    dtype: np.dtype,
    was: int | None,
) -> Summary:
    store, gang, _ = rank
    rows, ids = csr_array((0, columns), dtype=dtype), np.empty(0, np.int64)
    if was is not None:
        rows, ids = store.blocks[of].rows(), store.blocks[of].home.positions(was)
    rows = permute(rows, ids, home, gang)
    store.blocks[key] = Block(assembled(rows.data, rows.indices, rows.indptr, columns), home, key)
    return Summary(dtype, int(rows.nnz))
