"""Users' own loops, beside CuPy and compiled JAX; and on a CPU, blocks and a stencil beside SciPy.

python examples/benchmarks/loops.py cuda [WORD ...] [--scale 1]
OMP_NUM_THREADS=1 python examples/benchmarks/loops.py cpu

A WORD chooses the loops whose names have it. The loops are in users_loops.py. JAX runs each as one
compiled `fori_loop`, and has the better of its two formats that call cuSPARSE.

At the usual scale, the mesh has 1.5 million rows, and R-MAT has scale 20. The text matrix is a
million by 200,000, with 40 skewed columns a row. On a CPU, the products are of `poisson2d:500`,
`mesh2d:250000` and `rmat:17`.
"""

import os
import statistics
import warnings
from functools import partial

import dask.config
import numpy as np
import users_loops
from measure import (
    interleaved,
    microseconds,
    option_parser,
    per_iteration,
    print_rows,
    require_close,
    stopwatch,
)
from scipy.sparse import linalg as scipy_linalg

import gpuflow as gf

CHECKED_STEPS, SECONDS, REPEATS = 3, 0.1, 3


def leaves(state):
    return state if isinstance(state, tuple) else (state,)


class NumPy:
    """It writes into a slice in place, as its users do."""

    xp = np

    def array(self, host):
        return host

    def matrix(self, host, transposed=False):
        return host.T.tocsr() if transposed else host

    def set(self, x, key, value):
        x[key] = value
        return x

    def runner(self, step, first):
        def run(steps):
            state = tuple(x.copy() for x in first) if isinstance(first, tuple) else first.copy()
            for _ in range(steps):
                state = step(state)
            self.wait()
            return state

        return run

    def wait(self):
        pass

    def on_host(self, x):
        return np.asarray(x)


class CuPy(NumPy):
    def __init__(self):
        import cupy

        self.xp, self.array, self.on_host = cupy, cupy.asarray, cupy.asnumpy
        self.wait = cupy.cuda.Device().synchronize

    def matrix(self, host, transposed=False):
        from cupyx.scipy.sparse import csr_matrix

        return super().matrix(csr_matrix(host), transposed)


class JAX(NumPy):
    def __init__(self, format):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax
        from jax.experimental import sparse

        jax.devices("gpu")  # raises if JAX would run on the CPU
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_bcoo_cusparse_lowering", True)
        self._jax, self._format, self.has_matrices = jax, getattr(sparse, format), False
        self.xp, self.array = jax.numpy, jax.numpy.asarray

    def matrix(self, host, transposed=False):
        host, self.has_matrices = super().matrix(host, transposed), True
        arrays = host.data, host.indices.astype(np.int32), host.indptr.astype(np.int32)
        return self._format(tuple(map(self.array, arrays)), shape=host.shape)

    def set(self, x, key, value):
        return x.at[key].set(value)

    def runner(self, step, first):
        """What the step captures becomes arguments, or it would be compiled in as constants."""
        jax = self._jax
        traced, tree = jax.make_jaxpr(step)(first), jax.tree.structure(first)

        @jax.jit
        def run(captured, state, steps):
            def body(_, state):
                return jax.core.eval_jaxpr(traced.jaxpr, captured, *state)

            return tree.unflatten(jax.lax.fori_loop(0, steps, body, state))

        captured = list(map(self.array, traced.consts))
        return lambda steps: jax.block_until_ready(run(captured, list(leaves(first)), steps))


class Ours(NumPy):
    def array(self, host):
        return gf.sync_in(host).persist()

    def matrix(self, host, transposed=False):
        return gf.csr(host).T if transposed else gf.csr(host)

    def set(self, x, key, value):
        return x.at[key].set(value)

    def runner(self, step, first):
        def run(steps):
            state = gf.loop(step, first, steps=steps)
            leaves(state)[0].persist()
            return state

        return run


def step_time(run):
    """Microseconds, from runs that are long enough for the difference to dwarf the noise."""
    seconds = stopwatch(run)
    guess = max(min(seconds(6) for _ in range(2)) - seconds(2), 1e-4) / 4
    many = 4 + 2 * int(np.clip(SECONDS / guess / 2, 2, 500))
    return per_iteration(run, 4, many, REPEATS)


