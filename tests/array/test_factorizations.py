"""`np.linalg.inv` and `np.linalg.qr` of stacks of small matrices."""

import numpy as np
import pytest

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
    with pytest.raises(gf.InputError, match="up to 16,384 values"):
        np.linalg.qr(gf.zeros((129, 128)))
    with pytest.raises(gf.InputError, match="modes"):
        np.linalg.qr(gf.zeros((2, 2)), "complete")
