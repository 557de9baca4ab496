"""Inverts a matrix's diagonal blocks. Every rank of the gang must take part."""

import numpy as np
from scipy.sparse import csr_array

from ..contract.csr import assembled, row_of_entries
from ..contract.errors import InputError
from ..contract.splits import Split
from ..primitives.communicator import Communicator


def of_diagonal_blocks(
    comm: Communicator, own: csr_array, stored: Split, size: int, dtype: np.dtype, split: Split
) -> csr_array:
    """The rank's rows of the block-diagonal inverse. No block straddles a cut of `split`."""
    gang, first, rows = comm.gang, split.bounds[comm.rank], split.sizes[comm.rank]
    dense = _dense_blocks(comm, own, stored, size, np.result_type(dtype, np.float64), split)
    inverses, conditions = _inverted(dense)
    singular = np.flatnonzero(~(conditions < 1 / np.finfo(dtype).eps))
    start = min(gang.all_gather(first + int(singular[0]) * size if len(singular) else split.total))
    if start < split.total:
        last = min(start + size, split.total) - 1
        raise InputError(
            f"the diagonal block of rows {start} to {last} (from 0) is singular in {dtype}"
        )
    values = inverses.reshape(-1, size)[:rows].astype(dtype)
    row, offset = np.nonzero(values)
    indptr = np.concatenate([[0], np.cumsum(np.count_nonzero(values, axis=1))])
    return assembled(values[row, offset], first + row - row % size + offset, indptr, split.total)


def _dense_blocks(
    comm: Communicator, rows: csr_array, stored: Split, size: int, dtype: np.dtype, split: Split
) -> np.ndarray:
    """The rank's diagonal blocks as dense arrays. A short last one is padded with the identity."""
    count, ids = split.sizes[comm.rank], stored.positions(comm.rank)[row_of_entries(rows)]
    inside = ids // size == rows.indices // size
    entries = [(rows.indices[inside] % size).astype(np.int32), rows.data[inside]]
    row, offset, data = comm.send_to_owners(ids[inside], entries, split)
    dense = np.zeros((-(-count // size) * size, size), dtype)
    dense[row, offset] = data
    padding = np.arange(count, len(dense))
    dense[padding, padding % size] = 1
    return dense.reshape(-1, size, size)


def _inverted(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The blocks' inverses, and their condition numbers once the units are scaled out."""
    diagonal = abs(blocks.diagonal(axis1=1, axis2=2))
    units = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    blocks = blocks / units[:, :, None] / units[:, None, :]
    by_row = abs(blocks).max(axis=2)
    blocks /= by_row[:, :, None]
    by_column = abs(blocks).max(axis=1)
    blocks /= by_column[:, None, :]
    # One exactly singular block would stop NumPy from inverting the others.
    singular = ~np.isfinite(np.linalg.slogdet(blocks).logabsdet)
    blocks[singular] = np.eye(blocks.shape[1])
    inverses = np.linalg.inv(blocks)
    conditions = np.linalg.norm(blocks, 1, axis=(1, 2)) * np.linalg.norm(inverses, 1, axis=(1, 2))
    inverses /= (units * by_column)[:, :, None]
    inverses /= (units * by_row)[:, None, :]
    return inverses, np.where(singular, np.inf, conditions)
