"""The hybrid format, for a regular matrix with a few long rows, such as constraints.

Those rows are binned. The others are sliced, and so multiplied inside the fused kernel.
"""

from collections.abc import Callable
from copy import copy
from typing import Any, Self

from ...codegen.ctext.dialects import WARP
from ...codegen.ctext.source import Buffer, Routine, Source
from ...codegen.ctext.stand_ins import HasStandIn
from ...devices.base import Device
from ...primitives.arranging import Arranger, taken
from .base import DenseOperand, DeviceCSR, Format
from .binned import Binned
from .sliced import Sliced, survey_rows


class Hybrid(Format, HasStandIn):
    def __init__(self, matrix: DeviceCSR, device: Device, longest: int) -> None:
        """Rows of up to `longest` entries are sliced, and the others binned."""
        work = Arranger(device, matrix.nnz)
        indptr = work.fetched(matrix.indptr)
        lengths, rows = work.xp.diff(indptr), work.owners(indptr)

        def part(is_own: Any) -> DeviceCSR:
            places = work.sent(work.xp.flatnonzero(is_own[rows]), indptr.dtype)
            starts = work.sent(work.offsets(lengths * is_own), indptr.dtype)
            indices, entries = (
                taken(matrix.indices, places, device),
                matrix.among_data(places, device),
            )
            return DeviceCSR(starts, indices, matrix.data, matrix.columns, entries)

        short = part(lengths <= longest)
        self._short = Sliced(short, device, survey_rows(short, device, WARP))
        self._long = Binned(part(lengths > longest), device)

    @property
    def read_arrays(self) -> list[Any]:
        return [*self._short.read_arrays, *self._long.read_arrays]

    @property
    def refill_arrays(self) -> list[Any]:
        return [*self._short.refill_arrays, *self._long.refill_arrays]

    @property
    def description(self) -> str:
        return f"{self._short.description}; long rows {self._long.description}"

    def with_values(self, data: Any) -> Self:
        other = copy(self)
        other._short, other._long = self._short.with_values(data), self._long.with_values(data)
        return other

    def refill(self, data: Any) -> bool:
        return self._short.refill(data) & self._long.refill(data)

    def refill_kernels(self, data: Any) -> list[Routine]:
        return [*self._short.refill_kernels(data), *self._long.refill_kernels(data)]

    def stages(
        self, operand: DenseOperand, scratch: Callable[[Any], Buffer]
    ) -> tuple[list[Routine], DenseOperand]:
        return self._long.stages(operand, scratch)

    def write_row(self, source: Source, operand: DenseOperand, row: str) -> str:
        assert operand.origin
        sums = self._short.write_row(source, operand.origin, row)
        with source.scope(f"if ({self._short.is_empty(source, row)})"):
            long = self._long.write_row(source, operand, row)
            source.write(f"{operand.each_column} {sums}[c] = {long}[c];")
        return sums
