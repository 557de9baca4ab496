"""Algebraic multigrid."""

import re

import dask.config
import numpy as np
import pyamg
import pytest
from scipy import sparse
from scipy.sparse.csgraph import laplacian

import gpuflow as gf
from gpuflow.linalg import amg, bicgstab, cg, gmres
from gpuflow.linalg.preconditioners.multigrid import levels as amg_levels
from gpuflow.linalg.preconditioners.names import BY_NAME
from gpuflow.split import Like
from tests.conftest import on, on_partitions
from tests.data import DATA, needs_data
from tests.helpers import T, assert_same, explained, partition_of


def grid(n):
    return sparse.csr_array(sparse.kronsum(T(n), T(n)))


def iterations(A, M="amg", solver=cg, rtol=1e-8):
    host = gf.csr(A).to_scipy()
    b = host @ np.random.default_rng(0).standard_normal(A.shape[0]).astype(host.real.dtype)
    x, info = solver(A, b, M=M, rtol=rtol, maxiter=1000)
    assert info.converged and np.linalg.norm(b - host @ x) <= 1.1 * rtol * np.linalg.norm(b)
    return info.iterations


@pytest.fixture(params=["folded", "plain"])
def levels(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(amg_levels, "_ENTRIES_PER_LAUNCH", -np.inf)
    return request.param


@on_partitions("reference")
@pytest.mark.parametrize(("method", "most"), [("auto", 11), ("aggregation", 16)])
def test_iterations_stay_level(engine, method, most):
    for n in (32, 64, 128):
        A = gf.gallery.poisson2d(n)
        assert iterations(A, amg(A, method=method)) <= most


@on("cuda")
def test_iterations_stay_level_on_cupys_matrices(engine):
    from cupyx.scipy.sparse import csr_matrix

    assert all(iterations(csr_matrix(sparse.csr_matrix(grid(n)))) <= 11 for n in (32, 64, 128))


@on("reference")
def test_it_is_the_textbook_cycle(engine, levels):
    A, identity = grid(6), np.eye(36)
    P = pyamg.ruge_stuben_solver(A, max_levels=2).levels[0].P.toarray()
    smoothing = identity - 0.8 / 4 * A
    correction = identity - P @ np.linalg.solve(P.T @ A @ P, P.T @ A)
    assert_same(identity - amg(A, max_coarse=20) @ A.toarray(), smoothing @ correction @ smoothing)


@on("reference")
@pytest.mark.parametrize("sweeps", [1, 2])
def test_the_adjoint_of_a_nonsymmetric_cycle(engine, levels, sweeps):
    A = grid(8) + (0.5 + 0.2j) * (sparse.eye_array(64) - sparse.eye_array(64, k=-1))
    M = amg(A, max_coarse=4, sweeps=sweeps)
    assert_same(M.H @ np.eye(64), gf.sync_out(M @ np.eye(64)).conj().T)


def test_a_solve(engine):
    A = gf.csr(grid(16))
    assert iterations(A, amg(A, max_coarse=40, max_replicated=40), rtol=1e-6) <= 8


@on("cpu", "cuda")
def test_a_level_is_two_kernels(engine, capsys):
    M = amg(grid(16), max_coarse=10)
    gf.loop(lambda r: M @ r, np.ones(256), steps=1).persist()  # which gives the levels formats
    plan = explained(capsys, M @ gf.sync_in(np.ones(256)))
    assert len(M.rows) == 4 and plan.count("kernel on") == 2 * 3 + 1


@on("cpu-2", "cuda-nccl-3")
@pytest.mark.parametrize(
    ("levels", "relabel"), [("folded", "none"), ("plain", "rcm")], indirect=["levels"]
)
def test_only_large_levels_exchange(engine, capsys, levels, relabel):
    host, b = grid(16), np.random.default_rng(0).random(256)
    options = {"max_coarse": 10, "max_replicated": 40}
    with gf.Engine(device="reference"):
        expected = gf.sync_out(amg(host, **options) @ b)
    with dask.config.set({"gpuflow.relabel": relabel}):
        A = gf.csr(host)
    M = amg(A, **options)
    z = gf.loop(lambda r: M @ r, gf.sync_in(b, split=Like(A)).persist(), steps=1)
    assert bool(partition_of(A).rows.order) == (relabel == "rcm")
    assert [("replicated" in line) for line in repr(M).splitlines()[2:]] == [0, 0, 1, 1]
    plan = explained(capsys, z)
    # Two large levels, and one all-gather into the small ones, from which nothing has to return.
    assert plan.count("= exchange(") == {"folded": 3 + 2, "plain": 4 + 3}[levels] + 1
    assert not re.search("move|unpack", plan)
    copies = f"over {M.rows[2] * engine.workers} rows"
    assert "exchange" not in plan[plan.index(copies) : plan.rindex(copies)]
    assert max(map(int, re.findall(r"(\d+)\*\] = exchange", plan))) <= 110 * (engine.workers - 1)
    assert_same(z, expected)


@on("reference")
@pytest.mark.parametrize("name", ["diffusion3d:16", "diffusion27:12", "mesh2d:4000"])
def test_the_gallery(engine, name):
    A = gf.gallery.by_name(name)
    assert iterations(A, amg(A, sweeps=2)) < iterations(A) <= 15


@needs_data
@on("reference")
@pytest.mark.parametrize(
    ("name", "solver", "most"),
    [
        ("1138_bus", cg, 40),
        ("ani4", cg, 70),
        ("gr_30_30", cg, 12),
        ("bcsstk16", cg, 100),
        ("mhd1280b", cg, 35),
        ("orsirr_1", gmres, 20),
        ("add32", bicgstab, 10),
    ],
)
def test_public_matrices(engine, name, solver, most):
    assert iterations(gf.csr(next(DATA.glob(f"matrices/{name}.*"))), solver=solver) <= most


@on("reference")
@pytest.mark.parametrize("solver", [gmres, bicgstab])
def test_convection(engine, solver):
    upwind = T(40) + 2 * (sparse.eye_array(40) - sparse.eye_array(40, k=-1))
    assert iterations(sparse.kronsum(upwind, upwind), solver=solver) <= 20


@on("reference")
@pytest.mark.parametrize("method", ["classical", "aggregation"])
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-5), ("float64", 1e-10)])
@pytest.mark.parametrize("scale", [1, -1e-20])
def test_a_singular_laplacian_with_many_components(engine, method, dtype, rtol, scale):
    edges = sparse.triu(sparse.block_diag([grid(24), *[T(3)] * 100]), 1)
    edges.data = np.random.default_rng(0).uniform(0.5, 1.5, edges.nnz)
    A = sparse.csr_array(scale * laplacian(edges + edges.T)).astype(dtype)
    b = (A @ np.cos(np.arange(A.shape[0]))).astype(dtype)
    _, info = cg(A, b, M=amg(A, method=method, max_coarse=150), rtol=rtol)
    assert info.converged and info.iterations <= 20


