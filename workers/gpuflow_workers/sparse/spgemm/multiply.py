"""One rank's rows of a product, within the room that it has. All ranks must call `multiply`."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...contract.csr import index_dtype, product_at, product_pattern
from ...contract.splits import MOST_ROWS, Split
from ...devices.base import Device
from ...primitives.communicator import Communicator
from ...primitives.each import cast
from ..patterns import LocalRows, as_scipy, run_of, stacked, too_many_entries
from . import cpu, gpu
from .factors import Factors, alone, halo_lengths, narrowed, needs_of, with_halo


class Product(NamedTuple):
    rows: LocalRows
    has_zeros: bool
    is_finite: bool
    batches: int = 1


def kernels_of(device: Device) -> Any:
    return cpu if device.is_host else gpu


def by_scipy(left: LocalRows, right: LocalRows, width: int, mask: LocalRows | None) -> Product:
    """The product by SciPy, for the reference engine."""
    a, b = as_scipy(left, len(right.indptr) - 1), as_scipy(right, width)
    pattern = as_scipy(mask, width) if mask else product_pattern(a, b)
    data = pattern.data if left.data is None else product_at(a, b, pattern)
    rows = LocalRows(pattern.indptr, pattern.indices.astype(index_dtype(width)), data)
    return Product(rows, not data.all(), bool(np.isfinite(data).all()))


def multiply(
    comm: Communicator,
    left: LocalRows,
    right: LocalRows,
    split: Split,
    width: int,
    mask: LocalRows | None,
    is_checked: bool = True,
) -> Product:
    """The rank's rows of a product, on the `mask` if any. `split` is that of `right`'s rows."""
    runs, parts, held = _batches(comm, left, right, split), [], 0
    for run, factors in _each_batch(comm, left, right, split, width, runs):
        # Batches are joined at the end, which takes their room once more.
        part = _rows(
            comm, factors, mask and run_of(mask, run), held, 1 + (len(runs) > 1), is_checked
        )
        held += sum(array.nbytes for array in part.rows if array is not None)
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    if (entries := sum(len(part.rows.indices) for part in parts)) > MOST_ROWS:
        raise too_many_entries(entries)
    rows, have_zeros, are_finite, _ = zip(*parts, strict=True)
    return Product(stacked(comm, rows), any(have_zeros), all(are_finite), len(runs))


def _batches(comm: Communicator, left: LocalRows, right: LocalRows, split: Split) -> list[slice]:
    """Cuts the rows into runs whose halos each take at most half of the room, if possible."""
    rows, count = len(left.indptr) - 1, 1
    entry_bytes = 16 + right.indices.itemsize + getattr(right.data, "itemsize", 0)

    def nbytes(run: slice) -> int:
        requests = needs_of(comm, run_of(left, run).indices, split).requests
        return entry_bytes * sum(int(n.sum()) for n in halo_lengths(comm, right, requests))

    if comm.size == 1:
        return [slice(0, rows)]
    own = len(right.indices), rows, comm.budget.free()
    entries, all_rows, free = zip(*comm.gang.all_gather(own), strict=True)
    if entry_bytes * (sum(entries) + comm.size * max(entries)) <= min(free) // 2:
        return [slice(0, rows)]
    while True:
        runs = list(Split.even(rows, count).runs())
        most = max(map(nbytes, runs))
        if all(comm.gang.all_gather(most <= comm.budget.free() // 2)) or count >= min(
            max(all_rows), 256
        ):
            comm.budget.allocate("the rows that a product needs of other workers", most, tuple)
            return runs
        count *= 4


def _each_batch(
    comm: Communicator,
    left: LocalRows,
    right: LocalRows,
    split: Split,
    width: int,
    runs: list[slice],
) -> Iterator[tuple[slice, Factors]]:
    for run in runs:
        own = run_of(left, run)
        if comm.size == 1:
            yield run, alone(own, right, width)
        else:
            yield run, with_halo(comm, own, right, width, needs_of(comm, own.indices, split))[0]


def _rows(
    comm: Communicator,
    factors: Factors,
    mask: LocalRows | None,
    held: int,
    copies: int,
    is_checked: bool,
) -> Product:
    device, kernels, values = comm.device, kernels_of(comm.device), factors.left.data
    index = index_dtype(factors.width)
    entry_bytes = index.itemsize + (1 if values is None else values.itemsize)
    factors, result, columns = narrowed(comm, factors, mask)
    halo = sum(array.nbytes for array in factors.halo if array is not None)
    fixed = copies * held + halo + kernels.working_bytes(device, factors)

    def allocate(entries: int, make: Callable[[], Any], more: str = "") -> Any:
        what = f"a product with {more}{entries:,} entries"
        return comm.budget.allocate(what, fixed + copies * entries * entry_bytes, make)

    verdict = comm.xp.zeros(2, np.int64) if is_checked and values is not None else None
    if mask and result:
        data = allocate(len(mask.indices), lambda: device.empty(len(mask.indices), values.dtype))
        sums = []

        def scratch(nbytes: int) -> int:
            sums.append(comm.xp.zeros(nbytes, np.uint8))
            return device.address(sums[-1])

        device.start(
            *kernels.value_kernels(device, factors, result._replace(data=data), scratch, verdict)
        )
        result = mask._replace(data=data)
    else:
        comm.budget.allocate("a product", fixed, tuple)
        most = min(MOST_ROWS, (comm.budget.free() - fixed) // (copies * entry_bytes))
        indptr, entries, state = kernels.count(device, factors, most)
        if entries > most:
            allocate(entries := max(entries, _fewest_entries(comm, factors)), tuple, "at least ")
            raise too_many_entries(entries)
        indices, data = allocate(
            entries,
            lambda: (
                device.empty(entries, np.int32),
                comm.xp.ones(entries, bool)
                if values is None
                else device.empty(entries, values.dtype),
            ),
        )
        result = LocalRows(
            cast(device, indptr, np.int32), indices, None if values is None else data
        )
        kernels.fill(device, factors, result, state, verdict)
        indices = indices if columns is None else columns[indices]
        result = LocalRows(result.indptr, indices.astype(index, copy=False), data)
    has_zeros, has_others = (0, 0) if verdict is None else comm.on_host(verdict)
    return Product(result, bool(has_zeros), not has_others)


def _fewest_entries(comm: Communicator, factors: Factors) -> int:
    """A lower bound on the entries: a row is at least the mean length of the B rows it adds."""
    lengths, left = comm.xp.diff(factors.right.indptr), factors.left
    terms = comm.xp.diff(left.indptr)
    cuts = Split.even(len(terms), len(left.indices) // (1 << 22) + 1).bounds
    total = 0
    for start, stop in pairwise(cuts):
        own = run_of(left, slice(start, stop))
        sums = comm.xp.diff(comm.offsets(lengths[own.indices])[own.indptr])
        total += int((sums // comm.xp.maximum(terms[start:stop], 1)).sum())
    return total
