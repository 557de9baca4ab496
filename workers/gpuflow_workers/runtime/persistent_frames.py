"""A small plan's frame stays between its runs, which then allocate little and replay everything.

Inputs are copied in and results out, so no address that a kernel sees ever changes, and the frame
shares no memory with an array that outlives a run.

Such a plan's loops remember their last count of iterations, and shorten the replayed run in which
they expect to end.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..contract.ir import Var
from ..contract.pieces import flatten, unflatten
from ..devices.base import Device
from ..parts.transfers import Transfers
from ..primitives.orders import Orders
from .emitted import CELL
from .executable import Executable
from .frame import Frame

_MOST_COPIES, _MOST_COPIED_BYTES = 16, 1 << 20
"""Limits on the arrays copied in and out, beyond which copying costs more than it saves."""
_MOST_BYTES = 16 << 20
_MOST_IDLE, _MOST_IDLE_BYTES = 64, 64 << 20
_ALIGNMENT = 256


def can_persist(executable: Executable) -> bool:
    """Whether a plan's frame is worth keeping. It must be small, and have run before."""
    return (
        executable.has_run
        and len(executable.passing) <= _MOST_COPIES
        and sum(executable.passing) <= _MOST_COPIED_BYTES
        and executable.nbytes <= _MOST_BYTES
    )


def persistent_bytes(executable: Executable) -> int:
    """The bytes of a persistent frame, with the results of one run."""
    return executable.nbytes + sum(executable.passing)


class PersistentFrame(Frame):
    """A kept frame, for a gang of one. Inputs follow the scalars, so one copy brings all in."""

    def __init__(
        self, executable: Executable, device: Device, transfers: Transfers, orders: Orders
    ) -> None:
        plan = executable.plan
        read = (at for at in plan.other_inputs if at not in plan.unread)
        arrays = {at: plan.inputs[at] for at in read if plan.inputs[at].is_array}
        _, *starts, end = _starts([executable.count * CELL, *map(_nbytes, arrays.values())])
        self._block = device.empty(end, np.uint8)
        self._inward = device.pinned(end, np.uint8)
        self._inward_address = self._inward.ctypes.data
        self._inward[:] = 0
        self._inlets = {
            at: (start, _part(self._inward, start, var))
            for (at, var), start in zip(arrays.items(), starts, strict=True)
        }
        inputs = {at: _part(self._block, self._inlets[at][0], var) for at, var in arrays.items()}
        cells = self._block[: executable.count * CELL]
        super().__init__(executable, device, transfers, orders, cells, inputs)
        self._unloaded = self.objects, self.addresses

        results = {var.id: var for var in plan.outputs if var.shape}
        *starts, end = _starts(list(map(_nbytes, results.values())))
        outward = device.pinned(max(end, 1), np.uint8)
        self._outlets = {
            var.id: (outward.ctypes.data + start, unflatten(_part(outward, start, var), var, 0))
            for var, start in zip(results.values(), starts, strict=True)
        }
        self._results = list(results.values())
        self._kept: dict[int, Any] = {}
        self._last_report = 0
        self.nbytes = persistent_bytes(executable)
        self.iterations = {}

    def load(self, inputs: Sequence[Any], loose: Sequence[bool]) -> None:
        """Copies a run's inputs in.

        Small scratch buffers lie among the scalars, and so are zeroed.
        """
        device, executable = self._device, self.executable
        self._kept = {
            var.id: device.empty(self._outlets[var.id][1].size, var.dtype) for var in self._results
        }
        self.objects, self.addresses = map(list, self._unloaded)
        executable.emitted.scalars.place(inputs, self._inward)
        filled, on_device = self.cell_words * 8, []
        for at in executable.plan.other_inputs:
            if at not in self._inlets:
                self.objects[at] = inputs[at]
                continue
            start, inlet = self._inlets[at]
            flat = flatten(inputs[at], executable.plan.inputs[at]) if loose[at] else inputs[at]
            if isinstance(flat, np.ndarray):
                inlet[:], filled = flat, start + inlet.nbytes
            else:
                on_device.append((self.addresses[at], flat))
        device.copy(self.first_cell, self._inward_address, filled)
        for target, flat in on_device:
            device.copy(target, device.address(flat), flat.nbytes)

    def unload(self) -> None:
        """Lets go of all that belongs to the run."""
        self.objects, self.addresses = self._unloaded
        self._kept, self.has_run = {}, True

    def send_off(self, wanted: Sequence[Var]) -> None:
        device = self._device
        for var in self._results:
            kept = self._kept[var.id]
            device.copy(device.address(kept), self.address(var), kept.nbytes)
        for var in wanted:
            if var.shape:
                target, outlet = self._outlets[var.id]
                device.copy(target, self.address(var), outlet.nbytes)
        self._last_report = self.reports.ask()

    def kept(self, var: Var) -> Any:
        return self._kept[var.id]

    def fetched(self, wanted: Sequence[Var]) -> list[np.ndarray]:
        cells = self.reports.get(self._last_report, lambda event: None)
        return [
            self._outlets[var.id][1].copy("K") if var.shape else np.array(self.scalar(cells, var))
            for var in wanted
        ]


class IdleFrames:
    """Frames between their runs. When there are too many, those that ran longest ago go."""

    def __init__(self) -> None:
        self._frames: dict[Executable, PersistentFrame] = {}

    def take(self, executable: Executable) -> PersistentFrame | None:
        return self._frames.pop(executable, None)

    def put(self, frame: PersistentFrame) -> None:
        frame.unload()
        frames = self._frames
        frames[frame.executable] = frame
        while len(frames) > _MOST_IDLE or self.nbytes() > _MOST_IDLE_BYTES:
            del frames[next(iter(frames))]

    def nbytes(self) -> int:
        return sum([frame.nbytes for frame in list(self._frames.values())])

    def keep_only(self, executables: Iterable[Executable]) -> None:
        for stale in self._frames.keys() - executables:
            self._frames.pop(stale, None)

    def clear(self) -> None:
        """Drops all the frames. Any thread may call it."""
        self._frames = {}


def _nbytes(var: Var) -> int:
    return var.nbytes(0)


def _starts(sizes: list[int]) -> list[int]:
    """The offsets of aligned parts of these sizes, and then their end."""
    return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]


def _part(block: Any, start: int, var: Var) -> Any:
    return block[start : start + _nbytes(var)].view(var.dtype)
