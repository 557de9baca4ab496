"""Times gpuflow on one GPU beside its peers, and checks every answer.

OMP_NUM_THREADS=1 python examples/benchmarks/gpu.py [PROBLEM ...]

- The tuned baseline is in tuned.py. Its product is `cusparseSpMV` (CSR, algorithm 1), after
  `cusparseSpMV_preprocess`.
- JAX's CG has the faster of cuSPARSE's product and a gather.
- For the product alone, prepared cuSPARSE is the faster of its two algorithms, replayed in a graph.
- CuPy's PageRank is the power iteration written plainly, on a stored transpose. Like ours, it tests
  for convergence at each step.

CG's bytes are counted and not measured: they are the stored matrix and ten passes over a vector.
Part of a vector can stay in the cache (50 MB on an H100) from one kernel to the next, so the count
overstates what memory delivers, most of all for the problems with vectors of 16 MB. It is compared
with the best of ten copies of 2 GiB on the device.
"""

import sys
import time
from itertools import pairwise

import cupy
import cupyx.scipy.sparse
import cupyx.scipy.sparse.linalg
import numpy as np
import problems
import scipy.sparse.linalg
import tuned
from contenders import gpuflow_cg
from dask_cuda import LocalCUDACluster
from distributed import Client
from jax_peer import jax_cgs
from measure import (
    GRAPH,
    SOLVED,
    microseconds,
    named_problems,
    on_host,
    per_iteration,
    print_rows,
    require_close,
    right_hand_side,
    spans,
    with_ratios,
)
from products import Products, finished

import gpuflow as gf

ALPHA = 0.85
CHECKED = tuned.GRAPH_LENGTH
PLAIN_SPAN = 10, 60, 5
"""For peers that launch each iteration from the host, and so have little to set up."""
COPIED = 2 << 30
CACHES = 5
"""An iteration counts as bound by memory if it moves this many times what the L2 cache holds."""


def time_scipy(matrix, b):
    """SciPy is slow, so one short run gives its iterations, its answer and its time."""
    iterations, ends = 4 if matrix.nnz > 1e7 else 20, []
    x, _ = scipy.sparse.linalg.cg(
        matrix, b, rtol=0, maxiter=iterations, callback=lambda _: ends.append(time.perf_counter())
    )
    return iterations, x, np.median(np.diff(ends)) * 1e6


def time_cg(matrix, client):
    """Each contender's time, and the bytes that gpuflow moves in an iteration."""
    b = right_hand_side(matrix)
    on_gpu, b_on_gpu = cupyx.scipy.sparse.csr_matrix(matrix), cupy.asarray(b)

    def cupy_cg(iterations):
        return finished(
            cupyx.scipy.sparse.linalg.cg(on_gpu, b_on_gpu, rtol=0, maxiter=iterations)[0]
        )

    def residual(x):
        return float(cupy.linalg.norm(b_on_gpu - on_gpu @ cupy.asarray(on_host(x))))

    first, early, scipy_time = time_scipy(matrix, b)
    late = residual(cupy_cg(CHECKED))

    def timed(who, solve, span):
        """Rounding drives the iterates of a long CG apart, but not the size of their residuals."""
        require_close(who, on_host(solve(first)), early, 1e-10)
        require_close(who, residual(solve(CHECKED)), late, 0.1)
        return per_iteration(solve, *span)

    times = {
        "SciPy": scipy_time,
        "CuPy": timed("CuPy", cupy_cg, PLAIN_SPAN),
        "JAX": min(timed(*form, PLAIN_SPAN) for form in jax_cgs(matrix, b).items()),
        "tuned baseline": timed("the baseline", tuned.tuned_cg(on_gpu, b_on_gpu), spans(matrix)),
    }
    few, many, _ = spans(matrix)
    span = few, many, 25 if matrix.nnz < 1e7 else 7  # a call through Dask varies by milliseconds
    for who, cluster in (("gpuflow", None), ("on dask-cuda", client)):
        with gf.Engine(cluster, device="cuda") as engine:
            ours = gpuflow_cg(matrix, b)
            times[who] = timed(who, ours, span)
            if cluster is None:
                moved = (bytes_moved(engine, ours, many) - bytes_moved(engine, ours, few)) / (
                    many - few
                )
    return times, moved


def bytes_moved(engine, run, iterations):
    """By the engine's count: what each kernel reads and writes of vectors and the matrix, once."""
    before = engine.stats()["local"]["bytes_moved"]
    run(iterations)
    return engine.stats()["local"]["bytes_moved"] - before


