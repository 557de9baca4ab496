import os

import numpy as np
import pytest
import scipy.io
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, splu

import gpuflow as gf
from gpuflow.linalg import lobpcg
from tests.conftest import on
from tests.data import DATA, REFERENCE, needs_data
from tests.helpers import INEXACT, T, assert_same, sample, total

pytestmark = pytest.mark.filterwarnings("error:Exited at iteration")
GRID = sparse.kronsum(T(10), T(10)).tocsr()
LOWEST = [0.16202811, 0.39850699, 0.39850699, 0.63498587, 0.77129258, 0.77129258]
SPECTRUM = np.linalg.eigvalsh(GRID.toarray())


def guess(n, k, dtype="float64", seed=0):
    return sample(np.random.default_rng(seed), (n, k), dtype)


def residuals(A, values, X, B=None):
    return np.linalg.norm(A @ X - (X if B is None else B @ X) * values, axis=0)


def test_the_lowest_pairs_of_a_grid(engine):
    values, X = lobpcg(GRID, guess(100, 2), tol=1e-5, maxiter=60, largest=False)
    np.testing.assert_allclose(values, LOWEST[:2], atol=1e-8)
    assert residuals(GRID, values, X).max() <= 1e-5


@on("reference", "cuda")
def test_repeated_eigenvalues_of_a_grid(engine):
    values, X = lobpcg(GRID, guess(100, 6), tol=1e-5, maxiter=60, largest=False)
    np.testing.assert_allclose(values, LOWEST, atol=1e-8)
    assert residuals(GRID, values, X).max() <= 1e-5
    assert_same(X.T @ X, np.eye(6))


@on("reference")
def test_the_identity(engine):
    for seed in range(20):
        values, X = lobpcg(sparse.eye_array(100), guess(100, 6, seed=seed))
        assert_same(values, np.ones(6))
        assert_same(X.T @ X, np.eye(6))


@needs_data
@on("reference")
@pytest.mark.parametrize("name", ["bcsstk13", "bcsstk16", "s3rmt3m3", "1138_bus"])
def test_hard_matrices_with_a_factorisation_as_preconditioner(engine, name):
    (entry,) = (matrix for matrix in REFERENCE["matrices"] if name in matrix["file"])
    A = sparse.csc_array(scipy.io.mmread(DATA / entry["file"], spmatrix=False))
    solve, smallest = splu(A).solve, entry["eigenvalue_min"]
    M = LinearOperator(A.shape, solve, matmat=solve, dtype=float)
    values, _ = lobpcg(A, guess(A.shape[0], 3), M=M, tol=1e-4 * smallest, maxiter=60, largest=False)
    assert values[0] == pytest.approx(smallest, rel=1e-6)


def check_a_constrained_pencil(dtype, largest):
    upper = sparse.diags_array(guess(59, 1, dtype)[:, 0], offsets=1)
    A = (upper + upper.conj().T + sparse.diags_array(np.arange(3.0, 63))).astype(dtype)
    B, Y = (T(60) / 8 + sparse.eye_array(60)).astype(dtype), guess(60, 3, dtype, seed=1)
    tol, M = 2000 * np.finfo(dtype).eps, None if largest else "jacobi"
    values, X = lobpcg(A, guess(60, 2, dtype), B, M, Y, tol, 300, largest)
    free = scipy.linalg.null_space((B @ Y.astype(complex)).conj().T)
    expected = scipy.linalg.eigvalsh(*(free.conj().T @ (G @ free) for G in (A, B)))
    assert_same(values, (expected[::-1] if largest else expected)[:2].astype(X.real.dtype))
    assert_same(np.hstack([X, Y]).conj().T @ (B @ X), np.eye(5, 2, dtype=dtype))


@on("reference")
@pytest.mark.parametrize("dtype", INEXACT)
@pytest.mark.parametrize("largest", [False, True])
def test_every_dtype_with_a_mass_matrix_and_constraints(engine, dtype, largest):
    check_a_constrained_pencil(dtype, largest)


@on("cpu", "cpu-3", "cuda")
def test_a_constrained_pencil_compiled(engine):
    if engine.device == "cpu" and not os.environ.get("GPUFLOW_TEST_LONG"):
        pytest.skip("long to compile; set GPUFLOW_TEST_LONG=1")
    check_a_constrained_pencil("complex64", largest=False)


