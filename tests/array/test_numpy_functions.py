"""NumPy's functions that are made of gpuflow's simpler ones."""

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on
from tests.helpers import assert_same, sample

ODD = np.array([1, np.inf, np.nan, -np.inf, np.nan, 0])


def agree(function, *hosts):
    actual = gf.sync_out(*function(*map(gf.sync_in, hosts)))
    for got, wanted in zip(actual, function(*hosts), strict=True):
        assert_same(got, wanted)


def test_on_split_arrays(engine):
    def results(x, k):
        return [np.mean(k), np.std(x), np.argmax(k), np.roll(x, 3), np.full_like(x, np.mean(x))]

    random = np.random.default_rng(0)
    agree(results, sample(random, 1500, "f4"), sample(random, 1500, "i4"))


@on("reference")
@pytest.mark.parametrize("dtype", ["?", "i4", "f4", "c16"])
@pytest.mark.parametrize(("shape", "axis"), [((), None), (7, 0), ((7, 3), None), ((7, 3), -1)])
def test_reductions(engine, dtype, shape, axis):
    functions = np.mean, np.var, np.std, np.count_nonzero, np.argmin, np.argmax
    host = sample(np.random.default_rng(0), shape, dtype)
    agree(lambda x: [f(x, axis, keepdims=keep) for f in functions for keep in (False, True)], host)


@on("reference", "cpu")
def test_nan_and_infinity(engine):
    def results(x, y):
        return [np.argmin(x), np.argmax(x), np.isclose(x, y), np.allclose(x, x, equal_nan=True)]

    agree(results, ODD, ODD * [1 + 1e-6, 1, 1, -1, 1, 1])


@on("reference")
def test_the_rest(engine):
    def results(X):
        like = [np.ones_like(X), np.ones_like(X, bool, shape=2), np.full_like(X, 2.5), np.copy(X)]
        facts = [np.size(X), np.size(X, 1), np.iscomplexobj(X), np.allclose(2, X, atol=3)]
        return [*like, *facts, np.var(X, 0, ddof=1), np.roll(X, -1, axis=0)]

    agree(results, np.arange(6).reshape(3, 2))


@on("reference")
@pytest.mark.parametrize(
    ("cure", "action"),
    [
        ("two choices", np.where),
        ("axis=0", lambda x: np.roll(x[:, None], 1)),
    ],
)
def test_refusals_name_the_cure(engine, cure, action):
    with pytest.raises(TypeError, match=cure):
        action(gf.zeros(4))
