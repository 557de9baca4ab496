"""`gf.solve` gives the same answer in any units."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import gpuflow as gf
from tests.conftest import on
from tests.helpers import T

pytestmark = pytest.mark.usefixtures("iterating")

ONE_AND_THREE = on("reference", "cpu-3", "cuda", "cuda-nccl")
D = sparse.diags_array


def P(n):
    return sparse.kronsum(T(n), T(n)).tocsr()


def convection(n):
    return (P(n) + 0.6 * sparse.eye_array(n * n, k=1)).tocsr()


def saddle(n):
    constraints = sparse.eye_array(n, n * n) - sparse.eye_array(n, n * n, k=2 * n)
    return sparse.block_array([[P(n), constraints.T], [constraints, None]], format="csr")


def units(n, seed, decades=12):
    return 10.0 ** np.random.default_rng(seed).integers(-decades // 2, decades // 2 + 1, n)


def error(x, expected):
    return np.linalg.norm(x - expected) / np.linalg.norm(expected)


def penalised(penalty=1e10):
    d = np.where(np.arange(900) < 30, penalty, 0)
    return (P(30) + D(d)).tocsr(), 0.01 + d


@ONE_AND_THREE
def test_a_boundary_held_by_a_penalty(engine):
    A, b = penalised()
    x = gf.solve(A, b)
    assert x[465] == pytest.approx(0.945, abs=5e-4)
    np.testing.assert_allclose(x, spsolve(A, b), rtol=1e-6)


@on("reference")
@pytest.mark.parametrize(
    ("penalty", "options"),
    [
        (1e30, {}),
        (1e4, {}),
        (1e10, {"method": "cg", "M": None}),
        (1e10, {"M": "amg"}),
        (1e10, {"method": "minres"}),
        (1e10, {"method": "bicgstab", "M": "block-jacobi"}),
        (1e10, {"method": "gmres", "x0": np.ones(900)}),
    ],
)
def test_any_penalty_with_any_method(engine, penalty, options):
    A, b = penalised(penalty)
    assert error(gf.solve(A, b, **options), spsolve(A, b)) < 1e-6


@on("reference")
def test_a_penalty_in_a_function_in_a_loop_and_with_several_columns(engine):
    host, b = penalised()
    A, expected = gf.csr(host), spsolve(host, b)
    assert error(gf.solve(lambda x: A @ x, b), expected) < 1e-6
    assert error(gf.loop(lambda u: gf.solve(A, u), b, steps=1).compute(), expected) < 1e-6
    traced = gf.loop(lambda u: gf.solve(u[-1] * A, u, method="cg", M="jacobi"), b, steps=1)
    assert error(traced.compute(), 100 * expected) < 1e-6
    X = gf.solve(A, np.column_stack([b, 0 * b, 1e-9 * b]))
    assert max(error(X[:, 0], expected), error(1e9 * X[:, 2], expected)) < 1e-6
    assert not X[:, 1].any()


@on("reference")
def test_cg_keeps_scipys_test(engine):
    _, info = gf.linalg.cg(*penalised(), rtol=1e-8, M="jacobi")
    assert (info.converged, info.iterations) == (True, 1)


@on("cpu", "cpu-3", "cuda", long=["cpu-3"])
def test_a_small_cavity_of_viscous_fluid(engine):
    skfem = pytest.importorskip("skfem")
    from skfem.models.general import divergence
    from skfem.models.poisson import vector_laplace

    mesh = skfem.MeshTri().refined(4).scaled(0.01)
    velocity = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP2()))
    pressure = velocity.with_element(skfem.ElementTriP1())
    B = -divergence.assemble(velocity, pressure)
    K = sparse.bmat([[1e4 * vector_laplace.assemble(velocity), B.T], [B, None]], "csr")
    given = np.zeros(K.shape[0])
    given[velocity.get_dofs(lambda x: np.isclose(x[1], 0.01)).all("u^1")] = 1
    fixed = np.append(velocity.get_dofs().all(), velocity.N)
    A, b, _, free = skfem.condense(K, 0 * given, x=given, D=fixed)

    x, info = gf.solve(A, b, return_info=True)
    expected, is_velocity = spsolve(A, b), free < velocity.N
    assert info.precond == "schur"
    assert error(x[is_velocity], expected[is_velocity]) < 3e-7
    assert error(x[~is_velocity], expected[~is_velocity]) < 3e-6


@on("reference")
@pytest.mark.parametrize(
    ("A", "method"), [(P(8), "cg"), (convection(8), "bicgstab"), (saddle(8), "gmres")]
)
@pytest.mark.parametrize(("dtype", "accuracy"), [("f8", 1e-6), ("c8", 1e-2)])
def test_rows_and_columns_in_any_units(engine, A, method, dtype, accuracy):
    n = A.shape[0]
    expected, rows, columns = 2 + np.cos(np.arange(n)), units(n, 0), units(n, 1)
    for left, right in ((rows, columns), (rows, rows), (rows, 1 / rows)):
        scaled, b = (D(left) @ A @ D(right)).astype(dtype), (left * (A @ expected)).astype(dtype)
        x, info = gf.solve(scaled, b, return_info=True)
        assert x.dtype == dtype and error(x * right, expected) < accuracy
        assert info.method == method


@ONE_AND_THREE
def test_the_workers_find_the_units_of_rows_and_columns(engine):
    A, expected = convection(8), 2 + np.cos(np.arange(64))
    rows, columns = units(64, 0), units(64, 1)
    x = gf.solve(D(rows) @ A @ D(columns), rows * (A @ expected))
    assert error(x * columns, expected) < 1e-6


@on("reference")
def test_the_user_watches_and_preconditions_in_their_own_units(engine):
    scales, iterates, residuals = units(64, 0), [], []
    A, b = (D(scales) @ P(8) @ D(scales)).tocsr(), scales * np.cos(np.arange(64))
    x, info = gf.solve(A, b, callback=iterates.append, residuals=residuals, return_info=True)
    assert len(iterates) == len(residuals) == info.iterations
    np.testing.assert_allclose(iterates[-1], x)
    assert residuals[2] == pytest.approx(error(A @ iterates[2], b))
    assert info.residual == pytest.approx(error(A @ x, b), rel=1e-3, abs=1e-14)

    exact = D(1 / scales) @ np.linalg.inv(P(8).toarray()) @ D(1 / scales)
    assert gf.solve(A, b, M=exact, return_info=True)[1].iterations == 1
    assert gf.solve(A, b, x, return_info=True)[1].iterations == 0


@on("reference")
@pytest.mark.parametrize(
    ("A", "solver", "M"),
    [(P(8), "cg", "jacobi"), (convection(8), "bicgstab", "jacobi"), (saddle(8), "minres", None)],
)
def test_a_well_scaled_system_goes_to_the_solver_as_it_is(engine, A, solver, M):
    b = np.cos(np.arange(A.shape[0]))
    expected, _ = getattr(gf.linalg, solver)(A, b, rtol=1e-8, M=M)
    np.testing.assert_array_equal(gf.solve(A, b, method=solver), expected)


@on("reference")
def test_a_solution_that_decays_or_is_zero_in_places_is_let_through(engine):
    scales = units(200, 0)
    for A in (T(200) + 9 * sparse.eye_array(200), sparse.block_diag([T(100), T(100)])):
        b = np.eye(200)[0]
        x = gf.solve(D(scales) @ A @ D(scales), scales * b)
        assert error(x * scales, spsolve(A.tocsr(), b)) < 1e-6


TIME, YEAR = np.linspace(0, 1, 200), np.arange(1901.0, 2101)
TIMESTAMPS = np.column_stack([TIME**0, 1.7e9 + 3e7 * TIME, np.sin(9 * TIME)])


@ONE_AND_THREE
@pytest.mark.parametrize(
    ("A", "expected"),
    [(TIMESTAMPS, (3, 1e-9, 2)), (YEAR[:, None] ** np.arange(3), (4001, -4, 0.001))],
    ids=["timestamps", "years"],
)
def test_a_regression_on_raw_columns(engine, A, expected):
    np.testing.assert_allclose(gf.solve(A, A @ expected), expected, rtol=1e-6)


@on("reference")
def test_a_fit_keeps_the_weights_of_its_rows(engine):
    random = np.random.default_rng(0)
    A, b = random.normal(size=(60, 5)), random.normal(size=60)
    weights, columns = units(60, 1, decades=4), units(5, 2)
    expected = np.linalg.lstsq(weights[:, None] * A, weights * b)[0]
    assert error(gf.solve(weights[:, None] * A * columns, weights * b) * columns, expected) < 1e-6


@on("reference")
def test_a_wide_system_gets_the_solution_of_least_norm_in_any_units_of_its_rows(engine):
    random = np.random.default_rng(0)
    A, b, rows = random.normal(size=(8, 30)), random.normal(size=8), units(8, 1)
    A *= units(30, 2, decades=2)
    assert error(gf.solve(rows[:, None] * A, rows * b), np.linalg.lstsq(A, b)[0]) < 1e-6


@on("reference")
def test_dependent_columns_get_the_solution_of_least_norm(engine):
    A = np.column_stack([TIMESTAMPS, 3 * TIMESTAMPS[:, 2]])
    np.testing.assert_allclose(gf.solve(A, TIMESTAMPS @ (3, 1e-9, 2)), (3, 1e-9, 0.2, 0.6), 1e-6)


@on("reference")
def test_a_wide_system_without_a_solution_keeps_the_weights_of_its_rows(engine):
    A = np.random.default_rng(0).normal(size=(3, 9))
    A, b = np.vstack([A, 1e3 * A[0]]), np.array([1.0, 2, 3, 4])
    assert error(gf.solve(A, b), np.linalg.lstsq(A, b)[0]) < 1e-6