def timed(name, loop, scale, libraries):
    """Each library's time, once its first steps are found to equal the first library's."""
    times, wanted = {}, None
    for who, lib in libraries.items():
        run = lib.runner(*loop(lib, scale))
        got = [lib.on_host(x) for x in leaves(run(CHECKED_STEPS))]
        for pair in zip(got, wanted := wanted or got, strict=True):
            require_close(f"{who}, on {name},", *pair, 1e-9 if pair[0].dtype == float else 1e-4)
        times[who] = step_time(run)
    return times


def on_a_gpu(name, loop, scale):
    peers = {"CuPy": CuPy(), "JAX": JAX("CSR")}
    with gf.Engine(device="cuda"):
        times = timed(name, loop, scale, peers | {"gpuflow": Ours()})
    if peers["JAX"].has_matrices:
        times["JAX"] = min(times["JAX"], timed(name, loop, scale, {"JAX": JAX("BCSR")})["JAX"])
    peers["CuPy"].xp.get_default_memory_pool().free_all_blocks()
    return times


def row(name, times, ratios):
    ours = times["gpuflow"]
    ratios.append(min(time for who, time in times.items() if who != "gpuflow") / ours)
    cells = {who: microseconds(time) for who, time in times.items()}
    return {"µs a step": name} | cells | {"Best peer / ours": f"{ratios[-1]:.2f}"}


def cuda(options):
    if options.scale != 1:
        print(f"The problems are {options.scale:g} times the size that their names give.")
    for loops in (users_loops.NINE, users_loops.THREE_MORE):
        names = [n for n in loops if any(word in n for word in options.words or [""])]
        ratios = []
        print_rows(row(n, on_a_gpu(n, loops[n], options.scale), ratios) for n in names)
        if ratios:
            print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")


def products(matrix, columns):
    """Each product is on its own, outside any loop, with its operand already in place."""
    host = users_loops.load(matrix)
    X = np.random.default_rng(0).random((host.shape[1], columns))
    A, ours = gf.csr(host), gf.sync_in(X).persist()
    require_close("gpuflow", (A @ ours).compute(), host @ X)
    work = {"SciPy or NumPy": lambda: host @ X, "gpuflow": lambda: (A @ ours).persist()}
    return interleaved({who: stopwatch(partial(_repeat, w)) for who, w in work.items()}, 0, 3, 5)


def _repeat(work, count):
    for _ in range(count):
        work()


def lobpcg(matrix="poisson2d:300", columns=16):
    host = users_loops.load(matrix)
    X, A = np.random.default_rng(0).random((host.shape[0], columns)), gf.csr(host)

    def by(solver, A):
        def run(steps):
            with warnings.catch_warnings(action="ignore"):
                return solver(A, X.copy(), maxiter=steps, tol=1e-30)[0]

        return run

    runs = {"SciPy or NumPy": by(scipy_linalg.lobpcg, host), "gpuflow": by(gf.linalg.lobpcg, A)}
    require_close("gpuflow", *(run(10) for run in runs.values()), 1e-6)
    return interleaved({who: stopwatch(run) for who, run in runs.items()}, 2, 12, REPEATS)


def cpu(options):
    def races():
        for matrix in ("poisson2d:500", "mesh2d:250000", "rmat:17"):
            for columns in (4, 8, 16, 32, 64):
                yield f"`{matrix}` times {columns} columns", partial(products, matrix, columns)
        yield "LOBPCG on 16 columns, `poisson2d:300`", lobpcg
        libraries = {"SciPy or NumPy": NumPy(), "gpuflow": Ours()}
        for side in (256, 2048):
            loop = partial(timed, "Jacobi", users_loops.jacobi, (side / 4096) ** 2, libraries)
            yield f"Jacobi on {side} x {side}, by slices", loop

    chosen = ((n, race) for n, race in races() if any(w in n for w in options.words or [""]))
    with dask.config.set({"gpuflow.cpu.threads": 1}), gf.Engine(device="cpu"):
        print_rows(row(name, race(), []) for name, race in chosen)


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("device", choices=("cuda", "cpu"))
    parser.add_argument("words", nargs="*")
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    {"cuda": cuda, "cpu": cpu}[options.device](options)
