"""What the choice of a coarsening needs to know of a matrix's pattern. All of it is lazy."""

from typing import Any, NamedTuple

import numpy as np

from ....array.creation import arange, random, zeros
from ....array.shifts import shift
from ....array.sync import sync_in
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix, passing_transpose
from ...trace_cache import traced_for_any_size

_SKEWED = 4
"""The mean square of the rows' lengths against their mean squared, in a graph with hubs."""
_MOST_ASYMMETRY = 0.25
_DOMINANT = 2.1
"""The most that a row's magnitudes sum to, against its diagonal."""
_BLOCK_SIZES = 2, 3, 4, 5, 6
_ALIKE = 0.9
"""The share of the coupled rows that must reach the same nodes as the one before in their node."""
_SHORTEST_OF_A_SYSTEM = 8
"""Entries a row, on average."""
_RUN, _FIRST_RUNS, _ONE_IN = 60, 100, 7
"""A run of rows holds whole nodes of any size. After the first runs, a sample of them will do."""
_MIXER, _WORD = 0x9E3779B1, 2**64 - 1


class Traits(NamedTuple):
    """Of a matrix with a full diagonal."""

    is_hermitian: bool
    has_hubs: bool
    block: int
    """The unknowns at a node."""


def row_lengths(A: Matrix) -> Any:
    """Each row's number of entries that are not zero."""
    return launch(_lengths, A, out=zeros(A.shape[0]))


@traced_for_any_size
def has_hubs(A: Matrix) -> Any:
    lengths = row_lengths(A)
    return A.shape[0] * (lengths @ lengths) > _SKEWED * lengths.sum() ** 2


@traced_for_any_size
def lacks_dominance(A: Matrix) -> Any:
    """Whether most rows have much more beside the diagonal than on it."""
    return 2 * launch(_is_weak, A, out=zeros(A.shape[0], bool)).sum() > A.shape[0]


def is_nearly_symmetric(A: Matrix) -> Any:
    """As with a few rows replaced for a boundary, or with little convection."""
    return _are_near(A, passing_transpose(A))


@traced_for_any_size
def _are_near(A: Matrix, other: Matrix) -> Any:
    sizes = abs(A.diagonal())
    units = np.where(sizes > 0, 1 / np.sqrt(sizes), 0)
    x = units * (random(len(units), 0) - 0.5)
    product = units * (A @ x)
    difference = product - units * (other @ x)
    return np.linalg.norm(difference) <= _MOST_ASYMMETRY * np.linalg.norm(product)


def block_size(A: Matrix) -> Any:
    """The unknowns at a node, if they are numbered together. Otherwise it is 1."""
    rows = A.shape[0]
    if A.nnz < _SHORTEST_OF_A_SYSTEM * rows:
        return sync_in(1)
    return _best_block_size(A, sync_in(rows))


@traced_for_any_size
def _best_block_size(A: Matrix, traced_rows: Any) -> Any:
    """The sizes that divide the rows are found on the device, so one plan serves all matrices."""
    rows = A.shape[0]
    found: Any = sync_in(1)
    out = zeros((rows, len(_BLOCK_SIZES)), np.int32), zeros(rows, bool)
    hashes, is_coupled = launch(_nodes_reached, A, out=out)
    for at, size in enumerate(_BLOCK_SIZES):
        is_compared = is_coupled & (arange(rows) % size > 0)
        is_alike = is_compared & (hashes[:, at] == shift(hashes[:, at], 1))
        is_found = (traced_rows % size == 0) & (is_alike.sum() > _ALIKE * is_compared.sum())
        found = np.where(is_found, size, found)
    return found


@kernel(checked=False)
def draw(i: int, bits: int) -> int:
    """Random bits for a row, by the mixing of SplitMix64."""
    z = (i + 1) * 0x9E3779B97F4A7C15 & _WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _WORD
    return (z ^ z >> 31) & (1 << bits) - 1


@kernel(checked=False)
def _is_weak(i: int, A: Any, out: Any) -> None:
    excess = 0.0
    for j, a in A.row(i):
        excess += float(abs(a)) * (1 - _DOMINANT if j == i else 1.0)
    out[i] = excess > 0


@kernel(checked=False)
def _lengths(i: int, A: Any, out: Any) -> None:
    count = 0
    for _, a in A.row(i):
        if a != 0:
            count += 1
    out[i] = count


@kernel(checked=False)
def _nodes_reached(i: int, A: Any, hashes: Any, is_coupled: Any) -> None:
    """For each size of a node, a hash of the nodes in which row i has entries."""
    if i // _RUN >= _FIRST_RUNS and i // _RUN % _ONE_IN:
        return
    last, mixed = np.zeros(len(_BLOCK_SIZES), np.uint32), np.zeros(len(_BLOCK_SIZES), np.uint32)
    for j, _ in A.row(i):
        is_coupled[i] |= j != i
        for at in range(len(_BLOCK_SIZES)):
            node = np.uint32(j // _BLOCK_SIZES[at] + 1 & 0xFFFFFFFF)
            if node != last[at]:
                last[at], mixed[at] = node, (mixed[at] ^ node) * _MIXER
    for at in range(len(_BLOCK_SIZES)):
        hashes[i, at] = mixed[at] >> 1
