"""Cuts a square matrix into overlapping parts, one a worker, in the layout of `ops.triangles`."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuflow_workers.contract.csr import index_dtype
from gpuflow_workers.contract.ops.triangles import Depths

from ...array.array import Array, as_value
from ...array.creation import arange, ones
from ...array.sync import fetch, persist
from ...engine.engine import current_engine
from ...sparse.building import eye_array
from ...sparse.constructors import csr
from ...sparse.matrix import Matrix, as_sparse
from ...sparse.patterns import Pattern
from ...trace import build
from ...trace.tracing import outside_loops

_FEWEST_ROWS = 16
"""With fewer rows than this for each worker, the matrix stays in one part."""
_DEEPEST, _FOLDED = 256, 64
"""A GPU waits for each row of a chain in turn, so chains of `_DEEPEST` are cut every `_FOLDED`."""


class Subdomains(NamedTuple):
    parts: int
    stops: Any
    columns: Any
    entries: Any
    """Each entry's position among the matrix's values, or -1 if it is zero."""
    ids: Any = None
    """Each row's number in the matrix, or None if the rows are the matrix's own, in order."""
    is_own: Any = None
    """Whether each row belongs to its part, and not to the overlap."""
    is_row: Any = None
    """Whether each row is real, and not padding."""


_made: WeakKeyDictionary[Pattern, dict[tuple[int, int], Subdomains]] = WeakKeyDictionary()
"""Cuts by pattern. New values need no new cut, and every trace of a step must get the same one."""


def subdomains(A: Matrix, fill: int, overlap: int, has_diagonal: bool = False) -> Subdomains:
    """Cuts A into parts. Only its pattern counts, so its values may be traced."""
    known = _made.setdefault(as_sparse(A).pattern, {})
    if (fill, overlap) not in known:
        with outside_loops():
            known[fill, overlap] = _cut(A, fill, overlap, has_diagonal)
    return known[fill, overlap]


def _cut(A: Matrix, fill: int, overlap: int, has_diagonal: bool) -> Subdomains:
    n, workers = A.shape[0], current_engine().workers
    parts = workers if n >= _FEWEST_ROWS * workers else 1
    # Each value encodes its entry's position. No value is zero, since a sum would drop it.
    B = A.with_values(2 * arange(A.nnz, dtype=index_dtype(2 * A.nnz + 2)) + 2)
    links = reach = A.with_values(ones(A.nnz, bool))
    if not has_diagonal:
        links = reach = links + eye_array(n, dtype=bool)
    for _ in range(fill):
        reach = reach @ links
    if fill or not has_diagonal:
        B = B + reach
    ids = part = None
    if parts > 1:
        members = csr((ones(n, bool), (_owner(arange(n), n, parts), arange(n))), shape=(parts, n))
        for _ in range(overlap):
            members = members @ links
        part, ids = members.coords
        B = B[ids][:, ids]
        B = B.with_values(np.where(part[B.coords[0]] == part[B.coords[1]], B.data, 0))
        B = B.without_zeros()
    if is_ordered_by_depth():
        order = _order_by_depth(B, part, parts)
        B, ids = B[order][:, order], order if ids is None else ids[order]
    found, places, is_row = _laid_out(B, part, parts)
    if ids is not None:
        ids = ids if places is None else ids[places]
        is_own = None if part is None else is_row & (_owner(ids, n, parts) == part[places])
        found = found._replace(ids=ids, is_own=is_own, is_row=is_row)
    persist(*(x for x in found[1:] if x is not None))
    return found


def is_ordered_by_depth() -> bool:
    return current_engine().device == "cuda"


def _owner(rows: Any, n: int, parts: int) -> Any:
    return rows.astype(np.int64) * parts // n


def _laid_out(B: Matrix, part: Any, parts: int) -> tuple[Subdomains, Any, Any]:
    """Pads B's parts to equal sizes.

    Also returns each padded row's row in B, and which are real.
    """
    lengths = B.with_values(ones(B.nnz, np.int32)).sum(axis=1)
    stops, columns, entries = np.cumsum(lengths), B.coords[1], B.data // 2 - 1
    if parts == 1:
        return Subdomains(1, stops.astype(np.int32), columns.astype(np.int32), entries), None, None
    counts = np.bincount(part, minlength=parts), np.bincount(part[B.coords[0]], minlength=parts)
    (rows, is_row, first_row), (places, _, first_entry) = map(_padded, fetch(counts))
    of_rows, of_entries = (arange(len(x)) // (len(x) // parts) for x in (rows, places))
    stops = np.maximum(stops[rows] - first_entry[of_rows], 0).astype(np.int32)
    columns = (columns[places] - first_row[of_entries]).astype(np.int32)
    return Subdomains(parts, stops, columns, entries[places]), rows, is_row


def _padded(counts: np.ndarray) -> tuple[Any, Any, Any]:
    """Pads runs of these lengths to the longest, by repeating each run's last item.

    Returns each position's item, whether it is not a repeat, and each run's first item.
    """
    longest, ends = int(counts.max()), Array(as_value(np.cumsum(counts)))
    firsts, place = ends - counts, arange(len(counts) * longest)
    wanted, end = firsts[place // longest] + place % longest, ends[place // longest]
    return np.minimum(wanted, end - 1), wanted < end, firsts


def _order_by_depth(B: Matrix, part: Any, parts: int) -> Any:
    """An order that groups rows which need not wait for each other, as in level scheduling.

    It changes the factors only where it cuts a long chain.
    """
    laid_out, places, is_row = _laid_out(B + B.T, part, parts)
    args = as_value(laid_out.stops), as_value(laid_out.columns)
    depths: Any = Array(build.node(Depths(parts), args, args[0].shape, np.int32))
    depths = np.where(depths.max() < _DEEPEST, depths, depths % _FOLDED)
    if parts > 1:
        depths = np.zeros_like(part).at[places].max(np.where(is_row, depths, 0)) + _DEEPEST * part
    return depths.argsort().persist()
