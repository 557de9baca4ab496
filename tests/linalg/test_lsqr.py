import os
import pickle

import numpy as np
import pytest
import scipy.io
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

import gpuflow as gf
from gpuflow.linalg import lsqr
from tests.conftest import USUAL, long_only, on, on_partitions
from tests.data import DATA, REFERENCE, needs_data
from tests.helpers import INEXACT, T, assert_same, on_the_task_stream, sample, total

norm = np.linalg.norm
SMALL, RIGHT = np.array([[1, 0], [0, 1], [1, 1]]), [1, 2, 3]


def problem(shape=(60, 25), dtype="float64"):
    random = np.random.default_rng(0)
    return sample(random, shape, dtype), sample(random, shape[0], dtype)


@on_partitions(*USUAL)
def test_three_equations_in_two_unknowns(engine):
    result = lsqr(SMALL, RIGHT)
    assert_same(result.x, [1.0, 2.0])
    assert len(result) == 10 and result[1:3] == (1, 2) and result.info == 0


@needs_data
@on("cpu", "cpu-3", "cuda", "cuda-nccl")
def test_a_survey_matches_the_reference(engine):
    if engine.device == "cuda" and engine.workers > 1 and not os.environ.get("GPUFLOW_TEST_LONG"):
        pytest.skip("slow, where workers share a GPU; set GPUFLOW_TEST_LONG=1")
    (entry,) = (matrix for matrix in REFERENCE["matrices"] if "well1850" in matrix["file"])
    expected, b = entry["least_squares"], scipy.io.mmread(DATA / "matrices/well1850_b.mtx")
    result = lsqr(gf.csr(DATA / entry["file"]), b, atol=1e-10, btol=1e-10)
    assert result.istop == 2 and result.itn == pytest.approx(expected["lsqr_iterations"], rel=0.03)
    assert result.r1norm == pytest.approx(expected["residual_norm"], rel=1e-10)
    assert norm(result.x) == pytest.approx(expected["solution_norm"], rel=1e-9)


@needs_data
@on("cpu-1", "cpu-2", "cpu-3")
def test_tasks_do_not_grow_with_iterations(engine):
    if engine.workers < 3:
        long_only("it compiles its kernels anew for each number of partitions")
    A, b = gf.csr(DATA / "matrices/well1850.mtx"), np.arange(1850.0)

    def tasks(iterations):
        with on_the_task_stream(engine) as stream:
            assert lsqr(A, b, iter_lim=iterations).itn == iterations
        return len(stream)

    tasks(1)  # prepares the matrix and its transpose
    assert 0 < tasks(2) == tasks(20) <= engine.workers


@on("reference")
@pytest.mark.parametrize("dtype", INEXACT)
@pytest.mark.parametrize("shape", [(60, 25), (25, 60)])
@pytest.mark.parametrize("damp", [0, 0.7])
def test_every_dtype_and_shape(engine, dtype, shape, damp):
    (A, b), x0 = problem(shape, dtype), np.ones(shape[1], dtype)
    tolerance = 10 * np.finfo(dtype).eps
    result = lsqr(A, b, damp, tolerance, tolerance, iter_lim=200, x0=x0)
    stacked = np.vstack([A, damp * np.eye(shape[1])])
    step = np.linalg.lstsq(stacked, np.r_[b - A @ x0, 0 * x0])[0]
    assert result.info.converged
    assert_same(result.x, (x0 + step).astype(dtype), digits=np.finfo(dtype).precision - 3)


@on("reference", "cuda")
def test_all_ten_results_are_scipys(engine):
    A, b = problem()
    options = {"damp": 0.5, "iter_lim": 8, "calc_var": True}
    result = lsqr(A, b, **options)
    expected = list(sparse.linalg.lsqr(A, b, **options))
    expected[3] = norm(b - A @ expected[0])  # with damping, SciPy's r1norm is a rough estimate
    for ours, theirs in zip(result, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)
    assert (result.istop, result.info, result.info.reason) == (7, 8, "maxiter")
    assert result.info.residual == pytest.approx(norm(b - A @ result.x) / norm(b))
    assert pickle.loads(pickle.dumps(result)).info.reason == "maxiter"


@on("reference")
def test_success_means_the_true_residual(engine):
    A, b = T(100, "f4"), np.full(100, 0.1, "f4")
    result = lsqr(A, b, atol=0, btol=1e-6, conlim=0, iter_lim=5000)
    assert (result.istop, result.info.reason) == (4, "stagnation")
    assert result.r1norm == pytest.approx(norm(b - A @ result.x), rel=0.2)

    A, b = problem(dtype="f4")
    result = lsqr(A, A @ np.full(25, 1000, "f4") + b, atol=1e-6, btol=0, iter_lim=500)
    assert (result.istop, result.info.reason) == (5, "stagnation")


