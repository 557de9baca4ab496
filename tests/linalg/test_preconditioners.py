"""Block Jacobi and Chebyshev, and what holds for every preconditioner that has a name."""

import dask.config
import numpy as np
import pytest
from scipy import linalg, sparse

import gpuflow as gf
from gpuflow.linalg import amg, block_jacobi, cg, chebyshev
from gpuflow.linalg.operators import product_dtype
from gpuflow.split import GBlock
from tests.conftest import on
from tests.data import DATA, needs_data
from tests.helpers import INEXACT, T, assert_same, explained, partition_of, sample

BUILDERS = {
    "block-jacobi": block_jacobi,
    "chebyshev": chebyshev,
    "amg": lambda A: amg(A, max_coarse=8),
}
DEFINITE = ["1138_bus", "ani4", "gr_30_30", "bcsstk13", "bcsstk16", "s3rmt3m3", "mhd1280b"]


def dominant(n, dtype="float64", hermitian=True):
    random = np.random.default_rng(0)
    A = sparse.diags_array([sample(random, n - abs(k), dtype) for k in (-3, 1)], offsets=(-3, 1))
    A = A + A.conj().T if hermitian else A
    return sparse.csr_array(A + sparse.diags_array(abs(A).sum(axis=1) + 0.1)).astype(dtype)


def inverse_blocks(A, size):
    blocks = [A[at : at + size, at : at + size].toarray() for at in range(0, A.shape[0], size)]
    return linalg.block_diag(*map(np.linalg.inv, blocks))


def dense(M, dtype="float64"):
    return gf.sync_out(M @ np.eye(M.shape[0], dtype=dtype))


@on("reference")
@pytest.mark.parametrize("dtype", INEXACT)
@pytest.mark.parametrize("name", BUILDERS)
def test_it_is_definite_in_the_matrix_dtype_and_has_an_adjoint(engine, name, dtype):
    M = BUILDERS[name](dominant(50, dtype))
    whole = dense(M, "float32")
    assert whole.dtype == product_dtype(M, "float32") == dtype
    assert_same(whole, whole.conj().T)
    assert np.linalg.eigvalsh(whole).min() > 0
    assert_same(M @ np.eye(50, dtype=dtype)[7], whole[:, 7])
    M = BUILDERS[name](dominant(50, dtype, hermitian=False))
    assert_same(dense(M.H, dtype), dense(M, dtype).conj().T)


@on("reference")
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize(
    "A",
    [T(30, "int32"), -T(30), T(1), sparse.eye_array(30), sparse.csr_array((0, 0))],
    ids=["integers", "negative", "one", "identity", "empty"],
)
def test_by_name(engine, name, A):
    x = np.arange(1.0, A.shape[0] + 1)
    found, info = cg(A, A @ x, M=name, rtol=1e-12)
    assert info.converged
    assert_same(found, x, 9)


@on("reference")
@pytest.mark.parametrize("name", BUILDERS)
def test_by_name_in_a_loop_unless_the_matrix_changes(engine, name):
    A, identity, b = gf.csr(T(20)), gf.diags(np.ones(20)), np.ones(20)
    x = gf.loop(lambda x: cg(identity + 2 * A, x, M=name, rtol=1e-12)[0], b, steps=2)
    step = np.linalg.inv(np.eye(20) + 2 * T(20).toarray())
    assert_same(x, step @ step @ b, 10)
    with pytest.raises(gf.InputError, match="depends on a loop's state"):
        gf.loop(lambda x: cg(x.max() * A, x, M=name)[0], b, steps=2)


@on("reference")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: block_jacobi(T(4), 0), "block_size must be"),
        (lambda: block_jacobi(T(5000), 4000), "block_size is at most"),
        (lambda: block_jacobi(np.ones((2, 3))), "square"),
        (lambda: block_jacobi(np.array([[0.1, 0.3], [0.2, 0.1 * 6]])), "rows 0 to 1 .* singular"),
        (lambda: chebyshev(lambda x: x), "A is a function"),
        (lambda: chebyshev(T(4), 1.5), "degree must be"),
        (lambda: chebyshev(T(4), bounds=(2, 1)), "bounds must be"),
        (lambda: chebyshev(T(4), bounds=2), "bounds must be"),
        (lambda: chebyshev(np.diag([1.0, 0, 1])), "Chebyshev .* zero in row 1"),
    ],
)
def test_bad_input_is_named(engine, build, message):
    with pytest.raises(gf.InputError, match=message):
        build()


