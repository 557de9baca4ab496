"""The rows of problems on square and cubic grids."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpuflow_workers.contract.csr import assembled

from ..array import rng

SHIFT = 1e-4
_ENTRIES_AT_ONCE = 1 << 16
_WEAK, _ANGLE = 1e-3, np.pi / 6
_PECLET, _DRIFT = 10, 0.2
_SMOOTHING = 0.5, 3, 3
"""The widths, in cells along each axis, over which the permeabilities' logarithms are smoothed."""


class Patch(NamedTuple):
    """Some nodes of a grid. `neighbours` and `inside` have a row per step and a column per node."""

    n: int
    steps: np.ndarray
    nodes: np.ndarray
    neighbours: np.ndarray
    inside: np.ndarray

    @property
    def middle(self) -> int:
        return len(self.steps) // 2


Values = Callable[[Patch], np.ndarray]


@dataclass(frozen=True)
class Stencil:
    n: int
    steps: tuple[tuple[int, ...], ...]
    """The neighbours' offsets, in column order, so the middle one is the node itself."""
    values: Values

    def __call__(self, start: int, stop: int) -> sparse.csr_array:
        """Builds rows `start` to `stop` a few at a time, so that only the result is large."""
        columns, most = self.n ** len(self.steps[0]), (stop - start) * len(self.steps)
        index_type = sparse.get_index_dtype(maxval=max(columns, most))
        data, indices = np.empty(most), np.empty(most, index_type)
        indptr, height = np.zeros(stop - start + 1, index_type), _ENTRIES_AT_ONCE // len(self.steps)
        for top in range(0, stop - start, height):
            values, neighbours, inside = self._rows(
                np.arange(start + top, min(start + top + height, stop))
            )
            ends = indptr[top + 1 :][:height] = indptr[top] + np.cumsum(inside.sum(axis=0))
            data[indptr[top] : ends[-1]] = values.T[inside.T]
            indices[indptr[top] : ends[-1]] = neighbours.T[inside.T]
        return assembled(data[: indptr[-1]], indices[: indptr[-1]], indptr, columns)

    def _rows(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each step and node: the value, the column, and whether it is on the grid."""
        steps = np.array(self.steps)
        strides = self.n ** np.arange(steps.shape[1])[::-1]
        inside = np.ones((len(steps), len(nodes)), bool)
        for along, stride in zip(steps.T, strides, strict=True):
            place = nodes // stride % self.n
            inside[along < 0] &= place > 0
            inside[along > 0] &= place < self.n - 1
        neighbours = nodes + (steps @ strides)[:, None]
        return self.values(Patch(self.n, steps, nodes, neighbours, inside)), neighbours, inside


def poisson(patch: Patch) -> np.ndarray:
    return _laplacian(patch, np.ones(patch.inside.shape))


def weighted(seed: int, patch: Patch) -> np.ndarray:
    """A Laplacian with random weights.

    An edge is numbered by its lower end and its direction, so that both ends draw the same weight.
    """
    direction = abs(np.arange(len(patch.steps)) - patch.middle)[:, None]
    edges = np.minimum(patch.nodes, patch.neighbours) * len(patch.steps) + direction
    return _laplacian(patch, (0.5 + rng.uniform(edges, rng.start_of(seed))) * patch.inside, SHIFT)


def anisotropic(patch: Patch) -> np.ndarray:
    """The bilinear elements' stencil, made of products of the one-dimensional ones."""
    mass, stiffness, slope = np.array([[1 / 6, 4 / 6, 1 / 6], [-1, 2, -1], [-0.5, 0, 0.5]])
    along = np.array([np.cos(_ANGLE), np.sin(_ANGLE)])
    (xx, xy), (_, yy) = _WEAK * np.eye(2) + (1 - _WEAK) * np.outer(along, along)
    stencil = xx * np.outer(stiffness, mass) + yy * np.outer(mass, stiffness)
    stencil -= 2 * xy * np.outer(slope, slope)
    return np.broadcast_to(stencil.reshape(-1, 1), patch.inside.shape)


def convection(patch: Patch) -> np.ndarray:
    cells = np.unravel_index(patch.nodes, (patch.n,) * 3)
    x, y, z = np.pi * (np.array(cells) + 0.5) / patch.n
    flow = _PECLET * np.array([np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y), _DRIFT + 0 * z])
    return _laplacian(patch, 1 + np.maximum(-patch.steps @ flow, 0))


def reservoir(seed: int, patch: Patch) -> np.ndarray:
    """Finite volumes, in which a face has the harmonic mean of its cells' permeabilities.

    The pressure is fixed on one side.
    """
    n, cells = patch.n, np.where(patch.inside, patch.neighbours, patch.nodes)
    first, last = cells.min() // n**2, cells.max() // n**2
    planes = np.concatenate([_permeabilities(n, seed, plane) for plane in range(first, last + 1)])
    near = planes[cells - first * n**2]
    own = near[patch.middle]
    return _laplacian(
        patch, 2 / (1 / own + 1 / near) * patch.inside, 2 * own * (patch.nodes % n == 0)
    )


@lru_cache(maxsize=4)
def _permeabilities(n: int, seed: int, plane: int) -> np.ndarray:
    """One plane's permeabilities: ten to the power of smoothed noise of variance 1."""
    bells = [np.exp(-0.5 * (np.arange(-4 * s, 4 * s + 1) / s) ** 2) for s in _SMOOTHING]
    shape = [size + len(bell) - 1 for size, bell in zip((1, n, n), bells, strict=True)]
    cells = plane * shape[1] * shape[2] + np.arange(np.prod(shape)).reshape(shape)
    field = np.sqrt(12) * (rng.uniform(cells, rng.start_of(seed)) - 0.5)
    for axis, bell in enumerate(bells):
        windows = np.lib.stride_tricks.sliding_window_view(field, len(bell), axis)
        field = np.einsum("...k,k", windows, bell / np.linalg.norm(bell))
    return 10 ** field.ravel()


def _laplacian(patch: Patch, weights: np.ndarray, held: np.ndarray | float = 0) -> np.ndarray:
    """The Laplacian of these weights.

    An edge that leaves the grid still counts on the diagonal, as at a Dirichlet boundary.
    """
    values = -weights
    values[patch.middle] = 0
    values[patch.middle] = held - sum(values)
    return values
