"""Algebraic multigrid."""

import gc
import re

import dask.config
import numpy as np
import pyamg
import pytest
from scipy import sparse
from scipy.linalg import block_diag
from scipy.sparse.csgraph import laplacian

import gpuflow as gf
from gpuflow.linalg import amg, bicgstab, cg, gmres
from gpuflow.linalg.preconditioners.multigrid import classical, hierarchy, roots, structure
from gpuflow.linalg.preconditioners.multigrid.hierarchy import Settings, coarsened
from gpuflow.linalg.preconditioners.names import BY_NAME
from gpuflow.sparse.matrix import as_sparse
from gpuflow.split import Like
from tests.conftest import on, threaded_cluster
from tests.data import DATA, needs_data
from tests.helpers import T, assert_same, explained, partition_of, total
from tests.workers.language.running import compile_as_cuda


def grid(n):
    return sparse.csr_array(sparse.kronsum(T(n), T(n)))


def iterations(A, M="amg", solver=cg, rtol=1e-8):
    host = gf.csr(A).to_scipy()
    b = host @ np.random.default_rng(0).standard_normal(A.shape[0]).astype(host.real.dtype)
    x, info = solver(A, b, M=M, rtol=rtol, maxiter=1000)
    assert info.converged and np.linalg.norm(b - host @ x) <= 1.1 * rtol * np.linalg.norm(b)
    return info.iterations


def transfers(M):
    return [P.to_scipy() for P, *_ in M._transfers]


@on("cpu", "cuda")
@pytest.mark.parametrize(("method", "most"), [("auto", 16), ("aggregation", 23)])
def test_iterations_stay_level(engine, method, most):
    for n in (32, 128, 400):
        A = gf.gallery.poisson2d(n)
        assert iterations(A, amg(A, method=method)) <= most


@on("cuda")
def test_iterations_stay_level_on_cupys_matrices(engine):
    from cupyx.scipy.sparse import csr_matrix

    assert all(iterations(csr_matrix(sparse.csr_matrix(grid(n)))) <= 16 for n in (32, 64, 128))


@on("reference")
def test_it_is_the_textbook_cycle(engine):
    A, identity = grid(6), np.eye(36)
    M = amg(A, max_coarse=20)
    (P,) = (P.toarray().astype(float) for P in transfers(M))
    smoothing = identity - 1.6 / abs(A).sum(axis=1)[:, None] * A.toarray()
    correction = identity - P @ np.linalg.solve(P.T @ A @ P, P.T @ A)
    assert_same(identity - M @ A.toarray(), smoothing @ correction @ smoothing, digits=6)


@on("reference")
def test_interpolation_reaches_far_and_keeps_constants(engine):
    A = laplacian(-sparse.triu(grid(12), 1) - sparse.tril(grid(12), -1)).tocsr()
    (P,) = transfers(amg(A, max_levels=2, max_coarse=1))
    assert np.diff(P.indptr).max() == 4 and P.data.min() > 0
    np.testing.assert_allclose(P.sum(axis=1), 1, rtol=1e-6)
    coarse = P.argmax(axis=0)
    assert (abs(A) @ abs(A))[coarse][:, coarse].nnz == len(coarse)  # three edges apart
    assert (P != 0).sum() > (A[:, coarse] != 0).sum()


@on("reference")
@pytest.mark.parametrize("dtype", [float, complex])
def test_the_tentative_prolongator_spans_candidates_that_depend_on_each_other(engine, dtype):
    x, y = np.random.default_rng(0).random((2, 64)) * np.array(
        [[1], [1j if dtype is complex else 1]]
    )
    B = np.column_stack([1e6 + x, np.ones(64), x, y])
    T_, coarse = hierarchy.aggregation.tentative(gf.csr(grid(8)), 1, gf.sync_in(B))
    Q = T_.to_scipy()
    np.testing.assert_allclose(Q @ coarse.compute(), B, atol=1e-7)
    gram = (Q.conj().T @ Q).toarray()
    # What rounding leaves of the dependent candidate may pass for a column of its own.
    np.testing.assert_allclose(gram, np.diag(np.rint(gram.diagonal().real)), atol=1e-2)


