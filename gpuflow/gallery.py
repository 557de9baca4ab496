"""Model problems, made from a seed. `gallery.by_name("poisson2d:1024")` is `poisson2d(1024)`.

A *weighted* matrix is a graph Laplacian with a uniform (0.5, 1.5) weight on each edge, plus 1e-4
on the diagonal. It is positive definite, and its values do not repeat.

All but the mesh are made by the workers, and are the same however many there are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from numbers import Integral

import numpy as np
from scipy import sparse

from gpuflow_workers.contract.csr import assembled
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.host_memory import memory_limit

from .array import rng
from .engine.engine import current_backend
from .sparse.constructors import adopt, generated, new_matrix
from .sparse.matrix import Matrix

__all__ = ["by_name", "diffusion3d", "diffusion27", "mesh2d", "poisson2d", "rmat"]

_BYTES_PER_ENTRY = 15
"""About the least that a matrix and its format take together."""
_SHIFT = 1e-4
_ENTRIES_AT_ONCE = 1 << 16
_EDGES_AT_ONCE = 1 << 22


def __dir__() -> list[str]:
    return __all__


def poisson2d(n: int) -> Matrix:
    """The 5-point Laplacian on an n x n grid, with Dirichlet boundaries.

    >>> gf.gallery.poisson2d(2).to_scipy().toarray()[0]
    array([ 4., -1., -1.,  0.])
    """
    return _on_grid(n, dimensions=2, reach=1, seed=None)


def diffusion3d(n: int, *, seed: int = 0) -> Matrix:
    """A weighted 7-point stencil on an n x n x n grid.

    >>> gf.gallery.diffusion3d(2)
    <gpuflow.Matrix float64[8, 8], 32 entries>
    """
    return _on_grid(n, dimensions=3, reach=1, seed=rng.checked_seed(seed))


def diffusion27(n: int, *, seed: int = 0) -> Matrix:
    """A weighted 27-point stencil on an n x n x n grid.

    >>> gf.gallery.diffusion27(2)
    <gpuflow.Matrix float64[8, 8], 64 entries>
    """
    return _on_grid(n, dimensions=3, reach=3, seed=rng.checked_seed(seed))


def mesh2d(n: int, *, seed: int = 0) -> Matrix:
    """The weighted Delaunay mesh of n random points, in reverse Cuthill-McKee order.

    >>> gf.gallery.mesh2d(3)
    <gpuflow.Matrix float64[3, 3], 9 entries>
    """
    from scipy.sparse.csgraph import reverse_cuthill_mckee
    from scipy.spatial import Delaunay

    _require_size(n, 3, lambda: 14 * n, memory_limit())
    random = np.random.default_rng(rng.checked_seed(seed))
    indptr, indices = Delaunay(random.random((n, 2))).vertex_neighbor_vertices
    mesh = sparse.csr_array((np.ones(len(indices), bool), indices, indptr), shape=(n, n))
    order = reverse_cuthill_mckee(mesh, symmetric_mode=True)
    edges = sparse.triu(mesh[order][:, order], format="coo")
    upper = sparse.csr_array((random.uniform(0.5, 1.5, edges.nnz), edges.coords), shape=(n, n))
    weights = upper + upper.T
    laplacian = sparse.diags_array(weights.sum(axis=1) + _SHIFT, format="csr") - weights
    laplacian.sum_duplicates()
    return adopt(laplacian)


def rmat(scale: int, *, seed: int = 0) -> Matrix:
    """An R-MAT (0.57, 0.19, 0.19, 0.05) graph of 2^scale nodes, with 16 edges drawn for each.

    The ids are shuffled and repeated edges are merged. Every entry is 1.

    >>> gf.gallery.rmat(4).shape
    (16, 16)
    """
    import dask

    from .sparse.dask_sources import store_triples

    _require_size(scale, 1, lambda: 32 << min(scale, 64), current_backend().host_memory)
    n, seed = 1 << scale, rng.checked_seed(seed)
    count = min(16 * n, max(_EDGES_AT_ONCE, n // 64))
    parts = [dask.delayed(_rmat_edges)(scale, seed, part, count) for part in range(16 * n // count)]
    return new_matrix(store_triples, parts, (n, n), None, np.float64)


_PROBLEMS: dict[str, Callable[[int], Matrix]] = {
    make.__name__: make for make in (poisson2d, diffusion3d, diffusion27, mesh2d, rmat)
}


def by_name(name: str) -> Matrix:
    """A problem from its name and size, as in "diffusion3d:200".

    >>> gf.gallery.by_name("poisson2d:3").shape
    (9, 9)
    """
    kind, _, size = name.partition(":")
    if kind not in _PROBLEMS or not size.isdecimal():
        raise InputError(
            f"the gallery has no {name!r}; it has NAME:SIZE for {', '.join(_PROBLEMS)}"
        )
    return _PROBLEMS[kind](int(size))


def _require_size(size: int, least: int, entries: Callable[[], int], memory: int) -> None:
    if not isinstance(size, Integral) or size < least:
        raise InputError(f"the size must be a whole number of {least} or more, not {size!r}")
    if entries() * _BYTES_PER_ENTRY > memory:
        raise InputError(f"size {size} needs more than the {memory / 2**30:.0f} GiB that there are")


def _on_grid(n: int, dimensions: int, reach: int, seed: int | None) -> Matrix:
    """A node's neighbours are a step away along up to `reach` axes."""
    steps = tuple(s for s in product((-1, 0, 1), repeat=dimensions) if np.count_nonzero(s) <= reach)
    _require_size(n, 1, lambda: len(steps) * int(n) ** dimensions, current_backend().host_memory)
    return generated(_Stencil(int(n), steps, seed), (int(n) ** dimensions,) * 2)