@on("reference")
@pytest.mark.parametrize("method", ["classical", "aggregation"])
def test_a_level_that_will_not_coarsen_stays_sparse(engine, method):
    A = sparse.diags_array(np.arange(1.0, 50_001))
    M = amg(A, method=method)
    assert M.rows == (50_000,) and "only smoothed" in repr(M) and iterations(A, M) == 1


@on("reference")
def test_hubs_do_not_fill_the_coarse_levels(engine):
    n, random = 3000, np.random.default_rng(0)
    ends = np.repeat(np.arange(n), 2), (n * random.random(2 * n) ** 4).astype(int)
    edges = sparse.csr_array((np.ones(2 * n), ends), shape=(n, n))
    A = laplacian(edges + edges.T) + 1e-3 * sparse.eye_array(n)
    M = amg(A)
    assert M.operator_complexity < 2 and iterations(A, M) <= 30


@on("reference")
def test_rigid_motions_help_elasticity(engine):
    A, B = pyamg.gallery.linear_elasticity((24, 24))
    with_motions = amg(A, B=B, max_coarse=100)
    assert "inverted" in repr(with_motions)
    assert 2 * iterations(A, with_motions) < iterations(A, amg(A, max_coarse=100))


@on("reference")
def test_set_up_repeats_and_leaves_the_global_generator_alone(engine):
    results = set()
    for seed in (1, 2):
        np.random.seed(seed)
        M = amg(grid(12), smooth="jacobi", max_coarse=10)
        assert np.random.random() == np.random.RandomState(seed).random()
        results.add(gf.sync_out(M @ np.ones(144)).tobytes())
    assert len(results) == 1


@on("reference")
def test_the_report(engine):
    assert re.sub(" +", " ", repr(amg(T(15), max_coarse=4))).splitlines() == [
        "<gpuflow.linalg.amg [15, 15]: classical, operator complexity 1.60>",
        "level rows entries",
        " 0 15 43",
        " 1 7 19",
        " 2 3 7 inverted",
    ]


@on("reference")
@pytest.mark.parametrize(
    ("A", "options", "message"),
    [
        (np.diag([1.0, 1, 0]), {}, "AMG .* zero in row 2"),
        (T(9), {"method": "geometric"}, "method must be"),
        (T(9), {"presmoother": "sor"}, "no option 'presmoother'"),
        (T(9), {"method": "classical", "B": np.ones(9)}, "no option 'B'"),
        (T(9, "complex64"), {"method": "classical"}, "real matrix"),
        (T(9), {"B": np.ones(8)}, "B needs 9 rows"),
        (T(9), {"B": np.full(9, np.nan)}, "B must be finite"),
        (T(9), {"sweeps": 0}, "sweeps must be"),
        (T(9), {"max_coarse": 10**5}, "max_coarse is at most"),
        (T(9), {"max_coarse": 2, "CF": "none"}, "PyAMG .* CF"),
    ],
)
def test_bad_input_is_named(engine, A, options, message):
    with pytest.raises(gf.InputError, match=message):
        amg(A, **options)


@on("reference")
@pytest.mark.parametrize("method", ["classical", "aggregation"])
@pytest.mark.parametrize("wind", [0, 0.5])
def test_the_default_set_up_leaves_numpys_generator_alone(engine, monkeypatch, method, wind):
    A = gf.gallery.poisson2d(30).to_scipy() - wind * sparse.eye_array(900, k=1)
    monkeypatch.delattr(np.random, "seed")
    before = np.random.get_state()
    gf.linalg.amg(A, method=method)
    np.testing.assert_equal(np.random.get_state(), before)


@on("reference")
def test_a_named_preconditioner_is_set_up_once_for_a_loop(engine, monkeypatch):
    A, built = gf.gallery.poisson2d(8), []
    monkeypatch.setitem(BY_NAME, "amg", lambda A: built.append(A) or gf.linalg.amg(A))
    u = gf.loop(lambda u: gf.linalg.cg(A, u, rtol=1e-10, M="amg")[0], np.ones(64, int), steps=2)
    np.testing.assert_allclose((A @ (A @ u)).compute(), 1)
    assert len(built) == 1
