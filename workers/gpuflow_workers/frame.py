"""The memory of one run of a plan."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from .devices.base import Device
from .executable import Executable
from .ir import Var
from .routes import Route
from .splits import Split
from .transfers import Transfers

_CELL = 16
"""The bytes of the largest scalar."""


class Piece(NamedTuple):
    """A rank's part of an array, with the ids of its rows if their split has an order."""

    values: np.ndarray
    ids: np.ndarray | None


class Frame:
    """Scalars share one allocation, so they all come in, and all go out, in one copy."""

    def __init__(
        self,
        executable: Executable,
        device: Device,
        transfers: Transfers,
        rank: int,
        inputs: Sequence[Any],
        loose: Sequence[bool],
        route: Callable[[Split], Route],
    ) -> None:
        """`loose` marks the inputs that are arrays in their own shape. The others are resident."""
        self.executable = executable
        self.route = route
        self._device = device
        self._transfers = transfers
        self._rank = rank
        self._buffer_of = executable.plan.buffer_of
        buffers = executable.plan.buffers
        count = len(buffers) + len(executable.scratch)
        self.objects: list[Any] = [*inputs, *[None] * (count - len(inputs))]

        cells = bytearray(count * _CELL)
        for index, dtype in executable.scalar_inputs:
            value, self.objects[index] = np.asarray(inputs[index], dtype).tobytes(), None
            cells[index * _CELL : index * _CELL + len(value)] = value
        for index, array in enumerate(self.objects[: len(inputs)]):
            if array is not None and loose[index]:
                flat = flatten(array, buffers[index])
                self.objects[index] = (
                    transfers.to_device(flat) if isinstance(flat, np.ndarray) else flat
                )
        for index, size in executable.sizes.items():
            self.objects[index] = device.empty(size, buffers[index].dtype)
        for buffer, words in executable.constants.items():
            self.objects[buffer.index] = device.to_device(words.copy())
        for (split, pick), table in executable.tables.items():
            way = route(split)
            entries = getattr(way.side(pick.ordered), pick.table) if pick else way.ids
            self.objects[table.index] = device.to_device(entries)
        for index, nbytes in enumerate(executable.scratch, len(buffers)):
            if nbytes > _CELL and self.objects[index] is None:
                self.objects[index] = device.empty(nbytes, np.uint8)
        self._cells = device.to_device(np.frombuffer(cells, np.uint8))

        self.first_cell = device.address(self._cells)
        self.cell_words = len(cells) // 8
        self.addresses = list(range(self.first_cell, self.first_cell + len(cells), _CELL))
        for index, held in enumerate(self.objects):
            if held is not None and isinstance(held, device.xp.ndarray):
                self.addresses[index] = device.address(held)

    def __getitem__(self, var: Var) -> Any:
        """The array, matrix or function that a variable names."""
        return self.objects[self._buffer_of[var.id]]

    def view(self, var: Var) -> Any:
        """This rank's part of an array, in its shape, on the device."""
        return unflatten(self[var], var, self._rank)

    def piece(self, var: Var, values: np.ndarray) -> Piece:
        return Piece(values, self.route(var.split).ids if var.split and var.split.order else None)

    def address(self, var: Var) -> int:
        return self.addresses[self._buffer_of[var.id]]

    def swap(self, pairs: Sequence[tuple[int, int]]) -> None:
        for a, b in pairs:
            self.addresses[a], self.addresses[b] = self.addresses[b], self.addresses[a]
            self.objects[a], self.objects[b] = self.objects[b], self.objects[a]

    def scalar(self, cells: np.ndarray, var: Var) -> Any:
        """From the host's copy of all the scalars."""
        return np.frombuffer(cells, var.dtype, 1, self.address(var) - self.first_cell)[0]

    def read(self, variables: Sequence[Var]) -> list[np.ndarray]:
        """This rank's part of each variable, on the host."""
        if not all(var.shape for var in variables):
            cells = self._device.to_host(self._cells)
        return [
            unflatten(self._transfers.to_host(self[var]), var, self._rank)
            if var.shape
            else np.asarray(self.scalar(cells, var))
            for var in variables
        ]

    def write(self, var: Var, host: np.ndarray) -> None:
        flat = flatten(host, var)
        self._device.copy(self.address(var), flat.ctypes.data, flat.nbytes)

    def clear(self, var: Var) -> None:
        if var.shape:
            self[var].fill(0)
        else:
            self.write(var, np.zeros((), var.dtype))


def bytes_needed(executable: Executable, rank: int, loose: Sequence[bool]) -> int:
    """What a frame holds, besides resident inputs."""
    given = compress(executable.plan.inputs, loose)
    return executable.nbytes + sum(var.nbytes(rank) for var in given if var.shape)


def flatten(array: Any, var: Var) -> Any:
    """An array in the order of the variable's memory."""
    return array.ravel("C" if var.axis else "F")


def unflatten(flat: Any, var: Var, rank: int) -> Any:
    if not var.shape:
        return flat.reshape(())
    shape, rows = list(var.shape), var.rows(rank)
    shape[var.axis] = rows.stop - rows.start
    return flat.reshape(shape, order="C" if var.axis else "F")
