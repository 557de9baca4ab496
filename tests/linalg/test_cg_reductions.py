"""CG with one reduction an iteration, against the classic form with two."""

from functools import partial

import dask.config
import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.linalg import cg
from gpuflow.linalg.reduction_cost import break_even
from gpuflow_workers.contract.ops.transfers import AllGather, Exchange
from gpuflow_workers.contract.plan import loops_of
from tests.compiler.plans import operations, planned, transfers
from tests.conftest import on
from tests.data import DATA, needs_data
from tests.helpers import INEXACT, T, assert_same, sample, total
from tests.linalg import test_cg, test_endings

N = 5000
STEPS = np.arange(48)
ILL_CONDITIONED = {
    "six decades": np.logspace(0, 6, 50),
    "twelve decades": np.logspace(0, 12, 50),
    "outliers": np.r_[np.linspace(1, 100, 200), 1e10, 1e12],
    "strakos": 1e-3 + STEPS / 47 * 0.8 ** (47 - STEPS),
}


def taking(reductions):
    return dask.config.set({"gpuflow.cg-reductions": reductions})


def both(*args, **options):
    """The classic form's `(x, info)`, and then the other's."""
    for reductions in (2, 1):
        with taking(reductions):
            ending = cg(*args, **options)
        yield ending


def plan_of_solve(shape, M=None):
    A = gf.csr(T(shape[0]))
    return planned(gf.loop(lambda b: cg(A, b, M=M)[0], np.ones(shape), steps=1))


def exchanges(loop):
    return [set(operations([step])) for step in transfers(loop.body)]


@on("cpu-comms", "cuda-nccl")
@pytest.mark.parametrize(
    ("shape", "M", "passes"),
    [((N,), None, [9, 4]), ((N,), "jacobi", [12, 4]), ((N, 3), None, [9, 4])],
)
def test_an_iteration_has_one_halo_and_one_collective(engine, shape, M, passes):
    made = plan_of_solve(shape, M)
    assert exchanges(made.loop) == [{Exchange}, {AllGather}]
    assert made.passes(made.loop.body, N) == passes  # the halo counts as one


@on("cpu", "cpu-1", "cpu-2", "cuda")
def test_one_rank_and_shared_memory_have_only_the_classic_form(engine):
    made = plan_of_solve((N,))
    assert sum(not any(loops_of(loop.body)) for loop in loops_of(made.plan.body)) == 1
    assert len(made.passes(made.loop.body, N)) == 3


@on("cpu-comms")
def test_long_vectors_have_the_classic_form(engine):
    rows = int(break_even("comms", "cpu", 2)) // (8 * 16)
    assert exchanges(plan_of_solve((rows - 1, 16)).loop).count({AllGather}) == 1
    assert exchanges(plan_of_solve((rows + 1, 16)).loop).count({AllGather}) == 2


def test_the_model_of_64_gpus_takes_one_reduction_and_that_of_8_takes_two():
    assert break_even("nccl", "cuda", 8) < 8 * 400**3 < break_even("nccl", "cuda", 64)


@on("cpu")
def test_a_kept_trace_serves_only_its_own_form(engine):
    A, b, moved = gf.csr(T(N)), gf.sync_in(np.ones(N)).persist(), []
    for reductions in (2, 2, 1, 2, 1):
        before = total(engine, "bytes_moved")
        with taking(reductions):
            cg(A, b, rtol=0, maxiter=50)
        moved.append(total(engine, "bytes_moved") - before)
    assert moved[1] == moved[3] < moved[2] == moved[4]


@on("reference")
def test_a_wrong_setting_is_refused(engine):
    with taking(3), pytest.raises(gf.InputError, match="must be one of auto, 1, 2, not 3"):
        cg(T(4), np.ones(4))


def assert_as_good(A, b, rtol, spread, M=None):
    options = {"maxiter": 30_000, "M": M}
    (_, classic), (x, info) = both(A, b, rtol=rtol, **options)
    assert classic.converged and info.converged
    assert test_cg.residual(A, x, b) <= 1.05 * rtol
    assert info.iterations <= spread * classic.iterations
    (_, classic), (_, info) = both(A, b, rtol=np.finfo(b.dtype).eps / 100, **options)
    assert info.residual <= max(4 * classic.residual, np.finfo(b.dtype).eps)


@needs_data
@on("cpu", "cuda")
@pytest.mark.parametrize(
    ("name", "M"),
    [
        ("1138_bus.mtx", None),
        ("1138_bus.mtx", "jacobi"),
        ("ani4.mtx.gz", None),
        ("gr_30_30.mtx", None),
        ("bcsstk13.mtx.gz", "jacobi"),
        ("bcsstk16.mtx.gz", None),
        ("mhd1280b.mtx.gz", "jacobi"),
    ],
)
def test_public_matrices_take_as_many_iterations_and_get_as_far(engine, name, M):
    A = gf.csr(DATA / "matrices" / name).to_scipy()
    assert_as_good(A, A @ np.ones(A.shape[0]), 1e-8, 1.03, M)


