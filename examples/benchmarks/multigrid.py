"""The time from a matrix to the answer by multigrid, set-up included, beside the peers'.

python examples/benchmarks/multigrid.py cuda [PROBLEM ...]
OMP_NUM_THREADS=1 python examples/benchmarks/multigrid.py cpu [PROBLEM ...]
OMP_NUM_THREADS=1 python examples/benchmarks/multigrid.py petsc [PROBLEM ...] --petsc PREFIX
python examples/benchmarks/multigrid.py workers [PROBLEM ...] [--workers 1 8]

Every solve goes to a relative residual of 1e-8 from a uniform random b, with the kernels compiled,
and is checked. Each of ours is with a matrix that the engine has not seen.
PREFIX is as in peers.py.
"""

import argparse
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import problems
from measure import peak_rss, print_rows
from on_workers import cpu_workers
from petsc_peer import petsc_ranks

import gpuflow as gf

RTOL, REPEATS = 1e-8, 3
HYPRE_MS = {
    "poisson2d:1500": 72,
    "mesh2d:1700000": 55,
    "anisotropic:1100": 105,
    "reservoir:120": 68,
    "convection:120": 139,
    "elasticity:52": 160,
    "poisson2d:4500": 400,
    "reservoir:260": 438,
}
"""Stated marks, and not measured here: BoomerAMG of August 2026 on an H100, set-up and solve.

They are the best of eight settings, under CG or GMRES(30), without hypre's assembly of its matrix.
The random problems were of the same kinds, from other draws.
"""
ON_THE_CPU = (
    "poisson2d:1000",
    "mesh2d:700000",
    "anisotropic:700",
    "reservoir:80",
    "convection:80",
    "elasticity:30",
)
PETSC_MULTIGRIDS = "gamg", "gamg-filtered", "boomeramg", "boomeramg-aggressive"


class Problem:
    def __init__(self, name):
        kind, _, size = name.partition(":")
        self.name, self.A, self.B = name, problems.load(name), None
        self.b = np.random.default_rng(0).random(self.A.shape[0])
        self.method = "bicgstab" if kind == "convection" else "cg"
        if kind == "elasticity":
            with gf.Engine(device="reference"):
                self.B = gf.gallery.rigid_motions(int(size)).compute()

    def is_solved_by(self, x):
        x = x.get() if hasattr(x, "get") else np.asarray(x)
        return np.linalg.norm(self.b - self.A @ x) <= 2 * RTOL * np.linalg.norm(self.b)

    def seconds(self, solve, wait=tuple, repeats=REPEATS):
        """Its median, after a first call. It is infinite if the answer is wrong."""
        if not self.is_solved_by(solve()):
            return np.inf
        return statistics.median(timed(solve, wait)[0] for _ in range(repeats))

    def solve(self, A, b, M):
        x, self.info = getattr(gf.linalg, self.method)(A, b, M=M, rtol=RTOL)
        return x

    def whole(self):
        A = gf.csr(self.A)
        return self.solve(A, self.b, gf.linalg.amg(A, B=self.B))

    def row(self, peers, ours):
        if ours == np.inf:
            raise SystemExit(f"gpuflow has the wrong answer to {self.name}")
        cells = {name: f"{x:.2f}" if x < np.inf else "fails" for name, x in peers.items()}
        ratio = min(peers.values()) / ours
        facts = {"gpuflow": f"{ours:.2f}", "Iterations": self.info.iterations}
        return {"Seconds": f"`{self.name}`"} | cells | facts | {"Best peer / ours": f"{ratio:.2f}"}


def timed(work, wait=tuple):
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


def cpu(name, options):
    import dask.config
    import pyamg

    def by_pyamg(build):
        with warnings.catch_warnings(action="ignore"):
            return build().solve(problem.b, tol=RTOL, accel=problem.method, maxiter=100)

    problem = Problem(name)
    A, B = problem.A, problem.B
    blocks = A if B is None else A.tobsr((3, 3))
    builders = {
        "PyAMG, classical": partial(pyamg.ruge_stuben_solver, A),
        "PyAMG, aggregation": partial(pyamg.smoothed_aggregation_solver, blocks, B),
    }
    peers = {
        who: problem.seconds(partial(by_pyamg, build), repeats=1) for who, build in builders.items()
    }
    with dask.config.set({"gpuflow.cpu.threads": 1}), gf.Engine(device="cpu"):
        return problem.row(peers, problem.seconds(problem.whole))