@on("reference")
def test_a_false_ending_is_mended_from_the_true_residual(engine):
    A, _ = problem()
    result = lsqr(A, A @ np.ones(25), atol=0, btol=1e-12, x0=np.full(25, 1e9), iter_lim=200)
    assert result.istop == 1 and result.info.residual <= 1e-12
    assert_same(result.x, np.ones(25), digits=10)


@on("reference")
def test_a_tolerance_below_rounding_stays_out_of_the_null_space(engine):
    random = np.random.default_rng(3)
    A = random.integers(-3, 4, (60, 12)) @ random.integers(-3, 4, (12, 30))
    b = A @ random.normal(size=30) / 9 + 0.01 * random.normal(size=60)
    result = lsqr(A.astype("f4"), b.astype("f4"), atol=0, btol=0, iter_lim=300)
    assert result.istop == 5
    assert_same(result.x, np.linalg.lstsq(A, b, 1e-10)[0].astype("f4"))


@on("reference")
def test_each_ending_has_its_code(engine):
    A, b = problem()
    assert lsqr(A, 0 * b)[1:3] == lsqr(0 * A, b)[1:3] == (0, 0)
    assert lsqr(np.eye(2), [1, 2], x0=[1, 2])[1:3] == (0, 0)
    assert lsqr(A, b, iter_lim=0)[1:3] == (7, 0)
    result = lsqr(T(50), np.ones(50), conlim=10)
    assert result[1:3] == sparse.linalg.lsqr(T(50), np.ones(50), conlim=10)[1:3]
    assert result.istop == 3 and not result.info.converged
    broken = gf.linalg.Operator((3, 3), lambda v: v * np.nan, lambda v: v)
    assert lsqr(broken, RIGHT).info.reason == "nan"
    assert lsqr(1e-200 * A, 1e200 * b).info.reason == "nan"
    assert lsqr(1e200 * A, 1e-200 * b).info.reason == "nan"
    assert_same(lsqr(np.ones((1, 2)), [0], x0=[3, 1]).x, [1.0, -1.0])


@on("reference")
@pytest.mark.parametrize(("a", "b"), [(1e-200, 1), (1e200, 1), (1, 1e-300), (1e300, 1e300)])
def test_the_scale_does_not_matter(engine, a, b):
    result = lsqr(a * SMALL, b * np.array(RIGHT))
    assert result.istop == 1
    assert_same(result.x * a / b, [1.0, 2.0])


@on("reference")
def test_operators_kinds_and_reports(engine):
    (A, b), seen, history = problem(), [], []
    expected, matrix = lsqr(A, b, callback=seen.append, residuals=history), gf.csr(A)
    assert len(seen) == len(history) == expected.itn
    assert_same(seen[-1], expected.x)
    assert history[-1] == pytest.approx(expected.info.residual)
    ours = gf.linalg.Operator(A.shape, lambda v: matrix @ v, lambda u: matrix.T @ u)
    for operator in (ours, aslinearoperator(A), gf.sync_in(A)):
        x = lsqr(operator, gf.sync_in(b)).x
        assert isinstance(x, gf.Array)
        assert_same(x.compute(), expected.x, digits=5)


@on("reference", "cuda")
def test_a_solve_inside_a_loop(engine):
    def step(b, _):
        result = lsqr(SMALL, b)
        return 2 * b, (result.x, result.info.converged & (result.istop == 1))

    _, (xs, converged) = gf.scan(step, np.array(RIGHT, float), steps=2)
    assert_same(xs.compute(), [[1.0, 2.0], [2.0, 4.0]])
    assert converged.all()


@on("cpu", "cuda")
def test_a_second_solve_is_one_gang_and_compiles_nothing(engine):
    A = gf.csr(SMALL)
    lsqr(A, RIGHT)
    before = len(engine._backend._plans), total(engine, "kernels_compiled")
    gangs = total(engine, "gangs")
    assert lsqr(A, [3, 1, 1], atol=1e-9, conlim=0, iter_lim=77).istop == 2
    assert (len(engine._backend._plans), total(engine, "kernels_compiled")) == before
    assert total(engine, "gangs") == gangs + 1


@on("reference")
@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("does not support show", {"show": True}),
        ("but b has \\(2,\\)", {"b": [1, 2]}),
        ("but x0 has \\(3,\\)", {"x0": RIGHT}),
        ("b has a NaN", {"b": [1, 2, np.nan]}),
        ("damp must be 0 or more", {"damp": -1}),
        ("iter_lim must be a whole", {"iter_lim": -1}),
        ("residuals must be a list", {"residuals": ()}),
        ("conjugate transpose of A is needed", {"A": abs}),
    ],
)
def test_bad_input_names_the_cause(engine, message, changes):
    with pytest.raises(gf.InputError, match=message):
        lsqr(**{"A": SMALL, "b": RIGHT} | changes)
