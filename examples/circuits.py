"""How a circuit's output spreads with its resistors' tolerance: 10,000 systems solved at once.

Resistors join each pair of its 50 nodes, and a diode leaks from each node to the ground. A current
enters at the first node. Each Newton step solves a dense system for each circuit, and the circuits
are split among the workers.

    python examples/circuits.py --workers 2
"""

import argparse
import sys

import numpy as np
from scipy.optimize import root

import gpuflow as gf

TOLERANCE = 0.05  # a resistor's standard deviation
LEAK, THERMAL_VOLTAGE, CURRENT = 1e-9, 0.026, 0.01


def conductances(count, nodes):
    """Each circuit's nodal matrix. Nodes that are further apart have weaker links."""
    apart = abs(np.subtract.outer(*[np.arange(nodes)] * 2))
    links = np.triu(1 + TOLERANCE * gf.normal((count, nodes, nodes), seed=0), 1) / (1 + apart) ** 4
    links = links + links.mT
    return links.sum(axis=2)[:, None] * np.eye(nodes) - links


def excess(G, volts):
    """The current that leaves each node, less what enters. It serves NumPy's arrays too."""
    entering = CURRENT * (np.arange(volts.shape[-1]) == 0)
    return np.einsum("...ij,...j", G, volts) + LEAK * np.expm1(volts / THERMAL_VOLTAGE) - entering


def operating_points(G):
    def step(volts):
        diodes = LEAK / THERMAL_VOLTAGE * np.exp(volts / THERMAL_VOLTAGE)
        jacobian = G + diodes[:, None] * np.eye(G.shape[-1])
        return volts - np.linalg.solve(jacobian, excess(G, volts)[..., None])[..., 0]

    def is_solved(volts):
        return abs(excess(G, volts)).max() <= 1e-10 * CURRENT

    # From above, Newton's method never overshoots a diode's exponential.
    start = gf.full(G.shape[:2], THERMAL_VOLTAGE * np.log1p(CURRENT / LEAK))
    volts = gf.loop(step, start, steps=50, until=is_solved)
    return gf.check(is_solved(volts), volts, "Newton's method has not converged")


def main(count=10_000, nodes=50):
    """Runs on the current engine, and returns whether some of the circuits have SciPy's answer."""
    G = conductances(count, nodes).persist()
    volts = operating_points(G)
    outputs, some = np.sort(volts[:, -1]), np.s_[:: max(1, count // 5)]
    low, middle, high = (outputs[round(share * (count - 1))] for share in (0.01, 0.5, 0.99))
    low, middle, high, matrices, found = gf.sync_out(low, middle, high, G[some], volts[some])
    print(f"{count:,} circuits give {middle:.5f} V, and 98% from {low:.5f} to {high:.5f}")
    by_scipy = [root(lambda v, M=M: excess(M, v), np.full(nodes, 0.35)).x for M in matrices]
    error = abs(found - by_scipy).max()
    verified = error <= 1e-7
    print(f"off SciPy by {error:.1e} V:", "verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000, help="circuits")
    parser.add_argument("--nodes", type=int, default=50, help="of each circuit")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.count, options.nodes) else 1)
