"""The stiffness matrix of a beam of tetrahedra. Its first layer of nodes is held, and left out."""

from itertools import permutations
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow_workers.contract.csr import assembled

from ..array import rng

_JITTER = 0.15
_LAME, _SHEAR = 1.5, 1.0
_CUBES_AT_ONCE = 1 << 12


def unknowns(n: int) -> int:
    return 3 * (2 * n - 1) * n * n


def rows(n: int, seed: int, start: int, stop: int) -> sparse.csr_array:
    """Rows `start` to `stop`, assembled in slabs of layers that do not depend on the workers."""
    thickness = max(1, _CUBES_AT_ONCE // n**2)
    height = 3 * n * n * thickness
    slabs = [
        _slab(n, seed, 1 + at * thickness, thickness)[
            max(start - at * height, 0) : stop - at * height
        ]
        for at in range(start // height, -(-stop // height))
    ]
    whole = sparse.vstack([sparse.csr_array((0, unknowns(n))), *slabs], format="csr")
    return assembled(whole.data, whole.indices, whole.indptr, unknowns(n))


def motions(n: int, seed: int, row: Any) -> Any:
    """The six rigid motions at these rows, whose numbers are a NumPy array or a `gf.Array`."""
    points, axis = _points(n, seed, n * n + row // 3), row % 3
    shifts = [1.0 * (axis == a) for a in range(3)]
    turns = [shifts[a - 1] * points[a - 2] - shifts[a - 2] * points[a - 1] for a in range(3)]
    return np.column_stack(shifts + turns)


def _points(n: int, seed: int, nodes: Any) -> list[Any]:
    """The nodes' jittered coordinates, measured from the middle of the beam."""
    places = nodes // n**2 - n, nodes // n % n - n / 2, nodes % n - n / 2
    draws = (rng.uniform(3 * nodes + axis, rng.start_of(seed)) for axis in range(3))
    return [place + _JITTER * (2 * draw - 1) for place, draw in zip(places, draws, strict=True)]


def _slab(n: int, seed: int, first: int, thickness: int) -> sparse.csr_array:
    """The rows of some layers. Each cube is cut into six tetrahedra around its diagonal."""
    stop, strides = min(first + thickness, 2 * n), np.array([n * n, n, 1])
    layers, side = np.arange(first - 1, min(stop, 2 * n - 1)), np.arange(n - 1)
    cubes = (layers[:, None, None] * n * n + side[:, None] * n + side).ravel()
    paths = np.array([np.cumsum([0, *order]) for order in permutations(strides)])
    corners = (cubes[:, None, None] + paths).reshape(-1, 4)
    points = np.stack(_points(n, seed, corners), axis=-1)
    affine = np.concatenate([points - points[:, :1], np.ones((len(points), 4, 1))], axis=-1)
    slopes = np.linalg.inv(affine)[:, :3].swapaxes(1, 2)
    slopes = slopes * np.sqrt(abs(np.linalg.det(affine)) / 6)[:, None, None]
    pairs = np.einsum("tai,tbj->tabij", slopes, slopes)
    traces = np.einsum("tabkk->tab", pairs)[..., None, None] * np.eye(3)
    blocks = _LAME * pairs + _SHEAR * (pairs.swapaxes(3, 4) + traces)
    of_row, of_column = np.broadcast_arrays(corners[:, :, None], corners[:, None, :])
    kept = (of_row >= first * n * n) & (of_row < stop * n * n) & (of_column >= n * n)
    i = 3 * (of_row[kept] - first * n * n)[:, None, None] + np.arange(3)[:, None]
    j = 3 * (of_column[kept] - n * n)[:, None, None] + np.arange(3)
    coords = tuple(x.ravel() for x in np.broadcast_arrays(i, j))
    return sparse.csr_array(
        (blocks[kept].ravel(), coords), (3 * n * n * (stop - first), unknowns(n))
    )
