"""Times whole solves on one GPU beside CuPy's, to one tolerance, and checks every answer.

OMP_NUM_THREADS=1 python examples/benchmarks/solvers.py [nonsymmetric eigen singular columns]

Times are medians of 3, after a first call each, and the contenders take turns. Linear systems go to
a relative residual of 1e-8 from a random b. For GMRES and BiCGSTAB, the matrix gains upwind
transport of 0.02 and a decay of 0.001, so that it is not symmetric. For `eigsh` and `svds`, the
iterations are products. The matrix of `svds` is `problems.text`.
"""

import statistics
import sys
import time

import cupy
import cupyx.scipy.sparse
import cupyx.scipy.sparse.linalg as peer
import numpy as np
import problems
from measure import print_rows, require_close, right_hand_side
from scipy import sparse

import gpuflow as gf

RTOL = 1e-8
RESTART = 30
PAIRS = 6


def race(*contenders, repeats=3):
    """Each one's median milliseconds and its answer. They take turns, after a first call each."""
    answers, times = [run() for run in contenders], [[] for _ in contenders]
    for _ in range(repeats):
        for run, own in zip(contenders, times, strict=True):
            cupy.cuda.Device().synchronize()
            start = time.perf_counter()
            run()
            cupy.cuda.Device().synchronize()
            own.append(1e3 * (time.perf_counter() - start))
    return list(map(statistics.median, times)), answers


def row(work, problem, steps, times):
    theirs, ours = times
    cells = {"Work": work, "Problem": f"`{problem}`", "Our iterations": f"{steps:,}"}
    return cells | {
        "Peer, ms": f"{theirs:,.1f}",
        "gpuflow, ms": f"{ours:,.1f}",
        "Peer / gpuflow": f"{theirs / ours:.2f}",
    }


def require_solved(who, matrix, x, b):
    """CuPy stops by its running residual, which can be a little below the true one."""
    require_close(who, matrix @ (x.get() if hasattr(x, "get") else np.asarray(x)), b, 2 * RTOL)


def with_flow(matrix):
    """Adds upwind transport along the rows, and decay."""
    return (
        matrix + sparse.diags_array([0.021, -0.02], offsets=[0, -1], shape=matrix.shape)
    ).tocsr()


def nonsymmetric():
    for name in ("poisson2d:1024", "diffusion3d:128", "poisson2d:2048"):
        matrix = with_flow(gf.gallery.by_name(name).to_scipy())
        b = right_hand_side(matrix)
        theirs = cupyx.scipy.sparse.csr_matrix(matrix), cupy.asarray(b)
        ours = gf.csr(matrix), gf.sync_in(b).persist()
        for work, method, options, own in (
            ("gmres", "gmres", {"restart": RESTART}, {}),
            ("gmres, `compress=False`", "gmres", {"restart": RESTART}, {"compress": False}),
            ("bicgstab", "bicgstab", {}, {}),
        ):
            times, ((x, _), (y, info)) = race(
                calling(getattr(peer, method), *theirs, rtol=RTOL, **options),
                calling(getattr(gf.linalg, method), *ours, rtol=RTOL, **options, **own),
            )
            require_solved("CuPy", matrix, x, b)
            require_solved("gpuflow", matrix, y, b)
            yield row(work, name, info.iterations, times)


def calling(function, *args, **options):
    return lambda: function(*args, **options)


def eigen():
    """CuPy's tolerance is absolute, so it is given what ours comes to for the largest value."""
    for name, which, tol in (
        ("mesh2d:1000000", "LA", RTOL),
        ("diffusion3d:128", "LA", RTOL),
        ("diffusion27:128", "LA", RTOL),
        ("diffusion3d:100", "SA", 1e-2),  # CuPy is slow to find more digits
    ):
        A = gf.gallery.by_name(name)
        matrix = A.to_scipy()
        on_gpu, options = cupyx.scipy.sparse.csr_matrix(matrix), {"k": PAIRS, "which": which}
        allowed = tol * abs(np.asarray(gf.linalg.eigsh(A, tol=tol, **options)[0])).max()
        times, ((w, v), (values, vectors, info)) = race(
            calling(peer.eigsh, on_gpu, tol=allowed, **options),
            calling(gf.linalg.eigsh, A, tol=tol, return_info=True, **options),
        )
        values, vectors = gf.sync_out(values, vectors)
        require_close("gpuflow", values, w.get(), tol)
        require_close("CuPy", matrix @ v.get(), (v * w).get(), 3 * tol)
        require_close("gpuflow", matrix @ vectors, vectors * values, tol)
        yield row(f"eigsh, {which}, to {tol:.0e}", name, info.iterations, times)


def singular(k=50):
    matrix = problems.text(1_000_000, words=30_000)
    on_gpu, A = cupyx.scipy.sparse.csr_matrix(matrix), gf.csr(matrix)
    times, ((_, theirs, _), (u, s, vh, info)) = race(
        calling(peer.svds, on_gpu, k), calling(gf.linalg.svds, A, k, return_info=True)
    )
    u, s, vh = gf.sync_out(u[:, 0], s, vh)
    require_close("CuPy", np.sort(theirs.get()), s)
    require_close("gpuflow", matrix.T @ u, s[0] * vh[0])
    yield row(f"svds, {k} values", "text, 1 M x 30,000", info.iterations, times)


def columns(name="diffusion27:128", count=8):
    """The peer is our own CG, once for each column."""
    A = gf.gallery.by_name(name)
    B = np.random.default_rng(0).standard_normal((A.shape[0], count))
    together, apart = gf.sync_in(B).persist(), [gf.sync_in(b.copy()).persist() for b in B.T]
    times, (xs, (X, info)) = race(
        lambda: [gf.linalg.cg(A, b, rtol=RTOL)[0] for b in apart],
        calling(gf.linalg.cg, A, together, rtol=RTOL),
    )
    matrix = A.to_scipy()
    for x, y, b in zip(xs, X.compute().T, B.T, strict=True):
        require_solved("a single solve", matrix, x, b)
        require_solved("a column", matrix, y, b)
    yield row(f"cg, {count} columns", name, info.iterations, times)


def main(names):
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}, CuPy {cupy.__version__}, float64")
    races = {race.__name__: race for race in (nonsymmetric, eigen, singular, columns)}
    for name in names or races:
        with gf.Engine(device="cuda"):
            print_rows(list(races[name]()))


if __name__ == "__main__":
    main(sys.argv[1:])
