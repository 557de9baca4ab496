"""The diagonal format gives the bits that the sliced one does."""

import re

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow_workers.sparse import formats
from tests.conftest import on
from tests.helpers import assert_same, explained, on_host, sample
from tests.workers.sparse.products import as_it_lies, in_format

N = 2501
OFFSETS = [-300, -7, -1, 0, 1, 7, 300]


def banded(dtype="f8", offsets=OFFSETS, shape=(N, N), seed=0):
    """One entry in 20 is missing."""
    random = np.random.default_rng(seed)
    rows = np.repeat(np.arange(shape[0]), len(offsets))
    columns = rows + np.tile(offsets, shape[0])
    kept = (columns >= 0) & (columns < shape[1]) & (random.random(len(rows)) < 0.95)
    return sparse.csr_array((sample(random, kept.sum(), dtype), (rows[kept], columns[kept])), shape)


def symmetric(A):
    return sparse.csr_array(sparse.triu(A) + sparse.triu(A, 1).T)


def revalued(A, value):
    """`value` takes each entry's offset and its old value."""
    entries = A.tocoo()
    data = value(entries.col - entries.row, entries.data)
    return sparse.csr_array((np.asarray(data, A.dtype), entries.coords), A.shape)


def nearly_symmetric():
    A = symmetric(banded())
    A.data[A.indptr[-2]] = np.nextafter(A.data[A.indptr[-2]], 9)
    return A


CASES = {
    "7 of plain values": banded,
    "3 mirrored, 4 of plain values": lambda: symmetric(banded("c16")),
    "2 mirrored, 5 of plain values": nearly_symmetric,
    "7 constant": lambda: revalued(banded("f4"), lambda offset, _: offset + 0.5),
    "6 constant, 1 of plain values": lambda: revalued(banded(), lambda o, x: np.where(o, -1, x)),
    "3 mirrored, 4 of coded values": lambda: revalued(symmetric(banded()), lambda _, x: x.round(1)),
    "32 of plain values": lambda: banded("f4", range(-40, 24, 2)),
    "3 of coded values": lambda: banded("i4", [0, 2, 9], (N, N + 40)),
    "2 of plain values": lambda: banded("c8", [-9, 3], (N + 200, N)),
}


@on("cpu", "cpu-sliced", "cuda")
@pytest.mark.parametrize("description", CASES)
def test_products_have_the_sliced_formats_bits(engine, description, capsys, monkeypatch):
    host, random = CASES[description](), np.random.default_rng(1)
    x = sample(random, host.shape[1], "f8")
    x[[0, 77, -1]] = np.inf, np.nan, -np.inf  # what a row has no entry for must not reach it
    operands = [x, sample(random, (host.shape[1], 3), "c16")] if "mirrored" in description else [x]
    products = [in_format(host, x) for x in operands]
    assert f"diagonals: {description}" in explained(capsys, *products)
    monkeypatch.setattr(formats, "_FEWEST_ROWS", 2 * N)
    monkeypatch.setattr(formats, "_LONG_ROW", N)
    for product, x in zip(products, operands, strict=True):
        sliced = in_format(host, x)
        assert "sliced by" in explained(capsys, sliced)
        np.testing.assert_array_equal(product, sliced)
        np.testing.assert_array_equal(product, as_it_lies(host, x))
    assert_same(in_format(host, np.ones(host.shape[1])), host @ np.ones(host.shape[1]))


@on("cpu", "cpu-sliced", "cuda")
@pytest.mark.parametrize(
    "host",
    [banded(offsets=range(33)), banded(offsets=[0, 2000]), banded(shape=(2047, 2047))],
    ids=["too many", "too empty", "too small"],
)
def test_other_matrices_take_another_format(engine, host, capsys):
    plan = explained(capsys, in_format(host, np.ones(host.shape[1])))
    assert re.search("inner: (sliced|binned)", plan)


@on("cpu-2", "cpu-3", "cuda-nccl")
def test_each_ranks_own_columns_are_diagonals(engine, capsys):
    host = symmetric(banded(shape=(3 * N, 3 * N)))
    A, x = gf.csr(host), np.sin(np.arange(3 * N))
    other = A.with_values(np.cos(host.data))
    y = in_format(A, x)
    assert f"3 mirrored, 4 of plain values (on {engine.workers})" in explained(capsys, y)
    assert_same(y, host @ x)
    assert_same(in_format(other, x), revalued(host, lambda _, values: np.cos(values)) @ x)


def test_new_values_stay_in_place_while_they_repeat_as_before(device, xp):
    first, x = symmetric(banded()), np.sin(np.arange(N))
    cache = gf.CSRCache(revalued(first, lambda o, v: np.where(o, v, 2)), device=device)
    for value, builds in [
        (lambda o, v: np.where(o, 3 * v, 5), 1),
        (lambda o, v: np.where(o, 1, 7), 1),
        (lambda o, v: np.where(o, v + o, 5), 2),
        (lambda o, v: v, 2),
    ]:
        cache.update(host := revalued(first, value))
        assert_same(on_host(cache.matvec(xp.asarray(x))), host @ x)
        assert cache.builds == builds
