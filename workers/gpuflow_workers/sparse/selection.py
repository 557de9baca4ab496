"""Selects rows or columns of a matrix, on the host or the device. All ranks must call each."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ..contract.csr import index_dtype
from ..contract.splits import Split
from ..primitives.communicator import Communicator
from . import copying
from .patterns import LocalRows, as_scipy, filtered, moved, of_scipy, require_room, take_rows

_UNEVEN = 1.25


def checked(comm: Communicator, ids: Any, length: int, name: str) -> tuple[Any, bool]:
    """Checks ids, and makes them non-negative. Also says whether they rise over all ranks."""
    has_negative, falls, ends = 0, 0, []
    if len(ids):
        survey = _survey if comm.xp is np else partial(copying.survey, comm.device)
        outside, has_negative, falls, *ends = survey(ids, length)
        if outside or not length:
            raise IndexError(f"index {outside} is out of range for {length} {name}s")
    if has_negative:
        ids = ids.astype(np.int64) % length
    rises = not (has_negative or falls)
    ids = ids.astype(index_dtype(length), copy=False)  # ranks exchange them, so all need one dtype
    all_rise, all_ends = zip(*comm.gang.all_gather((rises, ends)), strict=True)
    return ids, all(all_rise) and all(a[1] < b[0] for a, b in pairwise(filter(None, all_ends)))


def _survey(ids: np.ndarray, length: int) -> list[int]:
    """The host's version of `copying.survey`."""
    falls = not (ids[1:] > ids[:-1]).all()
    low, high = map(int, (ids.min(), ids.max()) if falls else ids[[0, -1]])
    outside = high if high >= length else low if low < -length else 0
    return [outside, low < 0, falls, int(ids[0]), int(ids[-1])]


def own_rows(comm: Communicator, rows: LocalRows, ids: Any) -> tuple[LocalRows, Split]:
    """Selects the rank's own rows by rising ids. They move only if ranks would be idle."""
    rows = take_rows(comm, rows, ids, may_repeat=False)
    split = comm.split_of(len(rows.indptr) - 1)
    even = Split.even(split.total, comm.size)
    if max(split.sizes) <= _UNEVEN * max(even.sizes):
        return rows, split
    return moved(comm, rows, split, even), even


def rows_at(comm: Communicator, rows: LocalRows, split: Split, ids: Any) -> LocalRows:
    """The rows with these ids, from whichever ranks have them."""
    if comm.size == 1:
        return take_rows(comm, rows, ids)
    needed, places = comm.distinct(ids, split.total)  # or one rank would hold all copies of a row
    wanted, askers, asked = comm.ask(needed, split)
    indptr, *arrays = take_rows(comm, rows, wanted)
    lengths = comm.exchange(comm.xp.diff(indptr).astype(np.int64), askers, asked)
    require_room(comm, rows, int(lengths.sum()))
    sent = Split.between(comm.on_host(indptr[comm.xp.asarray(askers.bounds)]))
    (indices, data), _ = comm.all_to_all(arrays, sent)
    return take_rows(comm, LocalRows(comm.offsets(lengths).astype(np.int32), indices, data), places)


def columns_in(comm: Communicator, rows: LocalRows, run: range) -> LocalRows:
    """The columns in a rising range."""
    places = rows.indices - run.start if len(run) else rows.indices
    keep = (places >= 0) & (places <= (len(run) - 1) * run.step)
    if run.step > 1:
        keep &= places % run.step == 0
    indptr, places, data = filtered(comm, rows._replace(indices=places), keep)
    places = places // run.step if run.step > 1 else places
    return LocalRows(indptr, places.astype(index_dtype(len(run)), copy=False), data)


def rising_columns(
    comm: Communicator, rows: LocalRows, width: int, ids: Any
) -> tuple[LocalRows, int]:
    """The columns with ids that rise over all ranks, and their number.

    A rank is given its share of the ids, and gets only those between its own first and last column.
    """
    if comm.size == 1:
        return columns_at(comm, rows, width, ids, rises=True), len(ids)
    xp, used = comm.xp, rows.indices
    window = (int(used.min()), int(used.max()) + 1) if len(used) else (0, 0)
    windows, counts = zip(*comm.gang.all_gather((window, len(ids))), strict=True)
    cuts = comm.on_host(xp.searchsorted(ids, xp.asarray(windows, ids.dtype))).tolist()
    theirs = comm.gang.all_to_all(cuts)
    sent, received = (Split(tuple(stop - start for start, stop in side)) for side in (cuts, theirs))
    ids = comm.exchange(xp.concatenate([ids[start:stop] for start, stop in cuts]), sent, received)
    indptr, indices, data = columns_at(comm, rows, width, ids, rises=True)
    indices = indices.astype(index_dtype(sum(counts)), copy=False)
    indices += sum(start for start, _ in theirs) if len(indices) else 0
    return LocalRows(indptr, indices, data), sum(counts)


def columns_at(comm: Communicator, rows: LocalRows, width: int, ids: Any, rises: bool) -> LocalRows:
    """The columns with these ids, which may repeat and be in any order."""
    xp, count = comm.xp, len(ids)
    is_narrow = width <= 4 * (len(rows.indices) + count)  # small enough for a cell per column
    if is_narrow and rises:
        if xp is np:
            return of_scipy(as_scipy(rows, width)[:, ids], count)
        if len(rows.indices):
            indptr, indices, data = copying.copy_columns(comm.device, rows, width, ids)
            return LocalRows(indptr, indices.astype(index_dtype(count), copy=False), data)
    if xp is np and is_narrow:
        repeats = np.bincount(ids, minlength=width)
        if repeats.max(initial=0) > 1:
            require_room(comm, rows, int(repeats[rows.indices].sum()))
        taken = as_scipy(rows, width)[:, ids]
        taken.sort_indices()
        return of_scipy(taken, count)
    if is_narrow:
        order, starts = comm.grouped(ids, width)
        first, stop = starts[rows.indices], starts[1:][rows.indices]
    else:
        rising = ids[order := comm.rising(ids)]
        first, stop = (xp.searchsorted(rising, rows.indices, side) for side in ("left", "right"))
    offsets = comm.offsets(stop - first)
    entries = xp.arange(require_room(comm, rows, int(offsets[-1]), working=64))
    old, indptr = comm.owners(offsets), offsets[rows.indptr].astype(np.int32)
    columns = order[entries + (first - offsets[:-1])[old]].astype(index_dtype(count))
    in_order = comm.rising(comm.owners(indptr).astype(np.int64) * count + columns)
    return LocalRows(indptr, columns[in_order], rows.data[old[in_order]])
