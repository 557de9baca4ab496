"""The CSR cache: the formats of each matrix on a device, the least recently used evicted first."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count

from .blocks.block import Block
from .blocks.halo import HaloPlan
from .devices.base import Device
from .formats.base import Format
from .splits import Split
from .store import Kept


@dataclass(eq=False)
class PreparedMatrix:
    """It outlives its formats, which can be built again from the block."""

    block: Block
    rows: Split
    columns: Split
    halo: HaloPlan
    parts: dict[str, Format] = field(default_factory=dict)
    built: int = 0
    """Tells one build from another, since compiled plans hold their addresses."""
    used: int = 0


class CSRCache:
    def __init__(self, device: Device) -> None:
        self._metrics = device.metrics
        self._clock = count(1)
        self.matrices: Kept[PreparedMatrix] = Kept()

    def fill(self, matrix: PreparedMatrix, parts: dict[str, Format]) -> None:
        matrix.parts = parts
        matrix.built = matrix.used = next(self._clock)
        self._metrics.matrix_builds += 1

    def get(self, key: str) -> PreparedMatrix:
        matrix = self.matrices[key]
        matrix.used = next(self._clock)
        self._metrics.matrix_hits += bool(matrix.parts)
        self._metrics.matrix_misses += not matrix.parts
        return matrix

    def twin(self, of: PreparedMatrix) -> PreparedMatrix | None:
        """A built matrix that differs only in its values."""
        wanted = of.block.structure, of.rows, of.columns
        built = (matrix for matrix in list(self.matrices.values()) if matrix.parts)
        return next((m for m in built if (m.block.structure, m.rows, m.columns) == wanted), None)

    def nbytes(self, matrices: Collection[PreparedMatrix] | None = None) -> int:
        matrices = list(self.matrices.values()) if matrices is None else matrices
        parts = [part for matrix in matrices for part in matrix.parts.values()]
        return sum({id(array): array.nbytes for part in parts for array in part.arrays}.values())

    def shrink(self, nbytes: int, pinned: Collection[PreparedMatrix]) -> None:
        for matrix in sorted(self.matrices.copy().values(), key=lambda matrix: matrix.used):
            if self.nbytes() <= nbytes:
                return
            if matrix.parts and matrix not in pinned:
                matrix.parts = {}
                self._metrics.matrix_evictions += 1
