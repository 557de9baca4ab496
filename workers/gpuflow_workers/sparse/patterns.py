"""New patterns from old ones and from coordinates, where those lie. All ranks must call each.

On a GPU this work is CuPy's sorts and scans. On the host it is mostly SciPy's routines, applied to
a rank's rows. Stored values travel with the new pattern, and other values follow lazily, by an
index map.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.csr import from_triples, index_dtype
from ..contract.errors import InputError
from ..contract.splits import MOST_ROWS, Split
from ..primitives.arranging import run_sums
from ..primitives.communicator import Communicator
from . import copying


class LocalRows(NamedTuple):
    """A rank's rows as CSR, with global columns."""

    indptr: Any
    indices: Any
    data: Any = None


def as_scipy(rows: LocalRows, width: int | None = None) -> csr_array:
    """Host rows as SciPy's, with no copy. By default they are as wide as the indices can count."""
    data = np.ones(len(rows.indices), bool) if rows.data is None else rows.data
    width = np.iinfo(rows.indices.dtype).max if width is None else width
    return csr_array((data, rows.indices, rows.indptr), (len(rows.indptr) - 1, width))


def of_scipy(matrix: csr_array, width: int) -> LocalRows:
    indptr = matrix.indptr.astype(index_dtype(matrix.nnz), copy=False)
    return LocalRows(indptr, matrix.indices.astype(index_dtype(width), copy=False), matrix.data)


def run_of(rows: LocalRows, run: slice) -> LocalRows:
    """A run of rows, which shares their memory."""
    if run.stop - run.start == len(rows.indptr) - 1:
        return rows
    indptr = rows.indptr[run.start : run.stop + 1]
    own = slice(int(indptr[0]), int(indptr[-1]))
    return LocalRows(indptr - own.start, *(a if a is None else a[own] for a in rows[1:]))


def stacked(comm: Communicator, parts: Sequence[LocalRows]) -> LocalRows:
    if len(parts) == 1:
        return parts[0]
    join, (indptrs, indices, data) = comm.xp.concatenate, zip(*parts, strict=True)
    return LocalRows(
        _indptr(comm, join(list(map(comm.xp.diff, indptrs)))), join(indices), join(data)
    )


def take_rows(comm: Communicator, rows: LocalRows, ids: Any, may_repeat: bool = True) -> LocalRows:
    """Some of the rank's own rows, by ids in any order."""
    if comm.xp is not np:
        offsets = copying.row_offsets(comm.device, rows.indptr, ids)
        count = require_room(comm, rows, int(comm.on_host(offsets[-1:])[0]))
        return LocalRows(*copying.copy_rows(comm.device, rows, ids, offsets, count))
    if may_repeat:
        require_room(comm, rows, int((rows.indptr[1:][ids] - rows.indptr[ids]).sum()))
    indptr, indices, data = of_scipy(as_scipy(rows)[ids], np.iinfo(rows.indices.dtype).max)
    return LocalRows(indptr, indices, None if rows.data is None else data)


def require_room(comm: Communicator, like: LocalRows, entries: int, working: int = 0) -> int:
    """Raises unless there is room for these entries, with some `working` bytes for each."""
    nbytes = like.indices.itemsize + getattr(like.data, "itemsize", 0) + working
    comm.budget.allocate(f"a matrix of {entries:,} entries", entries * nbytes, tuple)
    if entries > MOST_ROWS:
        raise too_many_entries(entries)
    return entries


def too_many_entries(entries: int) -> InputError:
    return InputError(
        f"this needs a matrix with at least {entries:,} entries on one worker, which is past the "
        f"limit of {MOST_ROWS:,}; use more workers"
    )


def row_ids(comm: Communicator, indptr: Any, entries: int, split: Split) -> Any:
    return comm.owners(indptr, entries, index_dtype(split.total), split.bounds[comm.rank])


def transposed(comm: Communicator, rows: LocalRows, split: Split, target: Split) -> LocalRows:
    """The transpose. Entries arrive by rising row, so a stable sort by column orders them."""
    is_narrow = comm.xp is np and target.total <= len(rows.indices)
    if (comm.size == 1 and comm.xp is np) or all(comm.gang.all_gather(is_narrow)):
        own = as_scipy(rows, target.total).tocsc()  # SciPy sorts both arrays in one pass
        columns = own.indices.astype(index_dtype(split.total), copy=False)
        columns += split.bounds[comm.rank]
        return _interleaved(comm, LocalRows(own.indptr, columns, own.data), target)
    arrays = row_ids(comm, rows.indptr, len(rows.indices), split), rows.data
    own, columns, data = comm.send_to_owners(rows.indices, arrays, target)
    if comm.xp is not np:
        return LocalRows(
            *copying.copy_by_row(comm.device, own, target.sizes[comm.rank], columns, data)
        )
    order, indptr = comm.grouped(own, target.sizes[comm.rank])
    return LocalRows(indptr, columns[order], data[order])


