"""A GPU's kernels. Atomic operations touch only indices, so values add up in a fixed order."""

from typing import Any

from ....devices.base import Device
from ...patterns import LocalRows
from ..arguments import addresses_of
from ..factors import Factors
from .columns import State, bound_columns, column_kernels, count_columns, working_bytes
from .values import bound_sums, sum_kernels, value_kernels

__all__ = ["count", "fill", "value_kernels", "working_bytes"]


def count(device: Device, factors: Factors, most: int) -> tuple[Any, int, State]:
    """Does `count_columns`, after compiling the kernels of all the passes in parallel."""
    values, has_halo = factors.left.data, factors.has_halo
    sums = [] if values is None else sum_kernels(values.dtype, has_halo)
    device.load(routine.code for routine in column_kernels(has_halo) + sums)
    return count_columns(device, factors, most)


def fill(device: Device, factors: Factors, result: LocalRows, state: State, verdict: Any) -> None:
    """Writes the result's columns and, if the factors have values, then its values."""
    indptr, indices, data = result
    words = state.words | addresses_of(
        device, c_indptr=indptr, c_indices=indices, c_data=data, verdict=verdict
    )
    routines = bound_columns(device, factors.has_halo, words, state.tiers, fills=True)
    if data is not None:
        routines += bound_sums(result, factors.has_halo, words, state.has_pieces)
    device.start(*routines)
