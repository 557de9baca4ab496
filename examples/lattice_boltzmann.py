"""Flow along a channel by the D2Q9 lattice-Boltzmann method, checked against Poiseuille's parabola.

Each cell holds nine populations, one for each velocity. A step moves them to their neighbours,
mends those that came from outside the channel, and relaxes them all towards equilibrium. Each
direction has its own boundary kernel. The eight are small and independent, so they share a launch.

    python examples/lattice_boltzmann.py --explain

The reference device runs kernels in Python, cell by cell, so give it --length 7 --width 5.
"""

import argparse
import sys

import numpy as np

import gpuflow as gf

VELOCITIES = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
WEIGHTS = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4
OPPOSITES = [VELOCITIES.index((-cx, -cy)) for cx, cy in VELOCITIES]
TAU = 0.5 + 3**0.5 / 4  # this relaxation time puts a wall exactly half a cell beyond the last one
VISCOSITY = (TAU - 0.5) / 3
PEAK_SPEED = 0.05
TOLERANCE = 1e-4


def moments(f):
    """Density and velocity, in the incompressible model, where pressure is a third of density."""
    ux = f[1] - f[3] + f[5] - f[6] - f[7] + f[8]
    uy = f[2] - f[4] + f[5] + f[6] - f[7] - f[8]
    return sum(f), ux, uy


def collide(f):
    density, ux, uy = moments(f)
    isotropic = density - 1.5 * (ux * ux + uy * uy)
    relaxed = []
    for population, (cx, cy), weight in zip(f, VELOCITIES, WEIGHTS, strict=True):
        along = cx * ux + cy * uy
        equilibrium = weight * (isotropic + 3 * along + 4.5 * along * along)
        relaxed.append(population + (equilibrium - population) / TAU)
    return relaxed


def boundary_kernel(direction, length, width, gradient):
    """Cell (x, y) is row `x * width + y`. The channel's ends are joined, with a pressure jump."""
    cx, cy = VELOCITIES[direction]
    jump = cx * WEIGHTS[direction] * gradient * length

    @gf.kernel
    def boundary(i, opposite, arrived):
        from_x, from_y = i // width - cx, i % width - cy
        if not 0 <= from_y < width:
            arrived[i] = opposite[i]  # what left for the wall bounces back
        elif not 0 <= from_x < length:
            arrived[i] += jump

    return boundary


def simulate(length, width, steps):
    """Each cell's velocity (ux, uy) after so many steps from rest, not yet computed."""
    gradient = 3 * 8 * VISCOSITY * PEAK_SPEED / width**2  # the fall in density, cell to cell
    boundaries = {k: boundary_kernel(k, length, width, gradient) for k in range(1, 9)}
    offsets = [cx * width + cy for cx, cy in VELOCITIES]

    def step(leaving):
        f = [gf.shift(leaving[k], offsets[k], periodic=True) for k in range(9)]
        for k, boundary in boundaries.items():
            f[k] = gf.launch(boundary, leaving[OPPOSITES[k]], out=f[k])
        return collide(f)

    x = np.arange(length).repeat(width)
    density = gf.sync_in(1 - gradient * x, split=gf.split.Block())  # short arrays too are split
    return moments(gf.loop(step, [weight * density for weight in WEIGHTS], steps=steps))[1:]


def main(length=64, width=32, explain=False):
    """Runs on the current engine, and returns whether the flow is Poiseuille's."""
    steps = round(1.2 * width**2 / VISCOSITY)  # the start-up fades as exp(-pi^2 nu t / width^2)
    print(f"{length} x {width} cells, {steps:,} steps")
    velocity = simulate(length, width, steps)
    if explain:
        gf.explain(*velocity)
    ux, uy = (u.reshape(length, width) for u in gf.sync_out(*velocity))
    for speed in ux[length // 2]:
        print(f"{speed:.5f} {'-' * round(50 * speed / PEAK_SPEED)}>")
    y = (np.arange(width) + 0.5) / width
    error = np.hypot(ux - 4 * PEAK_SPEED * y * (1 - y), uy).max() / PEAK_SPEED
    verified = error <= TOLERANCE
    print(f"off the parabola by {error:.1e} of its peak: {'verified' if verified else 'WRONG'}")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=64, help="cells along the channel")
    parser.add_argument("--width", type=int, default=32, help="cells from wall to wall")
    parser.add_argument("--explain", action="store_true", help="print the plan")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.length, options.width, options.explain) else 1)
