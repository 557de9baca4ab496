"""Builds and solves large stencils on CPU workers, and reports the time and the peak memory.

python examples/benchmarks/large.py [SIDE | STENCIL:SIDE ...] [--workers 4]

A bare SIDE stands for diffusion3d:SIDE. Each size has a fresh client and fresh workers.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from measure import option_parser, peak_rss, print_rows, require_close
from on_workers import System, cpu_workers, total

import gpuflow as gf

ITERATIONS = 50
WARM_UP_SIDE = 32
# From the side, the number of entries and their sum.
STENCILS = {
    "poisson2d": lambda n: (5 * n**2 - 4 * n, 4 * n),
    "diffusion3d": lambda n: (7 * n**3 - 6 * n**2, 1e-4 * n**3),
    "diffusion27": lambda n: ((3 * n - 2) ** 3, 1e-4 * n**3),
}


class Result(NamedTuple):
    name: str
    entries: int
    build_seconds: float
    solve_seconds: float
    compiled_while_timed: int
    client_peak: int
    worker_before: int
    worker_peak: int
    worker_share: float


def timed(engine, work, *arguments):
    """What `work` returns, its seconds, and the kernels compiled meanwhile."""
    compiled, start = total(engine, "kernels_compiled"), time.perf_counter()
    result = work(*arguments)
    return result, time.perf_counter() - start, total(engine, "kernels_compiled") - compiled


def check_matrix(system, entries, entry_sum):
    if system.A.nnz != entries:
        raise SystemExit(f"the matrix has {system.A.nnz:,} entries, but should have {entries:,}")
    ones = np.zeros_like(system.b) + 1
    require_close("the sum of the entries", float((system.A @ ones).sum()), entry_sum, 1e-6)


def build_and_solve(stencil, side, workers):
    name, (entries, entry_sum) = f"{stencil}:{side}", STENCILS[stencil](side)
    with cpu_workers(workers) as client, gf.Engine(client, device="cpu") as engine:
        System(f"{stencil}:{WARM_UP_SIDE}")
        worker_before = max(client.run(peak_rss).values())
        system, build_seconds, compiled_in_build = timed(engine, System, name)
        check_matrix(system, entries, entry_sum)
        _, early_energy = system.check(*system.solve(1))  # which also compiles the solver
        answer, solve_seconds, compiled_in_solve = timed(engine, system.solve, ITERATIONS)
        _, energy = system.check(*answer)
        # CG's residual may rise for a while, but its energy falls at every step.
        if not energy < early_energy < 0:
            raise SystemExit(f"the energy did not fall: 0, {early_energy:.6e}, {energy:.6e}")
        return Result(
            name,
            entries,
            build_seconds,
            solve_seconds,
            compiled_while_timed=compiled_in_build + compiled_in_solve,
            client_peak=peak_rss(),
            worker_before=worker_before,
            worker_peak=max(client.run(peak_rss).values()),
            worker_share=((8 + 4) * entries + 4 * system.rows) / workers,
        )


def in_fresh_process(function, *arguments):
    """A process's peak never falls, so one that served another size would report that one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def size_row(result):
    return {
        "Problem": f"`{result.name}`",
        "Entries": f"{result.entries:,}",
        "Build s": f"{result.build_seconds:.2f}",
        "Solve s": f"{result.solve_seconds:.2f}",
        "Client peak MB": f"{result.client_peak / 1e6:,.0f}",
        "Worker before MB": f"{result.worker_before / 1e6:,.0f}",
        "Worker peak MB": f"{result.worker_peak / 1e6:,.0f}",
        "Worker's share MB": f"{result.worker_share / 1e6:,.0f}",
        "Peak / share": f"{result.worker_peak / result.worker_share:.2f}",
    }


def growth_row(small, large):
    fields = {
        "Entries": "entries",
        "Build": "build_seconds",
        "Solve": "solve_seconds",
        "Client peak": "client_peak",
        "Worker peak": "worker_peak",
    }
    return {"Growth": f"`{small.name}` to `{large.name}`"} | {
        heading: f"{getattr(large, field) / getattr(small, field):.2f}"
        for heading, field in fields.items()
    }


def stencil_and_side(text):
    stencil, _, side = text.rpartition(":")
    if (stencil and stencil not in STENCILS) or not side.isdecimal():
        raise argparse.ArgumentTypeError(f"give SIDE, or NAME:SIDE for {', '.join(STENCILS)}")
    return stencil or "diffusion3d", int(side)


def main():
    parser = option_parser(__doc__)
    defaults = [("diffusion3d", 142), ("diffusion3d", 306)]
    parser.add_argument("sizes", nargs="*", type=stencil_and_side, default=defaults)
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    results = []
    for stencil, side in options.sizes:
        print(f"timing {stencil}:{side}", file=sys.stderr)
        results.append(in_fresh_process(build_and_solve, stencil, side, options.workers))
    print(f"{options.workers} one-thread CPU workers, {ITERATIONS} CG iterations, float64")
    print_rows(list(map(size_row, results)))
    if len(results) > 1:
        print_rows([growth_row(*pair) for pair in pairwise(results)])
    print("\nPeaks are resident memory: the client's with the scheduler, and the largest worker's.")
    print("A worker's share is an equal part of the rows, as CSR with 4-byte indices.")
    if names := [result.name for result in results if result.compiled_while_timed]:
        print(f"Kernels were compiled while {', '.join(names)} was timed; run it again.")


if __name__ == "__main__":
    main()
