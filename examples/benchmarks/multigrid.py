"""The time from a matrix to the answer by multigrid, set-up included, beside the peers'.

python examples/benchmarks/multigrid.py cuda [PROBLEM ...]
python examples/benchmarks/multigrid.py cluster [PROBLEM ...]
python examples/benchmarks/multigrid.py first [PROBLEM]
OMP_NUM_THREADS=1 python examples/benchmarks/multigrid.py cpu [PROBLEM ...]
OMP_NUM_THREADS=1 python examples/benchmarks/multigrid.py petsc [PROBLEM ...] --petsc PREFIX
python examples/benchmarks/multigrid.py workers [PROBLEM ...] [--workers 1 8]

Every solve goes to a relative residual of 1e-8 from a uniform random b, with the kernels compiled,
and is checked. Each of ours is with a matrix that the engine has not seen.
`cluster` is on one dask-cuda worker, and `first` compiles on a GPU with empty caches.
PREFIX is as in peers.py.

On a GPU, each matrix lacks a few of its first unknowns, so that no level has a size that the engine
has seen.

On a CPU, convection is solved by BiCGSTAB and the others by CG, and elasticity is given its rigid
motions. A peer fails if it has not converged after 100 iterations, or PETSc after 300. GAMG's time
is the better with and without a threshold of 0.02. BoomerAMG has HMIS and extended+i interpolation,
and its time is the better with and without a level of aggressive coarsening.
"""

import os
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import dask.config
import numpy as np
import problems
from measure import option_parser, peak_rss, print_rows, timed
from on_workers import cpu_workers, total
from petsc_peer import petsc_ranks

import gpuflow as gf

