"""Stokes's flow and convection on one GPU, from the matrix to the answer, beside SciPy and CuPy.

OMP_NUM_THREADS=1 python examples/benchmarks/flows.py [stokes convection] [--unknowns 1e6]

It needs scikit-fem. Each way runs in a process of its own, after a first call, and is ended at a
limit. SciPy's ways run beside the others, on cores of their own.

Stokes's flow is a driven cavity, by Taylor-Hood elements. Convection has streamline upwinding in a
recirculating wind, with a diffusion of 1e-4. gpuflow's first call is of the same size.
"""

import importlib
import multiprocessing
import time

import elements
import numpy as np
from measure import option_parser, print_rows, require_solved

import gpuflow as gf

RTOL, FIRST_UNKNOWNS = 1e-8, 3000


def spsolve(xp, linalg, A, b):
    return linalg.spsolve(A.tocsc(), b)


def with_factors(**options):
    def way(xp, linalg, A, b):
        M = linalg.LinearOperator(A.shape, linalg.spilu(A.tocsc(), **options).solve, dtype=float)
        return linalg.bicgstab(A, b, M=M, rtol=RTOL / 2)[0]

    return way


def bicgstab(xp, linalg, A, b):
    weights = 1 / A.diagonal()
    M = linalg.LinearOperator(A.shape, lambda r: weights * r, dtype=float)
    return linalg.bicgstab(A, b, M=M, rtol=RTOL / 2)[0]


def minres(xp, linalg, A, b):
    """With the diagonals of the velocity's block and of the Schur complement."""
    diagonal = A.diagonal()
    weights = (diagonal > 0) / xp.where(diagonal > 0, diagonal, 1)
    weights = 1 / xp.where(diagonal > 0, diagonal, A.multiply(A) @ weights)
    M, x = linalg.LinearOperator(A.shape, lambda r: weights * r, dtype=float), xp.zeros_like(b)
    # Its own test is looser than that of the residual.
    for tolerance in 10.0 ** np.arange(-12, -20, -1):
        x = linalg.minres(A, b, x, M=M, maxiter=10**6, **{_tolerance(linalg.minres): tolerance})[0]
        if xp.linalg.norm(b - A @ x) <= RTOL * xp.linalg.norm(b):
            break
    return x


def _tolerance(solver):
    return "rtol" if "rtol" in solver.__code__.co_varnames else "tol"


WAYS = {
    "stokes": {
        "SciPy": {"`spsolve`": spsolve, "`minres`": minres},
        "CuPy": {"`minres`": minres},
    },
    "convection": {
        "SciPy": {"`spsolve`": spsolve, "`spilu`": with_factors(drop_tol=1e-5, fill_factor=20)},
        "CuPy": {"`bicgstab`": bicgstab, "ILU(0)": with_factors(fill_factor=1)},
    },
}


def _run(library, way, first, system, pipe):
    xp = np if library == "SciPy" else importlib.import_module("cupy")
    sparse = "scipy.sparse" if library == "SciPy" else "cupyx.scipy.sparse"
    linalg = importlib.import_module(f"{sparse}.linalg")
    for problem in (first, system):
        A, b = importlib.import_module(sparse).csr_matrix(problem[0]), xp.asarray(problem[1])
        if problem is system:
            pipe.send(None)
        start = time.perf_counter()
        x, note = way(xp, linalg, A, b)
        seconds = float(x[0] * 0) + time.perf_counter() - start  # it waits for the GPU
    require_solved(library, problem[0], x, problem[1], RTOL)
    pipe.send((seconds, note))


def ours(xp, linalg, A, b):
    x, info = gf.solve(A, b, return_info=True)
    return (
        x,
        f"{info.method}, {info.precond}, {sum(a.iterations for a in info.attempts)} iterations",
    )


class Contender:
    def __init__(self, library, name, way, first, system, limit):
        self._pipe, theirs = multiprocessing.Pipe()
        noted = way if way is ours else lambda *args: (way(*args), name)
        arguments = library, noted, first, system, theirs
        self._process = multiprocessing.get_context("fork").Process(
            target=_run, args=arguments, daemon=True
        )
        self._process.start()
        theirs.close()
        self._name, self._limit = name, limit
        self._pipe.recv()
        self._deadline = time.perf_counter() + limit

    def result(self):
        """Its seconds and its name. If it fails or is ended, they are infinite."""
        try:
            if self._pipe.poll(max(0, self._deadline - time.perf_counter())):
                return self._pipe.recv()
            return np.inf, f"over {self._limit:g} s"
        except EOFError:
            return np.inf, f"{self._name} fails"
        finally:
            self._process.kill()
            self._process.join()


def race(name, options):
    make = getattr(elements, name)
    first, system = make(FIRST_UNKNOWNS), make(options.unknowns)

    def contenders(library, limit):
        return (
            Contender(library, *way, first, system, limit) for way in WAYS[name][library].items()
        )

    on_the_host = list(contenders("SciPy", options.host_limit))
    # Only a system of the same size has all the same kernels.
    seconds, note = Contender("CuPy", "gpuflow", ours, [*system], system, 60).result()
    if not np.isfinite(seconds):
        raise SystemExit(f"gpuflow has no answer to {name}: {note}")
    row = {"Seconds": f"{name}, {len(system[1]):,}", "gpuflow": f"{seconds:.2f} ({note})"}
    for library, ways in (("CuPy", contenders("CuPy", options.limit)), ("SciPy", on_the_host)):
        theirs, way = min(each.result() for each in ways)
        row[library] = f"{theirs:.1f} ({way})" if np.isfinite(theirs) else way
        row[f"{library} / gpuflow"] = f"{theirs / seconds:.0f}" if np.isfinite(theirs) else ""
    return row


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(WAYS))
    parser.add_argument("--unknowns", type=float, default=1e6)
    parser.add_argument("--limit", type=float, default=20, help="seconds, for each of CuPy's ways")
    parser.add_argument("--host-limit", type=float, default=120, help="and for each of SciPy's")
    options = parser.parse_args()
    print_rows(race(name, options) for name in options.names)
