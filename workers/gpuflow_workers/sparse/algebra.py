"""New matrices and vectors from blocks of rows. Every rank of the gang must call each function."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.splits import Split
from ..primitives.collectives import look_up, permute, send_to_owners
from ..transports.gang import Gang
from .block import Block, assembled, row_of_entries


class Term(NamedTuple):
    """`diags(left) @ block @ diags(right)`. A missing block is the identity."""

    left: np.ndarray | None
    block: Block | None
    right: np.ndarray | None


def at_home(block: Block, home: Split, gang: Gang) -> csr_array:
    """The rank's rows in another natural split."""
    if home == block.home:
        return block.rows()
    return permute(block.rows(), block.home.positions(gang.rank), home, gang)


def transposed(block: Block, home: Split, gang: Gang) -> csr_array:
    rows = block.rows()
    if gang.size == 1:
        return rows.T.tocsr()
    ids = block.home.positions(gang.rank)[row_of_entries(rows)]
    row, (column, data) = send_to_owners(rows.indices, [ids, rows.data], home, gang)
    return from_triples(data, row, column, (home.sizes[gang.rank], block.home.total))


def from_triples(
    data: np.ndarray, row: np.ndarray, column: np.ndarray, shape: tuple[int, int]
) -> csr_array:
    """Duplicates are summed, and zeros are kept."""
    rows = csr_array((data, (row, column)), shape=shape)
    rows.sum_duplicates()
    return assembled(rows.data, rows.indices, rows.indptr, shape[1])


def combined(
    terms: Sequence[Term], dtype: np.dtype, home: Split, columns: Split, gang: Gang
) -> csr_array:
    """The sum. Factors are scalars or the rank's parts.

    As in SciPy, zeros are dropped, unless it is only a multiple of one matrix.
    """
    triples = []
    for left, block, right in terms:
        if block:
            rows = at_home(block, home, gang)
            data, row, column = rows.data.astype(dtype), row_of_entries(rows), rows.indices
        else:
            column = home.positions(gang.rank)
            data, row = np.ones(len(column), dtype), np.arange(len(column))
        if right is not None:
            data *= look_up(right, columns, column, gang) if right.ndim else right
        if left is not None:
            data *= left[row] if left.ndim else left
        triples.append((data, row, column))
    data, row, column = map(np.concatenate, zip(*triples, strict=True))
    total = from_triples(data, row, column, (home.sizes[gang.rank], columns.total))
    left, block, right = terms[0]
    if len(terms) > 1 or not block or (left is not None and left.ndim) or right is not None:
        total.eliminate_zeros()
    return total


def diagonal(block: Block, rank: int) -> np.ndarray:
    return block.rows().diagonal(block.home.bounds[rank])


def row_sums(block: Block, dtype: np.dtype) -> np.ndarray:
    rows = block.rows()
    sums, filled = np.zeros(rows.shape[0], dtype), np.diff(rows.indptr) > 0
    sums[filled] = np.add.reduceat(rows.data, rows.indptr[:-1][filled], dtype=_wide(dtype))
    return sums


def column_sums(block: Block, dtype: np.dtype, split: Split, gang: Gang) -> np.ndarray:
    rows = block.rows()
    column, (data,) = send_to_owners(rows.indices, [rows.data], split, gang)
    sums = np.zeros(split.sizes[gang.rank], _wide(dtype))
    np.add.at(sums, column, data.astype(sums.dtype))
    return sums.astype(dtype)


def _wide(dtype: np.dtype) -> np.dtype:
    return np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
