"""The diagonal format, for stencils and banded matrices. It stores no columns.

A constant diagonal is one value, and one that mirrors another is read from that, mostly out of the
cache. No load depends on another, and a CPU's loads are all contiguous.

Values count as equal only if they are so bit for bit. Each row has a mask of 1 to 4 bytes, which
says on which diagonals it has an entry.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np

from ...codegen.ctext import scalars
from ...codegen.ctext.dialects import WARP
from ...codegen.ctext.source import ROOMY_ROW_BYTES, Routine, Source, c_type
from ...codegen.ctext.stand_ins import HasStandIn, LateArray
from ...contract.ops.products import ARITHMETIC
from ...devices.base import Device
from .bands import Bands, Traits
from .base import DenseOperand, DeviceCSR, Format
from .values import StoredValues

_BATCH = 9
"""The most diagonals that a GPU's thread loads at once."""
_LIGHT_DIAGONALS = 7
_IN_FLIGHT = 24
"""The most values that it gathers at once, over all the columns."""
_ROOMY_BATCH_BYTES = 112
"""A kernel with twice the registers loads more diagonals, whose reads share cache lines."""


class Diagonals(Format, HasStandIn):
    sizes = ("_stride",)

    def __init__(self, matrix: DeviceCSR, device: Device, offsets: list[int]) -> None:
        self._device, self._bands = device, Bands(matrix, offsets, device)
        # An odd number of cache lines, or all the diagonals might compete for one set of a cache.
        self._stride = (-(-matrix.rows // WARP) | 1) * WARP
        self._store(matrix.data)

    def _store(self, data: Any) -> None:
        self._dtype = data.dtype
        self._constants = self._device.empty(len(self._bands.offsets), self._dtype)
        is_late = isinstance(data, LateArray)
        self._lay_out(None if is_late else self._bands.traits(data, self._constants), data)

    def _lay_out(self, traits: Traits | None, data: Any) -> None:
        """Stores the diagonals that are neither constant nor mirrored, or with no traits all."""
        mirrors = self._bands.mirrors
        constant, mirrored = traits or [(False,) * len(mirrors)] * 2
        mirrored = tuple(
            is_mirrored and not constant[k] and not constant[mirrors[k]]
            for k, is_mirrored in enumerate(mirrored)
        )
        self._traits = Traits(constant, mirrored)
        self._stored = [k for k in range(len(mirrors)) if not (constant[k] or mirrored[k])]
        self._values: StoredValues | None = None
        if self._stored:
            self._values = StoredValues(data, len(self._stored) * self._stride, self._device)
        if not isinstance(data, LateArray):
            self._device.start(*self.refill_kernels(data))

    @property
    def read_arrays(self) -> list[Any]:
        values = [self._values.table, self._values.stored] if self._values else []
        return [self._bands.masks, self._constants, *values]

    @property
    def refill_arrays(self) -> list[Any]:
        return [self._bands.table, self._bands.indptr, self._bands.entries]

    @property
    def description(self) -> str:
        counts = {
            "constant": sum(self._traits.is_constant),
            "mirrored": sum(self._traits.is_mirrored),
            f"of {self._values and self._values.kind} values": len(self._stored),
        }
        return "diagonals: " + ", ".join(f"{n} {kind}" for kind, n in counts.items() if n)

    def with_values(self, data: Any) -> Self:
        (other := copy(self))._store(data)
        return other

    def refill(self, data: Any) -> bool:
        """Takes new values.

        If they do not repeat as before, every diagonal is stored from now on.
        """
        if (np.array(self._traits) > np.array(self._bands.traits(data, self._constants))).any():
            self._lay_out(None, data)
            return False
        in_place = not self._values or self._values.make_room(data)
        self._device.start(*self.refill_kernels(data))
        return in_place

    def is_light(self, operand: DenseOperand) -> bool:
        is_narrow = operand.width * operand.dtype.itemsize <= 8
        return is_narrow and not self._stored and len(self._bands.offsets) <= _LIGHT_DIAGONALS

    def refill_kernels(self, data: Any) -> list[Routine]:
        if not self._values:
            return []
        source, rows = Source(), self._bands.rows
        masks = self._bands.write_places(source)
        chosen, stride = (
            source.integer(sum(1 << k for k in self._stored)),
            source.integer(self._stride),
        )
        with (
            source.scope("EACH_BLOCK"),
            source.scope(f"EACH_ROW(int, row, {source.integer(rows)})"),
            source.scope(f"for (int64 k = 0, to = row; {chosen} >> k; k++) if ({chosen} >> k & 1)"),
        ):
            self._values.write_store(
                source, data, "PLACE(row, k)", "to", f"({masks}[row] >> k & 1)"
            )
            source.write(f"to += {stride};")
        return [self._device.routine(source, rows, "fill")]

    def _pointer(self, source: Source, array: Any, diagonal: int = 0) -> str:
        """A pointer to one diagonal's array, which the products of one kernel share."""
        address = self._device.locate(array) + self._stride * (diagonal * array.itemsize)
        return source.pointer(array.dtype, address, key=(self, id(array), diagonal))

    def _offset(self, source: Source, k: int) -> str:
        return source.integer(self._bands.offsets[k], (self, "offset", k))

    def _value(self, source: Source, k: int, row: str, column: str) -> str:
        """The C for a row's value on diagonal k: some finite value if there is no entry."""
        if self._traits.is_constant[k]:
            return f"READ_OFTEN({self._pointer(source, self._constants)} + {k})"
        assert self._values
        mirrors, mirrored = self._bands.mirrors, self._traits.is_mirrored
        kept, at = (mirrors[k], column) if mirrored[k] else (k, row)
        is_shared = any(
            mirror == kept and flag for mirror, flag in zip(mirrors, mirrored, strict=True)
        )
        start = self._pointer(source, self._values.stored, self._stored.index(kept))
        read = f"{'READ_OFTEN' if is_shared else 'READ_ONCE'}({start} + {at})"
        return self._values.decoded(source, read)

    def _write_terms(
        self, source: Source, operand: DenseOperand, batch: Sequence[int], row: str, total: str
    ) -> None:
        """Writes a batch's terms, with all loads first. `mask` and each `column<k>` must exist."""
        dtype, zero = operand.dtype, scalars.constant(source, "0", operand.dtype)
        for k in batch:
            value = self._value(source, k, row, f"column{k}")
            source.write(f"const {c_type(self._dtype)} value{k} = {value};")
        with source.scope(operand.each_column):
            for k in batch:
                gathered = f"*{operand.at(source, f'column{k}')}"
                source.write(f"const {c_type(dtype)} x{k} = {gathered};")
            for k in batch:
                is_entry, is_plain = f"mask & {1 << k}u", operand.semiring == ARITHMETIC
                x = f"({is_entry} ? x{k} : {zero})" if is_plain else f"x{k}"
                added = operand.with_term(source, total, f"value{k}", self._dtype, x)
                source.write(f"{'' if is_plain else f'if ({is_entry}) '}{total} = {added};")

    def write_row(self, source: Source, operand: DenseOperand, row: str) -> str:
        """Writes a row.

        A column outside the matrix wraps to a large one, and is read as the last.
        """
        sums, bands = operand.start_sums(source), self._bands
        last = source.integer(bands.columns - 1, (self, "last"))
        with source.scope():
            source.write(
                f"const uint32 mask = READ_ONCE({self._pointer(source, bands.masks)} + {row});"
            )
            most = min(_BATCH, max(1, _IN_FLIGHT // max(1, operand.width)))
            if operand.width * operand.dtype.itemsize >= ROOMY_ROW_BYTES:
                most = _ROOMY_BATCH_BYTES // max(8, self._dtype.itemsize)
            for batch in self._batches(most):
                for k in batch:
                    column = f"(uint32){row} + (uint32){self._offset(source, k)}"
                    source.write(f"const uint32 column{k} = LESSER({column}, (uint32){last});")
                self._write_terms(source, operand, batch, row, f"{sums}[c]")
        return sums

    def write_group(
        self, source: Source, operand: DenseOperand, first: str, stop: str
    ) -> str | None:
        """A CPU vectorises down a group of rows, unless some diagonal leaves the matrix there."""
        is_plain = operand.width == 1 and operand.semiring == ARITHMETIC
        if self._device.slice_height == WARP or not is_plain:
            return None
        sums, bands = source.name("sums"), self._bands
        lowest, highest = map(partial(self._offset, source), (0, len(bands.offsets) - 1))
        last = source.integer(bands.columns - 1, (self, "last"))
        each, total = f"for (int64 own = {first}; own < {stop}; own++)", f"{sums}[own - {first}]"
        source.write(f"{c_type(operand.dtype)} {sums}[GROUP] = {{0}};")
        with source.scope(f"if ({first} + {lowest} >= 0 && {stop} - 1 + {highest} <= {last})"):
            # As wide as a value, or the compiler would take 64 rows at once, and spill them.
            source.write(f"""
                uint{8 * max(4, min(operand.dtype.itemsize, 8))} masks[GROUP];
                {each} masks[own - {first}] = {self._pointer(source, bands.masks)}[own];
            """)
            for batch in self._batches(_BATCH):
                with source.scope(f'_Pragma("GCC ivdep") {each}'):
                    source.write(f"const __auto_type mask = masks[own - {first}];")
                    for k in batch:
                        source.write(f"const int64 column{k} = own + {self._offset(source, k)};")
                    self._write_terms(source, operand, batch, "own", total)
        with source.scope(f"else SCALAR {each}"):
            source.write(f"{total} = {self.write_row(source, operand, 'own')}[0];")
        return sums

    def _batches(self, most: int) -> list[list[int]]:
        count = len(self._bands.offsets)
        return [batch.tolist() for batch in np.array_split(np.arange(count), -(-count // most))]
