import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import expm
from scipy.sparse.linalg import LinearOperator

import gpuflow as gf
from gpuflow.linalg import expm_multiply, taylor
from tests.conftest import on, on_partitions
from tests.helpers import INEXACT, T, assert_same, sample, total

MIXING = np.array([[-1, 1], [1, -1]])
HARD = {
    "stiff": -40 * T(30).toarray(),
    "skew-hermitian": 10j * T(30).toarray(),
    "nilpotent": 50 * np.eye(12, k=1),
    "nonnormal": np.array([[1, 1e10], [0, -1]]),
    "hump": 40 * np.eye(20, k=1) - np.diag(np.linspace(1, 30, 20)),
    "decaying": T(30).toarray() - 50 * np.eye(30),
    "zero": np.zeros((3, 3)),
}


def given(shape, dtype="float64"):
    return sample(np.random.default_rng(0), shape, dtype)


def assert_close(actual, expected, tolerance=1e-11):
    assert actual.shape == expected.shape
    assert abs(actual - expected).max() <= tolerance * abs(expected).max()


@on_partitions("reference", "cpu", "cuda")
def test_two_states_that_mix(engine):
    assert_same(expm_multiply(MIXING, [1, 0]), [0.56766764, 0.43233236], digits=8)


def test_columns_on_a_time_grid(engine):
    A, B = -T(40), given((40, 2))
    expected = np.array([expm(t * A.toarray()) @ B for t in (0, 0.1, 0.2)])
    assert_close(expm_multiply(A, B, 0, 0.2, 3), expected)


@on("reference")
@pytest.mark.parametrize("name", HARD)
def test_hard_cases_as_matrices_and_as_operators(engine, name):
    A, b = HARD[name], given(len(HARD[name]))
    operator = LinearOperator(A.shape, A.__matmul__, dtype=A.dtype)  # it has no transpose
    assert_close(expm_multiply(A, b), expm(A) @ b)
    assert_close(expm_multiply(operator, b), expm(A) @ b)


@on("reference")
@pytest.mark.parametrize("dtype", INEXACT)
def test_every_dtype(engine, dtype):
    A, B = 3 * given((20, 20), dtype), given((20, 3), dtype) * np.array([1, 0, 1e-20], dtype)
    result, expected = expm_multiply(sparse.csr_array(A), B), expm(A.astype(complex)) @ B
    assert result.dtype == dtype and not result[:, 1].any()
    for j in (0, 2):
        assert_close(result[:, j], expected[:, j], 200 * np.finfo(dtype).eps)


@on("reference")
@pytest.mark.parametrize("name", ["stiff", "skew-hermitian", "hump"])
def test_a_low_estimate_of_the_norm_changes_nothing(engine, name, monkeypatch):
    monkeypatch.setattr(taylor.Exponential, "_power_norm", lambda *_: gf.sync_in(0.0))
    A, b = HARD[name], given(len(HARD[name]))
    assert_close(expm_multiply(A, b), expm(A) @ b)


@on("reference")
@pytest.mark.parametrize(
    "grid",
    [(0, 1, None, None), (30, 0, 4, True), (-0.5, 1, 5, False), (-1, -2, 2, True), (2, 2, 1, 1)],
)
def test_time_grids_in_any_direction(engine, grid):
    A, b = -T(10).toarray(), given(10)
    times = np.linspace(*grid[:2], grid[2] or 50, grid[3] is not False)
    assert_close(expm_multiply(A, b, *grid), np.array([expm(t * A) @ b for t in times]))


@on("reference")
def test_kinds_traces_and_the_callback(engine):
    host, B, seen = -10 * T(10).toarray(), given((10, 2)), []
    A, expected = gf.csr(host), expm(host) @ B
    result = expm_multiply(lambda v: A @ v, gf.sync_in(B), traceA=-150)
    assert isinstance(result, gf.Array)
    assert_close(result.compute(), expected)
    assert_close(expm_multiply(A, sparse.csc_array(B)).toarray(), expected)
    assert expm_multiply(A, B[:, :1], 0, 1, 2).shape == (2, 10, 1)
    assert expm_multiply(A, B[:, :0], 0, 1, 2).shape == (2, 10, 0)
    expm_multiply(A, B, callback=lambda *pair: seen.append(pair))
    assert len(seen) > 1 and seen[-1][0] == 1
    for t, state in seen:
        assert_close(state, expm(t * host) @ B)


@on("reference", "cpu", "cuda")
def test_a_traced_time_inside_a_loop(engine):
    A = gf.csr(MIXING)
    step = lambda state: (2 * state[0], expm_multiply(state[0] * A, state[1]))  # noqa: E731
    _, u = gf.loop(step, (0.1, np.array([1.0, 0.0])), steps=3)
    assert_close(u.compute(), expm(0.7 * MIXING)[:, 0])


@on("cpu", "cuda")
def test_a_second_call_is_one_gang_and_compiles_nothing(engine):
    A = gf.csr(-T(40))
    expm_multiply(A, given((40, 2)), 0, 1, 3)
    before = len(engine._backend._plans), total(engine, "kernels_compiled")
    gangs = total(engine, "gangs")
    expm_multiply(A, np.ones((40, 2)), 50, -1, 3)
    assert (len(engine._backend._plans), total(engine, "kernels_compiled")) == before
    assert total(engine, "gangs") == gangs + 1


@on("reference", "cpu", "cuda")
def test_what_cannot_be_computed_is_reported(engine):
    v = np.array([1.0, 0.0])
    for scale in (1e12, 1e300):
        with pytest.raises(gf.InputError, match="norm of t A is too large"):
            expm_multiply(scale * MIXING, v)
    for A in (-20.0 * MIXING, MIXING + 800.0 * np.eye(2)):
        with pytest.raises(gf.InputError, match="overflows float64"):
            expm_multiply(A, 1e300 * v)
    result = expm_multiply(MIXING + 800.0 * np.eye(2), 1e-300 * v)
    assert_close(result, expm(MIXING)[:, 0] * np.exp(800 - 300 * np.log(10)))


@on("reference")
@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("must be 3 x 3", {"B": np.ones(3)}),
        ("not a scalar", {"B": 1.0}),
        ("B has a NaN", {"B": [1, np.nan]}),
        ("a product with A has a NaN", {"A": lambda v: v * np.nan}),
        ("traceA has a NaN", {"traceA": np.nan}),
        ("traceA must be one number", {"traceA": [1, 2]}),
        ("finite real number as start", {"stop": 1}),
        ("finite real number as stop", {"start": 0, "stop": np.inf}),
        ("num must be a whole", {"start": 0, "stop": 1, "num": 0}),
    ],
)
def test_bad_input_names_the_cause(engine, message, changes):
    with pytest.raises(gf.InputError, match=message):
        expm_multiply(**{"A": MIXING, "B": [1, 0]} | changes)


@on("reference")
def test_a_grid_of_our_own_columns_is_a_stack(engine):
    B = np.arange(6.0).reshape(2, 3)
    stack = expm_multiply(MIXING, gf.sync_in(B), 0, 1, 4)
    assert stack.shape == (4, 2, 3)
    np.testing.assert_array_equal(stack.compute(), expm_multiply(MIXING, B, 0, 1, 4))
