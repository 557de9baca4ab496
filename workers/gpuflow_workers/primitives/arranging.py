"""Index arithmetic for the formats that move entries about, written for NumPy and CuPy alike."""

from typing import Any

import numpy as np

from ..codegen.ctext.source import Source
from ..devices.base import Device

_MOST_ON_HOST = 1 << 19
"""Entries. For fewer, NumPy is done long before CuPy has compiled its kernels."""


class Arranger:
    """Works on the host for a small matrix, and otherwise on the device."""

    def __init__(self, device: Device, entries: int) -> None:
        self.device = device
        self.xp: Any = np if entries <= _MOST_ON_HOST else device.xp

    def fetched(self, array: Any) -> Any:
        return array if self.xp is self.device.xp else self.device.to_host(array)

    def sent(self, array: Any, dtype: Any) -> Any:
        array = array.astype(dtype, copy=False)
        return self.device.to_device(array) if self.xp is np else array

    def offsets(self, counts: Any) -> Any:
        """Where runs of these lengths start, and where the last ends."""
        xp = self.xp
        return xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(counts, dtype=np.int64)])

    def owners(self, offsets: Any) -> Any:
        """For each item, the run that it lies in."""
        items = self.xp.arange(int(offsets[-1]), dtype=offsets.dtype)
        return self.xp.searchsorted(offsets, items, side="right") - 1

    def spread(self, counts: Any) -> tuple[Any, Any]:
        """For each item of runs of these lengths, its run and its place there."""
        offsets = self.offsets(counts)
        owners = self.owners(offsets)
        return owners, self.xp.arange(len(owners)) - offsets[owners]

    def runs(self, keys: Any) -> tuple[Any, Any]:
        """The key and the length of each run of equal keys, of which there is at least one."""
        xp = self.xp
        starts = xp.pad(xp.flatnonzero(keys[1:] != keys[:-1]) + 1, (1, 0))
        return keys[starts], xp.diff(starts, append=len(keys))

    def rising(self, keys: Any) -> Any:
        return self.xp.argsort(keys, kind="stable")

    def inverse(self, order: Any) -> Any:
        places = self.xp.empty_like(order)
        places[order] = self.xp.arange(len(order), dtype=order.dtype)
        return places


def taken(values: Any, places: Any, device: Device) -> Any:
    """`values[places]`, on the device."""
    result, source = device.empty(len(places), values.dtype), Source()
    target, origin, order = (device.argument(source, a) for a in (result, values, places))
    source.write(f"""
        EACH_BLOCK {{
          EACH_ROW(int64, at, {source.integer(len(places))}) {target}[at] = {origin}[{order}[at]];
        }}
    """)
    device.run(source, len(places))
    return result
