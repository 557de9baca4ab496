"""Incomplete factors, alone and as multigrid's smoother."""

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.linalg import cg, gmres, ilu
from gpuflow.linalg.preconditioners import subdomains
from tests.compiler.plans import planned, transfers
from tests.conftest import on
from tests.helpers import T, assert_same, random_matrix, sample, total
from tests.workers.language.running import compile_as_cuda

GRID = sparse.kronsum(T(24), T(25), "csr")
FLOW = GRID + sparse.diags_array([-0.9, 0.9], offsets=[-1, 0], shape=GRID.shape)
B = np.cos(np.arange(600))


def by_definition(A, pattern):
    """The product of the factors, by Gaussian elimination that keeps to a pattern."""
    F = A.toarray().astype(np.result_type(A.dtype, float))
    for k in range(len(F)):
        F[k + 1 :, k] /= F[k, k]
        F[k + 1 :, k + 1 :] -= np.outer(F[k + 1 :, k], F[k, k + 1 :]) * pattern[k + 1 :, k + 1 :]
    return (np.tril(F, -1) + np.eye(len(F))) @ np.triu(F)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(subdomains, "is_ordered_by_depth", lambda: True)


@on("reference", "cpu", "cuda")
@pytest.mark.parametrize(("dtype", "fill"), [("f8", 0), ("f4", 1), ("c16", 0)])
def test_it_is_the_factors_of_the_definition_in_the_order_of_a_gpu(
    engine, as_on_a_gpu, dtype, fill
):
    random = np.random.default_rng(0)
    A = random_matrix(random, 90, 90, dtype, skewed=True)
    A = (A + sparse.diags_array(abs(A).sum(axis=1) + 1)).astype(dtype)
    product = by_definition(A, np.linalg.matrix_power(A.toarray() != 0, fill + 1))
    M, X = ilu(A, fill=fill), sample(random, (90, 2), dtype)
    assert_same((M @ X).compute(), np.linalg.solve(product, X).astype(dtype))
    assert_same((M.H @ X[:, 0]).compute(), np.linalg.solve(product.conj().T, X[:, 0]).astype(dtype))


@on("cpu", "cuda")
def test_a_long_chain_wraps_round_and_repeats_bit_for_bit(engine, as_on_a_gpu):
    A, b = T(100_000) + sparse.eye_array(100_000) / 100, np.cos(np.arange(100_000))
    (x, info), (again, _) = (cg(A, b, M="ilu", rtol=1e-10) for _ in range(2))
    assert info.converged and info.iterations < 20 and x.tobytes() == again.tobytes()


@on("cpu", "cpu-2", "cpu-3", "cuda", "cuda-nccl", long=["cpu-2"])
def test_it_saves_iterations_on_any_workers(engine):
    assert cg(GRID, B, M="ilu")[1].iterations <= cg(GRID, B, M="jacobi")[1].iterations / 2
    x, info = gmres(FLOW, B, M="ilu", rtol=1e-9)
    assert info.converged and info.iterations < 60
    assert_same(FLOW @ x, B, digits=7)


@on("cpu-3")
def test_overlap_makes_it_exact_and_the_order_of_a_gpu_keeps_the_parts(engine, as_on_a_gpu):
    A, b = T(60) + sparse.eye_array(60, k=1) / 2, B[:60]
    assert_same(A @ (ilu(A, overlap=60) @ b).compute(), b)
    apart = sparse.block_diag([A.tocsr()[:20, :20]] * 3)
    assert_same(apart @ (ilu(A, overlap=0) @ b).compute(), b)


@on("cpu-2")
def test_only_the_overlap_travels(engine):
    M = ilu(T(20_000))
    made = planned(gf.loop(lambda x: M @ x, gf.ones(20_000), steps=2))
    assert transfers(made.loop.body) and sum(made.bytes_crossing(made.loop.body)) < 100


@on("cpu", "cuda")
def test_it_replays_and_takes_new_values_in_a_loop(engine):
    A = gf.csr(FLOW)
    M, before = ilu(A), total(engine, "graphs_replayed")
    gf.loop(lambda x: M @ x / 9, B, steps=100).persist()
    assert total(engine, "graphs_replayed") > before and not total(engine, "host_seconds")
    x = gf.loop(lambda x: ilu(A * abs(x).max()) @ x, B, steps=1)
    assert_same(x.compute(), (M @ B).compute() / abs(B).max())


@on("reference", "cpu", "cuda")
def test_a_zero_pivot_is_replaced_and_a_zero_row_is_named(engine):
    swap = sparse.kron(sparse.eye_array(10), [[0, 1], [1, 0]])
    assert gmres(swap, B[:20], M="ilu")[1].converged
    assert gmres(np.ones((2, 2)), np.ones(2), M="ilu")[1].converged
    with pytest.raises(gf.InputError, match=r"row 2 \(from 0\), which is all zero"):
        ilu(np.diag([1.0, 1, 0, 1]))
    with pytest.raises(gf.InputError, match="overflow in row"):
        ilu(sparse.eye_array(50) + 1e10 * sparse.eye_array(50, k=-1))


@on("cpu")
def test_its_cuda_compiles(engine, as_on_a_gpu, tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    ilu(1j * T(20))
    codes = [code for code in engine._backend._runtime.device._functions if "MARK(" in code.body]
    assert {code.name for code in codes} == {"depths", "ilu", "substitute"}
    for code in codes:
        compile_as_cuda(code, tmp_path)


@on("cpu", "cpu-3", "cuda", long=["cpu-3"])
def test_streamline_upwind_convection_takes_it_as_a_smoother(engine):
    elements = pytest.importorskip("examples.benchmarks.elements")
    A, b = elements.convection(16_000)
    x, info = gf.solve(A, b, maxiter=150, return_info=True)
    assert (info.precond, len(info.attempts)) == ("amg", 1) and info.iterations < 60
    assert np.linalg.norm(b - A @ x) <= 1e-8 * np.linalg.norm(b)


@on("cpu")
def test_multigrid_with_it_is_symmetric_and_takes_new_values(engine):
    A = gf.csr(GRID)
    M = gf.linalg.amg(A, smoother="ilu", max_coarse=50)
    assert (M.smoother, gf.linalg.amg(FLOW).smoother) == ("ilu", "jacobi")
    assert cg(2 * A, B, M=M.with_matrix(2 * A), rtol=1e-8)[1].iterations < 9
    assert float(B @ (M @ B[::-1])) == pytest.approx(float(B[::-1] @ (M @ B)))
    with pytest.raises(gf.InputError, match="no adjoint"):
        gf.linalg.amg(FLOW, smoother="ilu", max_coarse=50).H @ B


@on("cpu", "cpu-3", long=["cpu-3"])
@pytest.mark.parametrize("name", ["ilu", "block-jacobi", "chebyshev", "amg"])
def test_a_loop_names_the_preconditioner_of_a_constant_matrix(engine, name):
    A = gf.csr(GRID)
    x = gf.loop(lambda x: gf.solve(A, x, method="gmres", M=name), gf.sync_in(B), steps=2)
    assert_same(GRID @ (GRID @ x.compute()), B, digits=4)
