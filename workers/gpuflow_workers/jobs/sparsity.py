"""A matrix's summary: its formats, and its entries in each cell of a small grid."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.splits import Split
from ..primitives.orders import positions_of
from ..runtime.analyser import formats_of
from ..runtime.store import Rank, Store
from ..runtime.worker import Runtime

AT_ONCE = 1 << 18
"""Entries are counted this many at a time, which bounds the memory."""
_NO_IDS = np.zeros(0, np.int64)
_Ids = tuple[np.ndarray, np.ndarray]


class CellGrid(NamedTuple):
    """A grid of equal cells over a matrix. The last row and column may reach past it."""

    shape: tuple[int, ...]
    cell: tuple[int, ...]

    @classmethod
    def over(cls, shape: Sequence[int], most: Sequence[int]) -> "CellGrid":
        cell = tuple(max(1, -(-n // cells)) for n, cells in zip(shape, most, strict=True))
        return cls(tuple(-(-n // side) for n, side in zip(shape, cell, strict=True)), cell)

    def tally(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        cells = rows // self.cell[0] * self.shape[1] + columns // self.cell[1]
        return np.bincount(cells, minlength=self.shape[0] * self.shape[1]).reshape(self.shape)


class Counts(NamedTuple):
    """One rank's counts of entries. Those of all ranks add up to the matrix's."""

    by_id: np.ndarray
    by_position: np.ndarray
    by_rank: np.ndarray
    """For each stored term, the entries in each rank's rows of that term's split."""


class TermKeys(NamedTuple):
    """A term's keys. The last two are empty before any product, or if values are not resident."""

    block: str
    rows: Split
    placement: str
    values: str


def summarise(
    rank: Rank[Store],
    grid: CellGrid,
    splits: tuple[Split, Split],
    terms: Sequence[TermKeys],
    has_diagonal: bool,
) -> tuple[Counts | None, list[list[tuple[str, str]]]]:
    """The counts of a sum of stored terms and perhaps a diagonal, and each term's formats.

    There are no counts if a rank has freed its rows, which take time and memory to make again.
    """
    store = rank.store
    formats = [
        formats_of(store, term.placement, term.values) if isinstance(store, Runtime) else []
        for term in terms
    ]
    has_rows = all(rank.gang.all_gather(all(store.blocks[term.block].arrays for term in terms)))
    return _count_entries(rank, grid, splits, terms, has_diagonal) if has_rows else None, formats


def _count_entries(
    rank: Rank[Store],
    grid: CellGrid,
    splits: tuple[Split, Split],
    terms: Sequence[TermKeys],
    has_diagonal: bool,
) -> Counts:
    gang, (row_split, column_split) = rank.gang, splits
    by_id, by_position = np.zeros((2, *grid.shape), np.int64)
    by_rank = np.zeros((len(terms), gang.size), np.int64)

    def add(rows: np.ndarray, columns: np.ndarray) -> None:
        counted = grid.tally(rows, columns)
        by_id[:] += counted
        if row_split.order or column_split.order:
            rows, columns = _placed(rank, rows, row_split), _placed(rank, columns, column_split)
            counted = grid.tally(rows, columns)
        by_position[:] += counted

    for (key, split, *_), held in zip(terms, by_rank, strict=True):
        block = rank.store.blocks[key]
        own, first = rank.store.rows(key), block.split.bounds[gang.rank]
        for rows, columns in _in_step(rank, _entries(own, first), own.nnz):
            add(rows, columns)
            held += np.bincount(split.owners(_placed(rank, rows, split)), minlength=gang.size)
    if has_diagonal:
        run = row_split.rows(gang.rank)
        for rows, columns in _in_step(rank, _diagonal(run), run.stop - run.start):
            add(rows, columns)
    return Counts(by_id, by_position, by_rank)


def _entries(rows: csr_array, first: int) -> Iterator[_Ids]:
    for start in range(0, rows.nnz, AT_ONCE):
        stop = min(start + AT_ONCE, rows.nnz)
        entries = np.arange(start, stop, dtype=rows.indptr.dtype)  # or NumPy would widen indptr
        ids = first - 1 + np.searchsorted(rows.indptr, entries, side="right")
        yield ids, rows.indices[start:stop].astype(np.int64)


def _diagonal(run: slice) -> Iterator[_Ids]:
    for start in range(run.start, run.stop, AT_ONCE):
        ids = np.arange(start, min(start + AT_ONCE, run.stop))
        yield ids, ids


def _in_step(rank: Rank[Store], pieces: Iterator[_Ids], entries: int) -> Iterator[_Ids]:
    """Yields the pieces, and then empty ones, since all ranks must look up positions together."""
    turns = -(-max(rank.gang.all_gather(entries)) // AT_ONCE)
    for piece in islice(chain(pieces, repeat((_NO_IDS, _NO_IDS))), turns):
        rank.gang.inbox.raise_if_aborted()
        yield piece


def _placed(rank: Rank[Store], ids: np.ndarray, split: Split) -> np.ndarray:
    return positions_of(rank.communicator(), ids, split, rank.store.orders)