@on("reference")
@pytest.mark.parametrize(("n", "k", "y"), [(1, 1, 0), (2, 3, 0), (9, 2, 0), (6, 2, 4), (30, 4, 24)])
def test_tiny_problems(engine, n, k, y):
    A, B = np.diag(np.arange(1.0, n + 1)), 2 * np.eye(n)
    values, X = lobpcg(A, guess(n, k), B, Y=np.eye(n, y), tol=1e-12, largest=False)
    assert_same(values, np.arange(y + 1, n + 1)[:k] / 2)
    assert_same(2 * X.T @ X, np.eye(min(n, k)))


@on("reference")
def test_bases_that_lose_rank(engine):
    # One Krylov space holds a single vector of a repeated value, so this grid has none.
    A, x = sparse.kronsum(T(10), T(11)).tocsr(), guess(110, 1)
    krylov = np.hstack([x, A @ x, A @ A @ x])  # its residuals are parallel
    values, _ = lobpcg(A, krylov, tol=1e-9, maxiter=200, largest=False)
    assert_same(values, np.linalg.eigvalsh(A.toarray())[:3])
    partly = np.hstack([np.linalg.eigh(GRID.toarray())[1][:, :1], guess(100, 2)])
    assert_same(lobpcg(GRID, partly, tol=1e-9, maxiter=200, largest=False)[0], SPECTRUM[:3])
    Z = guess(100, 2, seed=1)
    values, _ = lobpcg(Z @ Z.T, guess(100, 5), tol=1e-12)
    assert_same(values, np.linalg.eigvalsh(Z @ Z.T)[::-1][:5])


@on("reference")
def test_clustered_graded_and_huge_spectra(engine):
    diagonal = np.r_[1 + 1e-9 * np.arange(4), np.geomspace(2, 1e12, 96)]
    A = sparse.diags_array(diagonal)
    values, _ = lobpcg(A, guess(100, 4), M="jacobi", tol=1e-8, maxiter=99, largest=False)
    assert_same(values, diagonal[:4])
    A, X = (1e25 * GRID).astype("f4"), guess(100, 3, "f4") * 1e-30
    values, _ = lobpcg(A, X, tol=1e21, maxiter=99, largest=False)
    assert_same(values / 1e25, SPECTRUM[:3].astype("f4"))


@on("reference")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tolerances_near_rounding(engine, dtype):
    A, X, eps, seen = GRID.astype(dtype), guess(100, 4, dtype), np.finfo(dtype).eps, []
    assert residuals(GRID, *lobpcg(A, X, tol=40 * eps, maxiter=200, largest=False)).max() < 50 * eps
    with pytest.warns(UserWarning, match="Exited at iteration"):
        pairs = lobpcg(A, X, tol=1e-30, maxiter=9999, callback=lambda *pair: seen.append(pair))
    assert residuals(GRID, *pairs).max() < 100 * eps and len(seen) < 1000


@on("reference")
def test_an_unconverged_search_warns_and_gives_its_best(engine):
    options = {"tol": 1e-9, "maxiter": 5, "retLambdaHistory": True, "retResidualNormsHistory": True}
    with pytest.warns(UserWarning, match="iteration 6 with residuals \\[") as caught:
        values, X, lambdas, norms = lobpcg(GRID, guess(100, 3), **options)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning):
        theirs = sparse.linalg.lobpcg(GRID, guess(100, 3), **options)
    assert_same(lambdas, theirs[2], digits=8)
    assert_same(norms, theirs[3], digits=8)
    assert_same(norms[-1], residuals(GRID, values, X))

    with pytest.warns(UserWarning, match="nan"):
        lobpcg(lambda V: V * np.nan, guess(100, 3), maxiter=20)
    with pytest.warns(UserWarning, match="Exited"):
        assert np.isfinite(lobpcg(GRID, guess(100, 3), M=lambda R: R * np.nan, tol=1e-6)[1]).all()


