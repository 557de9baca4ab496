"""Times a whole small solve, from host to host, beside SciPy. Kernels are already compiled.

OMP_NUM_THREADS=1 python examples/benchmarks/overhead.py
"""

import statistics
import timeit

import scipy.sparse.linalg
from measure import print_table, require_close, right_hand_side

import gpuflow as gf


def time_solve(A):
    matrix = A.to_scipy()
    b = right_hand_side(matrix)
    solvers = {
        "SciPy": lambda: scipy.sparse.linalg.cg(matrix, b, rtol=1e-8)[0],
        "gpuflow": lambda: gf.linalg.cg(A, b, rtol=1e-8)[0],
    }
    times = {}
    for who, solve in solvers.items():
        require_close(who, matrix @ solve(), b, 2e-8)
        times[who] = 1e6 * statistics.median(timeit.repeat(solve, number=1, repeat=21))
    return times


if __name__ == "__main__":
    with gf.Engine() as engine:
        rows = {f"poisson2d:{n}": time_solve(gf.gallery.poisson2d(n)) for n in (16, 64, 256)}
    print_table(f"Whole solve, {engine.device}", rows, {"SciPy / gpuflow": ("SciPy", "gpuflow")})
