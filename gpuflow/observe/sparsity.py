"""Lays out a grid of counts as a picture, with the lines between the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from gpuflow_workers.contract.splits import Split
from gpuflow_workers.jobs.sparsity import CellGrid

_LONG_SIDE, _SHORT_SIDE, _CELL = 256, 48, 2
"""In pixels: a picture's longer side, its shorter side at least, and a cell at least."""
_OPACITIES = (0.4, 0.6, 0.8, 1.0)
_ROOM_FOR_A_LABEL = 11


def _sides(shape: Sequence[int]) -> list[int]:
    return [max(_SHORT_SIDE, round(_LONG_SIDE * n / max(*shape, 1))) for n in shape]


def grid_for(shape: Sequence[int]) -> CellGrid:
    return CellGrid.over(shape, [side // _CELL for side in _sides(shape)])


@dataclass(frozen=True)
class Picture:
    counts: np.ndarray
    splits: tuple[Split, Split]
    """The splits of the rows and of the columns, in the order of the counts."""
    caption: str
    is_settled: bool = True
    """Whether products use these splits."""

    @property
    def shape(self) -> list[int]:
        return [split.total for split in self.splits]

    @property
    def size(self) -> list[int]:
        return _sides(self.shape)

    @property
    def cell(self) -> tuple[int, ...]:
        return grid_for(self.shape).cell

    @property
    def extent(self) -> list[float]:
        """The matrix's height and width in cells, of which the last may be cut."""
        return [n / side for n, side in zip(self.shape, self.cell, strict=True)]

    def bands(self, axis: int) -> list[tuple[float, float]]:
        """Where each rank's rows or columns start and stop, in pixels."""
        split, side = self.splits[axis], self.size[axis]
        return list(pairwise(round(side * bound / split.total, 2) for bound in split.bounds))

    def lines(self, axis: int) -> list[float]:
        if axis and not self.is_settled:
            return []
        return sorted({stop for _, stop in self.bands(axis)} - {0, self.size[axis]})

    def labels(self) -> dict[int, float]:
        bands = self.bands(0)
        roomy = {
            rank: (a + b) / 2 for rank, (a, b) in enumerate(bands) if b - a > _ROOM_FOR_A_LABEL
        }
        return roomy if len(bands) > 1 else {}

    def shades(self) -> dict[float, str]:
        """An SVG path for each opacity. Cells are darker by the logarithm of their counts."""
        most, levels = self.counts.max(), len(_OPACITIES)
        shade = np.ceil(levels * np.log1p(self.counts) / np.log1p(max(most, 1))).clip(0, levels)
        paths = {o: "".join(_runs(shade == level)) for level, o in enumerate(_OPACITIES, 1)}
        return {opacity: path for opacity, path in paths.items() if path}


def _runs(cells: np.ndarray) -> Iterator[str]:
    for y, row in enumerate(cells.tolist()):
        x = 0
        for is_set, run in groupby(row):
            length = len(list(run))
            if is_set:
                yield f"M{x} {y}.5h{length}"
            x += length