@on("reference")
def test_operators_get_one_block_an_iteration(engine):
    A, shapes, seen = gf.csr(GRID), [], []

    def multiply(V):
        shapes.append(V.shape)
        return GRID @ V

    counting = LinearOperator(GRID.shape, multiply, matmat=multiply, dtype=float)
    options = {"tol": 1e-6, "maxiter": 99, "largest": False}
    values, _ = lobpcg(counting, guess(100, 3), callback=lambda v, X: seen.append(v), **options)
    assert set(shapes) == {(100, 3)} and len(shapes) == len(seen) + 4
    assert_same(seen[-1], values)
    B = aslinearoperator(sparse.eye_array(100))
    values, X = lobpcg(lambda V: A @ V, gf.sync_in(guess(100, 3)), B, **options)
    assert isinstance(values, gf.Array) and isinstance(X, gf.Array)
    assert_same(values.compute(), SPECTRUM[:3], digits=9)


@on("reference", "cuda")
def test_a_search_inside_a_loop(engine):
    A = gf.csr(GRID)

    def step(X, scale, maxiter=99):
        values, X = lobpcg(scale * A, X, tol=1e-6, maxiter=maxiter, largest=False)
        return X, values

    _, values = gf.scan(step, guess(100, 1), np.array([1.0, 3.0]))
    assert_same(values.compute(), SPECTRUM[0] * np.array([[1], [3]]), digits=9)
    with pytest.warns(UserWarning, match="Exited at iteration 3"):
        gf.scan(lambda X, scale: step(X, scale, 2), guess(100, 1), np.ones(1))[1].compute()


@on("cpu", "cuda")
def test_a_second_search_is_one_gang_and_compiles_nothing(engine):
    A = gf.csr(GRID)
    lobpcg(A, guess(100, 2), tol=0.1, maxiter=50)
    before = len(engine._backend._plans), total(engine, "kernels_compiled")
    gangs = total(engine, "gangs")
    lobpcg(A, guess(100, 2, seed=1), maxiter=99, largest=False, restartControl=9)
    assert (len(engine._backend._plans), total(engine, "kernels_compiled")) == before
    assert total(engine, "gangs") == gangs + 1


@on("reference")
@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("does not support verbosityLevel", {"verbosityLevel": 1}),
        ("X must be an array of two dimensions", {"X": np.ones(100)}),
        ("must be 50 x 50", {"X": guess(50, 2)}),
        ("X has a NaN", {"X": np.full((100, 2), np.nan)}),
        ("columns of X are linearly dependent", {"X": np.ones((100, 2))}),
        ("columns of Y are linearly dependent", {"Y": np.ones((100, 2))}),
        ("depend on Y's", {"X": np.eye(100, 2), "Y": np.eye(100, 1)}),
        ("does not fit beside X", {"Y": np.eye(100, 99)}),
        ("B is not positive definite", {"B": -GRID}),
        ("B is not positive definite", {"A": T(3), "X": np.eye(3), "B": -T(3)}),
        ("tol must be a real number", {"tol": np.nan}),
        ("maxiter must be a whole", {"maxiter": -1}),
    ],
)
def test_bad_input_names_the_cause(engine, message, changes):
    with pytest.raises(gf.InputError, match=message):
        lobpcg(**{"A": GRID, "X": guess(100, 2)} | changes)


@on("reference", "cpu-3", "cuda", long=["cpu-3"])
def test_the_default_tolerance_does_not_depend_on_units(engine):
    values, _ = lobpcg(1e-8 * GRID, guess(100, 3), largest=False)
    np.testing.assert_allclose(values, 1e-8 * np.array(LOWEST[:3]), rtol=1e-7)


@on("reference", "cuda")
def test_the_default_tolerance_does_not_grow_with_the_rows(engine):
    A = sparse.kronsum(T(100), T(100)).astype("f4")
    values, _ = lobpcg(A, guess(10_000, 3, "f4"), largest=False)
    np.testing.assert_allclose(values, [0.0019349, 0.0048362, 0.0048362], rtol=2e-3)


@on("reference")
def test_a_search_with_the_default_limits_converges_or_raises(engine):
    with pytest.raises(gf.NotConverged, match="check that A is Hermitian and finite"):
        lobpcg(lambda V: V * np.nan, guess(100, 3))
