"""The benchmarks' matrices: the gallery's, some that it lacks, and files."""

from itertools import product
from pathlib import Path

import numpy as np
from scipy import sparse

import gpuflow as gf

_MATRIX_MARKET = (".mtx", ".mtx.gz")
_CORNERS = np.array(list(product((0, 1), repeat=3)))


def expand(names):
    """A folder stands for the Matrix Market files in it."""
    for name in names:
        if Path(name).is_dir():
            yield from sorted(str(p) for p in Path(name).iterdir() if _is_matrix_market(p.name))
        else:
            yield name


def load(name):
    """SciPy's CSR, from a Matrix Market file, an edge list, or `NAME:SIZE[:DTYPE]`."""
    if Path(name).exists():
        return _read(name)
    if ":" not in name:
        raise SystemExit(f"{name} is neither a file nor NAME:SIZE")
    kind, size, *dtype = name.split(":")
    matrix = _generate(kind, int(size))
    return matrix.astype(*dtype) if dtype else matrix


def _read(path):
    with gf.Engine(device="reference"):
        matrix = (
            gf.csr(path) if _is_matrix_market(path) else gf.read_edges(path).matrix
        ).to_scipy()
    return matrix if matrix.dtype.kind in "fc" else matrix.astype(float)


def _generate(kind, size):
    if kind in _MADE_HERE:
        return _MADE_HERE[kind](size)
    with gf.Engine(device="reference"):
        return gf.gallery.by_name(f"{kind}:{size}").to_scipy()


def _is_matrix_market(name):
    return name.endswith(_MATRIX_MARKET)


def bricks(n):
    """Linear elasticity on n x n x n free nodes in a clamped cube, with three unknowns a node.

    The elements are trilinear cubes, each with a uniform (0.5, 1.5) modulus.
    """
    moduli = np.random.default_rng(0).uniform(0.5, 1.5, (n + 1,) * 3)
    around = np.lib.stride_tricks.sliding_window_view(moduli, (2, 2, 2)).reshape(n**3, 8)
    values = around @ _shares().reshape(8, -1)
    padded = np.pad(np.arange(n**3, dtype=np.int32).reshape(n, n, n), 1, constant_values=-1)
    neighbours = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 3)).reshape(n**3, 27)
    of_node = (3 * neighbours[:, :, None] + np.arange(3, dtype=np.int32)).reshape(n**3, 81)
    columns = of_node.repeat(3, axis=0)
    free = columns >= 0
    indptr = np.r_[0, free.sum(axis=1)].cumsum(dtype=np.int32)
    return sparse.csr_array((values.reshape(free.shape)[free], columns[free], indptr))


def _shares():
    """What each element around a node adds to the node's 3 rows, by neighbour and unknown."""
    stiffness, shares = _cube_stiffness(), np.zeros((8, 3, 3, 3, 3, 3))
    for element, place in enumerate(_CORNERS):
        for corner, (i, j, k) in enumerate(place + _CORNERS):
            shares[element, :, i, j, k] = stiffness[7 - element, :, corner]
    return shares


def _cube_stiffness(poisson_ratio=0.3):
    """By corner, unknown, corner and unknown, for a modulus of 1, by Gauss's rule of 8 points."""
    shear = 1 / (2 + 2 * poisson_ratio)
    lame = 2 * shear * poisson_ratio / (1 - 2 * poisson_ratio)
    signs = 2 * _CORNERS - 1
    hats = (1 + signs[:, None] * signs / np.sqrt(3)) / 2
    gradients = signs * hats.prod(axis=2, keepdims=True) / hats
    pairs = np.einsum("pai,pbj->aibj", gradients, gradients) / 8
    laplacian = np.einsum("akbk,ij->aibj", pairs, np.eye(3))
    return lame * pairs + shear * (pairs.swapaxes(1, 3) + laplacian)


def uniform(n, per_row=16):
    """Uniform (0.5, 1.5) values in columns drawn uniformly. The few repeats are merged."""
    random = np.random.default_rng(0)
    columns = np.sort(random.integers(n, size=(n, per_row), dtype=np.int32)).ravel()
    indptr = np.arange(n + 1, dtype=np.int32) * per_row
    matrix = sparse.csr_array((random.uniform(0.5, 1.5, n * per_row), columns, indptr), (n, n))
    matrix.sum_duplicates()
    return matrix


def bordered(n, reach=4, dense=4):
    """A band of random values whose last rows and columns are dense, as constraints make them."""
    random, m, offsets = np.random.default_rng(0), n - dense, range(-reach, reach + 1)
    band = sparse.dia_array((random.uniform(0.5, 1.5, (len(offsets), m)), offsets), (m, m))
    right, below = (random.uniform(-1, 1, shape) / np.sqrt(n) for shape in ((m, dense), (dense, n)))
    above = sparse.hstack([band.tocsr(), sparse.csr_array(right)])
    return sparse.vstack([above, sparse.csr_array(below)], format="csr")


def text(n, per_row=40, words=None):
    """n documents by n / 5 `words`. A word is at `u**4` of the columns, for a uniform u."""
    random, words = np.random.default_rng(0), words or n // 5
    columns = np.sort((words * random.random((n, per_row)) ** 4).astype(np.int32)).ravel()
    indptr = np.arange(n + 1, dtype=np.int32) * per_row
    matrix = sparse.csr_array((random.uniform(0.5, 1.5, n * per_row), columns, indptr), (n, words))
    matrix.sum_duplicates()
    return matrix


_MADE_HERE = {make.__name__: make for make in (bricks, uniform, bordered, text)}
