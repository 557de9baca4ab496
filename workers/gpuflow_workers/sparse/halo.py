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


def parts(work: Arranger, whole: DeviceCSR, own: int) -> tuple[DeviceCSR, DeviceCSR]:
    """The entries in the rank's `own` columns, and those in the halo, which follows them."""
    xp, indptr, places = work.xp, work.fetched(whole.indptr), work.fetched(whole.indices)
    dtype = index_dtype(whole.nnz)
    outer = xp.flatnonzero(places >= own).astype(dtype, copy=False)
    starts = xp.searchsorted(outer, indptr).astype(indptr.dtype, copy=False)

    def part(starts: Any, entries: Any, columns: Any, width: int) -> DeviceCSR:
        arrays = work.sent(starts), work.sent(columns)
        return DeviceCSR(*arrays, whole.data, width, work.sent(entries))

    halo = part(starts, outer, places[outer] - own, whole.columns - own)
    if whole.columns == own:
        return whole, halo
    is_inner = places < own  # a mask, since positions would be widened to 64 bits
    inner = xp.arange(whole.nnz, dtype=dtype)[is_inner]
    return part(indptr - starts, inner, places[is_inner], own), halo
