"""A GPU's kernels. Atomic operations touch only indices, so values add up in a fixed order."""

from typing import Any

from ....devices.base import Device
from ...patterns import LocalRows
from ..factors import Factors
from .columns import State, count, fill_columns, working_bytes
from .values import value_kernels

__all__ = ["count", "fill", "value_kernels", "working_bytes"]


def fill(device: Device, factors: Factors, result: LocalRows, state: State, verdict: Any) -> None:
    """The result's columns and, if the factors have values, then its values."""
    fill_columns(device, factors, result, state)
    if verdict is not None:
        device.start(*value_kernels(device, factors, result, int, verdict))