def petsc(name, options):
    problem, peers = Problem(name), {}
    method, block = {"bicgstab": "bcgs"}.get(problem.method, "cg"), 1 if problem.B is None else 3
    with petsc_ranks(options.petsc, 2, "core", problem.A, problem.b, problem.B) as ranks:
        for who in PETSC_MULTIGRIDS:
            seconds, x = ranks.solve_by_multigrid(method, who, block)
            if problem.is_solved_by(x):
                peers[who] = min(seconds, ranks.solve_by_multigrid(method, who, block)[0])
    best = {
        name: min((x for who, x in peers.items() if who.startswith(name.lower())), default=np.inf)
        for name in ("GAMG", "BoomerAMG")
    }
    with cpu_workers(2) as client, gf.Engine(client, device="cpu"):
        b, B = (None if x is None else gf.sync_in(x).persist() for x in (problem.b, problem.B))
        unseen = [gf.csr(problem.A) for _ in range(1 + REPEATS)]

        def whole():
            A = unseen.pop()
            return problem.solve(A, b, gf.linalg.amg(A, B=B))

        return problem.row(best, problem.seconds(whole))


def cuda(name, options):
    import cupy
    import cupyx.scipy.sparse
    import cupyx.scipy.sparse.linalg as peer

    problem, wait = Problem(name), cupy.cuda.Device().synchronize
    given, b = cupyx.scipy.sparse.csr_matrix(problem.A), cupy.asarray(problem.b)
    seconds = partial(problem.seconds, wait=wait)

    def by_cupy():
        jacobi = cupyx.scipy.sparse.diags(1 / given.diagonal(), format="csr")
        return getattr(peer, problem.method)(given, b, M=jacobi, rtol=RTOL)[0]

    with gf.Engine(device="cuda"):
        whole, A = seconds(lambda: gf.solve(given, b)), gf.csr(given)
        gf.linalg.amg(A, B=problem.B)
        set_up, M = timed(lambda: gf.linalg.amg(A, B=problem.B), wait)
        further = seconds(lambda: problem.solve(A, b, M))
        scaled = (A.with_values(k * A.data) for k in (2, 3, 4))
        renewal = min(timed(partial(M.with_matrix, each), wait)[0] for each in scaled)
    theirs = seconds(by_cupy, repeats=1) if options.cupy else np.nan
    times = {"gf.solve": whole, "Set-up": set_up, "A further solve": further}
    times |= {"with_matrix": renewal, "CuPy, with Jacobi": theirs}
    mark = HYPRE_MS.get(name, np.nan)
    cells = {k: f"{1e3 * x:,.1f}" for k, x in times.items()} | {
        "Iterations": problem.info.iterations
    }
    return {"ms": f"`{name}`"} | cells | {"hypre's mark / gf.solve": f"{mark / whole / 1e3:.2f}"}


def workers(name, options):
    """The matrix is made, solved and checked on the workers."""
    row = {"Problem": f"`{name}`"}
    for count in options.workers:
        with cpu_workers(count) as client, gf.Engine(client, device="cpu"):
            for _ in range(2):  # the first compiles the kernels
                A = gf.gallery.by_name(name)
                b = gf.random(A.shape[0], 0).persist()
                seconds, (x, info) = timed(partial(gf.solve, A, b, M="amg", return_info=True))
            if not float(np.linalg.norm(b - A @ x) / np.linalg.norm(b)) <= 2 * RTOL:
                raise SystemExit(f"gpuflow has the wrong answer on {count} workers")
            peak = max(client.run(peak_rss).values())
        row[f"On {count}: s (iterations)"] = f"{seconds:.2f} ({info.iterations})"
        row[f"On {count}: a worker's MB"] = f"{peak / 1e6:,.0f}"
    return row | {"Client MB": f"{peak_rss() / 1e6:.0f}"}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cuda, cpu, petsc, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--petsc", type=Path, metavar="PREFIX")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--no-cupy", dest="cupy", action="store_false", help="it takes minutes")
    options = parser.parse_args()
    usual = {"cuda": HYPRE_MS, "workers": ["diffusion3d:128"]}.get(options.part, ON_THE_CPU)
    print_rows(parts[options.part](name, options) for name in options.problems or usual)
