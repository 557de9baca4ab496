"""A rank's rows for products: their halo, their interior, and their inner and outer parts."""

from typing import Any

import numpy as np

from ..codegen.ctext.dialects import CPU_GROUP
from ..contract.csr import index_dtype
from ..primitives.arranging import Arranger
from .formats.base import DeviceCSR


def interior(work: Arranger, indptr: Any, remote: Any) -> range:
    """The longest run of rows that have none of the `remote` entries, in whole groups."""
    rows = len(indptr) - 1
    needy = work.on_host(work.xp.searchsorted(indptr, work.fetched(remote), side="right")) - 1
    edges = np.concatenate([[-1], needy, [rows]])
    widest = int(np.argmax(np.diff(edges)))
    start, stop = -(-(edges[widest] + 1) // CPU_GROUP) * CPU_GROUP, edges[widest + 1]
    return range(start, stop if stop == rows else stop // CPU_GROUP * CPU_GROUP)


def part(work: Arranger, whole: DeviceCSR, own: int, is_inner: bool) -> DeviceCSR:
    """The entries in the rank's `own` columns, or those in the halo, which follows them."""
    if is_inner and whole.columns == own:
        return whole
    xp, indptr, places = work.xp, work.fetched(whole.indptr), work.fetched(whole.indices)
    entries = xp.flatnonzero(places < own if is_inner else places >= own)
    entries = entries.astype(index_dtype(whole.nnz), copy=False)
    starts, columns = xp.searchsorted(entries, indptr), places[entries]
    columns -= 0 if is_inner else own
    width = own if is_inner else whole.columns - own
    arrays = work.sent(starts, indptr.dtype), work.sent(columns)
    return DeviceCSR(*arrays, whole.data, width, work.sent(entries))
