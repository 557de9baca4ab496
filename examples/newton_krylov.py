"""The potential around strong charges in an electrolyte, by Jacobian-free Newton-Krylov.

The Poisson-Boltzmann equation is -laplace(u) + k^2 sinh(u) = charge, with u = 0 on the edges of
the unit square. Each Newton step is a loose GMRES solve, in which a product with the Jacobian is a
difference of two residuals. Full steps would overshoot, so a line search halves them. Newton's
loop, GMRES and the search all run on the devices, as one task a worker.

    python examples/newton_krylov.py --workers 2
"""

import argparse
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import norm
from scipy import sparse
from scipy.sparse.linalg import spsolve

import gpuflow as gf

SCREENING = 100  # k^2
PEAK = 6
LOOSEST, DECREASE, NUDGE = 0.1, 1e-4, 1e-8


class Iterate(NamedTuple):
    u: Any
    residual: Any
    forcing: Any  # the share of the residual that the next linear solve may leave
    steps: Any


def show_step(step, size, iterations, length):
    print(f"step {step:2}: residual {size:.1e}, {iterations:3} GMRES iterations, length {length:g}")


def line_search(F, u, direction, size):
    """The first of the lengths 1, 1/2, 1/4, ... that lowers the residual enough, with that."""

    def trial(length):
        return length, F(u + length * direction)

    def is_enough(tried):
        length, residual = tried
        return norm(residual) <= (1 - DECREASE * length) * size  # false after an overflow

    tried = gf.loop(lambda tried: trial(tried[0] / 2), trial(1.0), steps=30, until=is_enough)
    return gf.check(is_enough(tried), tried, "no step along Newton's direction lowers the residual")


def newton_krylov(F, u, rtol=1e-10, maxiter=50, show=show_step):
    """A root of F, a function from array to array, starting from u."""
    start = Iterate(u, F(u), LOOSEST, 0)
    tolerance = rtol * norm(start.residual)

    def step(old):
        size = norm(old.residual)

        def jacobian(v):
            h = NUDGE * (1 + norm(old.u)) / np.where(norm(v) > 0, norm(v), 1)
            return (F(old.u + h * v) - old.residual) / h

        # A solve that falls short still points downhill, so the line search is its judge.
        direction, info = gf.linalg.gmres(jacobian, -old.residual, rtol=old.forcing, maxiter=20)
        length, residual = line_search(F, old.u, direction, size)
        gf.tap(show, old.steps + 1, norm(residual), info.iterations, length)
        # Eisenstat and Walker's rule tightens the solves as Newton's method speeds up.
        forcing = np.maximum(0.9 * (norm(residual) / size) ** 2, tolerance / norm(residual) / 2)
        forcing = np.clip(forcing, 1e-5, LOOSEST)  # the differences have few digits
        return Iterate(old.u + length * direction, residual, forcing, old.steps + 1)

    def is_solved(iterate):
        return norm(iterate.residual) <= tolerance

    end = gf.loop(step, start, steps=maxiter, until=is_solved)
    return gf.check(is_solved(end), end.u, f"Newton's method needs over {maxiter} steps")


def make_problem(side):
    """On side x side inner points: -laplace, a charge, and the potential that it is made for."""
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    angles = np.pi * np.arange(1, side + 1) / (side + 1)
    exact = PEAK * np.outer(np.sin(angles), np.sin(2 * angles)).ravel()
    charge = 5 * np.pi**2 * exact + SCREENING * np.sinh(exact)
    return sparse.kronsum(line, line, format="csr") * (side + 1) ** 2, charge, exact


def equation(stiffness, charge):
    """The same function serves NumPy's arrays and gpuflow's."""
    return lambda u: stiffness @ u + SCREENING * np.sinh(u) - charge


def main(side=64):
    """Runs on the current engine, and returns whether the potential is right."""
    stiffness, charge, exact = make_problem(side)
    F = equation(gf.csr(stiffness), gf.sync_in(charge))
    u = newton_krylov(F, gf.zeros(side**2)).compute()
    # Near a root, a direct solve with the true Jacobian gives the distance to it.
    jacobian = stiffness + sparse.diags_array(SCREENING * np.cosh(u))
    from_root = abs(spsolve(jacobian, equation(stiffness, charge)(u))).max()
    from_exact = abs(u - exact).max()
    verified = from_root <= 1e-7 and from_exact <= 4 / side**2  # the stencil is second order
    print(f"off the root by {from_root:.1e}, and the exact solution by {from_exact:.1e}: ", end="")
    print("verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=64, help="grid points along the square's side")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.side) else 1)
