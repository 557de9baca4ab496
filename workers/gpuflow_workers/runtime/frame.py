"""The memory of one run of a plan."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from struct import unpack_from
from typing import Any, Self

import numpy as np

from ..contract.ir import Var
from ..contract.pieces import Piece, flatten, unflatten
from ..devices.base import Device
from ..devices.replay import Reports
from ..parts.transfers import Transfers
from ..primitives.orders import Orders, own_ids
from .emitted import CELL
from .executable import Executable


class Frame:
    """A run's buffers. Scalars share one allocation, so they come in, and go out, in one copy."""

    has_run = False
    iterations: dict[int, int] | None = None
    """Each loop's iterations in the last run, by its id, if the frame is persistent."""

    def __init__(
        self,
        executable: Executable,
        device: Device,
        transfers: Transfers,
        orders: Orders,
        cells: Any,
        inputs: dict[int, Any],
    ) -> None:
        """`cells` and the arrays among the `inputs` are on the device, and flat."""
        self.executable = executable
        self.typed = executable.sizes.var
        """Gives a variable its true sizes."""
        self._orders = orders
        self._device = device
        self._transfers = transfers
        self._rank = executable.sizes.rank
        self._buffer_of = executable.plan.buffer_of
        self._cells = cells
        self.first_cell = device.address(cells)
        self.cell_words = cells.nbytes // 8
        self.objects: list[Any] = [None] * executable.count
        self.addresses = list(range(self.first_cell, self.first_cell + cells.nbytes, CELL))
        for index, held in (inputs | self._allocated()).items():
            self.objects[index] = held
            if isinstance(held, device.xp.ndarray):
                self.addresses[index] = device.address(held)

    @cached_property
    def reports(self) -> Reports:
        """Copies of the scalars for the host, which most plans without a loop never need."""
        return Reports(self._device, self.first_cell, self.cell_words)

    @classmethod
    def around(
        cls,
        executable: Executable,
        device: Device,
        transfers: Transfers,
        orders: Orders,
        inputs: Sequence[Any],
        loose: Sequence[bool],
    ) -> Self:
        """Makes a frame around inputs.

        Those marked `loose` have their own shape, and are not flat.
        """
        cells = np.zeros(executable.count * CELL, np.uint8)
        executable.emitted.scalars.place(inputs, cells)
        placed = {at: inputs[at] for at in executable.plan.other_inputs}
        for at in filter(loose.__getitem__, placed):
            flat = flatten(inputs[at], executable.plan.inputs[at])
            placed[at] = transfers.to_device(flat) if isinstance(flat, np.ndarray) else flat
        return cls(executable, device, transfers, orders, device.to_device(cells), placed)

    def _allocated(self) -> dict[int, Any]:
        """New arrays for the buffers that are neither inputs nor scalars, by their indices."""
        executable, device, buffers = self.executable, self._device, self.executable.plan.buffers
        arrays = {at: device.empty(n, buffers[at].dtype) for at, n in executable.lengths.items()}
        if tables := executable.constants:  # they come in one copy
            joined, start = device.to_device(np.concatenate(list(tables.values()))), 0
            for buffer, words in tables.items():
                arrays[buffer.index] = joined[start : (start := start + len(words))]
        for at, nbytes in enumerate(executable.scratch, len(buffers)):
            if nbytes > CELL and at not in arrays:
                arrays[at] = device.empty(nbytes, np.uint8)
        return arrays

    def __getitem__(self, var: Var) -> Any:
        """The array or function that a variable names."""
        return self.objects[self._buffer_of[var.id]]

    def view(self, var: Var) -> Any:
        """This rank's part of an array, in its shape, on the device."""
        return unflatten(self[var], self.typed(var), self._rank)

    def copy_of(self, var: Var) -> Any:
        """As `view`, but in new memory."""
        return unflatten(self._device.copied(self[var]), self.typed(var), self._rank)

    def piece(self, var: Var, values: np.ndarray) -> Piece:
        if not (var.split and var.split.order):
            return Piece(values, None)
        split = self.executable.sizes.split(var.split)
        return Piece(values, own_ids(split, self._rank, self._orders))

    def address(self, var: Var) -> int:
        return self.addresses[self._buffer_of[var.id]]

    def swap(self, pairs: Sequence[tuple[int, int]]) -> None:
        for a, b in pairs:
            self.addresses[a], self.addresses[b] = self.addresses[b], self.addresses[a]
            self.objects[a], self.objects[b] = self.objects[b], self.objects[a]

    def scalar(self, cells: np.ndarray, var: Var) -> Any:
        """A variable's value in the host's copy of all the scalars."""
        return np.frombuffer(cells, var.dtype, 1, self.address(var) - self.first_cell)[0]

    def number(self, cells: np.ndarray, var: Var) -> Any:
        """Like `scalar`, but quicker, for a real value that is wanted as a Python number."""
        place = self.addresses[self._buffer_of[var.id]] - self.first_cell
        return unpack_from(var.dtype.char, cells.data, place)[0]

    def read(self, variables: Sequence[Var]) -> list[np.ndarray]:
        """This rank's part of each variable, on the host."""
        if not all(var.shape for var in variables):
            cells = self._device.to_host(self._cells)
        return [
            unflatten(self._transfers.to_host(self[var]), self.typed(var), self._rank)
            if var.shape
            else np.asarray(self.scalar(cells, var))
            for var in variables
        ]

    def send_off(self, wanted: Sequence[Var]) -> None:
        """Called after the plan's last step. Once the device is idle, `kept` and `fetched` work."""

    def kept(self, var: Var) -> Any:
        """An output array, which nothing will write again."""
        return self[var]

    def fetched(self, wanted: Sequence[Var]) -> list[np.ndarray]:
        return self.read(wanted)

    def write(self, var: Var, host: np.ndarray) -> None:
        flat = flatten(host, var)
        self._device.copy(self.address(var), flat.ctypes.data, flat.nbytes)

    def clear(self, var: Var) -> None:
        if var.shape:
            self[var].fill(0)
        else:
            self.write(var, np.zeros((), var.dtype))


def bytes_needed(executable: Executable, rank: int, loose: Sequence[bool]) -> int:
    """The bytes that a frame holds, besides resident inputs."""
    given = compress(executable.plan.inputs, loose)
    return executable.nbytes + sum(var.nbytes(rank) for var in given if var.shape)
