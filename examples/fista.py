"""Sharpens a blurred, noisy picture of bright and dark spots, by FISTA with bounds.

It minimises |A x - b|^2 / 2 + penalty |x|_1 for -1 <= x <= 1, where the sparse matrix A blurs.
The penalty starts high and falls in stages, each of which restarts the momentum from the last
one's answer. The step size, the stages and their histories are all computed on the devices.

    python examples/fista.py --workers 2
"""

import argparse
import sys

import numpy as np
from numpy.linalg import norm
from scipy import sparse
from scipy.optimize import Bounds, minimize

import gpuflow as gf

PENALTIES = (0.04, 0.01, 0.0025, 0.0025)
BOUND = 1.0


def make_problem(side):
    """A Gaussian blur, and what a camera sees through it. Some spots are beyond the bounds."""
    random, pixels = np.random.default_rng(0), side**2
    offsets = np.arange(-2, 3)
    bell = np.exp(-(offsets**2) / 2)
    line = sparse.diags_array(bell / bell.sum(), offsets=offsets, shape=(side, side))
    blur = sparse.kron(line, line, format="csr")
    spots = random.choice([-1.3, -0.7, 0.7, 1.3], pixels) * (random.random(pixels) < 0.04)
    return blur, blur @ spots + random.normal(0, 0.002, pixels)


def objective(A, b, x, penalty):
    return norm(A @ x - b) ** 2 / 2 + penalty * abs(x).sum()


def largest_curvature(A, steps):
    """The largest eigenvalue of A.T @ A, by power iteration, which approaches it from below."""
    v = gf.loop(lambda v: A.T @ (A @ v) / norm(v), gf.random(A.shape[1], seed=0), steps=steps)
    return norm(v)


def fista(A, b, x, penalty, rate, steps):
    """Beck and Teboulle's iteration from x. Returns the last x, and each step's objective."""

    def step(state, _):
        x, ahead, t = state
        moved = ahead - rate * (A.T @ (A @ ahead - b))
        new_x = np.sign(moved) * np.clip(abs(moved) - rate * penalty, 0, BOUND)
        new_t = (1 + np.sqrt(1 + 4 * t**2)) / 2
        ahead = new_x + (t - 1) / new_t * (new_x - x)
        return (new_x, ahead, new_t), objective(A, b, new_x, penalty)

    (x, _, _), history = gf.scan(step, (x, x, 1.0), steps=steps)
    return x, history


def sharpen(blur, seen, penalties, steps, power_steps=20):
    """The picture, and the objectives with a row for each stage."""
    A, b, penalties = gf.csr(blur), gf.sync_in(seen), gf.sync_in(penalties)
    rate = 0.95 / largest_curvature(A, power_steps)

    def stage(x, penalty):
        return fista(A, b, x, penalty, rate, steps)

    return gf.sync_out(*gf.scan(stage, gf.zeros(A.shape[1]), penalties))


def sharpen_by_scipy(blur, seen, penalty):
    """As a difference of two pictures that are not negative, the problem is smooth."""

    def with_gradient(parts):
        misfit = blur @ np.subtract(*np.split(parts, 2)) - seen
        slope = blur.T @ misfit
        return misfit @ misfit / 2 + penalty * parts.sum(), np.append(slope, -slope) + penalty

    start, tight = np.zeros(2 * blur.shape[1]), {"ftol": 0, "gtol": 1e-9}
    found = minimize(with_gradient, start, jac=True, bounds=Bounds(0, BOUND), options=tight)
    return np.subtract(*np.split(found.x, 2))


def main(side=64, steps=600):
    """Runs on the current engine, and returns whether the picture is the minimum."""
    blur, seen = make_problem(side)
    x, histories = sharpen(blur, seen, PENALTIES, steps)
    shown = np.unique(np.geomspace(1, steps, 6).round().astype(int))
    print("objective at step", *(f"{step:11}" for step in shown))
    for penalty, history in zip(PENALTIES, histories, strict=True):
        print(f"penalty {penalty:<9}", *(f"{value:11.8f}" for value in history[shown - 1]))
    print(f"{np.count_nonzero(x)} of {x.size} pixels are spots, {sum(abs(x) == BOUND)} at a bound")
    from_scipy = abs(x - sharpen_by_scipy(blur, seen, PENALTIES[-1])).max()
    verified = from_scipy <= 1e-3
    print(f"off SciPy's L-BFGS-B by {from_scipy:.1e}:", "verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=64, help="pixels along the picture's side")
    parser.add_argument("--steps", type=int, default=600, help="iterations of each stage")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.side, options.steps) else 1)
