"""What a sparse format takes and what it offers the emitter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.source import Buffer, LibraryCall, Routine, Source, c_type
from ...codegen.ctext.tiles import tile_width


@dataclass(frozen=True)
class DeviceCSR:
    """CSR arrays on the device, with each row's columns in rising order."""

    indptr: Any
    indices: Any
    data: Any
    columns: int

    @property
    def rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def nnz(self) -> int:
        return len(self.indices)


@dataclass(frozen=True)
class Operand:
    """The dense side of a product: `width` columns of `rows` values, one after another."""

    buffer: Buffer
    dtype: np.dtype
    rows: int
    width: int
    by_rows: bool = False
    """If so, a row's values are together instead, and a scattered read of them is one line."""
    local: str = ""
    """A pointer of the kernel's own, to read in place of the buffer."""
    origin: "Operand | None" = None
    """What a format's stages have made it from."""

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

    def zero_sums(self, source: Source) -> str:
        """Declares a running sum for each column of a tile."""
        sums, zero = source.name("sum"), scalars.constant(source, "0", self.dtype)
        count = tile_width(self.width)
        source.write(f"{c_type(self.dtype)} {sums}[{count}] = {{{', '.join([zero] * count)}}};")
        return sums


class Format(ABC):
    @property
    @abstractmethod
    def arrays(self) -> list[Any]:
        """All that it holds on the device."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def refill(self, data: Any) -> bool:
        """Takes new values, in the order of the CSR arrays that it was built from.

        Returns False if they had to be stored in another way, which outdates its kernels.
        """

    def seal(self) -> None:  # noqa: B027
        """Frees what only `refill` needs."""

    def is_light(self, operand: Operand) -> bool:
        """Whether a row takes so few registers that more threads than usual should run."""
        return False

    def stages(
        self, operand: Operand, scratch: Callable[[int], Buffer]
    ) -> tuple[Sequence[Routine | LibraryCall], Operand]:
        """Kernels to launch before the fused one, and the operand that they leave for it."""
        return [], operand

    @abstractmethod
    def write_row(self, source: Source, operand: Operand, row: str) -> str:
        """Writes the code for a tile of one row of the product, and returns its array's name."""

    def write_group(self, source: Source, operand: Operand, first: str, stop: str) -> str | None:
        """If it is faster, writes the code for a group of rows, and returns their array's name."""
        return None
