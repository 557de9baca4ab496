"""NumPy's functions that are made of gpuflow's simpler ones."""

import numpy as np
import pytest
from scipy import special

import gpuflow as gf
from gpuflow_workers.contract.ops.special import SPECIAL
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
        ("gf.arange", lambda x: np.roll(x, gf.sync_in(1))),
        ("modes constant", lambda x: np.pad(x, 1, "median")),
        ("sync out the counts", lambda x: np.repeat(x, gf.arange(4))),
        ("count with np.count_nonzero", np.nonzero),
    ],
)
def test_refusals_name_the_cure(engine, cure, action):
    with pytest.raises(TypeError, match=cure):
        action(gf.zeros(4))


def test_nothing_of_numpys_arrays_is_missing_without_advice():
    with gf.Engine(device="reference"):
        x = gf.zeros((2, 2))
        for name in (name for name in dir(np.ndarray) if not name.startswith("_")):
            if not hasattr(x, name):
                with pytest.raises(AttributeError, match=f"'{name}': ."):
                    getattr(x, name)


@on("reference", "cpu", "cuda")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions_equal_scipys(engine, dtype):
    small = np.geomspace(1e-30, 0.5, 40)
    x = np.r_[small, 1 - small[-9:], -small[::3], np.linspace(-30.1, 30, 91), 0, 1, 2, -3, 1e4]
    x = np.r_[x, np.nan, np.inf].astype(dtype)
    y, names = np.roll(x, 7), sorted(SPECIAL.keys() - {"central_erfinv"})
    functions = [getattr(special, name) for name in names]
    ours = gf.sync_out([f(*map(gf.sync_in, (x, y)[: f.nin])) for f in functions])
    bessel = "j0", "j1", "y0", "y1"
    for name, f, got in zip(names, functions, ours, strict=True):
        wanted, eps = f(*(x, y)[: f.nin]), np.finfo(dtype).eps
        known = np.isfinite(x) | (name not in bessel)  # SciPy's are NaN there
        near_a_root = eps * 100 * (name in (*bessel, "psi", "kl_div", "gammaln"))
        # CUDA's manual allows its Bessel functions this error beyond 8.
        far_out = {"f": 2.2e-6, "d": 5e-12}[wanted.dtype.char] * (name in bessel)
        floor = max(near_a_root, np.finfo(dtype).tiny, far_out * (engine.device == "cuda"))
        np.testing.assert_allclose(
            got[known], wanted[known], 2000 * eps, floor, True, name, strict=True
        )
