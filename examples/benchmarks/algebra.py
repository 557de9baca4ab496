"""Sparse algebra on matrices that are already where the work is done, beside CuPy or SciPy.

python examples/benchmarks/algebra.py cuda [PROBLEM ...]
OMP_NUM_THREADS=1 python examples/benchmarks/algebra.py cpu [PROBLEM ...]
python examples/benchmarks/algebra.py workers [PROBLEM ...] [--workers 8]

Times are of whole calls, with the kernels compiled. The contenders take turns, and the answers are
compared. With `workers`, CPU workers of one thread race against one.

In `R @ A @ P`, P joins runs of rows, and is smoothed by A except on the graph. Assembly is from
three shuffled triples an entry. The submatrix is `A[keep][:, keep]`, with 90% of the rows. The
square of the graph is left out, because it has billions of terms.
"""

from types import SimpleNamespace

import dask
import numpy as np
import problems
from measure import on_host, option_parser, per_iteration, print_rows, race, require_close
from on_workers import cpu_workers
from scipy import sparse

import gpuflow as gf

PROBLEMS = {
    "cuda": (
        "poisson2d:1500",
        "mesh2d:1700000",
        "bricks:40",
        "bricks:54",
        "rmat:16",
        "rmat:20",
    ),
    "cpu": ("poisson2d:1000", "mesh2d:700000", "bricks:20", "rmat:18"),
    "workers": ("diffusion3d:160",),
}
MOST_TERMS = 2e9
"""CuPy runs out of memory on a square with more."""
AGGREGATE, TRIPLES_AN_ENTRY, KEPT = 8, 3, 0.9

WORK = {
    "`A @ A`": lambda x: x.A @ x.A,
    "`R @ A @ P`": lambda x: x.R @ x.A @ x.P,
    "Assembly": lambda x: x.assemble((x.values, (x.rows, x.columns)), shape=x.A.shape),
    "`A[keep][:, keep]`": lambda x: x.A[x.keep][:, x.keep],
}


def terms(A):
    return np.diff(A.indptr)[A.indices].sum(dtype=np.int64)


