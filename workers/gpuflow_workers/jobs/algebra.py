"""Makes matrices and index maps from stored ones. A vector is given as a key, or as an array."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..contract.canonical import require_finite
from ..contract.csr import index_dtype
from ..contract.errors import InputError
from ..contract.splits import Split
from ..primitives.communicator import Communicator
from ..primitives.each import are_finite, cast
from ..runtime.store import Rank, Store, entries_to_work_on
from ..sparse import patterns, selection
from ..sparse.block import Spillable, StoredBlock
from ..sparse.patterns import LocalRows
from ..sparse.spgemm import multiply
from .matrices import StoredRowsInfo, keep

_WORKING_BYTES = 40
"""The bytes of indices for each entry that are alive at once while a pattern is sorted."""


def _working(
    rank: Rank[Store], entries: float, count: int, work: Callable[[Communicator], Any]
) -> Any:
    """Does work on `count` entries, within the budget if it runs on a device."""
    comm = rank.communicator(entries)
    if comm.xp is np:
        return work(comm)
    if comm.size == 1:
        return rank.store.allocate("a new pattern", _WORKING_BYTES * count, partial(work, comm))
    rank.store.allocate("a new pattern", _WORKING_BYTES * count, tuple)  # no rank may retry alone
    return work(comm)


def require_room_to_assemble(rank: Rank[Store], entries: int, itemsize: int) -> None:
    """Raises if a matrix of this many entries would not fit, before its triples are computed."""
    own = -(-entries // rank.gang.size)
    rank.store.allocate(f"a matrix with {entries:,} entries", own * (8 + itemsize), tuple)


def _own_rows(rank: Rank[Store], block: StoredBlock, comm: Communicator) -> LocalRows:
    return rank.pattern(block, comm)._replace(data=rank.array(block["data"], comm))


def _derived(
    rank: Rank[Store], of: str, work: Callable[[Communicator, StoredBlock, LocalRows], Any]
) -> Any:
    """Does work on a stored matrix's rows, with memory in proportion to its entries."""
    block = rank.store.block(of)
    return _working(
        rank,
        entries_to_work_on(block),
        block.entries // 2,
        lambda comm: work(comm, block, _own_rows(rank, block, comm)),
    )


def _require_finite(comm: Communicator, rows: LocalRows, split: Split, columns: int) -> None:
    if not are_finite(comm.device, rows.data):
        host = patterns.as_scipy(LocalRows(*map(comm.on_host, rows)), columns)
        require_finite(host, split.bounds[comm.rank])


def _transposed(rank: Rank[Store], of: str, split: Split, entries: Split | None) -> LocalRows:
    """The transposed rows, with the stored values or else the numbers of these `entries`."""
    block = rank.store.block(of)

    def work(comm: Communicator) -> LocalRows:
        data = comm.positions(entries) if entries else rank.array(block["data"], comm)
        own = rank.pattern(block, comm)._replace(data=data)
        return patterns.transposed(comm, own, block.split, split)

    return _working(rank, entries_to_work_on(block), block.entries, work)


def transpose(rank: Rank[Store], key: str, split: Split, of: str) -> StoredRowsInfo:
    rows = _transposed(rank, of, split, None)
    return keep(rank, key, split, rank.store.block(of).split.total, rows)


def transposed_entries(rank: Rank[Store], key: str, of: str, split: Split, entries: Split) -> int:
    """Keeps, for each entry of the transpose, its number in the original."""
    rank.store.keep(key, numbers := _transposed(rank, of, split, entries).data)
    return len(numbers)


Coordinates = tuple[Any, Any]
"""The rows and the columns of the rank's share, each as a key or an array."""


def _entries_at(rank: Rank[Store], shares: Sequence[Coordinates]) -> tuple[float, int]:
    """The `entries` and `count` arguments of `_working`, for these coordinates."""
    held = [rank.store.held_as(x, rank.gang.rank) if isinstance(x, str) else x for x, _ in shares]
    count = sum(len(x.nearest if isinstance(x, Spillable) else x) for x in held)
    is_on_host = all(isinstance(getattr(x, "host", x), np.ndarray) for x in held)
    return count if is_on_host or rank.gang.size > 1 else inf, count


