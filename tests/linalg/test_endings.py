"""The solvers go on at any scale, and a failure keeps its progress and gives fitting advice."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, spsolve

import gpuflow as gf
from gpuflow.linalg import bicgstab, cg, gmres, lsqr, minres
from tests.conftest import on
from tests.helpers import T

GRID = sparse.kronsum(T(10), T(10)).tocsr()
SOLVERS = {
    "cg": lambda A, b: cg(A, b),
    "minres": lambda A, b: minres(A, b),
    "bicgstab": lambda A, b: bicgstab(A, b),
    "gmres": lambda A, b: gmres(A, b),
    "gmres-jacobi": lambda A, b: gmres(A, b, M="jacobi"),
    "operator": lambda A, b: bicgstab(aslinearoperator(A), b, M=gf.linalg.jacobi(A)),
    "lsqr": lambda A, b: ((result := lsqr(A, b)).x, result.info),
    "solve": lambda A, b: gf.solve(A, b, rtol=1e-5, return_info=True),
}


def neumann():
    """It is singular, and b has a mean of 1e-4, so there is no solution."""
    line = T(30) - sparse.diags_array(np.isin(np.arange(30), [0, 29]) * 1.0)
    b = np.random.default_rng(0).normal(size=900)
    return sparse.kronsum(line, line).tocsr(), b - b.mean() + 1e-4


def residual(A, x, b):
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


@on("reference", "cpu-3", "cuda", long=["cpu-3"])
@pytest.mark.parametrize("name", SOLVERS)
def test_single_precision_near_the_ends_of_its_range(engine, name):
    b = 2 + np.cos(np.arange(100))
    for scale in (1e20, 1e-22):
        x, info = SOLVERS[name]((scale * GRID).astype("f4"), (scale * b).astype("f4"))
        assert info.converged
        np.testing.assert_allclose(x, spsolve(GRID, b), rtol=1e-3)


@on("reference", "cpu-3", "cuda")
@pytest.mark.parametrize("M", [None, "amg"])
def test_cg_keeps_its_progress_on_a_singular_system(engine, M):
    A, b = neumann()
    x, info = cg(A, b, rtol=1e-8, M=M)
    # M nearly inverts the null space too, so rounding decides whether the curvature turns.
    assert info.reason in ("singular", M and "stagnation") and "singular" in info.advice
    assert residual(A, x, b) < 1e-2 and np.linalg.norm(x) < 1e4
    assert info.residual == pytest.approx(residual(A, x, b))


@on("reference", "cpu-3", "cuda", long=["cpu-3"])
def test_minres_with_multigrid_stays_bounded_without_a_solution(engine):
    A, b = neumann()
    x, info = minres(A, b, rtol=1e-8, M="amg")
    assert not info.converged and residual(A, x, b) < 1e-2 and np.linalg.norm(x) < 1e4


@on("reference")
@pytest.mark.parametrize("solver", [cg, minres, bicgstab, gmres])
def test_the_advice_knows_of_a_preconditioner(engine, solver):
    b = np.cos(np.arange(100))
    assert "use a preconditioner" in solver(GRID, b, maxiter=1, rtol=1e-12)[1].advice
    for limits in ({"maxiter": 1, "rtol": 1e-12}, {"rtol": 1e-30}):
        assert "another preconditioner" in solver(GRID, b, M="jacobi", **limits)[1].advice
    with pytest.raises(gf.NotConverged, match="another preconditioner"):
        gf.solve(GRID, b, method=solver.__name__, maxiter=1)