@on("reference")
@pytest.mark.parametrize("sweeps", [1, 2])
def test_the_adjoint_of_a_nonsymmetric_cycle(engine, sweeps):
    A = grid(8) + (0.5 + 0.2j) * (sparse.eye_array(64) - sparse.eye_array(64, k=-1))
    M = amg(A, max_coarse=4, sweeps=sweeps)
    assert_same(M.H @ np.eye(64), gf.sync_out(M @ np.eye(64)).conj().T)


@on("reference", "cuda")
@pytest.mark.parametrize("is_singular", [False, True])
@pytest.mark.parametrize("kind", ["definite", "negative", "complex", "indefinite", "nonsymmetric"])
def test_a_small_matrix_is_inverted(engine, kind, is_singular):
    A = grid(9).toarray()
    A -= np.diag(A.sum(axis=1)) * is_singular
    phases = np.exp(1j * np.arange(81))
    A = {
        "negative": -A,
        "complex": phases[:, None] * A * phases.conj(),
        "indefinite": block_diag(A, -A),
        "nonsymmetric": np.linspace(1, 2, 81)[:, None] * A,
    }.get(kind, A)
    M = amg(sparse.csr_array(A))
    assert M.rows == A.shape[:1]
    np.testing.assert_allclose(A @ gf.sync_out(M @ A), A, atol=1e-10)


@on("reference")
def test_many_sweeps_stay_symmetric(engine):
    M = gf.sync_out(amg(grid(6), max_coarse=4, sweeps=30) @ np.eye(36))
    assert_same(M, M.T)


def test_a_solve(engine):
    A = gf.csr(grid(16))
    assert iterations(A, amg(A, max_coarse=40, max_replicated=40), rtol=1e-6) <= 9


@on("cpu-2", "cuda-nccl-3")
@pytest.mark.parametrize(
    ("method", "relabel"), [("classical", "none"), ("classical", "rcm"), ("aggregation", "none")]
)
def test_the_hierarchy_ignores_the_workers_and_small_levels_lie_on_one(
    engine, capsys, method, relabel
):
    host, b = grid(16), np.random.default_rng(0).random(256)
    options = {"max_coarse": 10, "max_replicated": 30, "method": method}
    with gf.Engine(device="reference"):
        alone = amg(host, **options)
        expected, prolongators = gf.sync_out(alone @ b), transfers(alone)
    with dask.config.set({"gpuflow.relabel": relabel}):
        A = gf.csr(host)
    before = total(engine, "bytes_out")
    M = amg(A, **options)
    assert total(engine, "bytes_out") - before < 3000
    assert M.rows == alone.rows
    for ours, theirs in zip(transfers(M), prolongators, strict=True):
        assert abs(ours - theirs).max() <= (0 if method == "classical" else 1e-13)
    start = gf.sync_in(b, split=Like(A)).persist()
    gf.loop(lambda r: M @ r, start, steps=1).persist()  # which brings the constants to their places
    z = gf.loop(lambda r: M @ r, start, steps=1)
    assert bool(partition_of(A).rows.order) == (relabel == "rcm")
    on_one = [("on 1 worker" in line) for line in repr(M).splitlines()[2:]]
    assert on_one == [rows <= 30 for rows in M.rows]
    plan = explained(capsys, z)
    assert plan.count("= exchange(") <= 4 + 6 * (on_one.count(False) - 1)
    assert re.findall(r"\[(\d+)\] = move", plan) == [str(M.rows[-1])] and plan.count("move(") == 1
    assert_same(z, expected)


@on("cpu-2")
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_level_may_be_relabelled_only_if_the_one_above_was(engine, is_shuffled):
    host = grid(40)
    order = np.random.default_rng(0).permutation(1600) if is_shuffled else np.arange(1600)
    A = gf.csr(host[order][:, order])
    finest, coarse = coarsened(A, None, Settings("auto", "auto", 10, 2)).grids
    assert bool(partition_of(finest.A).rows.order) == is_shuffled
    assert as_sparse(coarse.A).pattern.data.relabel == ("auto" if is_shuffled else "none")


