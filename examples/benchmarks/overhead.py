"""What a repeated small solve costs besides its iterations, from host to host, beside SciPy.

OMP_NUM_THREADS=1 python examples/benchmarks/overhead.py [--device cpu]

The matrix is prepared and the kernels are compiled. Times are medians, in microseconds.
*Overhead* is the whole solve less its iterations at the long-run rate, which is the difference
between a solve of 352 iterations and one of 32. *One iteration* is a whole solve that stops there.
Each call has a new right-hand side, so the number of iterations varies as it would in use.
"""

import statistics
import time

import numpy as np
import scipy.sparse.linalg
from measure import option_parser, print_rows, require_close, require_solved

import gpuflow as gf

FEW, MANY = 32, 352


def timed(call, arguments):
    """Each call's microseconds and result, once a first pass has warmed the caches."""
    for argument in arguments:
        call(argument)
    times, results = [], []
    for argument in arguments:
        start = time.perf_counter()
        results.append(call(argument))
        times.append(1e6 * (time.perf_counter() - start))
    return np.array(times), results


def solved(who, solve, matrix, sides):
    times, results = timed(solve, sides)
    for b, (x, _) in zip(sides, results, strict=True):
        require_solved(who, matrix, x, b)
    return times, [info for _, info in results]


def stopped_after(iterations, A, matrix, sides):
    times, results = timed(lambda b: gf.linalg.cg(A, b, rtol=0, maxiter=iterations), sides)
    if any(info.iterations != iterations for _, info in results):
        raise SystemExit(f"a solve has not run its {iterations} iterations")
    expected, _ = scipy.sparse.linalg.cg(matrix, sides[0], rtol=0, maxiter=iterations)
    require_close("gpuflow", results[0][0], expected, 1e-6)
    return statistics.median(times)


def plain_step(A, matrix, sides):
    """A step of the power method in a plain Python loop, with a sync point for its norm."""
    x, expected = gf.sync_in(sides[0]), sides[0]

    def step(_):
        nonlocal x
        y = A @ x
        size = np.linalg.norm(y)
        x = y / size
        return float(size)

    times, _ = timed(step, sides)
    for _ in range(2 * len(sides)):
        expected = matrix @ expected
        expected /= np.linalg.norm(expected)
    require_close("gpuflow", x.compute(), expected)
    return statistics.median(times)


def row(n, calls):
    A = gf.gallery.poisson2d(n)
    matrix = A.to_scipy()
    sides = list(np.random.default_rng(0).standard_normal((calls, n * n)))
    theirs, _ = solved(
        "SciPy", lambda b: scipy.sparse.linalg.cg(matrix, b, rtol=1e-8), matrix, sides[:21]
    )
    ours, infos = solved("gpuflow", lambda b: gf.linalg.cg(A, b, rtol=1e-8), matrix, sides)
    iterations = np.array([info.iterations for info in infos])
    one, few, many = (stopped_after(count, A, matrix, sides) for count in (1, FEW, MANY))
    rate = (many - few) / (MANY - FEW)
    overheads = ours - iterations * rate
    return {
        "Problem": f"`poisson2d:{n}`",
        "Iterations": f"{iterations.min()} to {iterations.max()}",
        "SciPy": f"{np.median(theirs):,.0f}",
        "gpuflow": f"{np.median(ours):,.0f}",
        "Ratio": f"{np.median(theirs) / np.median(ours):.2f}",
        "Long-run iteration": f"{rate:.2f}",
        "Overhead": f"{np.median(overheads):,.0f}",
        "Its 90th percentile": f"{np.percentile(overheads, 90):,.0f}",
        "One iteration": f"{one:,.0f}",
        "Plain step": f"{plain_step(A, matrix, sides):,.0f}",
    }


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("--device", default="auto")
    with gf.Engine(device=parser.parse_args().device) as engine:
        print(f"On {engine.device}, in microseconds")
        print_rows([row(16, 201), row(32, 101), row(64, 51)])
