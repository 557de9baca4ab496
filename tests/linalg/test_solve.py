import logging

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.linalg.operators import as_operator, is_hermitian
from tests.conftest import on
from tests.helpers import T, assert_same

N = 40
B = np.cos(np.arange(N))
IDENTITY = sparse.eye_array(N)
SWAP = sparse.kron(sparse.eye_array(N // 2), [[0, 1], [-1, 0]])
pytestmark = [on("reference"), pytest.mark.usefixtures("iterating")]


def path(info):
    return [(attempt.method, attempt.precond, attempt.reason) for attempt in info.attempts]


@pytest.mark.parametrize(
    ("A", "attempts"),
    [
        (T(N), [("cg", "jacobi", "converged")]),
        (-T(N), [("cg", "jacobi", "converged")]),
        (T(N) - 2 * IDENTITY, [("minres", "none", "converged")]),
        (
            T(N) - 1.1 * IDENTITY,
            [("cg", "jacobi", "indefinite"), ("minres", "jacobi", "converged")],
        ),
        (T(N) + sparse.eye_array(N, k=2) / 9, [("bicgstab", "jacobi", "converged")]),
        (SWAP, [("bicgstab", "none", "breakdown"), ("gmres", "ilu", "converged")]),
        (
            T(N) + sparse.eye_array(N, k=2) / 9 + sparse.diags_array(1e15 * np.eye(N)[0]),
            [("bicgstab", "jacobi", "converged")],
        ),
        (sparse.eye_array(N, 30) + sparse.eye_array(N, 30, k=-3), [("lsqr", "none", "converged")]),
    ],
)
def test_it_chooses_falls_back_and_says_so(engine, caplog, A, attempts):
    with caplog.at_level(logging.INFO, "gpuflow"):
        x, info = gf.solve(A, B, rtol=1e-12, return_info=True)
    assert path(info) == attempts and (info.method, info.precond, info.reason) == attempts[-1]
    assert [message.split(",")[0] for message in caplog.messages] == [a[0] for a in attempts]
    square = A.shape == (N, N)
    expected = np.linalg.solve(A.toarray(), B) if square else np.linalg.lstsq(A.toarray(), B)[0]
    assert_same(x, expected, digits=8)


def test_a_small_system_on_which_restarts_stall(engine):
    b = np.eye(60)[0]
    x, info = gf.solve(lambda x: np.roll(x, 1), b, return_info=True)
    assert info.iterations == 60
    assert_same(x, np.eye(60)[59])


def test_a_singular_system_is_called_so(engine):
    A = T(N) - sparse.diags_array(np.isin(np.arange(N), [0, N - 1]) * 1.0)
    with pytest.raises(gf.NotConverged, match="not singular") as raised:
        gf.solve(A, B + 1)
    assert raised.value.info.residual < 1


def test_a_failure_has_the_best_answer(engine):
    A = sparse.diags_array(np.arange(N) * 1.0) + sparse.eye_array(N, k=1)
    with pytest.raises(gf.NotConverged, match=r"bicgstab.*; gmres") as raised:
        gf.solve(A.T, B)
    x, info = raised.value.x, raised.value.info
    assert info.residual == pytest.approx(np.linalg.norm(B - A.T @ x) / np.linalg.norm(B))
    assert info.residual == pytest.approx(min(1, *(attempt.residual for attempt in info.attempts)))


@pytest.mark.parametrize("method", ["cg", "minres", "bicgstab", "gmres", "lsqr"])
def test_a_named_method_keeps_to_maxiter_and_to_rtol(engine, method):
    with pytest.raises(gf.NotConverged) as raised:
        gf.solve(T(200), np.arange(200), method=method, maxiter=47)
    assert [(a.method, a.iterations) for a in raised.value.info.attempts] == [(method, 47)]
    x = gf.solve(T(N), B + 1, method=method, rtol=1e-3)
    assert np.linalg.norm(B + 1 - T(N) @ x) <= 1e-3 * np.linalg.norm(B + 1)


@pytest.mark.parametrize("A", [T(N), SWAP + IDENTITY])
def test_x_has_the_shape_and_the_kind_of_b(engine, A):
    for b in (B[:, None], np.column_stack([B, B * B, 0 * B])):
        assert_same(A @ gf.solve(A, b), b, digits=7)
    assert isinstance(gf.solve(A, gf.sync_in(B)), gf.Array)
    assert gf.solve(A.astype("f4"), B.astype("f4")).dtype == "f4"


def test_functions_and_loops(engine):
    A = gf.csr(T(N) + IDENTITY)
    assert_same(A.to_scipy() @ gf.solve(lambda x: A @ x, B), B, digits=7)
    u = gf.loop(lambda u: gf.solve(A, u, rtol=1e-12), B, steps=2)
    assert_same((A @ (A @ u)).compute(), B, digits=10)
    with pytest.raises(gf.NotConverged, match="cg with preconditioner jacobi"):
        gf.loop(lambda u: gf.solve(A, u, maxiter=1), B, steps=1).compute()
    with pytest.raises(gf.InputError, match="needs both method= and M="):
        gf.loop(lambda u: gf.solve(u[0] * A, u), B, steps=1)


@pytest.mark.parametrize(("dtype", "noise", "slip"), [("f8", 1e-14, 1e-7), ("c8", 1e-7, 1e-2)])
def test_symmetry_is_judged_with_a_tolerance(engine, dtype, noise, slip):
    A, corner = T(3000, dtype), sparse.coo_array(([1], ([5], [7])), shape=(3000, 3000))
    for scale in (1e-30, 1e30):
        assert is_hermitian(as_operator((scale * (A + noise * sparse.triu(A))).astype(dtype), "A"))
        assert not is_hermitian(as_operator((scale * (A + slip * corner)).astype(dtype), "A"))
    assert not is_hermitian(as_operator(1j * T(9), "A"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lu"}, "method must be one of auto, cg"),
        ({"b": B[1:]}, "but b has 39 rows"),
        ({"A": np.ones((N, 3)), "method": "cg"}, "cg needs a square matrix"),
        ({"A": np.ones((N, 3)), "M": "jacobi"}, "takes no preconditioner"),
        ({"A": SWAP, "M": "jacobi"}, "zero in row 0"),
    ],
)
def test_bad_input_names_the_cause(engine, options, message):
    with pytest.raises(gf.InputError, match=message):
        gf.solve(**{"A": T(N), "b": B} | options)
