"""What a sparse format takes and what it offers the emitter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.source import Buffer, LibraryCall, Routine, Source, c_type
from ...codegen.ctext.stand_ins import LateArray
from ...codegen.ctext.tiles import tile_width
from ...contract.ops.products import ARITHMETIC, Semiring
from ...devices.base import Device
from ...primitives.arranging import taken


@dataclass(frozen=True)
class DeviceCSR:
    """CSR arrays on the device, with each row's columns in rising order."""

    indptr: Any
    indices: Any
    data: Any
    """A `LateArray` if a plan will fill them in. They are then stored plain."""
    columns: int
    entries: Any = None
    """If it is a part of a larger matrix, where each of its entries lies in `data`."""

    @property
    def rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def nnz(self) -> int:
        return len(self.indices)

    def among_data(self, places: Any, device: Device) -> Any:
        """Where some of its entries lie in `data`."""
        return places if self.entries is None else taken(self.entries, places, device)


def entry_in_data(source: Source, entries: Any, entry: str, device: Device) -> str:
    return entry if entries is None else f"{device.argument(source, entries)}[{entry}]"


@dataclass(frozen=True)
class DenseOperand:
    """The dense side of a product: `width` columns of `rows` values, one after another."""

    buffer: Buffer
    dtype: np.dtype
    rows: Any
    width: int
    semiring: Semiring = ARITHMETIC
    by_rows: bool = False
    """If so, a row's values are together instead, and a scattered read of them is one line."""
    local: str = ""
    """A pointer of the kernel's own, to read in place of the buffer."""
    origin: "DenseOperand | None" = None
    """What a format's stages have made it from."""
    values: LateArray | None = None
    halo: "DenseOperand | None" = None
    """These two are for a matrix that is multiplied as it lies."""

    def scratch(self, rows: Any, allocate: Callable[[Any], Buffer]) -> "DenseOperand":
        """Room for what a stage makes of it."""
        buffer = allocate(rows * self.width * self.dtype.itemsize)
        return DenseOperand(buffer, self.dtype, rows, self.width, self.semiring, True, origin=self)

    def at(self, source: Source, row: str) -> str:
        """The address of a row of column `tile + c`."""
        start = self.local or source.pointer(self.dtype, self.buffer)
        if self.width > 1:
            stride = "1" if self.by_rows else source.integer(self.rows)
            start += f" + (tile + c) * {stride}"
        return f"({start} + {self.offset(source, row)})"

    def offset(self, source: Source, rows: str) -> str:
        spread = self.by_rows and self.width > 1
        return f"(int64){rows} * {source.extent(self.width)}" if spread else rows

    def identity(self, source: Source) -> str:
        if self.semiring == ARITHMETIC:
            return scalars.constant(source, "0", self.dtype)
        return scalars.literal(source, self.semiring.identity(self.dtype).item(), self.dtype)

    def start_sums(self, source: Source) -> str:
        """Declares a running sum for each column of a tile."""
        sums, count = source.name("sum"), tile_width(self.width)
        first = ", ".join([self.identity(source)] * count)
        source.write(f"{c_type(self.dtype)} {sums}[{count}] = {{{first}}};")
        return sums

    def adder(self, source: Source) -> str:
        return scalars.function(source, self.semiring.add, self.dtype)

    def with_term(self, source: Source, total: str, value: str, of: np.dtype, x: str) -> str:
        """A running sum after one more entry, whose `value` is `of` the matrix's dtype."""
        if self.semiring == ARITHMETIC:
            return scalars.multiply_add(source, value, of, x, total, self.dtype)
        multiply, value = self.semiring.multiply, scalars.cast(source, value, of, self.dtype)
        term = {"first": value, "second": x}.get(multiply)
        term = term or scalars.call(source, multiply, self.dtype, value, x)
        return f"{self.adder(source)}({total}, {term})"


class Kernels(ABC):
    """What the emitter needs of a matrix."""

    @property
    @abstractmethod
    def read_arrays(self) -> list[Any]:
        """Those on the device that a product reads."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    def is_light(self, operand: DenseOperand) -> bool:
        """Whether a row takes so few registers that more threads than usual should run."""
        return False

    def stages(
        self, operand: DenseOperand, scratch: Callable[[Any], Buffer]
    ) -> tuple[Sequence[Routine | LibraryCall], DenseOperand]:
        """Kernels to launch before the fused one, and the operand that they leave for it."""
        return [], operand

    @abstractmethod
    def write_row(self, source: Source, operand: DenseOperand, row: str) -> str:
        """Writes the code for a tile of one row of the product, and returns its array's name."""

    def write_group(
        self, source: Source, operand: DenseOperand, first: str, stop: str
    ) -> str | None:
        """If it is faster, writes the code for a group of rows, and returns their array's name."""
        return None


class Format(Kernels):
    """A matrix with its own copy of the values, laid out for speed."""

    @property
    @abstractmethod
    def refill_arrays(self) -> list[Any]:
        """Those that it keeps only for new values."""

    @property
    def arrays(self) -> list[Any]:
        return [array for array in (*self.read_arrays, *self.refill_arrays) if array is not None]

    @abstractmethod
    def with_values(self, data: Any) -> Self:
        """One that shares the structure, with values in the order of the CSR arrays."""

    @abstractmethod
    def refill(self, data: Any) -> bool:
        """Takes new values of the same dtype.

        Returns False if they had to be stored in another way, which outdates its kernels.
        """

    @abstractmethod
    def refill_kernels(self, data: Any) -> list[Routine]:
        """Those that write the values into the room that there is for them."""
