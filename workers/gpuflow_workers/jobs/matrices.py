"""Stores a matrix's rows, and hands them back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.canonical import require_finite
from ..contract.csr import fingerprint, index_dtype
from ..contract.splits import Split
from ..runtime.store import Rank, Store
from ..runtime.worker import Runtime
from ..sparse import inverses
from ..sparse.block import Spillable, StoredBlock
from ..sparse.formats import intake
from ..sparse.formats.base import DeviceCSR
from ..sparse.patterns import LocalRows


class StoredRowsInfo(NamedTuple):
    split: Split
    columns: int
    dtype: np.dtype
    entries: int
    fingerprint: int = 0
    """A hash of rows that came from outside, which might be different if they are read again."""
    notes: frozenset[str] = frozenset()
    """What the job has noticed; see `Stored`."""


def store(rank: Rank[Store], key: str, split: Split, rows: csr_array) -> StoredRowsInfo:
    rank.store.keep_block(key, StoredBlock.of(rows, split))
    return StoredRowsInfo(split, rows.shape[1], rows.dtype, int(rows.nnz))


def take(rank: Rank[Store], key: str, split: Split, rows: csr_array) -> StoredRowsInfo:
    """Stores rows that Dask has brought, and fingerprints them."""
    return store(rank, key, split, rows)._replace(fingerprint=_fingerprint(rank, rows, split))


def _fingerprint(rank: Rank[Store], rows: csr_array, split: Split) -> int:
    """The rows' hash, or 0 for an in-process engine, which never has to read them again."""
    return fingerprint(rows, split.bounds[rank.gang.rank]) if rank.gang.post else 0


def generate(
    rank: Rank[Store], key: str, split: Split, make: Callable[[int, int], csr_array]
) -> StoredRowsInfo:
    own = split.rows(rank.gang.rank)
    rows = make(own.start, own.stop)
    dtype = np.result_type(*rank.gang.all_gather(rows.dtype))
    rows = rows.astype(dtype, copy=False)
    rank.store.keep_block(key, StoredBlock.of(rows, split, partial(_cast_rows, make, own, dtype)))
    return StoredRowsInfo(
        split, rows.shape[1], dtype, int(rows.nnz), _fingerprint(rank, rows, split)
    )


def _cast_rows(make: Callable[[int, int], csr_array], own: slice, dtype: np.dtype) -> csr_array:
    return make(own.start, own.stop).astype(dtype, copy=False)


def copy_from_device(
    rank: Rank[Runtime], key: str, split: Split, columns: int, arrays: Sequence[Any]
) -> StoredRowsInfo:
    """Stores CuPy's `indptr`, `indices` and `data`, in a gang of one. `check_rows` must follow."""
    nbytes = sum(array.nbytes for array in arrays)
    indptr, indices, data = arrays

    def copied() -> LocalRows:
        own = _narrowed(indptr, len(data)), _narrowed(indices, columns), data
        device = rank.store.device
        return LocalRows(*(device.copied(device.xp.ascontiguousarray(array)) for array in own))

    return keep(rank, key, split, columns, rank.store.allocate("taking the matrix", nbytes, copied))


def _narrowed(indices: Any, most: int) -> Any:
    """Narrows indices. One that is out of range stays so, where a cast might wrap it."""
    dtype = index_dtype(most + 1)
    if indices.itemsize > dtype.itemsize:
        indices = indices.clip(-1, most + 1)
    return indices.astype(dtype, copy=False)


def check_rows(rank: Rank[Runtime], of: str) -> str:
    """The verdict of `intake.inspect`, for a gang of one."""
    runtime, block = rank.store, rank.store.block(of)
    indptr, indices, data = (runtime.on_device(block[name]) for name in LocalRows._fields)
    return intake.inspect(DeviceCSR(indptr, indices, data, block.columns), runtime.device)


def keep(
    rank: Rank[Store], key: str, split: Split, columns: int, rows: LocalRows
) -> StoredRowsInfo:
    arrays = {n: a if isinstance(a, Spillable) else Spillable(a) for n, a in rows._asdict().items()}
    rank.store.keep_block(key, block := StoredBlock(split, columns, arrays))
    return StoredRowsInfo(split, columns, arrays["data"].nearest.dtype, block.entries)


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
