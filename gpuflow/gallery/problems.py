"""The problems, by name."""

from collections.abc import Callable
from functools import partial
from itertools import product
from numbers import Integral

import numpy as np
from scipy import sparse

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.host_memory import memory_limit

from ..array import rng
from ..array.array import Array
from ..array.creation import arange
from ..engine.engine import current_backend
from ..sparse.constructors import adopt, generated, new_matrix
from ..sparse.matrix import Matrix
from . import cantilever, stencils

_BYTES_PER_ENTRY = 15
"""About the least that a matrix and its format take together."""
_EDGES_AT_ONCE = 1 << 22


def poisson2d(n: int) -> Matrix:
    """The 5-point Laplacian on an n x n grid, with Dirichlet boundaries.

    >>> gf.gallery.poisson2d(2).to_scipy().toarray()[0]
    array([ 4., -1., -1.,  0.])
    """
    return _on_grid(n, 2, 1, stencils.poisson)


def diffusion3d(n: int, *, seed: int = 0) -> Matrix:
    """A weighted 7-point stencil on an n x n x n grid.

    >>> gf.gallery.diffusion3d(2)
    <gpuflow.Matrix float64[8, 8], 32 entries>
    """
    return _on_grid(n, 3, 1, partial(stencils.weighted, rng.checked_seed(seed)))


def diffusion27(n: int, *, seed: int = 0) -> Matrix:
    """A weighted 27-point stencil on an n x n x n grid.

    >>> gf.gallery.diffusion27(2)
    <gpuflow.Matrix float64[8, 8], 64 entries>
    """
    return _on_grid(n, 3, 3, partial(stencils.weighted, rng.checked_seed(seed)))


def anisotropic(n: int) -> Matrix:
    """Bilinear elements on an n x n grid, with diffusion 1,000 times stronger along 30 degrees.

    >>> gf.gallery.anisotropic(3)
    <gpuflow.Matrix float64[9, 9], 49 entries>
    """
    return _on_grid(n, 2, 2, stencils.anisotropic)


def reservoir(n: int, *, seed: int = 0) -> Matrix:
    """Finite volumes on an n x n x n grid, with layers whose permeabilities span six decades.

    One side of the grid is held at a fixed value.

    >>> gf.gallery.reservoir(2)
    <gpuflow.Matrix float64[8, 8], 32 entries>
    """
    return _on_grid(n, 3, 1, partial(stencils.reservoir, rng.checked_seed(seed)))


def convection(n: int) -> Matrix:
    """Upwind transport in a circling flow on an n x n x n grid.

    The cell Peclet numbers are up to 10.

    >>> gf.gallery.convection(2)
    <gpuflow.Matrix float64[8, 8], 32 entries>
    """
    return _on_grid(n, 3, 1, stencils.convection)


def elasticity(n: int, *, seed: int = 0) -> Matrix:
    """Linear tetrahedra in a cantilever of 2n x n x n jittered nodes, which is held at one end.

    A node's three unknowns are numbered together, and Poisson's ratio is 0.3.

    >>> gf.gallery.elasticity(2).shape
    (36, 36)
    """
    unknowns = _cantilever_unknowns(n)
    rows = partial(cantilever.rows, int(n), rng.checked_seed(seed))
    return generated(rows, (unknowns, unknowns))


def rigid_motions(n: int, *, seed: int = 0) -> Array:
    """The three shifts and three rotations of `elasticity(n)`, for multigrid's `B`.

    >>> gf.gallery.rigid_motions(2).shape
    (36, 6)
    """
    unknowns = _cantilever_unknowns(n)
    return cantilever.motions(int(n), rng.checked_seed(seed), arange(unknowns))


def mesh2d(n: int, *, seed: int = 0) -> Matrix:
    """The weighted Delaunay mesh of n random points, in reverse Cuthill-McKee order.

    The matrix depends on the kind of processor, since SciPy's ordering breaks ties as NumPy's sort
    does there. One seed gives the same mesh everywhere, but may give other row numbers and weights.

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
    laplacian = sparse.diags_array(weights.sum(axis=1) + stencils.SHIFT, format="csr") - weights
    laplacian.sum_duplicates()
    return adopt(laplacian)


def rmat(scale: int, *, seed: int = 0) -> Matrix:
    """An R-MAT (0.57, 0.19, 0.19, 0.05) graph of 2^scale nodes, with 16 edges drawn for each.

    The ids are shuffled and repeated edges are merged. Every entry is 1.

    >>> gf.gallery.rmat(4).shape
    (16, 16)
    """
    import dask

    from ..sparse.dask_sources import store_triples

    _require_size(scale, 1, lambda: 32 << min(scale, 64), current_backend().host_memory)
    n, seed = 1 << scale, rng.checked_seed(seed)
    count = min(16 * n, max(_EDGES_AT_ONCE, n // 64))
    parts = [dask.delayed(_rmat_edges)(scale, seed, part, count) for part in range(16 * n // count)]
    return new_matrix(store_triples, parts, (n, n), None, np.float64)


_PROBLEMS: dict[str, Callable[[int], Matrix]] = {
    make.__name__: make
    for make in (
        poisson2d,
        diffusion3d,
        diffusion27,
        anisotropic,
        reservoir,
        convection,
        elasticity,
        mesh2d,
        rmat,
    )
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


def _cantilever_unknowns(n: int) -> int:
    _require_size(n, 2, lambda: 270 * int(n) ** 3, current_backend().host_memory)
    return cantilever.unknowns(int(n))


def _on_grid(n: int, dimensions: int, reach: int, values: stencils.Values) -> Matrix:
    """A node's neighbours are a step away along up to `reach` axes."""
    steps = tuple(s for s in product((-1, 0, 1), repeat=dimensions) if np.count_nonzero(s) <= reach)
    _require_size(n, 1, lambda: len(steps) * int(n) ** dimensions, current_backend().host_memory)
    return generated(stencils.Stencil(int(n), steps, values), (int(n) ** dimensions,) * 2)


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
