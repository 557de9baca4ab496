"""New patterns from old ones and from coordinates, where those lie. All ranks must call each."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.csr import from_triples, index_dtype
from ..contract.splits import Split
from ..primitives.communicator import Communicator


class LocalRows(NamedTuple):
    """A rank's rows as CSR, with global columns."""

    indptr: Any
    indices: Any
    data: Any = None


def row_ids(comm: Communicator, indptr: Any, split: Split) -> Any:
    """Of each entry."""
    ids = comm.positions(split)
    return np.repeat(ids, np.diff(indptr)) if comm.xp is np else ids[comm.owners(indptr)]


def transposed(comm: Communicator, rows: LocalRows, split: Split, target: Split) -> LocalRows:
    """Entries arrive by rising row, so a stable sort by column leaves each new row in order."""
    if comm.size == 1 and comm.xp is np:  # SciPy sorts both arrays in one pass
        new = csr_array(rows[::-1], (split.total, target.total)).tocsc()
        return LocalRows(
            new.indptr, new.indices.astype(index_dtype(split.total), copy=False), new.data
        )
    arrays = row_ids(comm, rows.indptr, split), rows.data
    own, columns, data = comm.send_to_owners(rows.indices, arrays, target)
    order, indptr = comm.grouped(own, target.sizes[comm.rank])
    return LocalRows(indptr, columns[order], data[order])


def from_coordinates(
    comm: Communicator, rows: Any, columns: Any, split: Split, width: int
) -> LocalRows:
    """The pattern that has each of them once."""
    xp, count = comm.xp, split.sizes[comm.rank]
    own, columns = comm.send_to_owners(rows, [columns], split)
    if xp is np:
        pattern = from_triples(np.ones(len(own), bool), own, columns, (count, width))
        return LocalRows(pattern.indptr, pattern.indices.astype(index_dtype(width), copy=False))
    keys = xp.sort(_keys(own, columns, width))
    keys = keys[xp.concatenate([xp.ones(min(1, len(keys)), bool), keys[1:] != keys[:-1]])]
    indptr = xp.searchsorted(keys, xp.arange(count + 1) * width).astype(index_dtype(len(keys)))
    return LocalRows(indptr, (keys % max(width, 1)).astype(index_dtype(width)))


def _keys(rows: Any, columns: Any, width: int) -> Any:
    """They rise as entries do."""
    return rows.astype(np.int64) * width + columns


def located(
    comm: Communicator,
    pattern: LocalRows,
    split: Split,
    entries: Split,
    width: int,
    *coordinates: Any,
) -> Any:
    """The number of the entry at each row and column. The pattern must have them all."""
    own, columns = coordinates
    if comm.size > 1:
        order, sent = comm.by_owner(own, split)
        (own, columns), received = comm.all_to_all([own[order], columns[order]], sent)
        own = own.astype(np.int64) - split.bounds[comm.rank]
    known = _keys(comm.owners(pattern.indptr), pattern.indices, width)
    found = comm.xp.searchsorted(known, _keys(own, columns, width)) + entries.bounds[comm.rank]
    found = found.astype(index_dtype(entries.total))
    return comm.exchange(found, received, sent)[comm.inverse(order)] if comm.size > 1 else found


def without_zeros(comm: Communicator, rows: LocalRows) -> LocalRows:
    kept = comm.xp.flatnonzero(rows.data != 0)
    indptr = comm.xp.searchsorted(kept, rows.indptr).astype(rows.indptr.dtype)
    return LocalRows(indptr, rows.indices[kept], rows.data[kept])


def moved(comm: Communicator, rows: LocalRows, split: Split, target: Split) -> LocalRows:
    """To another contiguous split."""
    if split == target:
        return rows
    lengths = comm.moved(comm.xp.diff(rows.indptr).astype(np.int64), split, target)
    own = split.rows(comm.rank)
    cuts = np.clip(target.bounds, own.start, own.stop) - own.start
    sent = Split.between(comm.on_host(rows.indptr[comm.xp.asarray(cuts)]))
    arrays, _ = comm.all_to_all([a for a in rows[1:] if a is not None], sent)
    return LocalRows(_indptr(comm, lengths), *arrays)


def permuted(comm: Communicator, rows: LocalRows, positions: Any, target: Split) -> LocalRows:
    """Each row goes to its position. Every position is given once, on some rank."""
    order, sent = comm.by_owner(positions, target)
    entries, lengths = comm.entries_of(rows.indptr, order)
    of_entries = Split.between(comm.on_host(comm.offsets(lengths)[comm.xp.asarray(sent.bounds)]))
    (arrived, lengths), _ = comm.all_to_all([positions[order], lengths.astype(np.int64)], sent)
    arrays, _ = comm.all_to_all([a[entries] for a in rows[1:] if a is not None], of_entries)
    order = comm.inverse(arrived.astype(np.int64) - target.bounds[comm.rank])
    entries, lengths = comm.entries_of(_indptr(comm, lengths), order)
    return LocalRows(_indptr(comm, lengths), *(array[entries] for array in arrays))


def _indptr(comm: Communicator, lengths: Any) -> Any:
    offsets = comm.offsets(lengths)
    return offsets.astype(index_dtype(int(offsets[-1])))
