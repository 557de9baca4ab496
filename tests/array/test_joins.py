"""`np.concatenate` and the stacks that are made of it."""

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert got.tobytes() == want.tobytes()


def test_concatenate_keeps_every_bit(engine):
    rng = np.random.default_rng(0)
    x, y, X = rng.normal(size=2500), rng.normal(size=1300), rng.normal(size=(1500, 3))
    x[[0, -1]], y[[0, -1]] = (np.nan, -0.0), (-0.0, np.inf)

    def program(x, y, X):
        return (
            np.concatenate([x, np.ones(1, np.float32), x[:0], y, np.arange(2)]),
            np.concatenate([X, X[:, :1] > 0, -X], axis=-1),
            np.concatenate([X[:2], X]),
        )

    given = gf.sync_in(x, split=gf.split.Cyclic(7)), gf.sync_in(y), gf.sync_in(X)
    for got, want in zip(gf.sync_out(*program(*given)), program(x, y, X), strict=True):
        assert_same_bits(got, want)


def test_concatenate_in_a_loop(engine):
    def step(x):
        return np.concatenate([x[700:], x[:700] + 1])

    x = np.arange(2000)
    assert_same_bits(gf.loop(step, gf.sync_in(x), steps=3).compute(), step(step(step(x))))


@on("reference")
@pytest.mark.parametrize(
    "join",
    [
        lambda x, X: np.concatenate([x]),
        lambda x, X: np.concatenate([x[:0], np.zeros(0)]),
        lambda x, X: np.concatenate([x, X, 2], axis=None),
        lambda x, X: np.concatenate([X, X], dtype=np.complex64),
        lambda x, X: np.concatenate([X[:, :0], X[:, :0]]),
        lambda x, X: np.concatenate([x[: k % 4] + k for k in range(600)]),
        lambda x, X: np.hstack([1.5, x, x.sum()]),
        lambda x, X: np.hstack([X, X]),
        lambda x, X: np.vstack([x, X, [1, 2, 3]]),
    ],
)
def test_joins_have_numpys_shapes_and_dtypes(engine, join):
    x, X = np.arange(3, dtype=np.float32), np.arange(6, dtype=np.int32).reshape(2, 3)
    assert_same_bits(join(gf.sync_in(x), gf.sync_in(X)).compute(), join(x, X))


@on("reference")
def test_shapes_that_do_not_fit_are_refused(engine):
    X = gf.zeros((2, 3))
    for parts in ([X, X.T], [X, X[0]], [X.sum(), X.sum()], [X[0], 1.0]):
        with pytest.raises(gf.InputError, match=r"test_joins.py.*cannot be joined"):
            np.concatenate(parts)
    with pytest.raises(TypeError, match="cast it"):
        np.concatenate([X, X], dtype=int)
