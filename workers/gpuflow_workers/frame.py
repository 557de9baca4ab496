"""The memory of one run of a plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .devices.base import Device
from .executable import Executable
from .ir import Var

_CELL = 16
"""The bytes of the largest scalar."""


class Frame:
    """Scalars share one allocation, so they all come in, and all go out, in one copy."""

    def __init__(
        self, executable: Executable, device: Device, rank: int, inputs: Sequence[Any]
    ) -> None:
        """`inputs` are flat arrays on the device, but host arrays for scalars."""
        self._device = device
        self._rank = rank
        self._buffer_of = executable.plan.buffer_of
        buffers = executable.plan.buffers
        count = len(buffers) + len(executable.scratch)
        self.objects: list[Any] = [*inputs, *[None] * (count - len(inputs))]

        cells = np.zeros((count, _CELL), np.uint8)
        for index, var in enumerate(buffers):
            if index >= len(inputs) and not var.is_scalar:
                self.objects[index] = device.empty(
                    var.nbytes(rank) // var.dtype.itemsize, var.dtype
                )
            elif index < len(inputs) and var.is_scalar:
                cells[index].view(var.dtype)[0], self.objects[index] = inputs[index], None
        for index, nbytes in enumerate(executable.scratch, len(buffers)):
            if nbytes > _CELL:
                self.objects[index] = device.empty(nbytes, np.uint8)
        self._cells = device.to_device(cells)

        self._first_cell = device.address(self._cells)
        self.addresses = [
            device.address(held)
            if isinstance(held, device.xp.ndarray)
            else self._first_cell + _CELL * index
            for index, held in enumerate(self.objects)
        ]

    def __getitem__(self, var: Var) -> Any:
        """The array, matrix or function that a variable names."""
        return self.objects[self._buffer_of[var.id]]

    def address(self, var: Var) -> int:
        return self.addresses[self._buffer_of[var.id]]

    def swap(self, pairs: Sequence[tuple[int, int]]) -> None:
        for a, b in pairs:
            self.addresses[a], self.addresses[b] = self.addresses[b], self.addresses[a]
            self.objects[a], self.objects[b] = self.objects[b], self.objects[a]

    def read(self, variables: Sequence[Var]) -> list[np.ndarray]:
        """This rank's part of each variable, on the host."""
        if not all(var.shape for var in variables):
            cells = self._device.to_host(self._cells)
        return [
            unflatten(self._device.to_host(self[var]), var, self._rank)
            if var.shape
            else cells[(self.address(var) - self._first_cell) // _CELL].view(var.dtype)[0, ...]
            for var in variables
        ]

    def write(self, var: Var, host: np.ndarray) -> None:
        flat = flatten(host, var)
        self._device.copy(self.address(var), flat.ctypes.data, flat.nbytes)


def flatten(host: np.ndarray, var: Var) -> np.ndarray:
    """A host array in the order of the variable's memory."""
    return host.ravel("C" if var.axis else "F")


def unflatten(flat: np.ndarray, var: Var, rank: int) -> np.ndarray:
    shape, rows = list(var.shape), var.rows(rank)
    shape[var.axis] = rows.stop - rows.start
    return flat.reshape(shape, order="C" if var.axis else "F")
