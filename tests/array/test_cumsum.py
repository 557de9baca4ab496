"""`np.cumsum`."""

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on
from tests.helpers import assert_same, sample


def with_an_empty_rank(rows, engine):
    return gf.split.GBlock([[rows], [0, rows], [rows - 70, 0, 70]][engine.workers - 1])


def test_cumsum_along_each_axis(engine):
    random = np.random.default_rng(0)
    x, X = sample(random, 5000, "int32"), sample(random, (1100, 3, 70), "complex64")

    def program(x, X):
        return np.cumsum(x), X.cumsum(0), X.cumsum(1), np.cumsum(X, -1), X[0].cumsum()

    given = (
        gf.sync_in(x, split=gf.split.Cyclic(3)),
        gf.sync_in(X, split=with_an_empty_rank(len(X), engine)),
    )
    for got, wanted in zip(gf.sync_out(*program(*given)), program(x, X), strict=True):
        assert_same(got, wanted, digits=5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_never_fall_and_repeat_their_bits(engine, dtype):
    random = np.random.default_rng(1)
    for n in (40_001, 50_000):
        x = (random.random(n) ** 20 * (random.random(n) < 0.3)).astype(dtype)
        x[0] = -0.0
        sums = gf.sync_in(x).cumsum().compute()
        assert_same(sums, x.cumsum(dtype=float).astype(dtype), digits=np.finfo(dtype).precision - 1)
        rises = np.diff(sums)
        assert np.signbit(sums[0]) and (rises >= 0).all() and not rises[x[1:] == 0].any()
        assert gf.sync_in(x).cumsum().compute().tobytes() == sums.tobytes()


def test_cumsum_in_a_loop_that_ends_early(engine):
    def step(state):
        return state[0] + 1, state[1].cumsum() % 7

    x = np.arange(3000)
    _, got = gf.loop(step, (0, x), steps=30, until=lambda state: state[0] == 3)
    assert_same(got.compute(), step(step(step((0, x))))[1])


@on("reference", "cpu")
def test_cumsum_has_numpys_dtypes_and_shapes(engine):
    def program(x):
        return (
            (x > 0).cumsum(),
            x.cumsum(dtype=bool),
            x.cumsum(1, np.int32),
            np.cumsum(x, dtype=np.float32),
            x.sum().cumsum(),
            x[:0].cumsum(0),
            x[:0].cumsum(1),
        )

    x = np.array([[0, 1, -1], [2**31 - 1, 5, 0]], np.int32)
    for got, wanted in zip(gf.sync_out(*program(gf.sync_in(x))), program(x), strict=True):
        assert_same(got, wanted)