def copy_bandwidth(repeats=10):
    """Bytes read and written in a second, at best."""
    source, target = cupy.random.random(COPIED // 8), cupy.empty(COPIED // 8)
    marks = [cupy.cuda.get_current_stream().record(cupy.cuda.Event())]
    for _ in range(repeats):
        target.data.copy_from_device_async(source.data, COPIED)
        marks.append(cupy.cuda.get_current_stream().record(cupy.cuda.Event()))
    marks[-1].synchronize()
    return 2 * COPIED / min(cupy.cuda.get_elapsed_time(*pair) for pair in pairwise(marks)) * 1e3


def bandwidth_rows(solves, moved):
    copy, cache = copy_bandwidth(), cupy.cuda.Device().attributes["L2CacheSize"]
    for name, times in solves.items():
        if moved[name] >= CACHES * cache:
            achieved = moved[name] / times["gpuflow"] * 1e6
            yield {
                "Bandwidth of CG": f"`{name}`",
                "MB an iteration": f"{moved[name] / 1e6:,.0f}",
                "µs": microseconds(times["gpuflow"]),
                "GB/s": f"{achieved / 1e9:,.0f}",
                "Copy, GB/s": f"{copy / 1e9:,.0f}",
                "Share": f"{achieved / copy:.0%}",
            }


def time_product(matrix):
    with gf.Engine(device="cuda"):
        products = Products(matrix)
        return {"CuPy": products.time_cupy(*PLAIN_SPAN), **products.race()}


def time_pagerank(matrix):
    on_gpu = cupyx.scipy.sparse.csr_matrix(matrix)
    n, incoming = matrix.shape[0], on_gpu.T.tocsr()
    degrees = on_gpu @ cupy.ones(n)
    spread, stranded = cupy.where(degrees > 0, 1 / degrees, 0), (degrees == 0).astype(float)

    def plain(iterations):
        scores = cupy.full(n, 1 / n)
        for _ in range(iterations):
            jump = (ALPHA * (scores @ stranded) + 1 - ALPHA) / n
            old, scores = scores, ALPHA * (incoming @ (scores * spread)) + jump
            if abs(scores - old).sum() <= 0:
                raise SystemExit("CuPy's PageRank ended early, so it cannot be timed")
        return finished(scores)

    with gf.Engine(device="cuda"):
        A = gf.csr(matrix)

        def ours(iterations):
            try:
                gf.pagerank(A, alpha=ALPHA, tol=0, maxiter=iterations)
            except gf.NotConverged as unfinished:
                return unfinished.x
            raise SystemExit("gpuflow's PageRank ended early, so it cannot be timed")

        require_close("gpuflow", on_host(ours(18)), on_host(plain(18)), 1e-12)
        return {"CuPy": per_iteration(plain, 2, 18, 21), "gpuflow": per_iteration(ours, 2, 18, 21)}


def report(work, name, times):
    figures = ", ".join(f"{who} {microseconds(time)}" for who, time in times.items())
    print(f"{work} on {name}: {figures}", file=sys.stderr)


def main(names):
    solves, moved, products, ranks = {}, {}, {}, {}
    with (
        LocalCUDACluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
        cupy.cuda.Stream(non_blocking=True),
    ):
        for name in names:
            matrix = problems.load(name)
            products[name] = time_product(matrix)
            report("Product", name, products[name])
            if name.startswith("rmat"):
                ranks[name] = time_pagerank(matrix)
                report("PageRank", name, ranks[name])
            else:
                solves[name], moved[name] = time_cg(matrix, client)
                report("CG", name, solves[name])
    print("Times are in microseconds.")
    if solves:
        ratios = {
            "baseline / gpuflow": ("tuned baseline", "gpuflow"),
            "dask-cuda / in-process": ("on dask-cuda", "gpuflow"),
        }
        print_rows(with_ratios("CG iteration", solves, ratios))
        print_rows(bandwidth_rows(solves, moved))
    ratios = {"cuSPARSE / gpuflow": ("prepared cuSPARSE", "gpuflow")}
    print_rows(with_ratios("Product", products, ratios))
    ratios = {"CuPy / gpuflow": ("CuPy", "gpuflow")}
    print_rows(with_ratios("PageRank iteration", ranks, ratios))


if __name__ == "__main__":
    main(named_problems(__doc__, [*SOLVED, GRAPH]))
