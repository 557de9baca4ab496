"""How a GPU picks rows and entries of CSR arrays. On the host, SciPy does."""

from typing import Any

import numpy as np

from ..contract.csr import index_dtype
from ..devices.base import Device
from ..primitives.each import for_each

Arrays = tuple[Any, Any, Any]
"""`indptr`, `indices` and `data`, which may be None."""

_SURVEY = """
    if (ids[at] < -length || ids[at] >= length) found[0] = ids[at];
    if (ids[at] < 0) found[1] = 1;
    if (at && ids[at] <= ids[at - 1]) found[2] = 1;
    if (!at) found[3] = ids[0], found[4] = ids[count - 1];
"""
_LENGTHS = "lengths[at] = at ? starts[ids[at - 1] + 1] - starts[ids[at - 1]] : 0;"
_COPY_ROWS = """
    if (at <= rows) indptr[at] = offsets[at];
    if (at >= entries) continue;
    int row = 0;
    for (int n = rows; n > 1; n -= n >> 1) row += offsets[row + (n >> 1)] <= at ? n >> 1 : 0;
    const int64 from = starts[ids[row]] + (at - offsets[row]);
    indices[at] = columns[from];
    if (has_data) data[at] = values[from];
"""
_COPY_KEPT = """
    if (at <= rows) indptr[at] = starts[at] ? counts[starts[at] - 1] : 0;
    if (at >= entries) continue;
    const int64 to = at ? counts[at - 1] : 0;
    if (counts[at] == to) continue;
    indices[to] = renumbers ? numbers[columns[at]] - 1 : columns[at];
    data[to] = values[at];
"""
_COUNT_FILLED = """
    int filled = 0;
    for (int k = 1; at && k <= slots; k++) filled += IS_TRUE(values[at * slots - k]);
    counts[at] = filled;
"""
_COPY_FILLED = """
    for (int64 from = at * slots, to = indptr[at]; from < (at + 1) * slots; from++)
      if (IS_TRUE(values[from])) indices[to] = columns[from], data[to++] = values[from];
"""
_COPY_BY_ROW = """
    if (at < entries) indices[at] = columns[order[at]], data[at] = values[order[at]];
    if (at > height) continue;
    int64 below = 0;
    for (int64 n = entries; n > 1; n -= n >> 1)
      below += rows[order[below + (n >> 1)]] < at ? n >> 1 : 0;
    indptr[at] = below + (entries && rows[order[below]] < at);
"""


def survey(device: Device, ids: Any, length: int) -> list[int]:
    """An id that is outside, or 0; whether any is negative; whether any falls; and the two ends."""
    found = device.xp.zeros(5, np.int64)
    for_each(device, len(ids), _SURVEY, ids=ids, length=length, found=found)
    return device.to_host(found).tolist()


def row_offsets(device: Device, indptr: Any, ids: Any) -> Any:
    """The `indptr` of these rows, in 64 bits."""
    lengths = device.empty(len(ids) + 1, np.int64)
    for_each(device, len(lengths), _LENGTHS, lengths=lengths, starts=indptr, ids=ids)
    return device.accumulated(lengths)


def copy_rows(device: Device, old: Arrays, ids: Any, offsets: Any, entries: int) -> Arrays:
    """Copies the rows with these ids. A thread takes an entry, since rows differ in length."""
    starts, columns, values = old
    indptr, indices = device.empty(len(offsets), np.int32), device.empty(entries, columns.dtype)
    data = None if values is None else device.empty(entries, values.dtype)
    arrays = {"indptr": indptr, "indices": indices, "starts": starts, "columns": columns}
    arrays |= (
        {"data": indices, "values": columns} if data is None else {"data": data, "values": values}
    )
    sizes = {"rows": len(ids), "entries": entries, "has_data": int(data is not None)}
    for_each(
        device, max(entries, len(offsets)), _COPY_ROWS, ids=ids, offsets=offsets, **arrays, **sizes
    )
    return indptr, indices, data


def copy_kept(device: Device, old: Arrays, keep: Any, numbers: Any = None) -> Arrays:
    """Copies the entries to `keep`, of at least one. `numbers` renumbers columns, from 1."""
    starts, columns, values = old
    counts = device.xp.cumsum(keep, dtype=starts.dtype)
    kept = int(device.to_host(counts[-1:])[0])
    indptr, indices = device.empty(len(starts), starts.dtype), device.empty(kept, columns.dtype)
    data = device.empty(kept, values.dtype)
    arrays = {"indptr": indptr, "indices": indices, "starts": starts, "columns": columns}
    arrays |= {"data": data, "values": values, "numbers": columns if numbers is None else numbers}
    sizes = {"rows": len(starts) - 1, "entries": len(counts), "renumbers": int(numbers is not None)}
    for_each(device, max(len(counts), len(starts)), _COPY_KEPT, counts=counts, **arrays, **sizes)
    return indptr, indices, data


def copy_filled(device: Device, columns: Any, values: Any, slots: int) -> Arrays:
    """Copies the entries that are not zero, from rows of `slots` entries each."""
    counts = device.empty(len(values) // slots + 1, index_dtype(len(values)))
    for_each(device, len(counts), _COUNT_FILLED, counts=counts, values=values, slots=slots)
    indptr = device.accumulated(counts)
    kept = int(device.to_host(indptr[-1:])[0])
    indices, data = device.empty(kept, columns.dtype), device.empty(kept, values.dtype)
    arrays = {"indptr": indptr, "indices": indices, "data": data, "columns": columns}
    for_each(device, len(counts) - 1, _COPY_FILLED, **arrays, values=values, slots=slots)
    return indptr, indices, data


def copy_by_row(device: Device, rows: Any, height: int, columns: Any, values: Any) -> Arrays:
    """Sorts triples into CSR. Those of one row keep their order."""
    entries = len(rows)
    order = device.xp.argsort(rows.astype(index_dtype(height), copy=False), kind="stable")
    indptr = device.empty(height + 1, index_dtype(entries))
    indices, data = device.empty(entries, columns.dtype), device.empty(entries, values.dtype)
    new = {"indptr": indptr, "indices": indices, "data": data, "height": height}
    old = {"rows": rows, "columns": columns, "values": values, "entries": entries}
    for_each(device, max(entries, height + 1), _COPY_BY_ROW, order=order, **new, **old)
    return indptr, indices, data


def copy_columns(device: Device, old: Arrays, width: int, ids: Any) -> Arrays:
    """Copies the columns with these rising ids. The matrix must have at least one entry."""
    numbers, keep = device.xp.zeros(width, old[1].dtype), device.empty(len(old[1]), bool)
    for_each(device, len(ids), "numbers[ids[at]] = at + 1;", numbers=numbers, ids=ids)
    flag = "keep[at] = numbers[columns[at]] != 0;"
    for_each(device, len(keep), flag, keep=keep, numbers=numbers, columns=old[1])
    return copy_kept(device, old, keep, numbers)
