"""Scans and sorts of indices on one rank, written for NumPy and CuPy alike."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..contract.csr import index_dtype
from ..devices.base import Device
from .each import for_each

MOST_ON_HOST = 1 << 19
"""For up to this many entries, NumPy is done long before CuPy has compiled its kernels."""

_SPARSE = 16
"""Sorting an item takes about as long as a pass over this many flags."""
_OWNER = """
    int64 run = 0;
    for (int64 n = runs; n > 1; n -= n >> 1) run += offsets[run + (n >> 1)] <= at ? n >> 1 : 0;
    owners[at] = first + run;
"""


class Arranger:
    """Works on the host for few entries, and otherwise on the device, if there is one."""

    def __init__(self, device: Any, entries: float) -> None:
        self.device: Device = device
        self.xp: Any = device.xp if device and entries > MOST_ON_HOST else np

    def fetched(self, array: Any) -> Any:
        """The array in the memory where the work is done."""
        if isinstance(array, self.xp.ndarray):
            return array
        return self.device.to_host(array) if self.xp is np else self.device.to_device(array)

    def sent(self, array: Any, dtype: Any = None) -> Any:
        """The array on the device."""
        array = array.astype(dtype or array.dtype, copy=False)
        return self.device.to_device(array) if isinstance(array, np.ndarray) else array

    def on_host(self, array: Any) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else self.device.to_host(array)

    def offsets(self, counts: Any) -> Any:
        """Where runs of these lengths start, and where the last ends."""
        xp = self.xp
        return xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(counts, dtype=np.int64)])

    def owners(
        self, offsets: Any, count: int | None = None, dtype: Any = np.int64, first: int = 0
    ) -> Any:
        """For each of the `count` items, the run that it lies in, counted from the `first`."""
        if self.xp is np:
            return np.repeat(
                np.arange(first, first + len(offsets) - 1, dtype=dtype), np.diff(offsets)
            )
        owners = self.device.empty(int(offsets[-1]) if count is None else count, dtype)
        offsets, runs = self.xp.ascontiguousarray(offsets), len(offsets) - 1
        for_each(
            self.device, len(owners), _OWNER, owners=owners, offsets=offsets, runs=runs, first=first
        )
        return owners

    def spread(self, counts: Any) -> tuple[Any, Any]:
        """For each item of runs of these lengths, its run and its position in that run."""
        offsets = self.offsets(counts)
        owners = self.owners(offsets)
        return owners, self.xp.arange(len(owners)) - offsets[owners]

    def runs(self, keys: Any) -> tuple[Any, Any]:
        """The key and the length of each run of equal keys. There must be at least one key."""
        xp = self.xp
        starts = xp.pad(xp.flatnonzero(keys[1:] != keys[:-1]) + 1, (1, 0))
        return keys[starts], xp.diff(starts, append=len(keys))

    def counts(self, ids: Any, stop: int) -> Any:
        """How often each id below `stop` occurs."""
        if self.xp is np:
            return np.bincount(ids, minlength=stop)
        return counted(ids, stop, self.device)

    def rising(self, keys: Any) -> Any:
        return self.xp.argsort(keys, kind="stable")

    def grouped(self, keys: Any, stop: int) -> tuple[Any, Any]:
        """The stable order of keys below `stop`, and where each key's run starts in it."""
        xp, count = self.xp, len(keys)
        if xp is np:  # a transpose is SciPy's counting sort
            row = csr_array(
                (np.arange(count, dtype=index_dtype(count)), keys, [0, count]), (1, stop)
            )
            columns = row.tocsc()
            return columns.data, columns.indptr
        order = xp.argsort(keys := keys.astype(index_dtype(stop), copy=False))
        starts = xp.searchsorted(keys[order], xp.arange(stop + 1, dtype=keys.dtype))
        return order.astype(index_dtype(count)), starts.astype(index_dtype(count))

    def distinct(self, values: Any, stop: int) -> tuple[Any, Any]:
        """`np.unique` with its inverse, for values below `stop`. Dense ones need no sort."""
        xp = self.xp
        if not len(values):
            return values, values
        if stop > _SPARSE * len(values):
            return xp.unique(values, return_inverse=True)
        occurs = xp.zeros(stop, bool)
        occurs[values] = True
        numbers = xp.cumsum(occurs, dtype=values.dtype) - 1
        return xp.flatnonzero(occurs).astype(values.dtype), numbers[values]

    def entries_of(self, indptr: Any, rows: Any) -> tuple[Any, Any]:
        """The entries of some rows of CSR, one row after another, and the rows' lengths."""
        lengths = indptr[1:][rows] - indptr[:-1][rows]
        offsets = self.offsets(lengths)
        moves = (indptr[:-1][rows] - offsets[:-1]).astype(indptr.dtype)
        moves = np.repeat(moves, lengths) if self.xp is np else moves[self.owners(offsets)]
        return moves + self.xp.arange(len(moves), dtype=indptr.dtype), lengths

    def inverse(self, order: Any) -> Any:
        places = self.xp.empty_like(order)
        places[order] = self.xp.arange(len(order), dtype=order.dtype)
        return places


def counted(ids: Any, stop: int, device: Device) -> Any:
    """`np.bincount`, on the device. CuPy's takes a copy of all the bins for each block of threads.

    For millions of bins that is gigabytes, and it may write out of bounds (CCCL's issue 9559).
    """
    counts, ids = device.xp.zeros(stop, np.int64), device.xp.ascontiguousarray(ids)
    for_each(device, len(ids), "ATOMIC_ADD(counts + ids[at], 1);", counts=counts, ids=ids)
    return counts


def taken(values: Any, places: Any, device: Device) -> Any:
    """`values[places]`, on the device."""
    result = device.empty(len(places), values.dtype)
    for_each(device, len(places), "to[at] = of[places[at]];", to=result, of=values, places=places)
    return result


_SUM_RUN = """
    const int64 stop = at + 1 < count ? starts[at + 1] : length;
    T sum = values[starts[at]];
    for (int64 item = starts[at] + 1; item < stop; item++) sum = ADD(sum, values[item]);
    sums[at] = sum;
"""


def run_sums(values: Any, starts: Any, device: Device) -> Any:
    """`np.add.reduceat`, on the device. CuPy's subtracts running totals, which loses digits."""
    sums = device.empty(len(starts), values.dtype)
    for_each(
        device, len(sums), _SUM_RUN, sums=sums, values=values, starts=starts, length=len(values)
    )
    return sums