@on("cpu", "cuda")
@pytest.mark.parametrize(
    ("name", "solver", "method", "most"),
    [
        ("diffusion27:16", cg, "classical", 16),
        ("mesh2d:20000", cg, "classical", 20),
        ("anisotropic:120", cg, "classical", 28),
        ("reservoir:24", cg, "classical", 15),
        ("convection:24", bicgstab, "classical", 12),
        ("elasticity:8", cg, "aggregation", 55),
    ],
)
def test_the_gallery(engine, name, solver, method, most):
    A = gf.gallery.by_name(name)
    M = amg(A)
    assert M.method == method and iterations(A, M, solver) <= most


@on("cpu")
@pytest.mark.parametrize("decades", [1, 3])
def test_scaled_rows_do_no_harm(engine, decades):
    scales = 10 ** np.random.default_rng(0).uniform(-decades, decades, 100**2)
    assert iterations(sparse.diags_array(scales) @ grid(100), solver=bicgstab) <= 25


@on("cpu")
def test_a_triangular_matrix_is_aggregated_without_smoothing(engine):
    A = sparse.tril(grid(40))
    assert iterations(A, amg(A, method="aggregation", max_coarse=50), gmres) <= 12


@on("reference", "cpu-2")
@pytest.mark.parametrize("rows", [0, 1])
def test_next_to_no_rows(engine, rows):
    assert_same(amg(2 * sparse.eye_array(rows)) @ np.ones(rows), np.full(rows, 0.5))


@on("cpu")
@pytest.mark.parametrize(("name", "solver"), [("mesh2d:4000", cg), ("convection:24", bicgstab)])
def test_more_sweeps_take_fewer_iterations(engine, name, solver):
    A = gf.gallery.by_name(name)
    assert iterations(A, amg(A, sweeps=3), solver) < iterations(A, solver=solver)


@on("reference")
@pytest.mark.parametrize("size", [1, 2, 3, 4, 6])
def test_the_unknowns_at_a_node_are_found(engine, size):
    A = sparse.kron(gf.gallery.anisotropic(6).to_scipy(), np.eye(size) + 0.1)
    assert structure.block_size(gf.csr(A)) == size


@on("cpu", "cuda")
@pytest.mark.parametrize(
    ("scale", "shift", "dtype"), [(1, 1, "f4"), (1e-40, 1, "f8"), (1, 0, "f8")]
)
def test_levels_are_in_single_precision_where_that_is_harmless(
    engine, monkeypatch, scale, shift, dtype
):
    monkeypatch.setattr(hierarchy, "_MANY_ON_A_GPU", 2000)
    monkeypatch.setattr(hierarchy, "_MANY_ENTRIES", 2000)
    edges = sparse.triu(grid(40), 1)
    A = scale * (laplacian(-edges - edges.T) + 1e-3 * shift * sparse.eye_array(1600))
    M = amg(A, max_coarse=100)
    assert M._made_of[1].correction.coarser.A.dtype == dtype and M.dtype == float
    assert iterations(A, M, rtol=1e-13) <= 28


@on("reference", "cpu-2", "cuda", long=["cpu-2"])
@pytest.mark.parametrize("method", ["classical", "aggregation"])
def test_new_values_keep_the_coarsening_also_in_a_loop(engine, method):
    A, b = gf.csr(grid(12)), np.cos(np.arange(144))
    M, (rows, columns) = amg(A, method=method, max_coarse=10, max_replicated=20), A.coords
    assert_same(M.with_matrix(4 * A) @ b, M @ b / 4, digits=6)

    def stiffened(u):
        return A.with_values(A.data * (1 + 100 * u @ u) + (rows == columns) * u[0] ** 2)

    def step(state):
        K = stiffened(state[0])
        x, info = cg(K, b, M=M.with_matrix(K), rtol=1e-10)
        return x, np.maximum(state[1], info.iterations)

    x, most = gf.loop(step, (np.zeros(144), 0), steps=3)
    expected = np.zeros(144)
    for _ in range(3):
        expected = np.linalg.solve(stiffened(gf.sync_in(expected)).to_scipy().toarray(), b)
    assert_same(x, expected, digits=7)
    assert most <= 20


