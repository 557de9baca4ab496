"""The stiffest beam that half of the material can make, by topology optimisation (SIMP).

This is the MBB beam of Andreassen et al., "Efficient topology optimization in MATLAB using 88 lines
of code" (2011): its right half, as square elements that each have a density. A step assembles the
stiffness matrix from the densities, solves for the displacements, and moves material to where it
does most good. The steps, their solves and their bisections all run on the devices, in one loop.

    python examples/topology.py --workers 2
"""

import argparse
import sys
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

import gpuflow as gf

VOLUME = 0.5  # the share of the beam that may be material
PENALTY = 3  # makes densities between 0 and 1 poor value
VOID = 1e-4  # the stiffness of no material, which keeps the matrix regular
RADIUS, MOVE, POISSON = 1.5, 0.2, 0.3
BISECTIONS = 50


class Beam(NamedTuple):
    """A fixed degree of freedom has no number, and so no row in the matrices."""

    places: Any  # the row and the column of each term of the stiffness matrix
    terms: Any  # their values in solid material
    elements: Any  # the element that each comes from
    smoothing: Any  # a matrix that averages the densities within `RADIUS`
    load: Any


class Design(NamedTuple):
    x: Any
    displacements: Any
    compliance: Any


def element_stiffness():
    """Of a bilinear square in plane stress, by Gauss's rule. Its corners go anticlockwise."""
    elasticity = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]])
    a, b = corners = np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]])
    stiffness = np.zeros((8, 8))
    for s, t in corners.T / np.sqrt(3):
        strain = np.zeros((3, 8))
        strain[0, ::2] = strain[2, 1::2] = a * (1 + b * t) / 4
        strain[1, 1::2] = strain[2, ::2] = b * (1 + a * s) / 4
        stiffness += strain.T @ elasticity @ strain
    return stiffness / (1 - POISSON**2)


def make_beam(width, height):
    """It is pushed down at its top left, slides along its left edge, and rests on its far end."""
    nodes = np.arange((width + 1) * (height + 1)).reshape(width + 1, height + 1)
    corners = np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], axis=-1)
    is_free = np.ones((nodes.size, 2), bool)
    is_free[nodes[0], 0] = is_free[nodes[-1, 0], 1] = False
    numbers = np.where(is_free, is_free.cumsum().reshape(-1, 2) - 1, -1)
    own = numbers[corners].reshape(-1, 8)
    elements, i, j = np.nonzero((own[:, :, None] >= 0) & (own[:, None, :] >= 0))
    load = np.zeros(is_free.sum())
    load[numbers[nodes[0, -1], 1]] = -1

    centres = KDTree(np.indices((width, height)).reshape(2, -1).T)
    near = centres.sparse_distance_matrix(centres, RADIUS, output_type="ndarray")
    weights = sparse.csr_array((RADIUS - near["v"], (near["i"], near["j"])))
    smoothing = sparse.diags_array(1 / weights.sum(1)) @ weights
    places = own[elements, i], own[elements, j]
    return Beam(places, element_stiffness()[i, j], elements, smoothing, load)


def optimise(beam, steps, csr, solve, loop):
    """The last three are gpuflow's functions, or SciPy's and Python's."""
    (rows, columns), terms, elements, smoothing, load = beam
    count = smoothing.shape[0]
    smoothing = csr(smoothing)
    cost = smoothing.T @ np.ones(count)  # of each variable, in material

    def step(old):
        density = smoothing @ old.x
        stiffness = VOID + (1 - VOID) * density**PENALTY
        u = solve(csr((stiffness[elements] * terms, (rows, columns))), load, old.displacements)
        energy = np.bincount(elements, u[rows] * terms * u[columns], count)
        benefit = smoothing.T @ (PENALTY * (1 - VOID) * density ** (PENALTY - 1) * energy)

        # The optimality criteria: at the right price of material, the design uses just its share.
        def design_at(price):
            wanted = old.x * np.sqrt(np.maximum(benefit, 0) / (price * cost))
            return np.clip(wanted, np.maximum(old.x - MOVE, 0), np.minimum(old.x + MOVE, 1))

        def bisect(prices):
            low, high = prices
            middle = np.sqrt(low * high)
            is_cheap = cost @ design_at(middle) > VOLUME * count
            return np.where(is_cheap, middle, low), np.where(is_cheap, high, middle)

        _, price = loop(bisect, (1e-9, 1e9), steps=BISECTIONS)
        return Design(design_at(price), u, load @ u)

    end = loop(step, Design(np.full(count, VOLUME), np.zeros_like(load), 0.0), steps=steps)
    return smoothing @ end.x, end.compliance


def on_devices(beam, steps):
    """The densities, and the compliance before the last step. Both are lazy."""

    def solve(K, load, guess):
        u, info = gf.linalg.cg(K, load, guess, rtol=1e-9, M="jacobi")
        return gf.check(info == 0, u, "the displacements did not converge")

    return optimise(beam._replace(load=gf.sync_in(beam.load)), steps, gf.csr, solve, gf.loop)


def with_scipy(beam, steps):
    def loop(step, state, steps):
        for _ in range(steps):
            state = step(state)
        return state

    return optimise(beam, steps, sparse.csr_array, lambda K, load, _: spsolve(K, load), loop)


def picture(density, height):
    """Two rows of elements make one of characters."""
    shades = np.array(list(" .:#"))[np.minimum(4 * density, 3).astype(int)]
    return "\n".join(map("".join, shades.reshape(-1, height).T[::-2]))


def main(width=60, height=20, steps=40):
    """Runs on the current engine, and returns whether the design is SciPy's."""
    beam = make_beam(width, height)
    density, compliance = gf.sync_out(*on_devices(beam, steps))
    expected, its_compliance = with_scipy(beam, steps)
    off = abs(density - expected).max()
    verified = off <= 1e-5 and abs(compliance / its_compliance - 1) <= 1e-6
    print(picture(density, height))
    print(f"compliance {compliance:.2f}, with densities off SciPy's by {off:.1e}: ", end="")
    print("verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=60, help="elements along the half beam")
    parser.add_argument("--height", type=int, default=20, help="elements across it")
    parser.add_argument("--steps", type=int, default=40, help="updates of the design")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.width, options.height, options.steps) else 1)
