"""Plain CSR, multiplied by prepared cuSPARSE into scratch, which the fused kernel then reads."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.source import Buffer, LibraryCall, Routine, Source
from ...codegen.ctext.stand_ins import LateArray
from ...contract.errors import OutOfMemory
from ...devices.base import Device
from .base import DenseOperand, DeviceCSR, Format, entry_in_data
from .cusparse_ffi import SpMV

_MOST_ENTRIES = 2**31 - 2**20
"""Some versions fail past 32 bits, even when they are given 64-bit offsets."""
_ALIGNED_ROWS = 4
"""Each column of a result starts at a multiple of 16 bytes."""


def serves(matrix: DeviceCSR) -> bool:
    """Whether cuSPARSE can take a matrix. Some versions are wrong for one row or column."""
    fits = 0 < matrix.nnz <= _MOST_ENTRIES and min(matrix.rows, matrix.columns) > 1
    return fits and matrix.data.dtype.kind in "fc"


class Cusparse(Format):
    """A cuSPARSE matrix. It has no stand-in, since the library's calls are tied to its arrays."""

    def __init__(self, matrix: DeviceCSR, device: Device) -> None:
        """Shares the matrix's arrays where it can."""
        self._device, self._entries = device, matrix.entries
        indptr = matrix.indptr.astype(np.int32, copy=False)
        data = matrix.data
        is_usable = matrix.entries is None and not isinstance(data, LateArray)
        own = data if is_usable else device.xp.zeros(matrix.nnz, data.dtype)
        self._matrix = DeviceCSR(indptr, matrix.indices, own, matrix.columns)
        self._values = {data.dtype: own}
        """A copy in the dtype of each operand, since cuSPARSE mixes only some dtypes."""
        self._products: dict[weakref.ref[Any], SpMV] = {}
        if not (is_usable or isinstance(data, LateArray)):
            self.refill(data)

    @property
    def read_arrays(self) -> list[Any]:
        workspaces = [product.workspace for product in self._products.copy().values()]
        return [self._matrix.indptr, self._matrix.indices, *self._values.values(), *workspaces]

    @property
    def refill_arrays(self) -> list[Any]:
        return [self._entries]

    @property
    def description(self) -> str:
        return "cusparse, 32-bit columns, plain values"

    def with_values(self, data: Any) -> Self:
        return type(self)(replace(self._matrix, data=data, entries=self._entries), self._device)

    def refill(self, data: Any) -> bool:
        self._device.start(*self.refill_kernels(data))
        return True

    def refill_kernels(self, data: Any) -> list[Routine]:
        source, device, count = Source(), self._device, self._matrix.nnz
        each = f"EACH_ROW(int, at, {source.integer(count)})"
        with source.scope("EACH_BLOCK"), source.scope(each):
            entry = entry_in_data(source, self._entries, "at", device)
            value = f"{device.argument(source, data)}[{entry}]"
            for dtype, values in self._values.items():
                cast = scalars.cast(source, value, data.dtype, dtype)
                source.write(f"{device.argument(source, values)}[at] = {cast};")
        return [device.routine(source, count, "fill")]

    def stages(
        self, operand: DenseOperand, scratch: Callable[[Any], Buffer]
    ) -> tuple[list[LibraryCall], DenseOperand]:
        """One call of cuSPARSE, with its own workspace so that streams can overlap."""
        rows = -(-self._matrix.rows // _ALIGNED_ROWS) * _ALIGNED_ROWS
        buffer = scratch(rows * operand.width * operand.dtype.itemsize)
        result = DenseOperand(buffer, operand.dtype, rows, operand.width)
        product = self._prepare(operand.dtype)
        # Compiled plans outlive an eviction, so a call must not hold memory. Its product ends
        # with this format or with the call, whichever goes first.
        function = partial(_each_column, weakref.proxy(product), operand.dtype.itemsize)
        self._products[weakref.ref(function, partial(_drop, weakref.ref(self)))] = product
        arguments = operand.buffer, operand.rows, buffer, rows, operand.width
        return [LibraryCall(function, arguments)], result

    def _prepare(self, dtype: np.dtype) -> SpMV:
        try:
            if dtype not in self._values:
                self._values = {**self._values, dtype: self._matrix.data.astype(dtype)}
            return SpMV(replace(self._matrix, data=self._values[dtype]), self._device)
        except MemoryError as error:
            raise OutOfMemory(f"no room to prepare cuSPARSE for {dtype} ({error})") from error

    def write_row(self, source: Source, operand: DenseOperand, row: str) -> str:
        sums = operand.start_sums(source)
        source.write(f"""
            {operand.each_column}
              {sums}[c] = READ_ONCE({operand.at(source, row)});
        """)
        return sums


def _each_column(product: SpMV, itemsize: int, arguments: Sequence[int], stream: Any) -> None:
    x, x_rows, y, y_rows, width = arguments
    for step in range(0, width * itemsize, itemsize):
        product.launch(x + step * x_rows, y + step * y_rows, stream)


def _drop(owner: "weakref.ref[Cusparse]", call: "weakref.ref[Any]") -> None:
    if format_ := owner():
        del format_._products[call]
