"""Stores a matrix's rows, and makes matrices and vectors from stored ones. None needs a device."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.canonical import require_finite
from ..contract.errors import InputError
from ..contract.splits import Split
from ..runtime.store import Rank, Store
from ..sparse import algebra, inverses
from ..sparse.block import Block, assembled, fingerprint, row_of


class Summary(NamedTuple):
    dtype: np.dtype
    entries: int
    fingerprint: int = 0
    """Of rows that came from outside, and might be different the next time."""


def _keep(
    rank: Rank[Store], key: str, rows: csr_array, home: Split, structure: str = ""
) -> Summary:
    require_finite(rows, home.bounds[rank.gang.rank])
    rank.store.blocks[key] = Block(rows, home, structure or key)
    return Summary(rows.dtype, int(rows.nnz))


def store(rank: Rank[Store], key: str, home: Split, rows: csr_array) -> Summary:
    rank.store.blocks[key] = Block(rows, home, key)
    return Summary(rows.dtype, int(rows.nnz))


def take(rank: Rank[Store], key: str, home: Split, rows: csr_array) -> Summary:
    """For rows that Dask has brought."""
    return store(rank, key, home, rows)._replace(fingerprint=_fingerprint(rank, rows, home))


def _fingerprint(rank: Rank[Store], rows: csr_array, home: Split) -> int:
    """An engine in one process loses no worker."""
    return fingerprint(rows, home.bounds[rank.gang.rank]) if rank.gang.post else 0


def generate(
    rank: Rank[Store], key: str, home: Split, make: Callable[[int, int], csr_array]
) -> Summary:
    own = home.rows(rank.gang.rank)
    rows = make(own.start, own.stop)
    dtype = np.result_type(*rank.gang.all_gather(rows.dtype))
    remake = partial(_cast_rows, make, own, dtype)
    rows = rows.astype(dtype, copy=False)
    rank.store.blocks[key] = Block(rows, home, key, remake)
    return Summary(dtype, int(rows.nnz), _fingerprint(rank, rows, home))


def _cast_rows(make: Callable[[int, int], csr_array], own: slice, dtype: np.dtype) -> csr_array:
    return make(own.start, own.stop).astype(dtype, copy=False)


def transpose(rank: Rank[Store], key: str, home: Split, of: str) -> Summary:
    return _keep(rank, key, algebra.transposed(rank.store.blocks[of], home, rank.gang), home)


def map_values(
    rank: Rank[Store], key: str, home: Split, of: str, function: Callable[[np.ndarray], np.ndarray]
) -> Summary:
    return with_values(rank, key, home, of, function(rank.store.blocks[of].rows().data))


def with_values(rank: Rank[Store], key: str, home: Split, of: str, values: Any) -> Summary:
    block = rank.store.blocks[of]
    old = block.rows()
    rows = assembled(rank.store.on_host(values), old.indices, old.indptr, block.columns)
    return _keep(rank, key, rows, home, block.structure)


def with_values_of(rank: Rank[Store], key: str, home: Split, of: str, other: str) -> Summary:
    old = rank.store.blocks[of].rows()
    new = algebra.at_home(rank.store.blocks[other], home, rank.gang)
    if not (np.array_equal(old.indptr, new.indptr) and np.array_equal(old.indices, new.indices)):
        ones = (csr_array((np.ones(x.nnz), x.indices, x.indptr), x.shape) for x in (new, old))
        change = operator.sub(*ones).tocoo()
        raise InputError(
            f"with_values needs a matrix with the same entries, but this one "
            f"{'has' if change.data[0] > 0 else 'lacks'} the one at row "
            f"{home.bounds[rank.gang.rank] + change.row[0]}, column {change.col[0]}; "
            "give a new pattern to gf.csr"
        )
    return with_values(rank, key, home, of, new.data)


def combine(
    rank: Rank[Store],
    key: str,
    home: Split,
    columns: Split,
    dtype: np.dtype,
    terms: Sequence[tuple[Any, str | None, Any]],
) -> Summary:
    on_host, blocks = rank.store.on_host, rank.store.blocks
    own = [algebra.Term(on_host(a), blocks[of] if of else None, on_host(b)) for a, of, b in terms]
    with np.errstate(all="ignore"):
        return _keep(rank, key, algebra.combined(own, dtype, home, columns, rank.gang), home)


def inverse_blocks(
    rank: Rank[Store], key: str, home: Split, of: str, size: int, dtype: np.dtype
) -> Summary:
    with np.errstate(all="ignore"):
        rows = inverses.of_diagonal_blocks(rank.store.blocks[of], size, dtype, home, rank.gang)
    return _keep(rank, key, rows, home)


def diagonal(rank: Rank[Store], key: str, of: str) -> None:
    rank.store.keep(key, algebra.diagonal(rank.store.blocks[of], rank.gang.rank))


def row_sums(rank: Rank[Store], key: str, of: str, dtype: np.dtype) -> None:
    with np.errstate(all="ignore"):
        rank.store.keep(key, algebra.row_sums(rank.store.blocks[of], dtype))


def column_sums(rank: Rank[Store], key: str, of: str, dtype: np.dtype, split: Split) -> None:
    with np.errstate(all="ignore"):
        rank.store.keep(key, algebra.column_sums(rank.store.blocks[of], dtype, split, rank.gang))


def smallest(rank: Rank[Store], of: str) -> tuple[Any, int] | None:
    """The rank's least entry, and its row."""
    block = rank.store.blocks[of]
    rows = block.rows()
    if not rows.nnz:
        return None
    entry = int(rows.data.argmin())
    return rows.data[entry], block.home.bounds[rank.gang.rank] + row_of(rows, entry)


def hashed(rank: Rank[Store], of: str) -> int:
    block = rank.store.blocks[of]
    return fingerprint(block.rows(), block.home.bounds[rank.gang.rank])


def fetch(rank: Rank[Store], of: str) -> csr_array:
    return rank.store.blocks[of].rows()