def test_block_jacobi_inverts_blocks_that_straddle_ranks_and_a_short_last_one(engine):
    host, x = dominant(47, hermitian=False), np.arange(47.0)
    A = gf.csr(host, split=GBlock({1: [47], 2: [3, 44], 3: [3, 1, 43]}[engine.workers]))
    assert_same(block_jacobi(A, 5) @ x, inverse_blocks(host, 5) @ x)
    host = host.tolil()
    host[46, 45:] = 0
    with pytest.raises(gf.InputError, match=r"rows 45 to 46 .* singular"):
        block_jacobi(host, 5)


@on("reference")
def test_block_jacobi_takes_zero_diagonals_and_any_units(engine):
    blocks = [[[0, 1e-30], [1e30, 0]], [[2e-40, 1], [1, 2e40]]]
    expected = linalg.block_diag([[0, 1e-30], [1e30, 0]], np.array([[2e40, -1], [-1, 2e-40]]) / 3)
    np.testing.assert_allclose(dense(block_jacobi(linalg.block_diag(*blocks), 2)), expected)


@on("cpu-2", "cuda-nccl")
def test_block_jacobi_leaves_the_choice_of_split_to_the_matrix(engine, capsys):
    host, x = dominant(47), np.arange(47.0)
    with dask.config.set({"gpuflow.relabel": "rcm"}):
        A = gf.csr(host)
    M = block_jacobi(A, 5)
    z = gf.loop(lambda x: M @ (A @ x), gf.arange(47.0), steps=1)
    assert partition_of(A).rows.order and "unpack" not in explained(capsys, z.sum())
    assert_same(z, inverse_blocks(host, 5) @ host @ x)


@on("reference")
@pytest.mark.parametrize("degree", [0, 1, 2, 5])
def test_chebyshev_leaves_its_polynomial_of_the_error(engine, degree):
    A = dominant(30)
    values, vectors = linalg.eigh(A.toarray(), np.diag(A.diagonal()))
    polynomial = np.polynomial.Chebyshev.basis(degree + 1, domain=(0.2, 2))
    left = vectors - dense(chebyshev(A, degree, bounds=(0.2, 2))) @ A @ vectors
    assert_same(left, vectors * polynomial(values) / polynomial(0))


@on("reference")
def test_chebyshev_with_bounds_takes_a_matrix_that_changes(engine):
    A = gf.csr(T(9))
    x = gf.loop(lambda x: chebyshev(x.max() * A, 0, bounds=(1, 1)) @ x, np.full(9, 3.0), steps=1)
    assert_same(x, np.full(9, 0.5))


def test_chebyshev_estimates_the_same_interval_on_every_engine(engine):
    A, b = dominant(200), np.random.default_rng(0).random(200)
    with gf.Engine(device="reference"):
        expected = gf.sync_out(chebyshev(A, 1) @ b)
    assert_same(chebyshev(A, 1) @ b, expected, 8)


@on("reference")
def test_chebyshev_cuts_the_iterations(engine):
    A, b = gf.gallery.poisson2d(32), np.random.default_rng(0).random(1024)
    assert 4 * cg(A, b, M="chebyshev")[1].iterations < cg(A, b, M="jacobi")[1].iterations


@needs_data
@on("reference")
@pytest.mark.parametrize("name", DEFINITE)
def test_the_estimated_interval_holds_the_largest_eigenvalue(engine, name):
    A = gf.csr(next(DATA.glob(f"matrices/{name}.*")))
    host = A.to_scipy()
    scale = sparse.diags_array(abs(host.diagonal()) ** -0.5)
    _, top = sparse.linalg.eigsh(scale @ host @ scale, 1, tol=1e-3, v0=np.arange(A.shape[0]) % 7.0)
    v = scale @ top[:, 0]
    # An odd degree turns negative past the interval, and the error is over 1 there.
    error = v - gf.sync_out(chebyshev(A, 3) @ (host @ v))
    assert np.linalg.norm(error / scale.diagonal()) < 0.5
