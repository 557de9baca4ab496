"""`y = alpha * A @ x + beta * y` over one format, outside any plan."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.source import Buffer, LibraryCall, Routine, Source, c_type
from ...contract.errors import Error, InputError
from ...contract.ir import Shape
from ...devices.base import Device
from .base import DenseOperand, Format
from .vectors import Scales, StridedVector

# What a launch is given, in order. The addresses of the format's scratch follow.
_GIVEN = _X, _Y, _STRIDE, _SCALED, _ADDED, *_WORDS = [Buffer(index) for index in range(9)]


@contextmanager
def preparing(device: Device) -> Iterator[None]:
    """Borrows the device for work that allocates and waits, which would spoil a capture."""
    if not device.is_host and device.current_stream().is_capturing():
        raise Error(
            "this call cannot be captured in a graph; capture only products of CuPy vectors, "
            "after one like them on the same stream"
        )
    with device.borrowed():
        yield


class Multiplier:
    """A format, with a workspace for each stream, thread and dtype that has used it."""

    def __init__(self, format_: Format, shape: Shape, device: Device) -> None:
        self.format = format_
        self.shape = shape
        self._device = device
        self._gpu = None if device.is_host else format_.arrays[0].device.id
        self._workspaces: dict[tuple[Any, int, np.dtype], _Workspace] = {}
        weakref.finalize(self, _wait_for, self._workspaces, device).atexit = False

    @property
    def arrays(self) -> list[Any]:
        workspaces = self._workspaces.copy().values()
        return [*self.format.arrays, *(array for each in workspaces for array in each.arrays)]

    def refill(self, data: Any) -> bool:
        """Takes new values, and returns whether they fit in place; see `Format.refill`."""
        _wait_for(self._workspaces, self._device)
        in_place = self.format.refill(data)
        if not in_place:
            self._workspaces.clear()
        return in_place

    def require_own_gpu(self, *vectors: Any) -> None:
        if self._gpu is None:
            return
        cupy = self._device.xp
        used = {vector.device.id for vector in vectors if isinstance(vector, cupy.ndarray)}
        if used | {cupy.cuda.runtime.getDevice()} != {self._gpu}:
            raise InputError(
                f"the matrix is on GPU {self._gpu}, which must be current and hold x and y"
            )

    def launch(self, x: StridedVector, y: StridedVector, scales: Scales) -> None:
        stream = self._device.current_stream()
        # Threads that share a stream would interleave their launches, so they share no workspace.
        key = stream, threading.get_ident(), y.dtype
        if (workspace := self._workspaces.get(key)) is None:
            with preparing(self._device):
                workspace = _Workspace(self.format, self.shape, y.dtype, self._device)
            self._workspaces[key] = workspace
        workspace.launch(x, y, scales, stream)


def _wait_for(workspaces: dict[tuple[Any, int, np.dtype], "_Workspace"], device: Device) -> None:
    device.outlast(stream for stream, _, _ in list(workspaces))


class _Workspace:
    def __init__(self, format_: Format, shape: Shape, dtype: np.dtype, device: Device) -> None:
        self.arrays: list[Any] = []
        self._device = device
        self._scratch: list[int] = []
        self._copies: dict[np.dtype, Routine] = {}
        self._copy_of_x = 0
        stages, operand = format_.stages(DenseOperand(_X, dtype, shape[1], 1), self._add_scratch)
        self._routines = [*stages, _product_kernel(format_, operand, shape[0], device)]
        device.load(routine.code for routine in self._routines if isinstance(routine, Routine))

    def _allocate(self, nbytes: int) -> int:
        self.arrays.append(self._device.empty(nbytes, np.uint8))
        return self._device.address(self.arrays[-1])

    def _add_scratch(self, nbytes: int) -> Buffer:
        self._scratch.append(self._allocate(nbytes))
        return Buffer(len(_GIVEN) + len(self._scratch) - 1)

    def launch(self, x: StridedVector, y: StridedVector, scales: Scales, stream: Any) -> None:
        address = x.address
        if x.stride != 1 or x.dtype != y.dtype or x.overlaps(y):
            address = self._copy(x, y.dtype, stream)
        given = (address, y.address, y.stride, *scales, *self._scratch)
        for routine in self._routines:
            self._launch(routine, given, stream)

    def _copy(self, x: StridedVector, dtype: np.dtype, stream: Any) -> int:
        """Copies x, since formats need it contiguous, in the result's dtype, and apart from y."""
        if x.dtype not in self._copies:
            with preparing(self._device):
                self._copy_of_x = self._copy_of_x or self._allocate(x.length * dtype.itemsize)
                routine = _copy_kernel(x, dtype, self._device)
                self._device.load([routine.code])
            self._copies[x.dtype] = routine
        self._launch(self._copies[x.dtype], (x.address, self._copy_of_x, x.stride), stream)
        return self._copy_of_x

    def _launch(self, routine: Routine | LibraryCall, given: Sequence[int], stream: Any) -> None:
        known = [given[a.index] if isinstance(a, Buffer) else a for a in routine.arguments]
        if isinstance(routine, LibraryCall):
            routine.function(known, stream)
        else:
            self._device.launch(routine, [0, 0, *known], stream)


def _product_kernel(format_: Format, operand: DenseOperand, rows: int, device: Device) -> Routine:
    source, dtype = Source(), operand.dtype
    words = [source.integer(word) for word in _WORDS]
    source.write(f"""
        const union {{ int64 words[2]; {c_type(dtype)} value; }}
          alpha = {{{{{words[0]}, {words[1]}}}}}, beta = {{{{{words[2]}, {words[3]}}}}};
    """)
    scaled = scalars.call(source, "multiply", dtype, "alpha.value", "total")
    added = scalars.call(source, "fma", dtype, "beta.value", "*y", "total")
    with source.scope("EACH_BLOCK"), source.scope(f"EACH_GROUP(first, {source.integer(rows)})"):
        group = format_.write_group(source, operand, "first", "GROUP_STOP(first)")
        with source.scope("EACH_MEMBER(first)"):
            source.write("const int row = first + member;")
            sums = group or format_.write_row(source, operand, "row")
            source.write(f"""
                {c_type(dtype)} *y = {source.pointer(dtype, _Y)} + row * {source.integer(_STRIDE)};
                {c_type(dtype)} total = {sums}[{"member" if group else 0}];
                if ({source.integer(_SCALED)}) total = {scaled};
                if ({source.integer(_ADDED)}) total = {added};
                *y = total;
            """)
    return source.finish(device.blocks_for(rows), name="matvec")


def _copy_kernel(x: StridedVector, dtype: np.dtype, device: Device) -> Routine:
    source = Source()
    value = f"{source.pointer(x.dtype, _X)}[row * {source.integer(_STRIDE)}]"
    source.write(f"""
        EACH_BLOCK {{
          EACH_ROW(int, row, {source.integer(x.length)})
            {source.pointer(dtype, _Y)}[row] = {scalars.cast(source, value, x.dtype, dtype)};
        }}
    """)
    return source.finish(device.blocks_for(x.length))
