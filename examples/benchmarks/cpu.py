"""Times gpuflow's CG on the CPU beside SciPy's, and checks every answer.

OMP_NUM_THREADS=1 python examples/benchmarks/cpu.py [PROBLEM ...]

The variable holds SciPy's BLAS to one thread. gpuflow's threads are set here.
"""

import dask.config
import numpy as np
import problems
from contenders import gpuflow_cg, scipy_cg
from dask.system import CPU_COUNT
from measure import (
    SOLVED,
    named_problems,
    per_iteration,
    print_rows,
    require_close,
    right_hand_side,
    with_ratios,
)

import gpuflow as gf


def time_cg(matrix):
    b, span = right_hand_side(matrix), (2, 12) if matrix.nnz > 1e6 else (100, 1100)
    peer = scipy_cg(matrix, b)
    expected, times = peer(span[1]), {"SciPy": per_iteration(peer, *span)}
    for threads in sorted({1, CPU_COUNT}):
        with dask.config.set({"gpuflow.cpu.threads": threads}), gf.Engine(device="cpu"):
            ours = gpuflow_cg(matrix, b)
            require_close("gpuflow", np.asarray(ours(span[1])), expected)
            times[f"gpuflow, {threads} thread{'s' * (threads > 1)}"] = per_iteration(ours, *span)
    return times


if __name__ == "__main__":
    times = {name: time_cg(problems.load(name)) for name in named_problems(__doc__, SOLVED)}
    ratios = {"SciPy / one thread": ("SciPy", "gpuflow, 1 thread")}
    print("Times are in microseconds.")
    print_rows(with_ratios("CG iteration", times, ratios))