@dataclass(frozen=True)
class _Stencil:
    n: int
    steps: tuple[tuple[int, ...], ...]
    """In the order of their columns, so the middle one is the node itself."""
    seed: int | None
    """None for weights of 1."""

    def __call__(self, start: int, stop: int) -> sparse.csr_array:
        """A few rows at a time, so that only the result is large."""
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
        steps, middle = np.array(self.steps), len(self.steps) // 2
        strides = self.n ** np.arange(steps.shape[1])[::-1]
        inside = np.ones((len(steps), len(nodes)), bool)
        for along, stride in zip(steps.T, strides, strict=True):
            place = nodes // stride % self.n
            inside[along < 0] &= place > 0
            inside[along > 0] &= place < self.n - 1
        neighbours = nodes + (steps @ strides)[:, None]
        if self.seed is None:
            values = np.full(inside.shape, -1.0)
            values[middle] = len(steps) - 1
            return values, neighbours, inside
        # An edge is numbered by its lower end and its direction, so both ends draw one weight.
        direction = abs(np.arange(len(steps)) - middle)[:, None]
        edges = np.minimum(nodes, neighbours) * len(steps) + direction
        values = (-0.5 - rng.uniform(edges, rng.start_of(self.seed))) * inside
        values[middle] = 0
        values[middle] = _SHIFT - sum(values)
        return values, neighbours, inside


def _rmat_edges(scale: int, seed: int, part: int, count: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng([seed, part])
    sources, targets = ends = np.zeros((2, count), np.uint32 if scale < 32 else np.uint64)
    for _ in range(scale):
        quadrant = random.integers(100, size=count, dtype=np.uint8)
        ends <<= 1
        sources += quadrant >= 76
        targets += (quadrant >= 57) & (quadrant < 76) | (quadrant >= 95)
    # Each round is one to one, so together they shuffle the ids without a table.
    for odd, offset in np.random.default_rng(seed).integers(1 << scale, size=(4, 2)).tolist():
        ends *= odd | 1
        ends += offset
        ends &= (1 << scale) - 1
        ends ^= ends >> (scale + 1) // 2
    return np.ones(count, bool), sources, targets
