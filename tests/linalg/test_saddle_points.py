"""The Schur preconditioner, how `gf.solve` comes to it, and GMRES with one that varies."""

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.linalg import cg, gmres
from tests.conftest import on
from tests.helpers import T, assert_same


def darcy(cells, viscosity=0.0):
    """Mixed differences on a square: a flux at each face, and a pressure in each cell."""
    line, one = sparse.eye_array(cells, cells + 1), sparse.eye_array(cells)
    step = sparse.eye_array(cells, cells + 1, k=1) - line
    B = sparse.hstack([sparse.kron(step, one), sparse.kron(one, step)])
    drag = sparse.kronsum(T(cells), T(cells + 1)), sparse.kronsum(T(cells + 1), T(cells))
    F = sparse.eye_array(B.shape[1]) + viscosity * sparse.block_diag(drag)
    return sparse.block_array([[F, B.T], [B, None]], format="csr")


def assert_solved(A, most):
    expected = np.cos(np.arange(A.shape[0]))
    x, info = gf.solve(A, A @ expected, maxiter=most, return_info=True)
    assert [(attempt.method, attempt.precond) for attempt in info.attempts] == [("gmres", "schur")]
    assert_same(x, expected, digits=4)


@on("cpu", "cpu-3", "cuda", long=["cpu-3"])
def test_taylor_hood_stokes(engine):
    elements = pytest.importorskip("examples.benchmarks.elements")
    A, b = elements.stokes(16_000)
    x, info = gf.solve(A, b, maxiter=120, return_info=True)
    assert info.precond == "schur" and np.linalg.norm(b - A @ x) <= 1e-8 * np.linalg.norm(b)


@on("cpu")
@pytest.mark.parametrize("viscosity", [0, 3, 1000])
def test_from_darcys_flow_to_stokess_in_any_order_and_of_either_sign(engine, viscosity):
    A = darcy(60, viscosity)
    order = np.random.default_rng(0).permutation(A.shape[0])
    assert_solved(-A[order][:, order], 90)


@on("reference")
def test_a_stabilised_block_a_multiplier_and_no_symmetry(engine):
    A, is_pressure = darcy(6, 1), np.arange(120) >= 84
    assert_solved(A - sparse.diags_array(0.1 * is_pressure), 40)
    assert_solved(sparse.block_array([[A, is_pressure[:, None]], [is_pressure[None], None]]), 40)
    assert_solved(A + sparse.diags_array(0.3 * ~is_pressure[1:], offsets=1), 40)
    with pytest.raises(gf.InputError, match="no saddle point"):
        gf.linalg.schur(T(9))


@on("reference", "cpu", "cuda")
def test_gmres_takes_a_preconditioner_that_varies(engine):
    A, n = gf.csr(darcy(8, 1)), 144
    F, G, b = A[:n, :n], A[:n, n:], np.cos(np.arange(208))

    def M(r):
        p = -cg(G.T @ G, r[n:], rtol=0.1)[0]
        return np.concatenate([cg(F, r[:n] - G @ p, rtol=0.1)[0], p])

    x, info = gmres(A, b, M=M, rtol=1e-10, restart=60, maxiter=1)
    assert info.converged and np.linalg.norm(b - A.to_scipy() @ x) <= 1e-10 * np.linalg.norm(b)
    assert not gmres(A, b, M=M, rtol=1e-10, restart=60, maxiter=1, flexible=False)[1].converged
