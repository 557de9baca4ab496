"""A worker's prepared matrices, of which the least recently used lose their plans first."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count

from ..contract.splits import Split
from ..devices.base import Device
from ..parts.cache import CSRCache
from ..sparse.block import Block
from ..sparse.halo import HaloPlan
from .store import Kept


@dataclass(eq=False)
class PreparedMatrix:
    """It outlives its parts, which can be built again from the block."""

    block: Block
    rows: Split
    columns: Split
    halo: HaloPlan
    format: str
    """The one that was asked for."""
    parts: dict[str, CSRCache] = field(default_factory=dict)
    entries: int = 0
    built: int = 0
    """Tells one build from another, since compiled plans hold their addresses."""
    used: int = 0

    @property
    def pattern(self) -> tuple[str, Split, Split, str]:
        """All but its values."""
        return self.block.structure, self.rows, self.columns, self.format


class PreparedMatrices:
    def __init__(self, device: Device) -> None:
        self._metrics = device.metrics
        self._clock = count(1)
        self.matrices: Kept[PreparedMatrix] = Kept()

    def fill(self, matrix: PreparedMatrix, parts: dict[str, CSRCache]) -> None:
        matrix.parts = parts
        matrix.built = matrix.used = next(self._clock)
        self._metrics.matrix_builds += 1

    def get(self, key: str) -> PreparedMatrix:
        matrix = self.matrices[key]
        matrix.used = next(self._clock)
        self._metrics.matrix_hits += bool(matrix.parts)
        self._metrics.matrix_misses += not matrix.parts
        return matrix

    def builds(self) -> set[int]:
        return {matrix.built for matrix in list(self.matrices.values())}

    def twin(self, of: PreparedMatrix) -> PreparedMatrix | None:
        """A built matrix that differs only in its values."""
        built = (matrix for matrix in list(self.matrices.values()) if matrix.parts)
        return next((matrix for matrix in built if matrix.pattern == of.pattern), None)

    def nbytes(self, matrices: Collection[PreparedMatrix] | None = None) -> int:
        matrices = list(self.matrices.values()) if matrices is None else matrices
        parts = [part for matrix in matrices for part in matrix.parts.values()]
        return sum({id(array): array.nbytes for part in parts for array in part.buffer}.values())

    def shrink(self, nbytes: int, pinned: Collection[PreparedMatrix]) -> None:
        for matrix in sorted(self.matrices.copy().values(), key=lambda matrix: matrix.used):
            if self.nbytes() <= nbytes:
                return
            if matrix.parts and matrix not in pinned:
                matrix.parts = {}
                self._metrics.matrix_evictions += 1