def unite(
    rank: Rank[Store], key: str, split: Split, width: int, shares: Sequence[Coordinates]
) -> StoredRowsInfo:
    """The pattern of some coordinates, with values that are all true."""

    def work(comm: Communicator) -> LocalRows:
        rows, columns = (
            comm.xp.concatenate(
                [rank.array(x, comm).astype(index_dtype(n), copy=False) for x in side]
            )
            for side, n in zip(zip(*shares, strict=True), (split.total, width), strict=True)
        )
        return patterns.from_coordinates(comm, rows, columns, split, width)

    return keep(rank, key, split, width, _working(rank, *_entries_at(rank, shares), work))


def assemble(
    rank: Rank[Store], key: str, split: Split, width: int, share: tuple[Any, Any, Any]
) -> StoredRowsInfo:
    """Stores a matrix from the rank's share of rows, columns and values."""

    def work(comm: Communicator) -> tuple[LocalRows, bool]:
        rows, columns, data = (rank.array(x, comm) for x in share)
        rows = rows.astype(index_dtype(split.total), copy=False)
        columns = columns.astype(index_dtype(width), copy=False)
        made = patterns.from_coordinates(comm, rows, columns, split, width, data)
        _require_finite(comm, made, split, width)
        return made, patterns.are_in_order(comm, rows, columns)

    rows, is_in_order = _working(rank, *_entries_at(rank, [share[:2]]), work)
    notes = frozenset([] if is_in_order else ["reordered"])
    return keep(rank, key, split, width, rows)._replace(notes=notes)


def compress(
    rank: Rank[Store], key: str, split: Split, width: int, slots: int, share: tuple[Any, Any]
) -> StoredRowsInfo:
    """Stores a matrix from checked columns and values, with `slots` of each to a row."""

    def work(comm: Communicator) -> LocalRows:
        columns, data = (rank.array(x, comm) for x in share)
        return patterns.compressed(
            comm, columns.astype(index_dtype(width), copy=False), data, slots
        )

    info = keep(rank, key, split, width, _working(rank, *_entries_at(rank, [share]), work))
    rank.store.block(key).longest = slots
    return info


def locate(rank: Rank[Store], key: str, of: str, entries: Split, share: Coordinates) -> int:
    """Keeps the number of the pattern's entry at each of some coordinates."""
    block = rank.store.block(of)

    def work(comm: Communicator) -> Any:
        own, coordinates = rank.pattern(block, comm), (rank.array(x, comm) for x in share)
        return patterns.located(comm, own, block.split, entries, block.columns, *coordinates)

    rank.store.keep(key, numbers := _working(rank, *_entries_at(rank, [share]), work))
    return len(numbers)


