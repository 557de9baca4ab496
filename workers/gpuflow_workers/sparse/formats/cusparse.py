"""Plain CSR, multiplied by prepared cuSPARSE into scratch, which the fused kernel then reads."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...codegen.ctext.source import Buffer, LibraryCall, Source
from ...codegen.ctext.tiles import each_column
from ...contract.errors import OutOfMemory
from ...devices.base import Device
from .base import DeviceCSR, Format, Operand
from .cusparse_ffi import SpMV

_MOST_ENTRIES = 2**31 - 2**20
"""Some versions fail past 32 bits, even when they are given 64-bit offsets."""
_ALIGNED_ROWS = 4
"""Each column of a result starts at a multiple of 16 bytes."""


def serves(matrix: DeviceCSR) -> bool:
    """Some versions' repeatable algorithm is wrong for a single row or column."""
    fits = 0 < matrix.nnz <= _MOST_ENTRIES and min(matrix.rows, matrix.columns) > 1
    return fits and matrix.data.dtype.kind in "fc"


class Cusparse(Format):
    def __init__(self, matrix: DeviceCSR, device: Device, like: "Cusparse | None" = None) -> None:
        """It keeps the matrix's arrays, or for the structure those of `like`."""
        self._device = device
        structure = like._matrix if like else matrix
        indptr = structure.indptr.astype(np.int32, copy=False)
        self._matrix: DeviceCSR = replace(structure, indptr=indptr, data=matrix.data)
        self._values = {matrix.data.dtype: matrix.data}
        """A copy in the dtype of each operand, since cuSPARSE mixes only some dtypes."""
        self._products: dict[weakref.ref[Any], SpMV] = {}

    @property
    def arrays(self) -> list[Any]:
        workspaces = [product.workspace for product in self._products.copy().values()]
        return [self._matrix.indptr, self._matrix.indices, *self._values.values(), *workspaces]

    @property
    def description(self) -> str:
        return "cusparse, 32-bit columns, plain values"

    def refill(self, data: Any) -> bool:
        for values in self._values.values():
            values[...] = data
        return True

    def stages(
        self, operand: Operand, scratch: Callable[[int], Buffer]
    ) -> tuple[list[LibraryCall], Operand]:
        """Each call has a workspace of its own, so calls on different streams can overlap."""
        rows = -(-self._matrix.rows // _ALIGNED_ROWS) * _ALIGNED_ROWS
        buffer = scratch(rows * operand.width * operand.dtype.itemsize)
        result = Operand(buffer, operand.dtype, rows, operand.width)
        product = self._prepare(operand.dtype)
        # Compiled plans outlive an eviction, so a call must not hold memory. Its product ends
        # with this format or with the call, whichever goes first.
        function = partial(_each_column, weakref.proxy(product), operand, result)
        self._products[weakref.ref(function, partial(_drop, weakref.ref(self)))] = product
        return [LibraryCall(function, (operand.buffer, buffer))], result

    def _prepare(self, dtype: np.dtype) -> SpMV:
        try:
            if dtype not in self._values:
                self._values = {**self._values, dtype: self._matrix.data.astype(dtype)}
            return SpMV(replace(self._matrix, data=self._values[dtype]), self._device)
        except MemoryError as error:
            raise OutOfMemory(f"no room to prepare cuSPARSE for {dtype} ({error})") from error

    def write_row(self, source: Source, operand: Operand, row: str) -> str:
        sums = operand.zero_sums(source)
        source.write(f"""
            {each_column(source, operand.width)}
              {sums}[c] = READ_ONCE({operand.at(source, row)});
        """)
        return sums


def _each_column(
    product: SpMV, operand: Operand, result: Operand, addresses: Sequence[int], stream: Any
) -> None:
    x, y = addresses
    for column in range(operand.width):
        step = column * operand.dtype.itemsize
        product.launch(x + step * operand.rows, y + step * result.rows, stream)


def _drop(owner: "weakref.ref[Cusparse]", call: "weakref.ref[Any]") -> None:
    if format_ := owner():
        del format_._products[call]
