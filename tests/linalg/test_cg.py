import pickle
from functools import cache

import numpy as np
import pytest
import scipy.io
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

import gpuflow as gf
from gpuflow.linalg import cg
from tests.conftest import EVERY, USUAL, long_only, on, on_partitions
from tests.data import DATA, REFERENCE, needs_data
from tests.helpers import INEXACT, T, assert_same, sample, total

SOLVES = [
    pytest.param(matrix["file"], M, solve["iterations"], id=f"{matrix['file'][9:]}-{M}")
    for matrix in REFERENCE["matrices"]
    if "SPD" in matrix["kind"] or "positive definite" in matrix["kind"]
    for M, solve in matrix["solves"]["cg"].items()
    if solve["status"] == "converged"
]


def residual(A, x, b):
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


@cache
def scipys_usual_iterations(file, M):
    """SciPy's median over renumberings, which change nothing but the order of sums.

    On mhd1280b without M that alone spreads its count from 7,800 to the recorded 9,916.
    """
    A, counts = sparse.csr_array(scipy.io.mmread(DATA / file, spmatrix=False)), []
    for seed in range(3):
        order, seen = np.random.default_rng(seed).permutation(A.shape[0]), []
        B = A[order][:, order]
        inverse = None if M == "none" else sparse.diags_array(1 / B.diagonal())
        options = {"rtol": 1e-8, "maxiter": 50_000, "M": inverse, "callback": seen.append}
        sparse.linalg.cg(B, B @ np.ones(len(order)), **options)
        counts.append(len(seen))
    return np.median(counts)


@needs_data
@on("cpu", "cpu-2", "cuda", "cuda-nccl")
@pytest.mark.parametrize(("file", "M", "iterations"), SOLVES)
def test_public_matrices_take_scipys_iterations(engine, file, M, iterations):
    if engine.workers > 1 and iterations > 1000:
        long_only("minutes, where workers share cores or a GPU")
    A = gf.csr(DATA / file)
    b = A.to_scipy() @ np.ones(A.shape[0])
    x, info = cg(A, b, rtol=1e-8, maxiter=50_000, M=None if M == "none" else M)
    assert info == 0 and info.iterations <= 1.15 * iterations
    if info.iterations < 0.85 * iterations:
        assert info.iterations == pytest.approx(scipys_usual_iterations(file, M), rel=0.15)
    assert (
        residual(A.to_scipy(), x, b) == pytest.approx(info.residual, rel=1e-3)
        and info.residual <= 1e-8
    )


@on("reference", "cpu", "cuda", "cuda-nccl", "cuda-nccl-3")
@pytest.mark.parametrize("dtype", INEXACT)
def test_every_dtype(engine, dtype):
    random = np.random.default_rng(0)
    upper = sparse.diags_array(sample(random, 1300, dtype) / 2, offsets=1)
    A = (upper + upper.conj().T + sparse.diags_array(random.uniform(2, 9, 1301))).astype(dtype)
    expected = sample(random, 1301, dtype)
    x, info = cg(A, A @ expected, rtol=30 * np.finfo(dtype).eps, M="jacobi")
    assert info.converged
    assert_same(x, expected)


@on_partitions("cpu", "cuda")
def test_success_means_the_true_residual(engine):
    A, b = T(1000, "f4"), np.full(1000, 0.1, "f4")
    x, info = cg(A, b, rtol=1e-6)
    assert info > 0 and not info.converged and info.reason == "stagnation"
    assert info.residual == pytest.approx(residual(A.astype(float), x, b), rel=0.3)


@on_partitions(*USUAL)
def test_exact_and_empty_cases(engine):
    b = np.arange(1, 6)
    x, info = cg(sparse.eye_array(5), b, rtol=0)
    assert x.tolist() == b.tolist() and (info, info.iterations) == (0, 1)
    x, info = cg(sparse.eye_array(5), 0 * b, x0=b)
    assert not x.any() and (info, info.iterations, info.residual) == (0, 0, 0)
    assert cg(T(4), np.ones(4), x0=[2, 3, 3, 2])[1].iterations == 0


@on("reference", "cpu", "cuda")
@pytest.mark.parametrize("size", [1e-300, 1e300, -1.0])
def test_the_scale_and_sign_of_the_system_do_not_matter(engine, size):
    x, info = cg(np.sign(size) * T(4), np.full(4, size), rtol=1e-12)
    assert info == 0
    assert_same(x / abs(size), [2.0, 3, 3, 2])


@on("reference", "cpu", "cuda")
def test_each_ending_has_its_reason(engine):
    x, info = cg(T(100), np.ones(100), maxiter=7)
    assert (info, info.reason) == (7, "maxiter") and "raise maxiter" in repr(info)
    assert info.residual == pytest.approx(residual(T(100), x, np.ones(100)))
    assert repr(pickle.loads(pickle.dumps(info))) == repr(info)
    x, info = cg(np.diag([1.0, -1.0]), np.ones(2))
    assert info < 0 and info.reason == "indefinite" and np.isfinite(x).all()
    assert cg(lambda v: v * np.nan, np.ones(3))[1].reason == "nan"
    assert cg(T(100), np.ones(100), rtol=0, atol=20)[1].iterations == 0