@on("reference")
def test_what_with_matrix_refuses(engine):
    M = amg(T(9), max_coarse=4)
    for A, cause in [(T(8), "has shape"), (1j * T(9), "complex"), (0 * T(9), "zero in row 0")]:
        with pytest.raises(gf.InputError, match=cause):
            M.with_matrix(A)


@on("cpu", "cpu-2", long=["cpu-2"])
def test_hierarchies_from_pyamg(engine):
    A, B = pyamg.gallery.linear_elasticity((20, 20))
    upwind = T(40) + 50 * (sparse.eye_array(40) - sparse.eye_array(40, k=-1))
    transport = sparse.csr_array(sparse.kronsum(upwind, upwind))
    for built, solver, method, most in [
        (pyamg.ruge_stuben_solver(grid(30)), cg, "classical", 10),
        (pyamg.smoothed_aggregation_solver(A, B), cg, "aggregation", 22),
        (pyamg.air_solver(transport), gmres, "air", 10),
    ]:
        M = amg(built)
        assert M.method == method and M.rows == tuple(x.A.shape[0] for x in built.levels)
        assert iterations(built.levels[0].A, M, solver) <= most


@needs_data
@on("cpu")
@pytest.mark.parametrize(
    ("name", "solver", "most"),
    [
        ("1138_bus", cg, 19),
        ("ani4", cg, 33),
        ("gr_30_30", cg, 15),
        ("bcsstk16", cg, 100),
        ("mhd1280b", cg, 35),
        ("orsirr_1", gmres, 20),
        ("add32", bicgstab, 10),
    ],
)
def test_public_matrices(engine, name, solver, most):
    assert iterations(gf.csr(next(DATA.glob(f"matrices/{name}.*"))), solver=solver) <= most


@on("cpu")
@pytest.mark.parametrize("solver", [gmres, bicgstab])
def test_convection(engine, solver):
    upwind = T(40) + 2 * (sparse.eye_array(40) - sparse.eye_array(40, k=-1))
    assert iterations(sparse.kronsum(upwind, upwind), solver=solver) <= 20


@on("cpu", "cuda")
def test_the_coarse_levels_of_a_circling_flow_stay_stable(engine):
    n, A = 400, 0
    x, y = np.mgrid[1 : n + 1, 1 : n + 1].reshape(2, -1) / (n + 1)
    along_x, along_y = x * (1 - x) * (2 * y - 1), -y * (1 - y) * (2 * x - 1)
    for side in (-1, 1):
        step, stay = sparse.eye_array(n, k=side), sparse.eye_array(n)
        for wind, neighbour in ((along_x, (step, stay)), (along_y, (stay, step))):
            difference = sparse.eye_array(n * n) - sparse.kron(*neighbour)
            A = A + sparse.diags_array(1 + np.maximum(-40 * side * wind, 0)) @ difference
    assert iterations(A, solver=bicgstab) <= 17


@on("cpu")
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


@on("cpu")
@pytest.mark.parametrize("method", ["classical", "aggregation"])
def test_a_level_that_will_not_coarsen_stays_sparse(engine, method):
    A = sparse.diags_array(np.arange(1.0, 50_001))
    M = amg(A, method=method)
    assert M.rows == (50_000,) and "only smoothed" in repr(M) and iterations(A, M) <= 2


@on("cpu")
def test_hubs_do_not_fill_the_coarse_levels(engine):
    n, random = 3000, np.random.default_rng(0)
    ends = np.repeat(np.arange(n), 2), (n * random.random(2 * n) ** 4).astype(int)
    edges = sparse.csr_array((np.ones(2 * n), ends), shape=(n, n))
    A = laplacian(edges + edges.T) + 1e-3 * sparse.eye_array(n)
    M = amg(A)
    assert M.operator_complexity < 2 and iterations(A, M) <= 30


