"""Backs a value up, and brings it from its ranks or its backup to an even split over a new gang."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse, vstack

from ..contract.csr import assembled, by_owner
from ..contract.errors import WorkerLost
from ..contract.ir import Layout, Var
from ..contract.pieces import Piece, flatten, unflatten
from ..contract.splits import Split, overlap
from ..primitives.orders import own_ids
from ..runtime import backups
from ..runtime.backups import Part
from ..runtime.store import Rank
from ..runtime.worker import Runtime
from ..sparse.block import Spillable
from ..transports.parcels import exchange_objects
from .matrices import StoredRowsInfo, store


class Origin(NamedTuple):
    """Where a gang finds a value that was made by other ranks, or by the same."""

    key: str
    var: Var
    """Its type on the ranks that made it. A matrix is described as an array of its shape."""
    is_matrix: bool
    name: Hashable
    """Its name in the backups of that key, or None to take the value itself."""
    providers: tuple[int | None, ...]
    """For each of the old ranks, the present rank that has its part, or None if that is empty."""


def back_up(rank: Rank[Runtime], key: str, origin: Origin, keepers: Sequence[int]) -> bool:
    """Backs a value up, and returns whether there was room. A backup's backup is split evenly."""
    if origin.name is None:
        part = _part(rank, origin, rank.gang.rank)
    else:
        part = Part(_gathered(rank, origin))
    if fits := backups.has_room(rank, part.nbytes, keepers):
        rank.store.backups[key] = backups.shared(rank, {0: part}, keepers)
    return fits


def back_up_on_client(rank: Rank[Runtime], origin: Origin) -> Any:
    """Returns a value from the first rank, which has all of it."""
    if rank.gang.rank:
        return None
    part = _part(rank, origin, 0)
    rank.store.metrics.bytes_saved += part.nbytes
    return part.rows if origin.is_matrix else np.moveaxis(part.rows, 0, origin.var.axis)


def move_array(rank: Rank[Runtime], key: str, origin: Origin) -> None:
    var = origin.var
    rows = np.moveaxis(_gathered(rank, origin), 0, var.axis)
    layout = Layout(var.axis, Split.even(var.shape[var.axis], rank.gang.size), var.row_major)
    rank.store.keep(key, flatten(rows, var.laid_out(layout)))


def copy_array(rank: Rank[Runtime], key: str, of: str, sender: int) -> None:
    """Copies a replicated array from one rank to all."""
    own = rank.store.on_host(of) if rank.gang.rank == sender else None
    rank.store.keep(key, rank.gang.all_gather(own)[sender])


def move_rows(rank: Rank[Runtime], key: str, origin: Origin) -> StoredRowsInfo:
    rows, (height, width) = _gathered(rank, origin), origin.var.shape
    rows = assembled(rows.data, rows.indices, rows.indptr, width)
    return store(rank, key, Split.even(height, rank.gang.size), rows)


def _part(rank: Rank[Runtime], origin: Origin, of: int) -> Part:
    """The part that one of the old ranks had. On a CPU it shares the value's memory."""
    runtime, key, var = rank.store, origin.key, origin.var
    if origin.name is not None:
        if not (parts := runtime.backups.get(key, {}).get(origin.name)):
            raise WorkerLost(
                "a backup that is now needed gave way to other work, for lack of memory"
            )
        return parts[of]
    if origin.is_matrix:
        return Part(runtime.block(key).rows(runtime.transfers.to_host))
    flat, split = runtime.held_as(key, of), var.split
    flat = flat.nearest if isinstance(flat, Spillable) else flat
    flat = flat if isinstance(flat, np.ndarray) else runtime.transfers.to_host(flat)
    ids = own_ids(split, of, runtime.orders) if split and split.order else None
    return Part.of(Piece(unflatten(flat, var, of), ids), var.axis)


def _gathered(rank: Rank[Runtime], origin: Origin) -> Any:
    """This rank's rows in an even split, with that axis first."""
    (runtime, gang, transport), var = rank, origin.var
    assert transport and var.split
    target = Split.even(var.split.total, gang.size)
    outgoing: dict[int, dict[int, Part]] = {}
    for of in (of for of, provider in enumerate(origin.providers) if provider == gang.rank):
        for peer, run in enumerate(_cut(_part(rank, origin, of), var.split.rows(of), target)):
            if run.rows.shape[0]:
                outgoing.setdefault(peer, {})[of] = run
    came = exchange_objects(runtime.device, gang, transport, outgoing)
    runs = {of: run for theirs in came.values() for of, run in theirs.items()}
    return _joined([runs[of] for of in sorted(runs)], target.rows(gang.rank), origin)


def _cut(part: Part, own: slice, target: Split) -> list[Part]:
    """Cuts a part into a run for each rank. The runs are contiguous, to be pickled uncopied."""
    rows, ids = part
    if ids is not None:
        return [Part(rows[at], ids[at]) for at in by_owner(ids, target)]
    runs = (rows[overlap(own, run)] for run in target.runs())
    return [Part(run if issparse(run) else _contiguous(run)) for run in runs]


def _contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else np.asfortranarray(array)


def _joined(runs: list[Part], own: slice, origin: Origin) -> Any:
    var, count = origin.var, own.stop - own.start
    if len(runs) == 1 and runs[0].ids is None:
        return runs[0].rows
    if origin.is_matrix:
        nothing = np.zeros(0, var.dtype), np.zeros(0, np.int32), np.zeros(1, np.int32)
        return vstack([assembled(*nothing, var.shape[1]), *(run.rows for run in runs)], "csr")
    shape = count, *np.delete(var.shape, var.axis)
    whole, at = np.empty(shape, var.dtype, "C" if var.row_major else "F"), 0
    for rows, ids in runs:
        whole[slice(at, at := at + len(rows)) if ids is None else ids - own.start] = rows
    return whole
