"""MINRES, BiCGSTAB and GMRES, and what they share with CG."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg as scipys

import gpuflow as gf
from gpuflow.linalg import bicgstab, cg, gmres, minres
from tests.conftest import EVERY, on, on_partitions, threaded_cluster
from tests.helpers import INEXACT, T, assert_same, sample, total

SOLVERS = pytest.mark.parametrize("solver", [cg, minres, bicgstab, gmres])
SHIFT = np.roll(np.eye(8), 1, axis=0)


def residual(A, x, b):
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


def suited(solver, n, dtype="float64"):
    """Indefinite for MINRES, and not Hermitian for those that allow it."""
    random = np.random.default_rng(0)
    upper, lower = (sample(random, n - 1, dtype) / 2 for _ in range(2))
    diagonal = random.uniform(4, 6, n) * (random.choice([-1, 1], n) if solver is minres else 1)
    lower = upper.conj() if solver in (cg, minres) else lower
    return sparse.diags_array([lower, diagonal, upper], offsets=[-1, 0, 1]).tocsr().astype(dtype)


@pytest.mark.parametrize("solver", [minres, bicgstab, gmres])
def test_a_solve_with_halos_that_travel_meanwhile(engine, solver):
    A, expected = suited(solver, 5000), np.cos(np.arange(5000))
    x, info = solver(A, A @ expected, rtol=1e-11, M="jacobi")
    assert info == 0 and info.residual == pytest.approx(residual(A, x, A @ expected), rel=1e-2)
    assert_same(x, expected, digits=9)


@on("reference", "cuda")
@SOLVERS
@pytest.mark.parametrize("dtype", INEXACT)
def test_every_dtype(engine, solver, dtype):
    A, expected = suited(solver, 1301, dtype), sample(np.random.default_rng(1), 1301, dtype)
    x, info = solver(A, A @ expected, rtol=30 * np.finfo(dtype).eps)
    assert info.converged
    assert_same(x, expected)


@on("reference", "cuda")
@SOLVERS
def test_success_means_the_true_residual(engine, solver):
    A, b = T(100, "f4"), np.full(100, 0.1, "f4")
    x, info = solver(A, b, rtol=1e-7, **{"restart": 100} if solver is gmres else {})
    assert info > 0 and info.reason == "stagnation" and "float64" in info.summary
    assert info.residual == pytest.approx(residual(A.astype(float), x, b), rel=0.5)


@on("reference", "cpu", "cuda")
@SOLVERS
def test_an_exact_answer_gives_no_nan(engine, solver):
    A, b = sparse.eye_array(50), np.arange(1.0, 51)
    x, info = solver(A, b, rtol=1e-15, M="jacobi")
    assert info == 0
    assert_same(x, b)
    x, info = solver(A, 0 * b, M="jacobi")
    assert not x.any() and (info, info.iterations) == (0, 0)


@on_partitions("reference", "cuda")
@pytest.mark.parametrize("solver", [minres, bicgstab, gmres])
def test_iterations_after_an_exact_answer_change_nothing(engine, solver):
    A, b = gf.csr(sparse.eye_array(5)), np.arange(1.0, 6)
    assert_same(solver(A, b, rtol=0, maxiter=20)[0], b)
    x, info = solver(A, 0 * b, rtol=0, maxiter=20)
    assert info == 0 and not x.any()


@on("reference")
@SOLVERS
def test_nan_and_the_step_limit_are_told_apart(engine, solver):
    x, info = solver(lambda v: v * np.nan, np.ones(3))
    assert info < 0 and info.reason == "nan" and np.isfinite(x).all()
    x, info = solver(T(100), np.arange(100.0), maxiter=2)
    assert (info, info.reason) == (2, "maxiter")
    assert info.residual == pytest.approx(residual(T(100), x, np.arange(100)))
    assert solver(np.zeros((0, 0)), np.zeros(0))[1] == 0


@on(*EVERY)
def test_gmres_says_when_it_stalls(engine):
    b = np.eye(8)[0]
    x, info = gmres(SHIFT, b, restart=4, maxiter=7)
    assert info > 0 and (info.reason, info.residual) == ("stagnation", 1) and not x.any()


@on_partitions("reference", "cpu-3", "cuda")
def test_gmres_with_the_whole_space(engine):
    x, info = gmres(SHIFT, np.eye(8)[0], restart=8)
    assert (info, info.iterations) == (0, 8)
    assert_same(x, np.eye(8)[7])


@on("cpu", "cuda")
def test_gmres_with_a_basis_that_fits_in_registers(engine):
    A, b = suited(gmres, 150), np.ones(150)
    assert residual(A, gmres(A, b, restart=10, rtol=1e-12)[0], b) <= 1e-12


@on_partitions("reference", "cuda")
def test_gmres_reports_the_residual_of_its_answer(engine):
    A, b = np.array([[4, 1], [2, 3]]), np.array([6, 8])
    x, info = gmres(A, b, rtol=1e-12)
    assert_same(x, [1.0, 2])
    assert info == 0 and info.residual == pytest.approx(residual(A, x, b), abs=1e-15)
    x, info = gmres(A, b, restart=1, maxiter=1)
    assert info == 1 and info.residual == pytest.approx(residual(A, x, b))


def check_gmres_on_a_dask_array(scheduler):
    x, info = gmres(da.from_array(T(40).toarray(), chunks=10), da.ones(40, chunks=10), rtol=1e-12)
    assert info == 0
    expected = np.arange(1, 41) * np.arange(40, 0, -1) / 2
    assert_same(x.compute(scheduler=scheduler), expected, digits=10)


@on_partitions("reference", "cuda")
def test_gmres_on_a_dask_array(engine):
    check_gmres_on_a_dask_array(engine._backend.scheduler)


def test_gmres_on_a_dask_array_and_four_workers():
    with threaded_cluster(4) as client, gf.Engine(client, device="cpu"):
        check_gmres_on_a_dask_array(client)


@on_partitions("reference")
def test_gmres_counts_maxiter_in_cycles(engine):
    _, info = gmres(T(100), np.ones(100), restart=4, maxiter=7)
    assert (info, info.iterations) == (7, 28)
    seen = []
    options = {"restart": 4, "maxiter": 7, "callback": seen.append, "callback_type": "legacy"}
    assert gmres(T(100), np.ones(100), **options)[1].iterations == len(seen) == 7


@on("reference", "cpu-2", "cuda")
def test_gmres_keeps_a_long_basis_orthogonal(engine):
    A, b = sparse.diags_array(np.logspace(0, 10, 150)) + sparse.eye_array(150, k=1), np.ones(150)
    assert gmres(A, b, restart=150, maxiter=1, rtol=1e-6)[1].residual < 1e-6


@on("cpu", "cuda")
@pytest.mark.parametrize("decay", [0.05, 3])
def test_a_basis_in_single_precision_changes_no_count(engine, decay):
    A = sparse.kronsum(T(200), T(200)) + decay * sparse.eye_array(40_000)
    A, b = (A + sparse.eye_array(40_000, k=1) / 20).tocsr(), np.cos(np.arange(40_000) ** 2)
    x, info = gmres(A, b, rtol=1e-12)
    steps = []
    scipys.gmres(A, b, rtol=1e-12, callback=steps.append, callback_type="pr_norm")
    assert residual(A, x, b) <= 1e-12 and info.iterations == pytest.approx(len(steps), abs=1)


@on_partitions("reference", "cpu", "cuda")
def test_bicgstab_names_a_breakdown(engine):
    x, info = bicgstab(np.array([[0, 1], [1, 0]]), [1, 0])
    assert info < 0 and info.reason == "breakdown" and "gmres" in info.summary and not x.any()


@on("reference")
def test_bicgstab_starts_again_after_a_breakdown_with_progress(engine):
    A, b = sparse.diags_array([2.0, -1], offsets=[0, -1], shape=(10, 10)), np.eye(10)[0]
    assert scipys.bicgstab(A, b)[1] < 0
    assert residual(A, bicgstab(A, b, rtol=1e-10)[0], b) <= 1e-10


@on("reference")
def test_minres_with_a_shift_a_singular_matrix_or_a_bad_preconditioner(engine):
    b = np.cos(np.arange(60))
    for A in (T(60), scipys.aslinearoperator(T(60))):
        x, _ = minres(A, b, shift=1.3, rtol=1e-10, check=True)
        assert residual(T(60) - 1.3 * sparse.eye_array(60), x, b) <= 1e-10
    free = T(60) - sparse.diags_array(np.isin(np.arange(60), [0, 59]) * 1.0)
    x, info = minres(free, b + 1)
    assert info.reason == "stagnation" and abs(x).max() < 1e6
    assert info.residual == pytest.approx(abs((b + 1).sum()) / 60**0.5 / np.linalg.norm(b + 1))
    assert minres(T(60), b, M=np.diag(np.sin(np.arange(1, 61))))[1].reason == "indefinite"


@on("reference")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_minres_ends_at_the_least_residual_of_a_singular_system(engine, dtype):
    A = sparse.diags_array(np.r_[0, np.linspace(1, 2, 59)].astype(dtype))
    x, info = minres(A, np.ones(60, dtype))
    assert (info.reason, info.residual) == ("stagnation", pytest.approx(60**-0.5, rel=1e-3))
    assert abs(x).max() < 100


@on("reference")
@SOLVERS
def test_callbacks_see_every_iteration_at_the_users_scale(engine, solver):
    A, b, seen, residuals = suited(solver, 40), np.full(40, 1e9), [], []
    options = {"callback_type": "x"} if solver is gmres else {}
    x, info = solver(A, b, M="jacobi", callback=seen.append, residuals=residuals, **options)
    assert len(residuals) == info.iterations and len(seen) == (1 if options else info.iterations)
    assert residuals[-1] == pytest.approx(info.residual, rel=0.5)
    assert_same(seen[-1], x)


def test_a_callback_on_workers_that_are_threads():
    with threaded_cluster(2) as client, gf.Engine(client, device="cpu"):
        seen = []
        x, _ = cg(T(4), np.ones(4), callback=seen.append)
    assert len(seen) == 2 and seen[-1].tolist() == x.tolist()


@on("cpu")
@SOLVERS
def test_a_second_solve_is_one_gang_and_compiles_nothing(engine, solver):
    A = gf.csr(suited(solver, 50))
    M = gf.linalg.jacobi(A, absolute=True)
    for rtol in (1e-3, 1e-4):
        solver(A, np.ones(50), M=M, rtol=rtol)
    before = len(engine._backend._plans), total(engine, "gangs")
    assert solver(A, np.arange(50.0), M=M, rtol=0, atol=1e-7, maxiter=77)[1] == 0
    assert (len(engine._backend._plans), total(engine, "gangs") - 1) == before


@on("reference")
@pytest.mark.parametrize(
    ("solver", "options", "message"),
    [
        (minres, {"show": True}, "does not support show"),
        (minres, {"A": np.triu(np.ones((4, 4))), "check": True}, "Hermitian A"),
        (minres, {"shift": 1j}, "shift must be a real"),
        (gmres, {"restart": 0}, "restart must be a whole number of 1"),
        (gmres, {"callback_type": "y"}, "callback_type must be"),
        (gmres, {"b": np.ones((4, 2))}, "b must be a vector"),
        (bicgstab, {"x0": "zero"}, 'only "Mb"'),
        (bicgstab, {"callback": 3}, "callback must be a function"),
        (bicgstab, {"A": lambda v: v[:2]}, r"turns shape \(4,\) into \(2,\)"),
    ],
)
def test_bad_input_names_the_cause(engine, solver, options, message):
    with pytest.raises(gf.InputError, match=message):
        solver(**{"A": T(4), "b": np.ones(4)} | options)


@on("cuda")
def test_cupys_matrices_operators_and_arrays(engine):
    import cupy
    from cupyx.scipy.sparse import csr_matrix
    from cupyx.scipy.sparse import linalg as cupys

    host = suited(cg, 300)
    A, b = cupys.aslinearoperator(csr_matrix(host)), cupy.ones(300)
    for x in (gmres(A, b, rtol=1e-10)[0], gf.solve(A.A, b, rtol=1e-10), gf.linalg.lsqr(A, b).x):
        assert isinstance(x, cupy.ndarray) and residual(host, x.get(), b.get()) < 1e-4
    w, v = gf.linalg.eigsh(A.A, 2)
    assert_same(host @ v.get(), (v * w).get())


@pytest.mark.parametrize("n, restart, dtype", [(5, 20, float), (30, 40, "f4"), (90, 100, float)])
def test_gmres_ends_at_the_least_residual_of_a_system_with_no_solution(engine, n, restart, dtype):
    A = sparse.csgraph.laplacian(sparse.eye_array(n, k=1), symmetrized=True).astype(dtype)
    b = np.random.default_rng(0).random(n).astype(dtype)
    x, info = gf.linalg.gmres(A, b, restart=restart, maxiter=5)
    assert not info.converged
    assert np.linalg.norm(b - A @ x) == pytest.approx(b.sum() / n**0.5, 1e-3)
