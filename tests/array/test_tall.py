"""Products with tall, thin arrays, in every way that they are tiled."""

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on
from tests.helpers import assert_same, sample

ROWS = 2311


@pytest.mark.parametrize(("stored", "dtype"), [("f4", "f8"), ("c16", "c16")])
def test_two_products_with_the_first_columns(engine, stored, dtype):
    random = np.random.default_rng(0)
    V = sample(random, (ROWS, 37), stored)
    u, w, c = (sample(random, n, dtype) for n in (ROWS, ROWS, 37))
    for j in (0, 1, 16, 17, 37, 50):
        V_ = np.where(np.arange(37) < j, V, np.nan)  # what lies past j is never read
        first = gf.sync_in(V_)[:, : gf.sync_in(j)]
        results = gf.sync_out(first.conj().T @ u, first.conj().T @ w, first @ c, first @ (2 * c))
        V_ = np.nan_to_num(V_).astype(dtype)
        expected = V_.conj().T @ u, V_.conj().T @ w, V_ @ c, 2 * V_ @ c
        for pair in zip(results, expected, strict=True):
            assert_same(*pair)


@on("cpu", "cuda")
def test_the_first_of_few_columns(engine):
    random = np.random.default_rng(0)
    V, C, Y = (sample(random, shape, "f8") for shape in ((ROWS, 12), (12, 3), (12, 12)))
    tall, short = (gf.sync_in(X)[:, : gf.sync_in(5)] for X in (V, Y))
    results = gf.sync_out(tall.T @ V[:, 0], tall @ C, short.T @ V.T, short @ C[:, 0])
    V_, Y = V * (np.arange(12) < 5), Y * (np.arange(12) < 5)
    for pair in zip(results, (V_.T @ V[:, 0], V_ @ C, Y.T @ V.T, Y @ C[:, 0]), strict=True):
        assert_same(*pair)


@on("reference", "cpu", "cuda")
@pytest.mark.parametrize(("left", "right"), [(3, 6), (21, 2), (19, 23)])
def test_a_gram_matrix(engine, left, right):
    random = np.random.default_rng(0)
    X, Y = (sample(random, (ROWS, width), "f8") for width in (left, right))
    assert_same((gf.sync_in(X).T @ Y).compute(), X.T @ Y)


@on("reference", "cuda")
@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "complex128"])
@pytest.mark.parametrize("width", [2, 3, 5, 16, 17, 33])
def test_a_reduction_of_each_column(engine, dtype, width):
    X = sample(np.random.default_rng(0), (70_001, width), dtype)
    ours = gf.sync_in(X)
    sums, least = gf.sync_out(ours.sum(axis=0), (ours.real * (ours != 0)).min(axis=0))
    assert_same(sums, X.sum(axis=0, dtype=np.result_type(X, 0, np.int64)).astype(sums.dtype))
    assert_same(least, X.real.min(axis=0))


@on("reference", "cpu")
def test_vecdot(engine):
    X, Y = (sample(np.random.default_rng(seed), (5, 3), complex) for seed in (0, 1))
    for axis in (0, -1):
        assert_same(np.vecdot(gf.sync_in(X), Y, axis=axis).compute(), np.vecdot(X, Y, axis=axis))
    with pytest.raises(gf.InputError, match="do not fit"):
        np.vecdot(gf.sync_in(X), Y.T)
