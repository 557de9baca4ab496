"""How every figure is taken, checked and printed."""

import statistics
import time

import numpy as np

SOLVED = (
    "poisson2d:128",
    "poisson2d:1024",
    "poisson2d:4096",
    "diffusion3d:200",
    "diffusion27:128",
    "mesh2d:2000000",
)
GRAPH = "rmat:22"


def per_iteration(run, few, many, repeats=5):
    """Microseconds an iteration. `run(n)` does n iterations and waits for the device.

    It is the difference between a long run and a short one, so no one's set-up is counted.
    """

    def seconds(iterations):
        start = time.perf_counter()
        run(iterations)
        return time.perf_counter() - start

    seconds(few)
    pairs = [(seconds(few), seconds(many)) for _ in range(repeats)]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    return (long - short) / (many - few) * 1e6


def require_close(who, actual, expected, tolerance=1e-8):
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise SystemExit(f"{who} has the wrong answer: relative error {error:.1e}")


def right_hand_side(matrix):
    return np.random.default_rng(0).standard_normal(matrix.shape[0])


def print_table(title, rows, ratios):
    """`rows` maps a problem to each contender's time, and `ratios` a heading to (peer, ours)."""
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join([*columns, *ratios])} |")
    print("| --- " + "| ---: " * (len(columns) + len(ratios)) + "|")
    for name, times in rows.items():
        cells = [f"{times[c]:,.{0 if times[c] >= 100 else 1}f}" for c in columns]
        cells += [f"{times[peer] / times[ours]:.2f}" for peer, ours in ratios.values()]
        print(f"| `{name}` | {' | '.join(cells)} |")
    if len(rows) > 1:
        means = [
            statistics.geometric_mean(times[peer] / times[ours] for times in rows.values())
            for peer, ours in ratios.values()
        ]
        print(
            "| geometric mean " + "| " * len(columns) + "".join(f"| {m:.2f} " for m in means) + "|"
        )
