"""Shuffles a mesh's rows, and shows what each relabelling gives back.

python examples/benchmarks/relabel.py [PROBLEM] [--workers 2]
"""

import io
import re
import time
from contextlib import redirect_stdout
from importlib.util import find_spec

import dask.config
import numpy as np
import problems
from contenders import gpuflow_cg, scipy_cg
from measure import option_parser, per_iteration, print_rows, require_close, right_hand_side
from on_workers import cpu_workers

import gpuflow as gf

SPAN = (5, 45)


def measure(name, matrix, method):
    b = right_hand_side(matrix)
    with dask.config.set({"gpuflow.relabel": method}):
        A = gf.csr(matrix)
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()) as plan:
        gf.explain(A @ b)
    seconds = time.perf_counter() - start
    halos = re.search(r"halos \((.*?)\)", plan.getvalue())[1]
    ours = gpuflow_cg(A, b)
    require_close(name, np.asarray(ours(SPAN[0])), scipy_cg(matrix, b)(SPAN[0]))
    return {
        "Rows": name,
        "Halo entries": f"{sum(map(int, halos.split(','))):,}",
        "Seconds to prepare": f"{seconds:.1f}",
        "CG iteration": f"{per_iteration(ours, *SPAN):,.0f}",
    }


def main():
    parser = option_parser(__doc__)
    parser.add_argument("problem", nargs="?", default="mesh2d:2000000")
    parser.add_argument("--workers", type=int, choices=range(2, 1025), default=2, metavar="N")
    options = parser.parse_args()
    ordered = problems.load(options.problem)
    order = np.random.default_rng(0).permutation(ordered.shape[0])
    shuffled = ordered[order][:, order]
    methods = ["none", "rcm", *["metis"] * bool(find_spec("pymetis"))]
    with cpu_workers(options.workers) as client, gf.Engine(client, device="cpu"):
        rows = [measure("Well ordered", ordered, "auto")]
        rows += [measure(f"Shuffled, `{method}`", shuffled, method) for method in methods]
    print(f"`{options.problem}` on {options.workers} one-thread CPU workers, microseconds")
    print_rows(rows)


if __name__ == "__main__":
    main()