@on("cpu")
def test_rigid_motions_help_elasticity(engine):
    A, B = pyamg.gallery.linear_elasticity((24, 24))
    with_motions = amg(A, B=B, max_coarse=100)
    assert "inverted" in repr(with_motions)
    assert 1.2 * iterations(A, with_motions) < iterations(A, amg(A, max_coarse=100))


@on("cpu")
@pytest.mark.parametrize("method", ["classical", "aggregation"])
@pytest.mark.parametrize("degree", [3, 12])
def test_a_random_graph_does_not_fill_them_either(engine, method, degree):
    n, random = 20_000, np.random.default_rng(0)
    ends = np.repeat(np.arange(n), degree), random.integers(n, size=degree * n)
    edges = sparse.csr_array((np.ones(degree * n), ends), shape=(n, n))
    A = laplacian(edges + edges.T) + 1e-3 * sparse.eye_array(n)
    M = amg(A, method=method)
    assert M.operator_complexity <= 5 and iterations(A, M) <= 20


@on("cpu", "cuda")
def test_rigid_motions_in_three_dimensions(engine):
    A = gf.gallery.elasticity(12)
    assert iterations(A, amg(A, B=gf.gallery.rigid_motions(12))) <= 30


@on("cpu", "cpu-2")
def test_a_multigrid_that_is_dropped_leaves_nothing(engine):
    def held():
        gc.collect()
        float(gf.arange(3).sum())
        return total(engine, "matrix_bytes") + total(engine, "array_bytes")

    before = held()
    gf.solve(gf.gallery.poisson2d(40), np.ones(1600), M="amg")
    assert held() == before


def test_the_cuda_of_the_set_up_compiles(tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    with threaded_cluster(1) as client, gf.Engine(client, device="cpu"):
        amg(gf.gallery.convection(4), max_coarse=20)
        amg(1j * gf.gallery.elasticity(3), max_coarse=20)
        device = client.cluster.workers[0].plugins["gpuflow"].runtimes["cpu"].device
        codes = [code for code in device._functions if ".places[" in "".join(code.helpers)]
    assert len(codes) > 10
    for code in codes:
        compile_as_cuda(code, tmp_path)


@on("reference")
def test_the_report(engine):
    M = amg(T(15), max_coarse=8)
    complexity = 1 + M.entries[1] / 43
    assert re.sub(" +", " ", repr(M)).splitlines() == [
        f"<gpuflow.linalg.amg [15, 15]: classical, operator complexity {complexity:.2f}>",
        "level rows entries",
        " 0 15 43",
        f" 1 {M.rows[1]} {3 * M.rows[1] - 2} inverted",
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
        (T(9), {"max_coarse": 2, "CF": "none"}, r"no option 'CF'.*gf.linalg.amg\(pyamg"),
    ],
)
def test_bad_input_is_named(engine, A, options, message):
    with pytest.raises(gf.InputError, match=message):
        amg(A, **options)


@on("reference")
def test_a_named_preconditioner_is_set_up_once_for_a_loop(engine, monkeypatch):
    A, built = gf.gallery.poisson2d(8), []
    monkeypatch.setitem(BY_NAME, "amg", lambda A: built.append(A) or gf.linalg.amg(A))
    u = gf.loop(lambda u: gf.linalg.cg(A, u, rtol=1e-10, M="amg")[0], np.ones(64, int), steps=2)
    np.testing.assert_allclose((A @ (A @ u)).compute(), 1)
    assert len(built) == 1


@on("reference", "cuda")
def test_coarse_levels_that_overflow_are_refused(engine):
    with pytest.raises(gf.InputError, match="overflow"):
        amg(4e307 * grid(8), max_coarse=40)


@on("cpu", "cuda")
def test_points_that_stay_undecided_are_coarse(engine, monkeypatch):
    """Two rounds leave a fifth of them so."""
    monkeypatch.setattr(roots, "_ROUNDS", 2)
    A = gf.csr(grid(30))
    columns, values, count = classical._interpolation.__wrapped__(A, A, False)
    assert 900 / 5 < int(count) < 900 / 2
    assert gf.sync_out(values).reshape(900, -1).any(axis=1).all()
    assert int(columns.max()) < int(count)