def _interleaved(comm: Communicator, parts: LocalRows, target: Split) -> LocalRows:
    """Joins rows of which every rank has a part, with the parts in the order of the ranks."""
    if comm.size == 1:
        return parts
    count, sent = target.sizes[comm.rank], Split.between(parts.indptr[list(target.bounds)])
    lengths = comm.exchange(
        np.diff(parts.indptr).astype(np.int64), target, Split((count,) * comm.size)
    )
    (indices, data), _ = comm.all_to_all(parts[1:], sent)
    order = np.arange(len(lengths)).reshape(comm.size, count).T.ravel()
    arrived = LocalRows(_indptr(comm, lengths), indices, data)
    indptr, indices, data = take_rows(comm, arrived, order, may_repeat=False)
    return LocalRows(indptr[:: comm.size].copy(), indices, data)


def from_coordinates(
    comm: Communicator, rows: Any, columns: Any, split: Split, width: int, data: Any = None
) -> LocalRows:
    """The rows that have these coordinates, each once, with the sum of any `data`."""
    xp, count = comm.xp, split.sizes[comm.rank]
    own, columns, *given = comm.send_to_owners(rows, [columns, *[data] * (data is not None)], split)
    if xp is np:
        values = given[0] if given else np.ones(len(own), bool)
        return of_scipy(from_triples(values, own, columns, (count, width)), width)
    keys, order = _keys(own, columns, width), None
    keys = keys[order := xp.argsort(keys)] if given else xp.sort(keys)
    starts = xp.flatnonzero(
        xp.concatenate([xp.ones(min(1, len(keys)), bool), keys[1:] != keys[:-1]])
    )
    keys = keys[starts]
    indptr = xp.searchsorted(keys, xp.arange(count + 1) * width).astype(index_dtype(len(keys)))
    sums = run_sums(given[0][order], starts, comm.device) if given else xp.ones(len(keys), bool)
    return LocalRows(indptr, (keys % max(width, 1)).astype(index_dtype(width)), sums)


def are_in_order(comm: Communicator, rows: Any, columns: Any) -> bool:
    """Whether coordinates come by row and then by column over all ranks, and each once."""

    def rise(run: slice) -> bool:
        i, j = rows[run], columns[run]
        return bool(((i[1:] > i[:-1]) | ((i[1:] == i[:-1]) & (j[1:] > j[:-1]))).all())

    own = rise(slice(1000)) and rise(slice(None))
    ends = [(int(rows[at]), int(columns[at])) for at in (0, -1)] if own and len(rows) else []
    everywhere, all_ends = zip(*comm.gang.all_gather((own, ends)), strict=True)
    return all(everywhere) and all(a[1] < b[0] for a, b in pairwise(filter(None, all_ends)))


def _keys(rows: Any, columns: Any, width: int) -> Any:
    """Keys that sort coordinates by row and then by column."""
    return rows.astype(np.int64) * width + columns


def located(
    comm: Communicator,
    pattern: LocalRows,
    split: Split,
    entries: Split,
    width: int,
    *coordinates: Any,
) -> Any:
    """The number of the entry at each row and column. It is -1 where there is none."""
    own, columns = coordinates
    if comm.size > 1:
        order, sent = comm.by_owner(own, split)
        (own, columns), received = comm.all_to_all([own[order], columns[order]], sent)
        own = own.astype(np.int64) - split.bounds[comm.rank]
    known = _keys(comm.owners(pattern.indptr), pattern.indices, width)
    found = comm.xp.searchsorted(known, wanted := _keys(own, columns, width))
    is_there = comm.xp.append(known, -1)[found] == wanted
    found = comm.xp.where(is_there, found + entries.bounds[comm.rank], -1)
    found = found.astype(index_dtype(entries.total))
    return comm.exchange(found, received, sent)[comm.inverse(order)] if comm.size > 1 else found


def filtered(comm: Communicator, rows: LocalRows, keep: Any) -> LocalRows:
    """The entries for which `keep` is true."""
    if comm.xp is not np and len(keep):
        return LocalRows(*copying.copy_kept(comm.device, rows, keep))
    kept = comm.xp.flatnonzero(keep)
    indptr = comm.xp.searchsorted(kept, rows.indptr).astype(rows.indptr.dtype)
    return LocalRows(indptr, rows.indices[kept], rows.data[kept])


def compressed(comm: Communicator, columns: Any, data: Any, slots: int) -> LocalRows:
    """CSR from rows of `slots` entries each, without their zeros."""
    if comm.xp is not np:
        return LocalRows(*copying.copy_filled(comm.device, columns, data, slots))
    indptr = np.arange(0, len(data) + 1, slots, dtype=index_dtype(len(data) + slots))
    return filtered(comm, LocalRows(indptr, columns, data), data != 0)


def moved(comm: Communicator, rows: LocalRows, split: Split, target: Split) -> LocalRows:
    """Moves rows to another contiguous split."""
    if split == target:
        return rows
    lengths = comm.moved(comm.xp.diff(rows.indptr).astype(np.int64), split, target)
    own = split.rows(comm.rank)
    cuts = np.clip(target.bounds, own.start, own.stop) - own.start
    sent = Split.between(comm.on_host(rows.indptr[comm.xp.asarray(cuts)]))
    arrays, _ = comm.all_to_all([a for a in rows[1:] if a is not None], sent)
    return LocalRows(_indptr(comm, lengths), *arrays)


def permuted(comm: Communicator, rows: LocalRows, positions: Any, target: Split) -> LocalRows:
    """Sends each row to its position. Every position must occur once, on some rank."""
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
