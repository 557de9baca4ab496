"""Stores a matrix's rows, and makes patterns and index maps from stored ones."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.canonical import require_finite
from ..contract.csr import fingerprint, index_dtype
from ..contract.errors import InputError
from ..contract.splits import Split
from ..primitives.communicator import Communicator
from ..runtime.store import Rank, Store, entries_to_work_on
from ..runtime.worker import Runtime
from ..sparse import inverses, patterns
from ..sparse.block import Spillable, StoredBlock
from ..sparse.formats import intake
from ..sparse.formats.base import DeviceCSR
from ..sparse.patterns import LocalRows

_WORKING_BYTES = 40
"""For each entry, the indices that are alive at once while a pattern is sorted."""


class StoredRowsInfo(NamedTuple):
    dtype: np.dtype
    entries: int
    fingerprint: int = 0
    """Of rows that came from outside, and might be different the next time."""


def store(rank: Rank[Store], key: str, split: Split, rows: csr_array) -> StoredRowsInfo:
    rank.store.keep_block(key, StoredBlock.of(rows, split))
    return StoredRowsInfo(rows.dtype, int(rows.nnz))


def take(rank: Rank[Store], key: str, split: Split, rows: csr_array) -> StoredRowsInfo:
    """For rows that Dask has brought."""
    return store(rank, key, split, rows)._replace(fingerprint=_fingerprint(rank, rows, split))


def _fingerprint(rank: Rank[Store], rows: csr_array, split: Split) -> int:
    """An engine in one process loses no worker."""
    return fingerprint(rows, split.bounds[rank.gang.rank]) if rank.gang.post else 0


def generate(
    rank: Rank[Store], key: str, split: Split, make: Callable[[int, int], csr_array]
) -> StoredRowsInfo:
    own = split.rows(rank.gang.rank)
    rows = make(own.start, own.stop)
    dtype = np.result_type(*rank.gang.all_gather(rows.dtype))
    rows = rows.astype(dtype, copy=False)
    rank.store.keep_block(key, StoredBlock.of(rows, split, partial(_cast_rows, make, own, dtype)))
    return StoredRowsInfo(dtype, int(rows.nnz), _fingerprint(rank, rows, split))


def _cast_rows(make: Callable[[int, int], csr_array], own: slice, dtype: np.dtype) -> csr_array:
    return make(own.start, own.stop).astype(dtype, copy=False)


def copy_from_device(
    rank: Rank[Runtime], key: str, split: Split, columns: int, arrays: Sequence[Any]
) -> StoredRowsInfo:
    """For a gang of one, from CuPy's `indptr`, `indices` and `data`. `check_rows` must follow."""
    nbytes = sum(array.nbytes for array in arrays)
    copies = rank.store.allocate("taking the matrix", nbytes, lambda: [a.copy() for a in arrays])
    return _keep(rank, key, split, columns, LocalRows(*copies))


def check_rows(rank: Rank[Runtime], of: str) -> str:
    """The verdict of `intake.inspect`, for a gang of one."""
    runtime, block = rank.store, rank.store.block(of)
    indptr, indices, data = (runtime.on_device(block[name]) for name in LocalRows._fields)
    return intake.inspect(DeviceCSR(indptr, indices, data, block.columns), runtime.device)


def _keep(
    rank: Rank[Store], key: str, split: Split, columns: int, rows: LocalRows
) -> StoredRowsInfo:
    arrays = {n: a if isinstance(a, Spillable) else Spillable(a) for n, a in rows._asdict().items()}
    rank.store.keep_block(key, block := StoredBlock(split, columns, arrays))
    return StoredRowsInfo(arrays["data"].nearest.dtype, block.entries)


def _working(
    rank: Rank[Store], entries: float, count: int, work: Callable[[Communicator], Any]
) -> Any:
    """Does work on `count` entries, within the budget if that is on a device."""
    comm = rank.communicator(entries)
    if comm.xp is np or not isinstance(rank.store, Runtime):
        return work(comm)
    if comm.size == 1:
        return rank.store.allocate("a new pattern", _WORKING_BYTES * count, partial(work, comm))
    rank.store.allocate("a new pattern", _WORKING_BYTES * count, tuple)  # no rank may retry alone
    return work(comm)


def _transposed(rank: Rank[Store], of: str, split: Split, entries: Split | None) -> LocalRows:
    """With the stored values, or with the numbers of these `entries` in their place."""
    block = rank.store.block(of)

    def work(comm: Communicator) -> LocalRows:
        data = comm.positions(entries) if entries else rank.array(block["data"], comm)
        own = rank.pattern(block, comm)._replace(data=data)
        return patterns.transposed(comm, own, block.split, split)

    return _working(rank, entries_to_work_on(block), block.entries, work)


def transpose(rank: Rank[Store], key: str, split: Split, of: str) -> StoredRowsInfo:
    rows = _transposed(rank, of, split, None)
    return _keep(rank, key, split, rank.store.block(of).split.total, rows)


def transposed_entries(rank: Rank[Store], key: str, of: str, split: Split, entries: Split) -> int:
    """Keeps, for each entry of the transpose, its number in the original."""
    rank.store.keep(key, numbers := _transposed(rank, of, split, entries).data)
    return len(numbers)


Coordinates = tuple[Any, Any]
"""The rows and the columns of the rank's share, each as a key or an array."""


def _entries_at(rank: Rank[Store], shares: Sequence[Coordinates]) -> tuple[float, int]:
    """For `_working`."""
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
        pattern = patterns.from_coordinates(comm, rows, columns, split, width)
        return pattern._replace(data=comm.xp.ones(len(pattern.indices), bool))

    return _keep(rank, key, split, width, _working(rank, *_entries_at(rank, shares), work))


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
    """A stored matrix with this pattern and these values. It names an entry that is not finite."""
    block = rank.store.block(of)

    def work(comm: Communicator) -> LocalRows:
        rows = rank.pattern(block, comm)._replace(data=rank.array(values, comm))
        if not comm.xp.isfinite(rows.data).all():
            host = csr_array(
                tuple(map(comm.on_host, rows[::-1])), (len(rows.indptr) - 1, block.columns)
            )
            require_finite(host, split.bounds[comm.rank])
        if drops_zeros and not rows.data.all():
            return patterns.without_zeros(comm, rows)
        return LocalRows(block["indptr"], block["indices"], rows.data)

    rows = _working(rank, entries_to_work_on(block), block.entries // 2, work)
    return _keep(rank, key, split, block.columns, rows)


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


def inverse_blocks(
    rank: Rank[Store], key: str, split: Split, of: str, size: int, dtype: np.dtype
) -> StoredRowsInfo:
    own, stored = rank.store.rows(of), rank.store.block(of).split
    with np.errstate(all="ignore"):
        rows = inverses.of_diagonal_blocks(rank.communicator(), own, stored, size, dtype, split)
    require_finite(rows, split.bounds[rank.gang.rank])
    return store(rank, key, split, rows)


def fetch(rank: Rank[Store], of: str) -> csr_array:
    return rank.store.rows(of)
