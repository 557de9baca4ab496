"""Cuts a rank's rows into an inner and an outer part, and agrees the halo with the other ranks."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from ..codegen.ctext.dialects import CPU_GROUP
from ..contract.splits import MOST_ROWS, Split
from ..primitives.collectives import ask, distinct
from ..transports.gang import Gang
from .block import assembled

_MOST_OF_THE_VECTOR = 0.75


@dataclass(frozen=True)
class HaloPlan:
    how: str
    """Rows are "packed" for sending, sent "in runs" from where they lie, or "all-gathered"."""
    sends: tuple[slice, ...]
    """For each rank, its run of the packed rows or of the vector."""
    receives: Split
    interior: range
    """The longest run of rows that need no halo, in whole groups."""


def cut(held: list[csr_array], columns: Split, gang: Gang) -> tuple[dict[str, csr_array], HaloPlan]:
    """The parts that `Product` names. It takes the block out of `held`, to free it on the way."""
    block, own = held.pop(), columns.rows(gang.rank)
    if gang.size == 1:
        return {"inner": block}, HaloPlan("in runs", (slice(0, 0),), Split((0,)), range(0))
    data, indices, indptr = block.data, block.indices, block.indptr
    del block
    is_own = (indices >= own.start) & (indices < own.stop)
    remote = np.flatnonzero(~is_own)
    remote_before = np.searchsorted(remote, indptr).astype(indptr.dtype)
    outer_data, outer_columns = data[remote], indices[remote]
    data = data[is_own]
    indices = indices[is_own]
    indices -= own.start if len(indices) else 0
    width = own.stop - own.start
    parts = {"inner": assembled(data, indices, indptr - remote_before, width)}

    needed, places = distinct(outer_columns, columns.total)
    receives, requests = ask(needed, columns, gang)
    for count in (len(needed), sum(map(len, requests))):
        Split((count,)).require_within_limit()
    in_runs = all(not len(ids) or ids[-1] - ids[0] < len(ids) for ids in requests)
    halos, all_in_runs = zip(*gang.all_gather((len(needed), in_runs)), strict=True)
    remote_rows = columns.total * (gang.size - 1)
    if all(all_in_runs):
        how = "in runs"
        sends = tuple(slice(int(r[0]), int(r[-1]) + 1) if len(r) else slice(0, 0) for r in requests)
    elif columns.total <= MOST_ROWS and sum(halos) > _MOST_OF_THE_VECTOR * remote_rows:
        how = "all-gathered"
        sends = tuple(slice(0, width * (peer != gang.rank)) for peer in range(gang.size))
        receives = Split(tuple(n * (peer != gang.rank) for peer, n in enumerate(columns.sizes)))
        places = outer_columns - width * (outer_columns >= own.stop)
    else:
        how, sends = "packed", Split(tuple(map(len, requests))).runs()
        packed = np.concatenate(requests)
        ones, each = np.ones(len(packed), bool), np.arange(len(packed) + 1)
        parts["pack"] = assembled(ones, packed, each, width)
    parts["outer"] = assembled(outer_data, places, remote_before, receives.total)
    return parts, HaloPlan(how, sends, receives, _interior(remote_before))


def _interior(remote_before: np.ndarray) -> range:
    rows = len(remote_before) - 1
    edges = np.concatenate([[-1], np.flatnonzero(np.diff(remote_before)), [rows]])
    widest = int(np.argmax(np.diff(edges)))
    start, stop = -(-(edges[widest] + 1) // CPU_GROUP) * CPU_GROUP, edges[widest + 1]
    return range(start, stop if stop == rows else stop // CPU_GROUP * CPU_GROUP)
