"""Electromagnetic waves in a metal box, by Yee's finite-difference time-domain method.

Each component of E lies along the cells' edges, and each of H across their faces, so the six arrays
have six shapes. A curl is differences of slices. Each component's update is one kernel, and a
worker gets one plane of cells from its neighbour.

    python examples/fdtd.py --workers 2
"""

import argparse
import sys

import numpy as np

import gpuflow as gf

DT = 0.5  # in the time that light takes to cross a cell; above 3^-1/2 the method is unstable
HALF_WAVES = np.array([1, 2, 3])
INNER = np.s_[:, 1:-1, 1:-1], np.s_[1:-1, :, 1:-1], np.s_[1:-1, 1:-1]
"""Where each component of E is not along a wall, which holds it at zero."""


def curl(x, y, z):
    return (
        np.diff(z, axis=1) - np.diff(y, axis=2),
        np.diff(x, axis=2) - np.diff(z, axis=0),
        np.diff(y, axis=0) - np.diff(x, axis=1),
    )


def step(fields):
    E, H = fields
    hx, hy, hz = (h - DT * change for h, change in zip(H, curl(*E), strict=True))
    changes = (
        np.diff(hz[:, :, 1:-1], axis=1) - np.diff(hy[:, 1:-1], axis=2),
        np.diff(hx[1:-1], axis=2) - np.diff(hz[:, :, 1:-1], axis=0),
        np.diff(hy[:, 1:-1], axis=0) - np.diff(hx[1:-1], axis=1),
    )
    E = tuple(e.at[inner].add(DT * c) for e, inner, c in zip(E, INNER, changes, strict=True))
    return E, (hx, hy, hz)


def standing_wave(cells):
    """A mode of the box: its E, and the angle that its phase turns through in a step."""
    k = np.pi * HALF_WAVES / cells
    on_the_grid = 2 * np.sin(k / 2)
    amplitudes = np.cross(on_the_grid, [1, 1, 1]) / np.linalg.norm(on_the_grid)
    sines = [np.sin(own * gf.arange(cells + 1)) for own in k]
    cosines = [np.cos(own * (gf.arange(cells) + 0.5)) for own in k]
    factors = ([cosines[a] if a == axis else sines[a] for a in range(3)] for axis in range(3))
    E = tuple(a * np.einsum("i,j,k", *f) for a, f in zip(amplitudes, factors, strict=True))
    return E, 2 * np.arcsin(DT * np.linalg.norm(on_the_grid) / 2)


def main(cells=96, steps=500):
    """Runs on the current engine, and returns whether the wave has kept its shape and phase."""
    first, angle = standing_wave(cells)
    E, _ = gf.loop(step, (first, tuple(map(np.zeros_like, curl(*first)))), steps=steps)
    factor = np.cos(angle * (steps + 0.5)) / np.cos(angle / 2)
    errors = [abs(e - factor * e0).max() for e, e0 in zip(E, first, strict=True)]
    error = float(np.stack(errors).max())
    verified = error <= 1e-10
    print(f"{cells}^3 cells, {steps} steps, {steps * angle / (2 * np.pi):.1f} periods")
    print(f"off the grid's exact wave by {error:.1e}:", "verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=96, help="along each edge of the box")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.cells, options.steps) else 1)