def operands(A):
    """P is aggregation's, smoothed by A unless A is a graph with hubs, which would fill it in."""
    n, random = A.shape[0], np.random.default_rng(0)
    A = sparse.csr_array((random.uniform(0.5, 1.5, A.nnz), A.indices, A.indptr), A.shape)
    every = np.arange(n + 1, dtype=np.int32)
    P = sparse.csr_array((np.ones(n), every[:-1] // AGGREGATE, every))
    if np.diff(A.indptr).max() < 1000:
        P = (A @ P).sorted_indices()
    entries = random.permutation(np.tile(np.arange(A.nnz, dtype=np.int32), TRIPLES_AN_ENTRY))
    rows, columns = (ids[entries] for ids in A.tocoo().coords)
    keep = np.flatnonzero(random.random(n) < KEPT).astype(np.int32)
    vectors = {"rows": rows, "columns": columns, "values": random.random(len(rows)), "keep": keep}
    return SimpleNamespace(A=A, P=P, R=P.T.tocsr(), assemble=sparse.csr_array, **vectors)


def converted(host, matrix, vector, assemble):
    given = {name: x for name, x in vars(host).items() if name != "assemble"}
    made = {name: (matrix if sparse.issparse(x) else vector)(x) for name, x in given.items()}
    return SimpleNamespace(assemble=assemble, **made)


def on_engine(host):
    return converted(host, gf.csr, lambda x: gf.sync_in(x).persist(), gf.csr)


def digest(matrix, to_vector=np.asarray):
    """Its number of entries, and its product with a vector."""
    product = matrix @ to_vector(np.random.default_rng(1).random(matrix.shape[1]))
    return matrix.nnz, on_host(product)


def require_same(name, ours, theirs):
    if ours[0] != theirs[0]:
        raise SystemExit(f"{name} has {ours[0]:,} entries, and the peer's has {theirs[0]:,}")
    require_close(f"gpuflow, in {name},", ours[1], theirs[1], 1e-12)


def medians(*calls, repeats, wait=tuple):
    return race(dict(enumerate(calls)), repeats, wait)[0].values()


def row(problem, work, peer, theirs, ours):
    times = {peer: f"{theirs:,.2f}", "gpuflow": f"{ours:,.2f}"}
    return {"ms": f"`{problem}`", "Work": work, **times, "Ratio": f"{theirs / ours:.2f}"}


def work_for(host):
    return list(WORK.items())[int(terms(host.A) > MOST_TERMS) :]


def beside_scipy(problem):
    ours = on_engine(host := operands(problems.load(problem)))
    for name, work in work_for(host):
        require_same(name, digest(work(ours)), digest(work(host)))
        calls = (lambda work=work, x=x: work(x).nnz for x in (host, ours))
        yield row(problem, name, "SciPy", *medians(*calls, repeats=5))


def beside_cupy(problem):
    import cupy
    from cupyx.scipy.sparse import coo_matrix, csr_matrix

    host, wait = operands(problems.load(problem)), cupy.cuda.Device().synchronize
    theirs = converted(host, csr_matrix, cupy.asarray, lambda *a, **k: coo_matrix(*a, **k).tocsr())
    ours, wholes = on_engine(host), {}
    for name, work in work_for(host):
        require_same(name, digest(work(ours)), digest(work(theirs), cupy.asarray))
        calls = (lambda work=work, x=x: work(x).nnz for x in (theirs, ours))
        wholes[name], own = medians(*calls, repeats=7, wait=wait)
        yield row(problem, name, "CuPy", wholes[name], own)

    def scaled(work, scale):
        A = ours.A.with_values(scale * ours.A.data)
        return work(SimpleNamespace(**vars(ours) | {"A": A}))

    for name, work in work_for(host)[:-2]:

        def repeated(steps, work=work):
            return float(gf.loop(lambda s: 1 + 1 / scaled(work, s).data.sum(), 1.0, steps=steps))

        require_close(name, repeated(1) - 1, 1 / float(work(theirs).data.sum()), 1e-4)
        step = per_iteration(repeated, 2, 10, 3) / 1e3
        yield row(problem, f"{name}, new values, in a loop", "CuPy", wholes[name], step)
        call, *_ = medians(lambda work=work: scaled(work, 2.0).nnz, repeats=7)
        yield row(problem, f"{name}, new values, a call", "CuPy", wholes[name], call)

    x = cupy.ones(host.A.shape[0])
    calls = lambda: theirs.A.T.tocsr() @ x, lambda: (gf.csr(theirs.A).T @ x).persist()
    require_close("the transpose", calls[1]().compute(), calls[0]().get(), 1e-12)
    yield row(problem, "Take, transpose, multiply", "CuPy", *medians(*calls, repeats=7, wait=wait))


def on_workers(problem, workers):
    host, times, digests = operands(problems.load(problem)), {}, {}
    for count in (1, workers):
        with cpu_workers(count) as client, gf.Engine(client, device="cpu"):
            ours = on_engine(host)
            for name, work in work_for(host):
                require_same(name, found := digest(work(ours)), digests.setdefault(name, found))
                (times[name, count],) = medians(lambda w=work, x=ours: w(x).nnz, repeats=3)
    for name, _ in work_for(host):
        yield row(problem, name, "One worker", times[name, 1], times[name, workers])


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("mode", choices=PROBLEMS)
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--workers", type=int, default=8)
    options = parser.parse_args()
    names = options.problems or PROBLEMS[options.mode]
    if options.mode == "workers":
        print_rows(each for name in names for each in on_workers(name, options.workers))
    else:
        with dask.config.set({"gpuflow.cpu.threads": 1}), gf.Engine(device=options.mode):
            beside = beside_cupy if options.mode == "cuda" else beside_scipy
            print_rows(each for name in names for each in beside(name))
