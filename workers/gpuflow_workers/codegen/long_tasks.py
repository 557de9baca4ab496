"""Kernels in which each thread has a long task to itself, and needs no other thread."""

from typing import Any

from ..contract.ir import Var
from ..contract.sizes import late, rows_in
from ..devices.base import Device
from .ctext.dialects import UNEVEN_THREADS


def local_shape(var: Var) -> list[Any]:
    """The extents of a rank's part, which may be late."""
    return [
        rows_in(var.split) if var.split and axis == var.axis else late(int, extent)
        for axis, extent in enumerate(var.shape)
    ]


def blocks_for(device: Device, tasks: Any, values: Any) -> Any:
    """The blocks of a `Grid.UNEVEN`, which are small, so that few tasks use many processors."""

    def count(tasks: int, values: int) -> int:
        return max(1, min(-(-tasks // UNEVEN_THREADS), device.blocks_for(values)))

    return late(count, tasks, values)