@needs_data
@on("cpu", "cuda")
def test_single_precision_does_not_delay_it(engine):
    """With Chronopoulos and Gear's short curvature, this takes half as many iterations again."""
    A = gf.csr(DATA / "matrices" / "1138_bus.mtx").to_scipy().astype("f4")
    (_, classic), (_, info) = both(A, A @ np.ones(1138, "f4"), rtol=3e-5)
    assert info.converged and info.iterations <= 1.15 * classic.iterations


@on("cpu", "cuda")
@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_a_curvature_that_cancels_costs_neither_iterations_nor_digits(engine, name):
    A = sparse.diags_array(ILL_CONDITIONED[name]).tocsr()
    assert_as_good(A, np.ones(A.shape[0]), 1e-8, 1.15)


PROMISES = [
    *(partial(test_cg.test_every_dtype, dtype=dtype) for dtype in INEXACT),
    *(
        partial(test_cg.test_the_scale_and_sign_of_the_system_do_not_matter, size=size)
        for size in (1e-300, 1e300, -1.0)
    ),
    partial(test_cg.test_an_answer_beyond_the_dtype_is_not_called_converged, a=1e-100, b=1e300),
    partial(test_cg.test_columns_are_solved_as_they_would_be_alone, count=8),
    partial(test_endings.test_single_precision_near_the_ends_of_its_range, name="cg"),
    partial(test_endings.test_cg_keeps_its_progress_on_a_singular_system, M=None),
    partial(test_endings.test_cg_keeps_its_progress_on_a_singular_system, M="amg"),
    partial(test_cg.test_success_means_the_true_residual),
    partial(test_cg.test_exact_and_empty_cases),
    partial(test_cg.test_each_ending_has_its_reason),
    partial(test_cg.test_operators_may_be_functions_and_scipy_operators),
    partial(test_cg.test_a_solve_inside_a_loop),
    partial(test_cg.test_each_column_has_its_own_ending),
    partial(test_cg.test_a_column_that_fails_leaves_the_others_alone),
]


@on("reference", "cuda")
@pytest.mark.parametrize("promise", PROMISES, ids=lambda promise: promise.func.__name__[5:])
def test_it_keeps_the_promises_of_the_classic_form(engine, promise):
    with taking(1):
        promise(engine)


@on("reference")
def test_an_indefinite_matrix_is_found_at_the_same_iteration(engine):
    A = T(100) - 0.01 * sparse.eye_array(100)
    (expected, classic), (x, info) = both(A, np.random.default_rng(0).normal(size=100))
    assert info.reason == classic.reason == "indefinite"
    assert info.iterations == classic.iterations > 5
    assert_same(x, expected, digits=9)


@on("reference", "cpu-comms", "cuda-nccl")
def test_watchers_see_each_iteration_once_when_the_classic_form_takes_over(engine):
    # The outlier's step leaves a curvature that cancels, as soon as its share of b has grown.
    A, b = sparse.diags_array(np.r_[np.linspace(1, 2, 99), 1e4]).tocsr(), np.r_[np.ones(99), 1e-6]
    iterates, residuals = [], []
    with taking(1), gf.job("watched"):
        x, info = cg(A, b, rtol=1e-10, callback=iterates.append, residuals=residuals)
    assert info.converged and len(iterates) == len(residuals) == info.iterations
    assert_same(iterates[-1], x)
    true = [test_cg.residual(A, iterate, b) for iterate in iterates]
    np.testing.assert_allclose(residuals, true, rtol=1e-3)
    if engine.device != "reference":
        job = next(job for job in engine.stats().jobs if job["kind"] == "cg")
        counts, curve = np.array(job["residuals"]).T
        assert job["iterations"] == counts[-1] == info.iterations and job["converged"]
        np.testing.assert_allclose(curve, np.array(residuals)[counts.astype(int) - 1])


@on("cpu-comms", "cuda-nccl", "cuda-comms")
@pytest.mark.parametrize(("dtype", "columns", "M"), [("f4", (), None), ("c16", (3,), "jacobi")])
def test_workers_get_the_classic_answer_and_the_same_bits_again(engine, dtype, columns, M):
    random = np.random.default_rng(0)
    upper = sparse.diags_array(sample(random, 1300, dtype) / 2, offsets=1)
    A = (upper + upper.conj().T + sparse.diags_array(random.uniform(2, 9, 1301))).astype(dtype)
    expected = sample(random, (1301, *columns), dtype)
    solve = partial(cg, gf.csr(A), A @ expected, rtol=30 * np.finfo(dtype).eps, M=M)
    x, info = solve()
    with gf.Engine(device="reference"):
        classic = cg(A, *solve.args[1:], **solve.keywords)[1]
    assert info.converged and info.iterations == pytest.approx(classic.iterations, abs=1)
    assert_same(x, expected)
    assert np.array_equal(solve()[0], x)
