"""What planning costs: a known program at a new size, and programs of growing length.

OMP_NUM_THREADS=1 python examples/benchmarks/planning.py [--device cpu]

The sizes are small, so that Python's time is nearly all of it. Kernels are compiled beforehand.
"""

import gc
import io
import statistics
import time
from contextlib import redirect_stdout

import dask.config
import numpy as np
from measure import option_parser, print_rows, require_close
from scipy import sparse

import gpuflow as gf

FIRST_SIZE, SIZES = 3000, 41


def vectors(A, x):
    return np.sqrt((x * x + 1).sum()) + abs(x - 0.5).max()


def product(A, x):
    y = A @ x / A.diagonal()
    return y @ y


def slices(A, x):
    return ((x[2:] - x[:-2]) ** 2).sum()


def loop(A, x):
    if isinstance(x, gf.Array):
        return gf.loop(lambda y: y - 0.1 * (A @ y), x, steps=10).sum()
    for _ in range(10):
        x = x - 0.1 * (A @ x)
    return x.sum()


def operands(size):
    """On the host, and then on the engine."""
    matrix = sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(size, size)).tocsr()
    vector = np.random.default_rng(size).random(size)
    return (matrix, vector), (gf.csr(matrix), gf.sync_in(vector).persist())


def at_new_sizes(program):
    """A repeat has new operands of a known size, as a new size has new operands too."""
    times = {"A repeat": [], "A new size": []}
    for size in range(FIRST_SIZE, FIRST_SIZE + SIZES):
        for kind, rows in zip(times, (FIRST_SIZE - 1, size), strict=True):
            hosts, residents = operands(rows)
            start = time.perf_counter()
            result = float(program(*residents))
            times[kind].append(1e6 * (time.perf_counter() - start))
            require_close("gpuflow", result, program(*hosts))
    repeat, new = map(statistics.median, times.values())
    return {
        "Program, us": program.__name__,
        "A repeat": f"{repeat:,.0f}",
        "A new size": f"{new:,.0f}",
        "Ratio": f"{new / repeat:.2f}",
    }


def long_step(A, x, operations):
    def step(y):
        for _ in range(operations // 3):
            y = np.sin(0.5 * y) + x
        return y

    return gf.loop(step, x, steps=2)


def deferred_steps(A, x, steps):
    for _ in range(steps):
        x = A @ x
        x = x / np.linalg.norm(x)
    return x


def planning_seconds(build, length):
    """`gf.explain` plans without running. Each engine has its own plans, so each time is new."""
    times = []
    for _ in range(3):
        with gf.Engine(), gf.deferred(), redirect_stdout(io.StringIO()):
            _, (A, x) = operands(FIRST_SIZE)
            gc.collect()
            start = time.perf_counter()
            gf.explain(build(A, x, length))
            times.append(time.perf_counter() - start)
    return min(times)


def at_three_times(name, build, length):
    third, whole = (planning_seconds(build, n) for n in (length // 3, length))
    return {
        "Tracing and planning, s": name,
        "A third": f"{third:.3f}",
        "The whole": f"{whole:.3f}",
        "Ratio": f"{whole / third:.2f}",
    }


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("--device", default="auto")
    dask.config.set({"gpuflow.device": parser.parse_args().device})
    with gf.Engine() as engine:
        print(f"On {engine.device}")
        print_rows(map(at_new_sizes, (vectors, product, slices, loop)))
    print_rows(
        [
            at_three_times("One step of 3,000 operations", long_step, 3000),
            at_three_times("1,000 steps under `gf.deferred()`", deferred_steps, 1000),
        ]
    )
