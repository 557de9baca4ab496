"""Times gpuflow on one GPU beside its peers, and checks every answer.

OMP_NUM_THREADS=1 python examples/benchmarks/gpu.py [PROBLEM ...]
"""

import sys

import cupy
import cupyx.scipy.sparse
import cupyx.scipy.sparse.linalg
import numpy as np
import tuned
from contenders import gpuflow_cg, scipy_cg
from dask_cuda import LocalCUDACluster
from distributed import Client
from measure import GRAPH, SOLVED, per_iteration, print_table, require_close, right_hand_side

import gpuflow as gf

ALPHA = 0.85
CHECKED = tuned.GRAPH_LENGTH


def spans(matrix):
    """Few and many iterations, far enough apart that the difference dwarfs the noise."""
    return (100, 400) if matrix.nnz > 2e7 else (200, 2200)


def finished(array):
    cupy.cuda.get_current_stream().synchronize()
    return array


def time_cg(matrix, on_gpu, client):
    b = right_hand_side(matrix)
    b_on_gpu = cupy.asarray(b)

    def cupy_cg(iterations):
        return finished(
            cupyx.scipy.sparse.linalg.cg(on_gpu, b_on_gpu, rtol=0, maxiter=iterations)[0]
        )

    def residual(x):
        return np.linalg.norm(b - matrix @ x)

    early, late = scipy_cg(matrix, b)(10), residual(cupy_cg(CHECKED).get())

    def verify(who, solve):
        """Rounding drives the iterates of a long CG apart, but not the size of their residuals."""
        require_close(who, solve(10), early, 1e-10)
        require_close(who, residual(solve(CHECKED)), late, 0.1)

    baseline = tuned.tuned_cg(on_gpu, b_on_gpu)
    verify("CuPy", lambda iterations: cupy_cg(iterations).get())
    verify("the tuned baseline", lambda iterations: baseline(iterations).get())
    times = {
        "SciPy": per_iteration(scipy_cg(matrix, b), 1, 6 if matrix.nnz > 1e6 else 200, repeats=1),
        "CuPy": per_iteration(cupy_cg, 10, 110),
        "tuned baseline": per_iteration(baseline, *spans(matrix)),
    }
    for who, cluster in (("gpuflow", None), ("on dask-cuda", client)):
        with gf.Engine(cluster, device="cuda"):
            ours = gpuflow_cg(matrix, b)
            verify(who, lambda iterations, ours=ours: ours(iterations).compute())
            times[who] = per_iteration(ours, *spans(matrix), repeats=99 if matrix.nnz < 1e6 else 11)
    return times


def spectral_radius(A, x):
    for _ in range(200):
        x = A @ (x / cupy.linalg.norm(x))
    return float(cupy.linalg.norm(x))


def time_product(matrix, on_gpu):
    """Repeats `x = scale * (A @ x)`, so that each product needs the one before."""
    x0 = right_hand_side(matrix)
    x0_on_gpu = cupy.asarray(x0)
    scale = 1 / spectral_radius(on_gpu, x0_on_gpu)  # so that x neither overflows nor vanishes
    scaled = on_gpu * scale

    def cupy_products(iterations):
        x = x0_on_gpu
        for _ in range(iterations):
            x = scaled @ x
        return finished(x)

    expected = cupy_products(CHECKED).get()
    prepared = tuned.prepared_products(on_gpu, x0_on_gpu, scale)
    with gf.Engine(device="cuda"):
        A, start = gf.csr(matrix), gf.sync_in(x0).persist()

        def ours(iterations):
            return gf.loop(lambda x: scale * (A @ x), start, steps=iterations).persist()

        require_close("cuSPARSE", prepared(CHECKED).get(), expected)
        require_close("gpuflow", np.asarray(ours(CHECKED)), expected)
        return {
            "CuPy": per_iteration(cupy_products, 10, 110),
            "prepared cuSPARSE": per_iteration(prepared, *spans(matrix)),
            "gpuflow": per_iteration(ours, *spans(matrix)),
        }


def time_pagerank(matrix, on_gpu):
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

        require_close("gpuflow", np.asarray(ours(18)), plain(18).get(), 1e-12)
        return {"CuPy": per_iteration(plain, 2, 18, 21), "gpuflow": per_iteration(ours, 2, 18, 21)}


def main(names):
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}, CuPy {cupy.__version__}, float64, microseconds")
    solves, products, ranks = {}, {}, {}
    with (
        LocalCUDACluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
        cupy.cuda.Stream(non_blocking=True),
    ):
        for name in names:
            with gf.Engine(device="reference"):
                matrix = gf.gallery.by_name(name).to_scipy()
            print(f"timing {name}", file=sys.stderr)
            on_gpu = cupyx.scipy.sparse.csr_matrix(matrix)
            products[name] = time_product(matrix, on_gpu)
            if name.startswith("rmat"):
                ranks[name] = time_pagerank(matrix, on_gpu)
            else:
                solves[name] = time_cg(matrix, on_gpu, client)
    if solves:
        ratios = {
            "baseline / gpuflow": ("tuned baseline", "gpuflow"),
            "dask-cuda / in-process": ("on dask-cuda", "gpuflow"),
        }
        print_table("CG iteration", solves, ratios)
    print_table("Product", products, {"cuSPARSE / gpuflow": ("prepared cuSPARSE", "gpuflow")})
    if ranks:
        print_table("PageRank iteration", ranks, {"CuPy / gpuflow": ("CuPy", "gpuflow")})


if __name__ == "__main__":
    main(sys.argv[1:] or [*SOLVED, GRAPH])
