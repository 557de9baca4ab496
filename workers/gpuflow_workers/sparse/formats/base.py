"""What a sparse format takes and what it offers the emitter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.source import ENDED, Buffer, LibraryCall, Routine, Source, c_type
from ...codegen.ctext.stand_ins import LateArray, length_of
from ...contract.ir import REGISTER_WIDTH
from ...contract.ops.products import ARITHMETIC, Semiring
from ...devices.base import Device
from ...primitives.arranging import taken


@dataclass(frozen=True)
class DeviceCSR:
    """CSR arrays on the device, with each row's columns in rising order."""

    indptr: Any
    indices: Any
    data: Any
    """A `LateArray` if a plan will fill the values in, which are then not compressed."""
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
    """The dense side of a product: `width` columns of `rows` values, one after another.

    In the code, `c` counts the columns. A wide one is row-major instead; see `wide`.
    """

    buffer: Buffer
    dtype: np.dtype
    rows: Any
    width: int
    semiring: Semiring = ARITHMETIC
    by_rows: bool = False
    """Whether a row's values are adjacent instead, so that one cache line serves a gather."""
    local: str = ""
    """A pointer of the kernel's own, to read in place of the buffer."""
    origin: "DenseOperand | None" = None
    """The operand from which a format's stages made this one."""
    values: LateArray | None = None
    halo: "DenseOperand | None" = None
    """This and `values` are only for a matrix that has no format."""

    def scratch(self, rows: Any, allocate: Callable[[Any], Buffer]) -> "DenseOperand":
        """An operand in scratch memory, for a stage's results."""
        buffer = allocate(rows * self.pitch * self.dtype.itemsize)
        return DenseOperand(buffer, self.dtype, rows, self.width, self.semiring, True, origin=self)

    @property
    def each_column(self) -> str:
        return f"UNROLL for (int c = 0; c < {self.width}; c++)"

    @property
    def pitch(self) -> int:
        """The stride between rows if `by_rows`. Rows are padded, so that a GPU loads them whole."""
        if self.width > REGISTER_WIDTH:
            return self.width
        values = self._alignment // self.dtype.itemsize
        return -(-max(1, self.width) // values) * values

    @property
    def _alignment(self) -> int:
        return min(16, 1 << (max(1, self.width) * self.dtype.itemsize - 1).bit_length())

    def row_type(self, source: Source) -> str:
        type_ = c_type(self.dtype)
        name, cells = f"row_of_{self.pitch}_{type_}", f"{type_} of[{self.pitch}];"
        return source.helper(
            name, f"typedef struct ALIGNED({self._alignment}) {{ {cells} }} {name};"
        )

    def at(self, source: Source, row: str, column: str = "c") -> str:
        """The address of a value."""
        start = self.local or source.pointer(self.dtype, self.buffer)
        if self.width > 1:
            start += f" + {column} * {1 if self.by_rows else source.integer(self.rows)}"
        return f"({start} + {self.offset(row)})"

    def offset(self, rows: str) -> str:
        return f"(int64){rows} * {self.pitch}" if self.by_rows and self.width > 1 else rows

    def copied_by_rows(
        self, scratch: Callable[[Any], Buffer], device: Device, picked: Any = None
    ) -> tuple[Routine, "DenseOperand"]:
        """A stage that copies all its rows, or those `picked`, and the operand that it fills."""
        source, copy = (
            Source(),
            self.scratch(self.rows if picked is None else length_of(picked), scratch),
        )
        row = "row" if picked is None else f"READ_ONCE({device.argument(source, picked)} + row)"
        type_ = self.row_type(source)
        source.write(f"""
            if ({ENDED}) return;
            EACH_BLOCK {{ EACH_ROW(int, row, {source.integer(copy.rows)}) {{
              const int from = {row};
              {type_} values = {{}};
              {self.each_column} values.of[c] = *{self.at(source, "from")};
              *({type_} *){copy.at(source, "row", "0")} = values;
            }} }}
        """)
        return device.routine(source, copy.rows, "gather"), copy

    def identity(self, source: Source) -> str:
        if self.semiring == ARITHMETIC:
            return scalars.constant(source, "0", self.dtype)
        return scalars.literal(source, self.semiring.identity(self.dtype).item(), self.dtype)

    def start_sums(self, source: Source) -> str:
        """Declares a running sum for each column."""
        sums, count = source.name("sum"), max(1, self.width)
        first = ", ".join([self.identity(source)] * count)
        source.write(f"{c_type(self.dtype)} {sums}[{count}] = {{{first}}};")
        return sums

    def adder(self, source: Source) -> str:
        return scalars.function(source, self.semiring.add, self.dtype)

    def with_term(self, source: Source, total: str, value: str, of: np.dtype, x: str) -> str:
        """The C for a running sum plus one entry's term. The `value` has the dtype `of`."""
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
        """The arrays on the device that a product reads."""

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
        """Writes the code for one row of the product, and returns its array's name."""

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
        """The arrays that it keeps only in order to take new values."""

    @property
    def arrays(self) -> list[Any]:
        return [array for array in (*self.read_arrays, *self.refill_arrays) if array is not None]

    @abstractmethod
    def with_values(self, data: Any) -> Self:
        """A format that shares this structure, with other values in the order of the CSR arrays."""

    @abstractmethod
    def refill(self, data: Any) -> bool:
        """Takes new values of the same dtype.

        Returns False if they had to be stored in another way, which outdates its kernels.
        """

    @abstractmethod
    def refill_kernels(self, data: Any) -> list[Routine]:
        """The kernels that write new values into the existing storage."""
