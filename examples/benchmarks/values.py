"""Work on a matrix and on vectors that are already on the GPU, beside CuPy.

python examples/benchmarks/values.py [PROBLEM ...]

A step in a loop is the difference between a long run and a short one. A first product is a whole
call, from a CuPy matrix to the product's end. The kernels are compiled beforehand.
"""

import cupy
import cupyx.scipy.sparse
import numpy as np
import problems
from measure import (
    interleaved,
    microseconds,
    named_problems,
    print_rows,
    race,
    require_close,
    stopwatch,
)

import gpuflow as gf

FEW, MANY, REPEATS = 20, 220, 5


def steps(matrix):
    """By name, a step as CuPy and as gpuflow run it. Each takes a vector and returns the next."""
    rows, random = matrix.shape[0], np.random.default_rng(0)
    scale = 1 / abs(matrix).sum(axis=1).max()
    theirs, ours = cupyx.scipy.sparse.csr_matrix(matrix), gf.csr(matrix)
    refilled, ids = theirs.copy(), random.permutation(rows).astype(np.int32)
    their_ids, our_ids = cupy.asarray(ids), gf.sync_in(ids)

    def their_new_values(x):
        cupy.tanh(theirs.data * x[0], out=refilled.data)
        return 1 + scale * (refilled @ x)

    def their_slices(x):
        y = x.copy()
        y[1:-1] = 0.5 * (x[2:] + x[:-2])
        return y

    def their_scatter(x):
        y = 0.5 * x
        cupy.add.at(y, halved, 0.25 * x)
        return y

    halved, our_halved = their_ids // 2, gf.sync_in(ids // 2)
    return {
        "A plain product": (lambda x: scale * (theirs @ x), lambda x: scale * (ours @ x)),
        "New values, and a product": (
            their_new_values,
            lambda x: 1 + scale * (ours.with_values(np.tanh(ours.data * x[0])) @ x),
        ),
        "Slices": (their_slices, lambda x: x.at[1:-1].set(0.5 * (x[2:] + x[:-2]))),
        "A reversal": (lambda x: x[::-1].copy(), lambda x: x[::-1]),
        "A gather": (lambda x: x[their_ids], lambda x: x[our_ids]),
        "A scatter": (their_scatter, lambda x: (0.5 * x).at[our_halved].add(0.25 * x)),
    }


def in_loops(matrix):
    start = np.random.default_rng(1).uniform(0.5, 1, matrix.shape[0])
    their_start, our_start, plain = cupy.asarray(start), gf.sync_in(start).persist(), None
    for name, (their_step, our_step) in steps(matrix).items():

        def theirs(count, step=their_step):
            x = their_start
            for _ in range(count):
                x = step(x)
            cupy.cuda.Device().synchronize()
            return x

        def ours(count, step=our_step):
            return gf.loop(step, our_start, steps=count).persist()

        require_close(f"gpuflow, in {name!r},", ours(3).compute(), theirs(3).get(), 1e-12)
        runs = {"CuPy": stopwatch(theirs), "gpuflow": stopwatch(ours)}
        times = interleaved(runs, FEW, MANY, REPEATS)
        plain = plain or times["gpuflow"]
        yield {
            "A step of a loop, us": name,
            **{who: microseconds(taken) for who, taken in times.items()},
            "CuPy / gpuflow": f"{times['CuPy'] / times['gpuflow']:.2f}",
            "Over our plain product": f"{times['gpuflow'] / plain:.2f}",
        }


def first_products(matrix):
    on_gpu = cupyx.scipy.sparse.csr_matrix(matrix)
    x = cupy.asarray(np.random.default_rng(1).uniform(0.5, 1, matrix.shape[0]))
    held, resident = gf.csr(on_gpu), gf.sync_in(x).persist()
    doubled = 2 * on_gpu.data

    def their_new_values():
        arrays = doubled.copy(), on_gpu.indices, on_gpu.indptr
        return cupyx.scipy.sparse.csr_matrix(arrays, on_gpu.shape) @ x

    for name, theirs, ours in [
        ("Take the matrix, multiply", lambda: on_gpu.copy() @ x, lambda: gf.csr(on_gpu)),
        ("The same with its transpose", lambda: on_gpu.T.tocsr() @ x, lambda: gf.csr(on_gpu).T),
        ("New values, multiply", their_new_values, lambda: held.with_values(gf.sync_in(doubled))),
    ]:
        calls = {"CuPy": theirs, "gpuflow": lambda make=ours: (make() @ resident).persist()}
        require_close(f"gpuflow, in {name!r},", calls["gpuflow"]().compute(), theirs().get(), 1e-12)
        peer, own = race(calls, 2 * REPEATS + 1, cupy.cuda.Device().synchronize)[0].values()
        yield {
            "A whole call, ms": name,
            "CuPy": f"{peer:.2f}",
            "gpuflow": f"{own:.2f}",
            "CuPy / gpuflow": f"{peer / own:.2f}",
        }


if __name__ == "__main__":
    for problem in named_problems(__doc__, ["mesh2d:1700000"]):
        matrix = problems.load(problem)
        print(f"\n`{problem}`, {matrix.nnz:,} entries")
        with gf.Engine(device="cuda"):
            print_rows(in_loops(matrix))
            print_rows(first_products(matrix))
