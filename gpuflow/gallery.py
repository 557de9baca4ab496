"""Model problems, made from a seed. `gallery.by_name("poisson2d:1024")` is `poisson2d(1024)`.

A *weighted* matrix is a graph Laplacian with a uniform (0.5, 1.5) weight on each edge, plus 1e-4
on the diagonal. It is positive definite, and its values do not repeat.
"""

from collections.abc import Callable
from itertools import product
from numbers import Integral

import numpy as np
import psutil
from scipy import sparse

from gpuflow_workers.errors import InputError

from .graph.matrix import Matrix, adopt

__all__ = ["by_name", "diffusion3d", "diffusion27", "mesh2d", "poisson2d", "rmat"]

_BYTES_PER_ENTRY = 30
"""About the least that building a matrix takes at its peak."""


def poisson2d(n: int) -> Matrix:
    """The 5-point Laplacian on an n x n grid, with Dirichlet boundaries."""
    _require_size(n, 1, lambda: 5 * n**2)
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n), format="csr")
    return _finished(sparse.kronsum(line, line, format="csr"))


def diffusion3d(n: int, seed: int = 0) -> Matrix:
    """A weighted 7-point stencil on an n x n x n grid."""
    _require_size(n, 1, lambda: 7 * n**3)
    return _stencil(n, [(0, 0, 1), (0, 1, 0), (1, 0, 0)], seed)


def diffusion27(n: int, seed: int = 0) -> Matrix:
    """A weighted 27-point stencil on an n x n x n grid."""
    _require_size(n, 1, lambda: 27 * n**3)
    return _stencil(n, [step for step in product((-1, 0, 1), repeat=3) if step > (0, 0, 0)], seed)


def mesh2d(n: int, seed: int = 0) -> Matrix:
    """The weighted Delaunay mesh of n random points, in reverse Cuthill-McKee order."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee
    from scipy.spatial import Delaunay

    _require_size(n, 3, lambda: 7 * n)
    random = np.random.default_rng(seed)
    indptr, indices = Delaunay(random.random((n, 2))).vertex_neighbor_vertices
    mesh = sparse.csr_array((np.ones(len(indices), bool), indices, indptr), shape=(n, n))
    order = reverse_cuthill_mckee(mesh, symmetric_mode=True)
    edges = sparse.triu(mesh[order][:, order], format="coo")
    return _laplacian(edges.row, edges.col, n, random)


def rmat(scale: int, seed: int = 0) -> Matrix:
    """An R-MAT (0.57, 0.19, 0.19, 0.05) graph of 2^scale nodes, with 16 edges drawn for each.

    The ids are shuffled and repeated edges are merged. Every entry is 1.
    """
    _require_size(scale, 1, lambda: 16 << min(scale, 64))
    random, n = np.random.default_rng(seed), 1 << scale
    sources, targets = np.zeros((2, 16 * n), np.int32)
    for _ in range(scale):
        quadrant = random.integers(100, size=16 * n, dtype=np.uint8)
        sources <<= 1
        targets <<= 1
        sources += quadrant >= 76
        targets += (quadrant >= 57) & (quadrant < 76) | (quadrant >= 95)
    ids = random.permutation(n).astype(np.int32)
    edges = sparse.csr_array((np.ones(16 * n, bool), (ids[sources], ids[targets])), shape=(n, n))
    return _finished(edges.astype(np.float64))


_PROBLEMS: dict[str, Callable[[int], Matrix]] = {
    make.__name__: make for make in (poisson2d, diffusion3d, diffusion27, mesh2d, rmat)
}


def by_name(name: str) -> Matrix:
    """A problem from its name and size, as in "diffusion3d:200"."""
    kind, _, size = name.partition(":")
    if kind not in _PROBLEMS or not size.isdecimal():
        raise InputError(
            f"the gallery has no {name!r}; it has NAME:SIZE for {', '.join(_PROBLEMS)}"
        )
    return _PROBLEMS[kind](int(size))


def _require_size(size: int, least: int, entries: Callable[[], int]) -> None:
    if not isinstance(size, Integral) or size < least:
        raise InputError(f"the size must be a whole number of {least} or more, not {size!r}")
    memory = psutil.virtual_memory().total
    if entries() * _BYTES_PER_ENTRY > memory:
        raise InputError(f"size {size} needs more than this machine's {memory / 2**30:.0f} GiB")


def _stencil(n: int, steps: list[tuple[int, ...]], seed: int) -> Matrix:
    nodes = np.arange(n**3, dtype=sparse.get_index_dtype(maxval=n**3)).reshape(n, n, n)

    def shifted(step: tuple[int, ...], sign: int) -> np.ndarray:
        return nodes[tuple(slice(max(0, sign * d), n + min(0, sign * d)) for d in step)].ravel()

    first, second = (np.concatenate([shifted(step, sign) for step in steps]) for sign in (-1, 1))
    return _laplacian(first, second, n**3, np.random.default_rng(seed))


def _laplacian(
    first: np.ndarray, second: np.ndarray, n: int, random: np.random.Generator
) -> Matrix:
    upper = sparse.csr_array((random.uniform(0.5, 1.5, len(first)), (first, second)), shape=(n, n))
    weights = upper + upper.T
    return _finished(sparse.diags_array(weights.sum(axis=1) + 1e-4, format="csr") - weights)


def _finished(matrix: sparse.csr_array) -> Matrix:
    matrix = sparse.csr_array(matrix)
    matrix.sum_duplicates()
    return adopt(matrix)