def restore_values(
    rank: Rank[Store], key: str, split: Split, of: str, drops_zeros: bool, values: Any
) -> StoredRowsInfo:
    """Stores a matrix of this pattern and these values. Raises if a value is not finite."""
    block = rank.store.block(of)

    def work(comm: Communicator) -> LocalRows:
        rows = rank.pattern(block, comm)._replace(data=rank.array(values, comm))
        _require_finite(comm, rows, split, block.columns)
        if drops_zeros and not rows.data.all():
            return patterns.filtered(comm, rows, rows.data != 0)
        return LocalRows(block["indptr"], block["indices"], rows.data)

    rows = _working(rank, entries_to_work_on(block), block.entries // 2, work)
    return keep(rank, key, split, block.columns, rows)


def require_same_pattern(rank: Rank[Store], of: str, other: str) -> None:
    old, new = map(rank.store.block, (of, other))

    def work(comm: Communicator) -> None:
        given = patterns.moved(comm, rank.pattern(new, comm), new.split, old.split)
        own = rank.pattern(old, comm)
        if all(
            len(a) == len(b) and (a == b).all() for a, b in zip(own[:2], given[:2], strict=True)
        ):
            return
        shape = old.split.sizes[comm.rank], old.columns
        ones = (
            csr_array((np.ones(len(x.indices)), *map(comm.on_host, x[1::-1])), shape)
            for x in (given, own)
        )
        change = operator.sub(*ones).tocoo()
        raise InputError(
            f"with_values needs a matrix with the same entries, but this one "
            f"{'has' if change.data[0] > 0 else 'lacks'} the one at row "
            f"{old.split.bounds[comm.rank] + change.row[0]}, column {change.col[0]}; "
            "give a new pattern to gf.csr"
        )

    _working(rank, max(map(entries_to_work_on, (old, new))), old.entries // 8, work)


def numbered(rank: Rank[Store], key: str, of: str, entries: Split) -> StoredRowsInfo:
    """Stores the pattern with each entry's number as its value."""
    block = rank.store.block(of)
    numbers = rank.communicator(entries_to_work_on(block)).positions(entries)
    rows = LocalRows(block["indptr"], block["indices"], numbers)
    return keep(rank, key, block.split, block.columns, rows)


def filter_entries(rank: Rank[Store], key: str, of: str, mask: Any) -> StoredRowsInfo:
    def work(comm: Communicator, block: StoredBlock, rows: LocalRows) -> Any:
        return block.split, block.columns, patterns.filtered(comm, rows, rank.array(mask, comm))

    return keep(rank, key, *_derived(rank, of, work))


def select_rows(rank: Rank[Store], key: str, of: str, share: Any) -> StoredRowsInfo:
    """Selects rows by a rising range, or by the rank's share of a mask or of ids."""

    def work(comm: Communicator, block: StoredBlock, rows: LocalRows) -> Any:
        first = block.split.bounds[comm.rank]
        if isinstance(share, range):
            below = [max(0, -((share.start - end) // share.step)) for end in block.split.bounds]
            mine = share[below[comm.rank] : below[comm.rank + 1]] or range(first, first)
            ids = comm.xp.arange(mine.start - first, mine.stop - first, mine.step)
        elif (given := rank.array(share, comm)).dtype.kind == "b":
            ids = comm.xp.flatnonzero(given)
        else:
            ids, rises = selection.checked(comm, given, block.split.total, "row")
            if not rises:
                rows = selection.rows_at(comm, rows, block.split, ids)
                return comm.split_of(len(ids)), block.columns, rows
            (ids,) = comm.send_to_owners(ids, [], block.split)
        rows, split = selection.own_rows(comm, rows, ids)
        return split, block.columns, rows

    return keep(rank, key, *_derived(rank, of, work))


def select_columns(rank: Rank[Store], key: str, of: str, share: Any) -> StoredRowsInfo:
    """Selects columns, as `select_rows` does rows."""

    def work(comm: Communicator, block: StoredBlock, rows: LocalRows) -> Any:
        if isinstance(share, range):
            return block.split, len(share), selection.columns_in(comm, rows, share)
        own = rank.array(share, comm)
        if own.dtype.kind == "b":
            first = Split.even(block.columns, comm.size).bounds[comm.rank]
            own, rises = (comm.xp.flatnonzero(own) + first).astype(index_dtype(block.columns)), True
        else:
            own, rises = selection.checked(comm, own, block.columns, "column")
        if rises:
            return block.split, *selection.rising_columns(comm, rows, block.columns, own)[::-1]
        ids = comm.whole(own, comm.split_of(len(own)))
        return block.split, len(ids), selection.columns_at(comm, rows, block.columns, ids, False)

    return keep(rank, key, *_derived(rank, of, work))


def product(
    rank: Rank[Store],
    key: str,
    left: str,
    right: str,
    mask: str | None,
    dtype: np.dtype | None,
    is_checked: bool,
) -> StoredRowsInfo:
    """Stores a product: only its pattern with no `dtype`, and only a `mask`'s entries with one."""
    comm, a, b = rank.communicator(inf), rank.store.block(left), rank.store.block(right)

    def factor(block: StoredBlock) -> LocalRows:
        if dtype is None:
            return rank.pattern(block, comm)
        rows = _own_rows(rank, block, comm)
        return rows._replace(data=cast(comm.device, rows.data, dtype))

    pattern = None
    if masking := mask and rank.store.block(mask):
        pattern = patterns.moved(comm, rank.pattern(masking, comm), masking.split, a.split)
    if comm.device:
        made = multiply.multiply(
            comm, factor(a), factor(b), b.split, b.columns, pattern, is_checked
        )
    else:
        made = multiply.by_scipy(factor(a), factor(b), b.columns, pattern)
    if is_checked and not made.is_finite:
        _require_finite(comm, made.rows, a.split, b.columns)
    notes = frozenset(["zeros"] * made.has_zeros + ["batched"] * (made.batches > 1))
    return keep(rank, key, a.split, b.columns, made.rows)._replace(notes=notes)
