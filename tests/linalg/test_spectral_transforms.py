"""`eigsh` with a mass matrix or a shift, `eigs` and `svds`."""

import numpy as np
import pytest
import scipy.linalg
from scipy import sparse
from scipy.sparse import linalg as scipys

import gpuflow as gf
from gpuflow.linalg import direct, eigs, eigsh, svds
from tests.conftest import on
from tests.helpers import T, assert_same, random_matrix

GRID = sparse.kronsum(T(12), T(12), "csr")
MASS = sparse.diags_array([1.0, 4, 1], offsets=[-1, 0, 1], shape=GRID.shape) / 6e4
FLOW = GRID + sparse.diags_array([-0.3, 0.5], offsets=[-1, 12], shape=GRID.shape)
FLOW += 2 * (sparse.eye_array(144, k=5) - sparse.eye_array(144, k=-5))


def nearest(values, target, k):
    return values[np.argsort(abs(values - target), kind="stable")[:k]]


def assert_pairs(A, M, w, v, expected, digits=9):
    assert_same(np.sort(w.real), np.sort(expected.real), digits=digits)
    assert_same(A @ v, (v if M is None else M @ v) * w, digits=digits - 2)


@on("cpu", "cpu-3", "cuda", long=["cpu-3"])
@pytest.mark.parametrize("by_factors", [True, False])
def test_the_lowest_modes_of_an_elastic_body_are_scipys(engine, monkeypatch, by_factors):
    elements = pytest.importorskip("examples.benchmarks.elements")
    monkeypatch.setattr(direct, "_MODEST_ENTRIES", 1e9 * by_factors)
    K, M = elements.elastic_body(300)
    w, v = eigsh(K, M=M, sigma=0)
    assert_pairs(K, M, w, v, scipys.eigsh(K, M=M, sigma=0)[0])
    assert_same(v.T @ M @ v, np.eye(6), digits=9)


@on("reference", "cpu")
def test_a_mass_matrix_with_no_shift_and_a_shift_inside_the_spectrum(engine):
    every = scipy.linalg.eigvalsh(GRID.toarray(), MASS.toarray())
    assert_pairs(GRID, MASS, *eigsh(GRID, 3, MASS), every[-3:])
    assert_pairs(GRID, MASS, *eigsh(GRID, 4, MASS, sigma=3e4), nearest(every, 3e4, 4))


@on("reference")
@pytest.mark.parametrize("n", [15, 90])
def test_unknowns_with_no_mass(engine, n):
    M = sparse.diags_array(np.arange(n) % 3 * 1.0)
    expected = 1 / scipy.linalg.eigvalsh(M.toarray(), T(n).toarray())[-3:]
    assert_pairs(T(n), M, *eigsh(T(n), 3, M, sigma=0), expected)


@on("reference")
def test_a_shift_that_is_an_eigenvalue_and_repeated_values_near_it(engine):
    free = sparse.block_diag([sparse.csgraph.laplacian(abs(GRID))] * 2)
    w, _ = eigsh(free, 6, sigma=0)
    np.testing.assert_allclose(w, np.linalg.eigvalsh(free.toarray())[:6], atol=1e-12)


@on("cpu")
def test_the_smallest_magnitudes_inside_a_spectrum_of_a_matrix_or_a_function(engine):
    A = GRID - 2.1 * sparse.eye_array(144)
    expected, ours = nearest(np.linalg.eigvalsh(A.toarray()), 0, 4), gf.csr(A)
    for given in (A, gf.linalg.Operator(A.shape, lambda x: ours @ x)):
        assert_pairs(A, None, *map(np.asarray, eigsh(given, 4, which="SM")), expected)


