"""The CG kernel of the NAS Parallel Benchmarks.

It estimates the smallest eigenvalue of a random sparse matrix by inverse iteration, with 25 steps
of conjugate gradients for each solve, and checks the result against the published one.

    python examples/nas_cg.py A --workers 2
"""

import argparse
import sys
import time
from typing import NamedTuple

import numpy as np
from scipy import sparse

import gpuflow as gf


class Problem(NamedTuple):
    n: int
    nonzeros: int
    iterations: int
    shift: float
    zeta: float


CLASSES = {
    "S": Problem(1_400, 7, 15, 10.0, 8.5971775078648),
    "W": Problem(7_000, 8, 15, 12.0, 10.362595087124),
    "A": Problem(14_000, 11, 15, 20.0, 17.130235054029),
    "B": Problem(75_000, 13, 75, 60.0, 22.712745482631),
}
RCOND = 0.1
CG_STEPS = 25
TOLERANCE = 1e-10


def random_numbers():
    """The benchmark's generator, x = 5^13 x mod 2^46. Products wrap at 2^64, which is harmless."""
    powers, state = np.cumprod(np.full(4096, 5**13, np.uint64)), np.uint64(314_159_265)
    while True:
        states = powers * state % 2**46
        state = states[-1]
        yield from (states / 2**46).tolist()


def make_matrix(problem):
    """A weighted sum of the outer products of n random sparse vectors, with a shifted diagonal."""
    n, random = problem.n, random_numbers()
    next(random)  # the benchmark discards its first number
    span = 1 << (n - 1).bit_length()
    offsets, positions, values = [0], [], []
    for i in range(n):
        vector = {}
        while len(vector) < problem.nonzeros:
            value, position = next(random), int(span * next(random))
            if position < n:
                vector.setdefault(position, value)
        vector[i] = 0.5
        positions += vector.keys()
        values += vector.values()
        offsets.append(len(values))
    vectors = sparse.csr_array((values, positions, offsets), shape=(n, n))
    weights = sparse.diags_array(RCOND ** (np.arange(n) / n))
    return vectors.T @ weights @ vectors + (RCOND - problem.shift) * sparse.eye_array(n)


def solve(A, x):
    def step(state):
        z, r, p, rho = state
        q = A @ p
        alpha = rho / (p @ q)
        z, r = z + alpha * p, r - alpha * q
        next_rho = r @ r
        return z, r, r + next_rho / rho * p, next_rho

    return gf.loop(step, (np.zeros_like(x), x, x, x @ x), steps=CG_STEPS)[0]


def estimate(A, problem):
    def step(state):
        x, _ = state
        z = solve(A, x)
        return z / np.linalg.norm(z), problem.shift + 1 / (x @ z)

    return float(gf.loop(step, (np.ones(problem.n), 0.0), steps=problem.iterations)[1])


def main(name="S", format=None):
    """Runs one class on the current engine, and returns whether its result is the published one."""
    problem = CLASSES[name]
    A = gf.csr(make_matrix(problem), format=format)
    print(f"class {name}: {problem.n:,} rows, {A.nnz:,} entries")
    estimate(A, problem._replace(iterations=1))  # untimed, as in the benchmark: it prepares A
    start = time.perf_counter()
    zeta = estimate(A, problem)
    seconds = time.perf_counter() - start
    error = abs(zeta - problem.zeta)
    verified = error <= TOLERANCE
    print(f"{problem.iterations} iterations in {seconds:.3f} s")
    print(f"zeta {zeta:.13f}, off by {error:.1e}: {'verified' if verified else 'WRONG'}")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="S", choices=CLASSES, help="the problem's class")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    parser.add_argument("--format", choices=["auto", "cusparse"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.name, options.format) else 1)
