"""A GPU's kernels. Atomic operations touch only indices, so values add up in a fixed order."""

from typing import Any

from ....devices.base import Device
from ...patterns import LocalRows
from ..factors import Factors
from .columns import State, column_kernels, count_columns, fill_columns, working_bytes
from .values import sum_kernels, value_kernels

__all__ = ["count", "fill", "value_kernels", "working_bytes"]


def count(device: Device, factors: Factors, most: int) -> tuple[Any, int, State]:
    """As `count_columns`. The kernels of all the passes are compiled side by side."""
    values, has_halo = factors.left.data, factors.has_halo
    sums = [] if values is None else sum_kernels(values.dtype, has_halo)
    device.load(routine.code for routine in column_kernels(has_halo) + sums)
    return count_columns(device, factors, most)


def fill(device: Device, factors: Factors, result: LocalRows, state: State, verdict: Any) -> None:
    """The result's columns and, if the factors have values, then its values."""
    fill_columns(device, factors, result, state)
    if result.data is not None:
        device.start(*value_kernels(device, factors, result, int, verdict))
