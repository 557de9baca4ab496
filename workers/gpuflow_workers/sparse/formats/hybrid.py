"""The parted format, for a regular matrix with a few long rows, such as constraints.

Those rows are binned. The others are sliced, and so multiplied inside the fused kernel.
"""

from collections.abc import Callable
from typing import Any

from ...codegen.ctext.dialects import WARP
from ...codegen.ctext.source import Buffer, Routine, Source
from ...codegen.ctext.tiles import each_column
from ...devices.base import Device
from ...primitives.arranging import Arranger, taken
from .base import DeviceCSR, Format, Operand
from .binned import Binned
from .sliced import Sliced, survey_rows


class Hybrid(Format):
    def __init__(
        self, matrix: DeviceCSR, device: Device, longest: int, like: "Hybrid | None" = None
    ) -> None:
        """Rows are sliced up to the `longest`. `like` has the same structure, which is shared."""
        self._device, work = device, Arranger(device, matrix.nnz)
        indptr = work.fetched(matrix.indptr)
        lengths, rows = work.xp.diff(indptr), work.owners(indptr)
        self._places: list[Any] = []

        def part(is_own: Any) -> DeviceCSR:
            places = work.sent(work.xp.flatnonzero(is_own[rows]), indptr.dtype)
            self._places.append(places)
            starts = work.sent(work.offsets(lengths * is_own), indptr.dtype)
            indices, data = (
                taken(array, places, device) for array in (matrix.indices, matrix.data)
            )
            return DeviceCSR(starts, indices, data, matrix.columns)

        short = part(lengths <= longest)
        survey = survey_rows(short, device, WARP)
        self._short: Sliced = Sliced(short, device, survey, like._short if like else None)
        self._long: Binned = Binned(part(lengths > longest), device, like._long if like else None)

    @property
    def arrays(self) -> list[Any]:
        return [*self._short.arrays, *self._long.arrays, *self._places]

    @property
    def description(self) -> str:
        return f"{self._short.description}; long rows {self._long.description}"

    def refill(self, data: Any) -> bool:
        short, long = (taken(data, places, self._device) for places in self._places)
        return self._short.refill(short) & self._long.refill(long)

    def seal(self) -> None:
        self._places = []
        self._short.seal()
        self._long.seal()

    def stages(
        self, operand: Operand, scratch: Callable[[int], Buffer]
    ) -> tuple[list[Routine], Operand]:
        return self._long.stages(operand, scratch)

    def write_row(self, source: Source, operand: Operand, row: str) -> str:
        assert operand.origin
        sums = self._short.write_row(source, operand.origin, row)
        with source.scope(f"if ({self._short.is_empty(source, row)})"):
            long = self._long.write_row(source, operand, row)
            source.write(f"{each_column(source, operand.width)} {sums}[c] = {long}[c];")
        return sums
