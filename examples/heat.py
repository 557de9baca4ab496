"""Heat flow in a square plate with cold edges, by linear finite elements on triangles.

Each Crank-Nicolson step solves (M + dt K / 2) u' = (M - dt K / 2) u by conjugate gradients. The
whole run is one loop on the devices, which hands over a snapshot to draw every 100 steps.

    python examples/heat.py --workers 2
"""

import argparse
import sys

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

import gpuflow as gf

DT = 5e-5
SNAPSHOT_STEPS = 100
# Amplitudes of sin(m pi x) sin(n pi y), by (m, n). They add up to two hot spots.
MODES = {(1, 1): 0.6, (2, 2): 0.5, (3, 3): 0.2, (1, 3): 0.1, (3, 1): 0.1}
SHADES = np.array(list(" .:-=+*#%@"))


def exact(points, time):
    x, y = np.pi * points.T
    return sum(
        amplitude * np.sin(m * x) * np.sin(n * y) * np.exp(-(m * m + n * n) * np.pi**2 * time)
        for (m, n), amplitude in MODES.items()
    )


def make_mesh(cells):
    """The unit square in cells x cells squares of two triangles: points, triangles, inner nodes."""
    node = np.arange((cells + 1) ** 2).reshape(cells + 1, -1)
    points = np.column_stack([node.ravel() % (cells + 1), node.ravel() // (cells + 1)]) / cells
    a, b, c, d = node[:-1, :-1], node[:-1, 1:], node[1:, 1:], node[1:, :-1]
    return points, np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3), node[1:-1, 1:-1].ravel()


def assemble(points, triangles, inner):
    """The mass and stiffness matrices of the inner nodes, since the others stay at zero."""
    facing = points[triangles[:, [2, 0, 1]]] - points[triangles[:, [1, 2, 0]]]  # a corner's edge
    area = abs(np.linalg.det(facing[:, :2]))[:, None, None] / 2
    mass = area * (1 + np.eye(3)) / 12
    stiffness = facing @ facing.transpose(0, 2, 1) / (4 * area)
    places = np.repeat(triangles, 3, axis=1).ravel(), np.tile(triangles, 3).ravel()
    return [sparse.csr_array((each.ravel(), places))[inner][:, inner] for each in (mass, stiffness)]


def draw(step, temperature):
    side = round(len(temperature) ** 0.5)
    rows, columns = (np.linspace(0, side - 1, count).round().astype(int) for count in (16, 40))
    picture = temperature.reshape(side, side)[np.ix_(rows[::-1], columns)]
    print(f"step {step}, t = {step * DT:.4f}, hottest {temperature.max():.3f}")
    for line in SHADES[np.digitize(picture, np.linspace(0, 1, len(SHADES) + 1)[1:-1])]:
        print(f"|{''.join(line)}|")


def advance(temperature, implicit, explicit, steps, show=draw):
    """Takes so many steps, and leaves the result in the NumPy array `temperature`."""
    A, B = gf.csr(implicit), gf.csr(explicit)

    def step(state):
        done, u = state
        u, info = gf.linalg.cg(A, B @ u, x0=u, rtol=1e-10)
        u = gf.check(info.converged, u, "a step's solve did not converge")
        gf.tap(show, done + 1, u, when=(done + 1) % SNAPSHOT_STEPS == 0)
        return done + 1, u

    with gf.region(u=temperature) as mirror:
        mirror.sync_in("u")
        _, mirror["u"] = gf.loop(step, (0, mirror["u"]), steps=steps)
        mirror.sync_out("u")


def advance_by_scipy(u, implicit, explicit, steps):
    factors = splu(implicit.tocsc())
    for _ in range(steps):
        u = factors.solve(explicit @ u)
    return u


def main(cells=64, steps=400):
    """Runs on the current engine, and returns whether the final temperature is right."""
    points, triangles, inner = make_mesh(cells)
    mass, stiffness = assemble(points, triangles, inner)
    implicit, explicit = mass + DT / 2 * stiffness, mass - DT / 2 * stiffness
    print(f"{len(triangles):,} triangles, {len(inner):,} unknowns")
    temperature = exact(points[inner], 0)
    by_scipy = advance_by_scipy(temperature, implicit, explicit, steps)
    draw(0, temperature)
    advance(temperature, implicit, explicit, steps)
    from_scipy = abs(temperature - by_scipy).max()
    from_exact = abs(temperature - exact(points[inner], steps * DT)).max()
    verified = from_scipy <= 1e-7 and from_exact <= 4 / cells**2  # the elements are second order
    print(f"off SciPy by {from_scipy:.1e}, and the exact solution by {from_exact:.1e}: ", end="")
    print("verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=64, help="squares along the plate's side")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.cells, options.steps) else 1)
