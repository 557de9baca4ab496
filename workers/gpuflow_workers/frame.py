"""The memory of one run of a plan."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from .devices.base import Device
from .executable import Executable
from .ir import Var
from .routes import Route
from .splits import Split

_CELL = 16
"""The bytes of the largest scalar."""


class Frame:
    """Scalars share one allocation, so they all come in, and all go out, in one copy."""

    def __init__(
        self,
        executable: Executable,
        device: Device,
        rank: int,
        inputs: Sequence[Any],
        hosts: Sequence[bool],
        route: Callable[[Split], Route],
    ) -> None:
        """`hosts` marks the inputs that are host arrays. Other arrays are flat, on the device."""
        self.executable = executable
        self.route = route
        self._device = device
        self._rank = rank
        self._buffer_of = executable.plan.buffer_of
        buffers = executable.plan.buffers
        count = len(buffers) + len(executable.scratch)
        self.objects: list[Any] = [*inputs, *[None] * (count - len(inputs))]

        cells = np.zeros((count, _CELL), np.uint8)
        for index, var in enumerate(buffers):
            if index >= len(inputs):
                size = var.nbytes(rank) // var.dtype.itemsize
                self.objects[index] = None if var.is_scalar else device.empty(size, var.dtype)
            elif var.is_scalar:
                cells[index].view(var.dtype)[0], self.objects[index] = inputs[index], None
            elif hosts[index]:
                self.objects[index] = device.to_device(flatten(inputs[index], var))
        for (split, pick), table in executable.tables.items():
            way = route(split)
            entries = getattr(way.side(pick.ordered), pick.table) if pick else way.ids
            self.objects[table.index] = device.to_device(entries)
        for index, nbytes in enumerate(executable.scratch, len(buffers)):
            if nbytes > _CELL and self.objects[index] is None:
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


def bytes_needed(executable: Executable, rank: int, hosts: Sequence[bool]) -> int:
    """What a frame allocates."""
    buffers = executable.plan.buffers
    own = [*compress(buffers, hosts), *buffers[len(hosts) :]]
    return sum(var.nbytes(rank) for var in own) + sum(executable.scratch)


def flatten(host: np.ndarray, var: Var) -> np.ndarray:
    """A host array in the order of the variable's memory."""
    return host.ravel("C" if var.axis else "F")


def unflatten(flat: np.ndarray, var: Var, rank: int) -> np.ndarray:
    shape, rows = list(var.shape), var.rows(rank)
    shape[var.axis] = rows.stop - rows.start
    return flat.reshape(shape, order="C" if var.axis else "F")
