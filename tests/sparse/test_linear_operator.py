"""Our matrices and operators in SciPy's and CuPy's functions."""

from contextlib import nullcontext

import numpy as np
import pytest
from scipy.sparse import linalg

import gpuflow as gf
from tests.conftest import on
from tests.helpers import T, assert_same, random_matrix, sample

N = 24
S, B = T(N), np.linspace(1, 2, N)
SPECTRUM = np.linalg.eigvalsh(S.toarray())


def operator_of(A):
    return gf.linalg.Operator(A.shape, lambda x: A @ x, lambda x: A.H @ x)


@on("cpu", "cuda")
@pytest.mark.parametrize("wrap", [gf.csr, lambda S: operator_of(gf.csr(S))])
def test_products_come_as_writable_numpy(engine, wrap):
    random = np.random.default_rng(0)
    host = random_matrix(random, 7, 5, "complex128")
    A = linalg.aslinearoperator(own := wrap(host))
    assert (A.shape, A.dtype) == (host.shape, host.dtype)
    for width in [(), (1,), (2,)]:
        x, y = (sample(random, (n, *width), "complex128") for n in (5, 7))
        forward, adjoint = host @ x, host.conj().T @ y
        pairs = [(A @ x, forward), (own(x), forward), (own.matmat(x), forward)]
        pairs += [(A.H @ y, adjoint), (own.rmatmat(y), adjoint), (A.T @ y, host.T @ y)]
        for actual, expected in pairs:
            assert type(actual) is np.ndarray and actual.flags.writeable
            assert_same(actual, expected)


@on("cpu")
def test_an_array_of_ours_stays_lazy_and_a_result_is_the_callers_own(engine):
    A, same = gf.csr(S), gf.linalg.Operator((N, N), lambda x: x)
    assert isinstance(A.matvec(gf.sync_in(B)), gf.Array)
    assert not np.shares_memory(same.matvec(B), B)
    assert_same(gf.loop(lambda x: x + A(B), gf.zeros(N), steps=2).compute(), 2 * S @ B)


@on("cpu")
@pytest.mark.parametrize("name", ["cg", "minres", "gmres", "bicgstab", "bicg", "lsqr", "lsmr"])
def test_scipys_solvers(engine, name):
    options = {"atol": 0, "btol": 1e-10} if name.startswith("ls") else {"rtol": 1e-10}
    host = S + 2 * abs(S).sign()
    x = getattr(linalg, name)(gf.csr(host), B, **options)[0]
    assert type(x) is np.ndarray and np.allclose(host @ x, B)


@on("cpu")
@pytest.mark.parametrize("name", ["jacobi", "block_jacobi", "chebyshev", "amg"])
def test_our_preconditioners_in_scipys_solvers(engine, name):
    M = getattr(gf.linalg, name)(gf.csr(S))
    for solver in (linalg.cg, linalg.gmres, linalg.bicg):
        x, info = solver(S, B, M=M, rtol=1e-10)
        assert info == 0 and np.allclose(S @ x, B)
    start = np.random.default_rng(0).random((N, 1))
    values, _ = linalg.lobpcg(S, start, M=M, largest=False, maxiter=200)
    assert np.allclose(values, SPECTRUM[:1])


@on("cpu")
def test_scipys_eigensolvers(engine):
    A, random = gf.csr(S), np.random.default_rng(0)
    assert np.allclose(linalg.eigsh(A, 2, v0=random.random(N))[0], SPECTRUM[-2:])
    assert np.allclose(linalg.svds(A, 2, rng=0)[1], SPECTRUM[-2:])
    for k in (2, 6):  # with 6, it asks for the dense matrix
        with pytest.warns(UserWarning, match="dense") if k == 6 else nullcontext():
            values, vectors = linalg.lobpcg(A, random.random((N, k)), maxiter=200)
        assert type(vectors) is np.ndarray and np.allclose(np.sort(values), SPECTRUM[-k:])


@on("cpu")
def test_expm_multiply_says_what_to_write(engine):
    A = gf.csr(S)
    for given in (A, operator_of(A)):
        with pytest.raises(AttributeError, match=r"aslinearoperator\(A\)"):
            linalg.expm_multiply(given, B)
    with pytest.raises(TypeError, match=r"aslinearoperator\(A\)"):
        linalg.expm_multiply(operator_of(A), B, traceA=S.trace())
    actual = linalg.expm_multiply(linalg.aslinearoperator(A), B, traceA=S.trace())
    assert np.allclose(actual, linalg.expm_multiply(S, B))


@on("cpu")
def test_our_solvers_keep_them_on_the_device(engine, monkeypatch):
    monkeypatch.delattr("gpuflow.linalg.operators.on_host")
    A = gf.csr(S)
    wrapped, M = linalg.aslinearoperator(A), linalg.aslinearoperator(gf.linalg.jacobi(A))
    for given, preconditioner in [(A, "jacobi"), (wrapped, "jacobi"), (wrapped, M)]:
        x, info = gf.linalg.cg(given, B, M=preconditioner, rtol=1e-10)
        assert info.converged and np.allclose(S @ x, B)


@on("cuda")
def test_cupys_solvers(engine):
    import cupy
    from cupyx.scipy.sparse import linalg

    A = gf.csr(S)
    x, info = linalg.cg(A, cupy.asarray(B), M=gf.linalg.jacobi(A), rtol=1e-10)
    assert info == 0 and np.allclose(S @ x.get(), B)
    block = np.column_stack([B, B**2])
    assert_same((linalg.aslinearoperator(A).H @ cupy.asarray(block)).get(), S @ block)