@on("reference")
def test_a_shift_inside_a_loop(engine):
    A, lowest = gf.csr(GRID), np.linalg.eigvalsh(GRID.toarray())[0]
    v = gf.loop(lambda v: eigsh(A, 1, sigma=0, v0=v)[1][:, 0], gf.ones(144), steps=2)
    assert float(v @ (A @ v)) == pytest.approx(lowest)
    with pytest.raises(gf.InputError, match="loop's state, so give OPinv"):
        gf.loop(lambda s: eigsh(s * A, 1, sigma=0)[0][0], 1.0, steps=2)


@on("cpu", "cpu-3", "cuda")
def test_eigs_at_an_end_and_near_a_shift(engine):
    every = np.linalg.eigvals(FLOW.toarray())
    assert_pairs(FLOW, None, *eigs(FLOW, 5, which="LR"), every[np.argsort(-every.real)[:5]])
    w, v = eigs(FLOW.astype(complex), 3, sigma=4 + 1j)
    assert_pairs(FLOW, None, w, v, nearest(every, 4 + 1j, 3))


@on("reference")
def test_eigs_leaves_an_invariant_start_and_says_when_it_fails(engine):
    A = sparse.diags_array(np.arange(1.0, 41)) + sparse.eye_array(40, k=1)
    assert eigs(A, 2, v0=np.eye(40)[0])[0] == pytest.approx([40, 39])
    with pytest.raises(scipys.ArpackNoConvergence, match="maxiter"):
        eigs(FLOW, 4, maxiter=1)


@on("cpu", "cpu-3", "cuda")
def test_svds_does_pca_with_implicit_centring(engine):
    host = abs(random_matrix(np.random.default_rng(0), 900, 70, skewed=True))
    X = gf.csr(host)
    mean = X.mean(axis=0)
    centred = gf.linalg.Operator(
        X.shape, lambda v: X @ v - mean @ v, lambda u: X.T @ u - mean * u.sum()
    )
    u, s, vh = gf.sync_out(*svds(centred, 4))
    dense = host.toarray() - host.mean(axis=0)
    assert_same(s, np.linalg.svd(dense, compute_uv=False)[3::-1])
    assert_same(dense @ vh.T, u * s, digits=9)


@on("reference")
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_svds_of_a_wide_matrix_of_any_scale(engine, scale):
    A = np.random.default_rng(0).normal(size=(30, 50))
    every = np.linalg.svd(A, compute_uv=False)[::-1]
    for which, expected in (("LM", every[-2:]), ("SM", every[:2])):
        u, s, vh = svds(A * scale, 2, which=which)
        assert_same(s / scale, expected)
        assert_same(A @ vh.T, u * expected, digits=9)


@on("cpu", "cuda")
@pytest.mark.parametrize(("dtype", "offset", "digits"), [("f8", 1e7, 8), ("f4", 1e3, 3)])
@pytest.mark.parametrize("columns", [12, 100])
def test_svds_finds_the_values_beside_a_huge_one(engine, dtype, offset, digits, columns):
    X = (np.random.default_rng(0).standard_normal((1000, columns)) + offset).astype(dtype)
    expected = np.linalg.svd(X.astype(float), compute_uv=False)[3::-1]
    assert svds(X, 4)[1] == pytest.approx(expected, rel=10.0**-digits)


@on("cpu")
def test_svds_of_zeros_and_of_more_values_than_a_block_factorizes(engine):
    assert not svds(sparse.csr_array((200, 100)), 3)[1].any()
    A = sparse.diags_array(np.arange(1.0, 601))
    assert_same(svds(A, 260)[1], np.arange(341.0, 601))


@on("cpu")
def test_eigs_at_the_stationary_value_of_a_markov_chain(engine):
    moves = abs(random_matrix(np.random.default_rng(0), 300, 300))
    moves += sparse.eye_array(300, k=1) + sparse.eye_array(300, k=-1)
    P = sparse.csr_array(moves / moves.sum(axis=1)[:, None]).T
    w, v = eigs(P, 4, sigma=1)
    assert_same(abs(w - 1), abs(nearest(np.linalg.eigvals(P.toarray()), 1, 4) - 1), digits=8)
    assert_same(P @ v, v * w, digits=8)