def test_operators_may_be_functions_and_scipy_operators(engine):
    A, b, expected = gf.csr(T(4)), np.ones((4, 1)), [2.0, 3, 3, 2]
    for operator, M in [(lambda v: A @ v, lambda r: r / 2), (aslinearoperator(T(4)), np.eye(4))]:
        assert_same(cg(operator, b, M=M, rtol=1e-12)[0], expected)
    x, info = cg(A, gf.sync_in(b), M=gf.linalg.jacobi(A))
    assert isinstance(x, gf.Array) and info == 0
    assert_same(x.compute(), expected)


def test_a_solve_inside_a_loop(engine):
    host = T(30) + 4 * sparse.eye_array(30)

    def step(u, _):
        u, info = cg(host, u, rtol=1e-12)
        return u, info.converged & (info == 0) & (cg(host, u, maxiter=1, rtol=0)[1] == 1)

    u, converged = gf.scan(step, np.ones(30), steps=2)
    assert_same(host @ host @ u.compute(), np.ones(30), digits=10)
    assert converged.compute().tolist() == [True, True]


@on(*EVERY)
def test_each_column_has_its_own_ending(engine):
    B = np.column_stack([np.ones(4), np.eye(4)[0], np.zeros(4)])
    X, info = cg(T(4), B, rtol=1e-12)
    assert_same(X.T, [[2, 3, 3, 2], [0.8, 0.6, 0.4, 0.2], [0, 0, 0, 0]])
    assert info == 0 and [column.iterations for column in info.columns] == [2, 4, 0]
    X, info = cg(T(4), B, rtol=1e-12, maxiter=3)
    assert [column.reason for column in info.columns] == ["converged", "maxiter", "converged"]
    assert info == 3 and "1 of 3 columns not converged" in info.summary
    assert pickle.loads(pickle.dumps(info)).columns == info.columns == (0, 3, 0)


@on("reference", "cuda")
@pytest.mark.parametrize("count", [8, 19])
def test_columns_are_solved_as_they_would_be_alone(engine, count):
    A, random = gf.gallery.diffusion3d(11), np.random.default_rng(0)
    B = sample(random, (1331, count), complex) * np.logspace(-200, 200, count)
    X, info = cg(A, B, rtol=1e-9, M="jacobi")
    for j in (0, count - 1):
        x, alone = cg(A, B[:, j], rtol=1e-9, M="jacobi")
        np.testing.assert_allclose(X[:, j], x, rtol=1e-7)
        assert info.columns[j].iterations == pytest.approx(alone.iterations, abs=1)


@on("reference")
def test_a_column_that_fails_leaves_the_others_alone(engine):
    X, info = cg(np.diag([1.0, -1, 2]), np.array([[1, 1], [1, 0], [0, 1]]), rtol=1e-12)
    assert [column.reason for column in info.columns] == ["indefinite", "converged"] and info < 0
    assert_same(X[:, 1], [1, 0, 0.5])


@on("cpu", "cpu-2", "cuda")
def test_a_second_solve_compiles_nothing(engine):
    A = gf.csr(T(50))
    cg(A, np.ones(50))

    def work():
        counters = ("kernels_compiled", "kernels_from_disk", "matrix_builds")
        return len(engine._backend._plans), [total(engine, counter) for counter in counters]

    before = work()
    assert cg(A, np.arange(50.0), rtol=1e-9, maxiter=77)[1] == 0
    assert work() == before


@on("cpu")
@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("must be 3 x 3", {"b": np.ones(3)}),
        ("must be a vector", {"b": 1.0}),
        ("b has a NaN", {"b": [1, 2, np.nan, 4]}),
        ("x0 has a NaN", {"x0": [np.inf] * 4}),
        ("x0 has shape \\(2,\\)", {"x0": [1, 2]}),
        ("rtol must be 0 or more", {"rtol": np.nan}),
        ("maxiter must be a whole", {"maxiter": 1e3}),
        ("by name there is: jacobi", {"M": "lu"}),
        ("zero in row 2", {"A": np.diag([1, 1, 0, 1]), "M": "jacobi"}),
        ("A is a function", {"A": abs, "M": "jacobi"}),
    ],
)
def test_bad_input_names_the_cause(engine, message, changes):
    with pytest.raises(gf.InputError, match=message):
        cg(**{"A": T(4), "b": np.ones(4)} | changes)


@on("reference", "cpu")
@pytest.mark.parametrize(("a", "b"), [(1e-100, 1e300), (1e100, 1e-300), (1, 1.5e308 + 1.5e308j)])
def test_an_answer_beyond_the_dtype_is_not_called_converged(engine, a, b):
    assert cg(a * T(6), np.full(6, b))[1].reason == "nan"