RTOL, REPEATS = 1e-8, 3
CUTS = 42, 36, 30, 24, 18, 12, 6, 0
HYPRE_MS = {
    "poisson2d:1500": (72, 35),
    "mesh2d:1700000": (55, 27),
    "anisotropic:1100": (105, 80),
    "reservoir:120": (68, 37),
    "convection:120": (139, 94),
    "elasticity:52": (160, 114),
    "poisson2d:4500": (400, 187),
    "reservoir:260": (438, 223),
}
"""Stated marks, not measured here: BoomerAMG of August 2026 on an H100, in all and its best solve.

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


def cpu(name, options):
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


def on_the_gpu(problem):
    import cupy
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse.csr_matrix(problem.A), cupy.asarray(problem.b)


def whole_solve(A, b, wait):
    """Its seconds with new sizes and with known ones, its iterations, and its peak bytes."""
    import cupy

    class Peak(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, **details):
            used.append(pool.used_bytes())

    def solve(cut):
        own, rhs = A[cut:, cut:], b[cut:]
        seconds, (x, info) = timed(partial(gf.solve, own, rhs, return_info=True), wait)
        if not cupy.linalg.norm(rhs - own @ x) <= 2 * RTOL * cupy.linalg.norm(rhs):
            raise SystemExit("gf.solve has the wrong answer")
        return seconds, info.iterations

    # Each lacks a few of the first unknowns, so that no level has a size that has been seen.
    seconds, iterations = zip(*[solve(cut) for cut in CUTS][-REPEATS:], strict=True)
    again, pool = [solve(0)[0] for _ in range(REPEATS)], cupy.get_default_memory_pool()
    used = [pool.used_bytes()]
    with Peak():
        gf.solve(A, b)
    return *map(statistics.median, (seconds, again)), iterations[-1], max(used) - used[0]


def cuda(name, options):
    import cupy
    import cupyx.scipy.sparse
    import cupyx.scipy.sparse.linalg as peer

    problem, wait = Problem(name), cupy.cuda.Device().synchronize
    (given, b), seconds = on_the_gpu(problem), partial(problem.seconds, wait=wait)

    def by_cupy():
        jacobi = cupyx.scipy.sparse.diags(1 / given.diagonal(), format="csr")
        return getattr(peer, problem.method)(given, b, M=jacobi, rtol=RTOL)[0]

    with gf.Engine(device="cuda"):
        whole, again, iterations, nbytes = whole_solve(given, b, wait)
        A, B = gf.csr(given), None if problem.B is None else gf.sync_in(problem.B).persist()
        M = gf.linalg.amg(A, B=B)
        set_up = min(timed(lambda: gf.linalg.amg(A, B=B), wait)[0] for _ in range(2))
        if (further := seconds(lambda: problem.solve(A, b, M))) == np.inf:
            raise SystemExit(f"a further solve has the wrong answer to {name}")
        scaled = (A.with_values(k * A.data) for k in (2, 3, 4))
        renewal = min(timed(partial(M.with_matrix, each), wait)[0] for each in scaled)
    mark, best = HYPRE_MS.get(name, (np.nan, np.nan))
    csr_bytes = sum(x.nbytes for x in (given.data, given.indices, given.indptr))
    row = {
        "ms": f"`{name}`",
        "gf.solve (iterations)": f"{1e3 * whole:,.0f} ({iterations})",
        "hypre / ours": f"{mark / whole / 1e3:.2f}",
        "With known sizes": f"{1e3 * again:,.0f}",
        "hypre / that": f"{mark / again / 1e3:.2f}",
        "Set-up": f"{1e3 * set_up:,.0f}",
        "with_matrix": f"{1e3 * renewal:,.0f}",
        "A further solve (iterations)": f"{1e3 * further:,.1f} ({problem.info.iterations})",
        "hypre's best / ours": f"{best / further / 1e3:.1f}",
        "Peak / CSR": f"{nbytes / csr_bytes:.1f}",
    }
    if options.cupy:
        row["CuPy, with Jacobi"] = f"{1e3 * seconds(by_cupy, repeats=1):,.0f}"
    return row


def cluster(name, options):
    """With A and b already on the device."""
    problem, times = Problem(name), {}
    for where, count in {"In process": None, "On a dask-cuda worker": 1}.items():
        with gf.Engine(workers=count, device="cuda"):
            seconds = []
            for cut in CUTS:
                A, b = (
                    gf.csr(problem.A[cut:, cut:]),
                    gf.sync_in(problem.b[cut:]).persist(),
                )
                float(A.sum())  # which brings it to the device
                taken, x = timed(partial(gf.solve, A, b))
                seconds.append(taken)
                if not float(np.linalg.norm(b - A @ x) / np.linalg.norm(b)) <= 2 * RTOL:
                    raise SystemExit(f"gpuflow has the wrong answer to {name}")
        times[where] = f"{1e3 * statistics.median(seconds[-REPEATS:]):.0f}"
    return {"ms": f"`{name}`"} | times


def first(name, options):
    """A process compiles each kernel only once, so it takes one problem."""
    kind, _, size = name.partition(":")
    row, loaded = {"Problem": f"`{name}`"}, 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CUPY_CACHE_DIR=folder, CUDA_CACHE_PATH=folder)  # NVRTC has the second
        with (
            dask.config.set({"gpuflow.cache-directory": folder}),
            gf.Engine(device="cuda") as engine,
        ):
            for which, own in {
                "The first": name,
                "A larger": f"{kind}:{int(size) * 11 // 10}",
            }.items():
                problem = Problem(own)
                seconds, x = timed(partial(gf.solve, *on_the_gpu(problem)))
                if not problem.is_solved_by(x):
                    raise SystemExit(f"gpuflow has the wrong answer to {own}")
                compiled = total(engine, "kernels_compiled") - loaded
                row[f"{which}: s (kernels compiled)"] = f"{seconds:.2f} ({compiled})"
                loaded += compiled
    return row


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
    parts = {part.__name__: part for part in (cuda, cluster, first, cpu, petsc, workers)}
    parser = option_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--petsc", type=Path, metavar="PREFIX")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--no-cupy", dest="cupy", action="store_false", help="it takes minutes")
    options = parser.parse_args()
    one = ["poisson2d:1500"]
    usual = {"cuda": HYPRE_MS, "cluster": one, "first": one, "workers": ["diffusion3d:128"]}
    names = options.problems or usual.get(options.part, ON_THE_CPU)
    print_rows(parts[options.part](name, options) for name in names)
