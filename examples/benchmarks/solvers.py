"""Times whole solves on one GPU beside CuPy's, to one tolerance, and checks every answer.

OMP_NUM_THREADS=1 python examples/benchmarks/solvers.py [PART ...] [--quick]

Times are medians of 3, after a first call each, and the contenders take turns. Linear systems go to
a relative residual of 1e-8 from a random b. For GMRES and BiCGSTAB, the matrix gains upwind
transport of 0.02 and a decay of 0.001, so that it is not symmetric. For `eigsh` and `svds`, the
iterations are products. The matrix of `svds` is `problems.text`.
"""

from functools import partial

import cupy
import cupyx.scipy.sparse
import cupyx.scipy.sparse.linalg as peer
import numpy as np
import problems
from measure import option_parser, print_rows, race, require_close, require_solved, right_hand_side
from scipy import sparse

import gpuflow as gf

RTOL = 1e-8
RESTART = 30
PAIRS = 6


def duel(theirs, ours, quick):
    """The two times, and the two answers."""
    calls = {"peer": theirs, "gpuflow": ours}
    times, answers = race(calls, 1 if quick else 3, cupy.cuda.Device().synchronize)
    return times.values(), answers.values()


def row(work, problem, steps, times):
    theirs, ours = times
    cells = {"Work": work, "Problem": f"`{problem}`", "Our iterations": f"{steps:,}"}
    return cells | {
        "Peer, ms": f"{theirs:,.1f}",
        "gpuflow, ms": f"{ours:,.1f}",
        "Peer / gpuflow": f"{theirs / ours:.2f}",
    }


def with_flow(matrix):
    """Adds upwind transport along the rows, and decay."""
    return (
        matrix + sparse.diags_array([0.021, -0.02], offsets=[0, -1], shape=matrix.shape)
    ).tocsr()


def nonsymmetric(quick):
    names = "poisson2d:1024", "diffusion3d:128", "poisson2d:2048"
    for name in names[:1] if quick else names:
        matrix = with_flow(gf.gallery.by_name(name).to_scipy())
        b = right_hand_side(matrix)
        theirs = cupyx.scipy.sparse.csr_matrix(matrix), cupy.asarray(b)
        ours = gf.csr(matrix), gf.sync_in(b).persist()
        for work, method, options, own in (
            ("gmres", "gmres", {"restart": RESTART}, {}),
            ("gmres, `compress=False`", "gmres", {"restart": RESTART}, {"compress": False}),
            ("bicgstab", "bicgstab", {}, {}),
        ):
            times, ((x, _), (y, info)) = duel(
                partial(getattr(peer, method), *theirs, rtol=RTOL, **options),
                partial(getattr(gf.linalg, method), *ours, rtol=RTOL, **options, **own),
                quick,
            )
            require_solved("CuPy", matrix, x, b, RTOL)
            require_solved("gpuflow", matrix, y, b, RTOL)
            yield row(work, name, info.iterations, times)


def eigen(quick):
    """CuPy's tolerance is absolute, so it is given what ours comes to for the largest value."""
    cases = (
        ("mesh2d:1000000", "LA", RTOL),
        ("diffusion3d:128", "LA", RTOL),
        ("diffusion27:128", "LA", RTOL),
        ("diffusion3d:100", "SA", 1e-2),  # CuPy is slow to find more digits
    )
    for name, which, tol in cases[1:2] if quick else cases:
        A = gf.gallery.by_name(name)
        matrix = A.to_scipy()
        on_gpu, options = cupyx.scipy.sparse.csr_matrix(matrix), {"k": PAIRS, "which": which}
        allowed = tol * abs(np.asarray(gf.linalg.eigsh(A, tol=tol, **options)[0])).max()
        times, ((w, v), (values, vectors, info)) = duel(
            partial(peer.eigsh, on_gpu, tol=allowed, **options),
            partial(gf.linalg.eigsh, A, tol=tol, return_info=True, **options),
            quick,
        )
        values, vectors = gf.sync_out(values, vectors)
        require_close("gpuflow", values, w.get(), tol)
        require_close("CuPy", matrix @ v.get(), (v * w).get(), 3 * tol)
        require_close("gpuflow", matrix @ vectors, vectors * values, tol)
        yield row(f"eigsh, {which}, to {tol:.0e}", name, info.iterations, times)


def singular(quick, k=50):
    matrix = problems.text(100_000 if quick else 1_000_000, words=30_000)
    on_gpu, A = cupyx.scipy.sparse.csr_matrix(matrix), gf.csr(matrix)
    times, ((_, theirs, _), (u, s, vh, info)) = duel(
        partial(peer.svds, on_gpu, k), partial(gf.linalg.svds, A, k, return_info=True), quick
    )
    u, s, vh = gf.sync_out(u[:, 0], s, vh)
    require_close("CuPy", np.sort(theirs.get()), s)
    require_close("gpuflow", matrix.T @ u, s[0] * vh[0])
    yield row(
        f"svds, {k} values", "text, {:,} x {:,}".format(*matrix.shape), info.iterations, times
    )


def columns(quick, count=8):
    """The peer is our own CG, once for each column."""
    name = "diffusion27:64" if quick else "diffusion27:128"
    A = gf.gallery.by_name(name)
    B = np.random.default_rng(0).standard_normal((A.shape[0], count))
    together, apart = gf.sync_in(B).persist(), [gf.sync_in(b.copy()).persist() for b in B.T]
    times, (xs, (X, info)) = duel(
        lambda: [gf.linalg.cg(A, b, rtol=RTOL)[0] for b in apart],
        partial(gf.linalg.cg, A, together, rtol=RTOL),
        quick,
    )
    matrix = A.to_scipy()
    for x, y, b in zip(xs, X.compute().T, B.T, strict=True):
        require_solved("a single solve", matrix, x, b, RTOL)
        require_solved("a column", matrix, y, b, RTOL)
    yield row(f"cg, {count} columns", name, info.iterations, times)


if __name__ == "__main__":
    parser = option_parser(__doc__, nonsymmetric, eigen, singular, columns)
    parser.add_argument("--quick", action="store_true", help="one problem each, timed once")
    options = parser.parse_args()
    for part in options.parts:
        with gf.Engine(device="cuda"):
            print_rows(part(options.quick))
