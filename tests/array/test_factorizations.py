"""Dense algebra of stacks of small matrices, and `np.linalg.qr` of a tall one."""

import numpy as np
import pytest
import scipy.linalg

import gpuflow as gf
from tests.conftest import on
from tests.helpers import assert_same, sample


def stacks(engine, dtype, shapes):
    """Each on the host and on the devices. The first is dealt out, and one rank has none of it."""
    random, first = np.random.default_rng(0), gf.split.Cyclic(shapes[0][0] // 2 + 1)
    for shape in shapes:
        x = sample(random, shape, dtype)
        yield x, gf.sync_in(x, split=first if shape is shapes[0] else None).persist()


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_qr_equals_numpys(engine, dtype):
    shapes = [(300, 192, 6), (2, 150, 3, 5), (1100, 4), (0, 3, 2), (2, 0, 3)]
    pairs = list(stacks(engine, dtype, shapes))
    results = [(*np.linalg.qr(given), np.linalg.qr(given, "r")) for _, given in pairs]
    for (x, _), (q, r, r_alone) in zip(pairs, gf.sync_out(results), strict=True):
        wanted = np.linalg.qr(x)
        assert_same(q, wanted.Q)
        assert_same(r, wanted.R)
        assert np.array_equal(r, r_alone)


@on("reference", "cpu", "cuda")
def test_qr_of_dependent_huge_and_tiny_columns(engine):
    x = sample(np.random.default_rng(1), (6, 40, 30), float)
    x[0], x[1], x[2, :, 3], x[3, 7:] = 0, 1, x[2, :, 1], 0
    scales = np.array([1, 1, 1, 1, 1e300, 1e-300])[:, None, None]
    result = np.linalg.qr(gf.sync_in(x * scales))
    q, r = gf.sync_out(result.Q, result.R)
    assert_same(q.mT @ q, np.broadcast_to(np.eye(30), r.shape))
    assert_same(q @ (r / scales), x)
    assert not np.tril(r, -1).any()


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_inv_equals_numpys(engine, dtype):
    pairs = list(stacks(engine, dtype, [(300, 16, 16), (128, 128), (3, 0, 0)]))
    for (x, _), got in zip(pairs, gf.sync_out([np.linalg.inv(x) for _, x in pairs]), strict=True):
        assert_same(got, np.linalg.inv(x), digits=9 if dtype == "int32" else 5)


def test_inv_pivots_and_finds_a_singular_matrix_in_a_loop(engine):
    x = np.tile([[0.0, 2], [1, 1]], (1100, 1, 1))
    x[-1] = [[4, 0], [0, 0.25]]

    def step(x):
        return np.linalg.inv(x) - np.diag([0, 4])

    assert_same(gf.loop(step, x[:-1], steps=5).compute(), step(step(step(step(step(x[:-1]))))))
    with pytest.raises(np.linalg.LinAlgError, match=r"Singular matrix.*test_factorizations.py"):
        gf.loop(step, x, steps=5).compute()


@on("reference")
def test_what_is_no_small_matrix_is_refused(engine):
    with pytest.raises(np.linalg.LinAlgError, match="not square"):
        np.linalg.inv(gf.zeros((2, 2, 3)))
    with pytest.raises(np.linalg.LinAlgError, match="no matrix"):
        np.linalg.qr(gf.zeros(3))
    with pytest.raises(gf.InputError, match="up to 262,144 values"):
        np.linalg.qr(gf.zeros((513, 512)))
    with pytest.raises(gf.InputError, match="modes"):
        np.linalg.qr(gf.zeros((2, 2)), "complete")


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float64", (90, 50, 50)), ("complex64", (1100, 3, 3)), ("float32", (70, 70))],
)
def test_solves_determinants_and_cholesky_equal_numpys(engine, dtype, shape):
    def results(a, b):
        definite = a @ a.conj().mT + np.eye(a.shape[-1], dtype=dtype)
        linalg, first = np.linalg, b.reshape(-1, *b.shape[-2:])[0]
        solved = linalg.solve(a, b), linalg.solve(a, first[:, 0]), linalg.solve(definite, first)
        factors = linalg.cholesky(definite), linalg.cholesky(definite, upper=True)
        return *solved, *factors, linalg.det(a / 2), *linalg.slogdet(a)

    (a, given), b = next(stacks(engine, dtype, [shape])), np.ones((*shape[:-1], 2), dtype)
    for got, wanted in zip(gf.sync_out(*results(given, gf.sync_in(b))), results(a, b), strict=True):
        assert_same(got, wanted, digits=9 if dtype == "float64" else 4)


@on("reference", "cpu", "cuda")
def test_singular_and_indefinite_matrices(engine):
    for m in (2, 20):
        a = gf.sync_in(np.stack([np.eye(m), np.ones((m, m)), -np.eye(m)]))
        assert_same(np.linalg.det(a).compute(), [1.0, 0, 1])
        assert_same(np.linalg.slogdet(a).logabsdet.compute(), [0, -np.inf, 0])
        with pytest.raises(np.linalg.LinAlgError, match=r"Singular.*solve.*test_factorizations"):
            np.linalg.solve(a, np.ones(m)).compute()
        with pytest.raises(np.linalg.LinAlgError, match=r"positive definite.*test_factorizations"):
            np.linalg.cholesky(a[::2]).compute()


@on("reference", "cpu", "cpu-2", "cuda", "cuda-nccl")
def test_one_matrix_with_many_right_hand_sides(engine):
    random = np.random.default_rng(0)
    a, b = scipy.linalg.hilbert(6), sample(random, (6, 3000), float)
    x = np.linalg.solve(gf.sync_in(a), b).compute()
    assert abs(a @ x - b).max() < 1e-14 * abs(x).max()


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
@pytest.mark.parametrize(("dtype", "shape"), [("float64", (20_011, 20)), ("complex64", (5000, 3))])
def test_qr_of_a_tall_array_equals_numpys_and_is_orthonormal_at_any_rank(engine, dtype, shape):
    x, given = next(stacks(engine, dtype, [shape]))
    repeated = given.at[:, 2].set(given[:, 0])
    (q, r), alone, (Q, R) = gf.sync_out(
        tuple(np.linalg.qr(given)), np.linalg.qr(given, "r"), tuple(np.linalg.qr(repeated))
    )
    for got, wanted in zip((q, r, alone), (*np.linalg.qr(x), r), strict=True):
        assert_same(got, wanted)
    assert_same(Q.conj().T @ Q, np.eye(shape[1], dtype=dtype))
    assert_same(Q @ R, repeated.compute())
