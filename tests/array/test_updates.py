"""`x.at[...]` and `np.bincount` agree with NumPy."""

import math

import numpy as np
import pytest

import gpuflow as gf
from tests.array.cases import (
    EVERY_DTYPE,
    assert_same_bits,
    awkward,
    in_a_step,
    on_device,
    random_key,
)
from tests.conftest import on
from tests.helpers import assert_same, sample

SHAPES = [(0,), (1,), (7,), (40,), (0, 3), (5, 0), (1, 1), (6, 4), (3, 23)]
UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def methods(dtype):
    return ["set", "add"] if np.dtype(dtype).kind == "c" else ["set", *UFUNCS]


def updated(x, key, method, value):
    if isinstance(x, gf.Array):
        return getattr(x.at[key], method)(value)
    x = x.copy()
    if method == "set":
        x[key] = value
    else:
        # NumPy's `at` misreads a value that it has to broadcast.
        with np.errstate(invalid="ignore"):
            UFUNCS[method].at(x, key, np.broadcast_to(value, x[key].shape).copy())
    return x


def assert_updated(result, host, key, method, value):
    """Cells that the key does not name keep their bits, though a GPU has its own for a NaN."""
    expected, is_kept = updated(host, key, method, value), np.ones(host.shape, bool)
    is_kept[key] = False
    is_kept = (is_kept & ~np.isnan(host)) | (method == "set")
    assert_same_bits(result[is_kept], expected[is_kept], (key, method))
    for part in (np.real, np.imag):
        assert_same(part(result), part(expected))


@on("reference")
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_any_key_updates_what_numpy_does(engine, dtype):
    random = np.random.default_rng(EVERY_DTYPE.index(dtype))
    for shape in SHAPES * 8:
        host, key = awkward(random, shape, dtype), random_key(random, shape)
        own = [n if random.random() < 0.8 else 1 for n in host[key].shape]
        value = awkward(random, own[random.random() < 0.2 :], dtype)
        for method in methods(dtype):
            both = (updated(gf.sync_in(host), k, method, value) for k in (key, on_device(key)))
            for result in gf.sync_out(*both):
                assert_updated(result, host, key, method, value)


@on("reference")
def test_a_wider_integer_is_compared_before_it_is_narrowed(engine):
    host = np.int32([5, 5, 5])
    for method, value in [("min", [2**32 + 1, 4]), ("max", [9 - 2**32, 6]), ("add", [2**32, 1])]:
        result = updated(gf.sync_in(host), [0, 1], method, np.int64(value)).compute()
        assert_same(result, updated(host, [0, 1], method, np.int64(value)))


@on("reference")
def test_a_mask_on_the_device_takes_a_value_that_is_alike_along_it(engine):
    random = np.random.default_rng(0)
    host, row, mask = awkward(random, (9, 3), float), random.random(3), random.random(9) < 0.5
    for method in methods(float):
        result = updated(gf.sync_in(host), gf.sync_in(mask), method, row).compute()
        assert_updated(result, host, mask, method, row)


@on("cpu-sliced", "cpu-3", "cuda", "cuda-nccl-3")
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float64", (2500,)), ("float32", (40, 2)), ("int64", (40,)), ("complex64", (2500, 2))],
)
def test_compiled_scatters_take_repeats_infinities_and_nan(engine, dtype, shape):
    random = np.random.default_rng(0)
    ids = random.integers(-shape[0], shape[0], 1500 if shape[0] > 40 else 60)
    host, value = awkward(random, shape, dtype), awkward(random, (len(ids), *shape[1:]), dtype)

    def step(state):
        """Constant ids are sorted once, and traced ones are not."""
        x, value, traced, _ = state
        each = [updated(x, key, name, value) for key in (ids, traced) for name in methods(dtype)]
        return x, value, traced, each

    names = methods(dtype) * 2
    results = gf.loop(step, (host, value, ids, [host] * len(names)), steps=1)[-1]
    for method, result in zip(names, gf.sync_out(*results), strict=True):
        assert_updated(result, host, ids, method, value)


@on("cpu", "cpu-3", "cuda", "cuda-nccl-3")
def test_a_scatter_repeats_bit_for_bit(engine):
    random, count = np.random.default_rng(0), 200_000
    ids = random.integers(50, size=count) ** 2
    terms = random.normal(size=count) * 10.0 ** random.integers(-8, 8, count)
    exact, zeros = np.zeros(2500), np.zeros(2500)
    for row in np.unique(ids):
        exact[row] = math.fsum(terms[ids == row])
    for run in (
        lambda: in_a_step(lambda x, v: x.at[ids].add(v), zeros, zeros, terms),
        lambda: in_a_step(lambda x, v, i: x.at[i].add(v), zeros, zeros, terms, ids),
    ):
        assert_same(first := run().compute(), exact)
        for _ in range(3):
            assert_same_bits(run().compute(), first)


@on("cpu", "cuda")
def test_a_scatter_adds_numbers_of_any_size(engine):
    rows = [[5e-324] * 3, [1e308, 7e307], [1e308] * 2, [-1e-300, -3e-310], [1, -1], [-1, 2**-40]]
    ids, terms = np.repeat(range(len(rows)), list(map(len, rows))), np.concatenate(rows)
    result = gf.zeros(len(rows)).at[ids].add(terms).compute()
    assert_same_bits(result, np.array(list(map(sum, rows))))


@on("reference", "cpu", "cpu-3", "cuda", long=["cpu-3"])
def test_a_scatter_out_of_range_names_the_users_line(engine):
    x = np.zeros(2000)

    def write(x, ids):
        return x.at[ids].add(1)

    line = rf"test_updates\.py\D+{write.__code__.co_firstlineno + 1}\b.*length 2000"
    for last in (2000, -2001, 2**32):
        ids = np.array([0, last])
        for result in (write(gf.sync_in(x), gf.sync_in(ids)), in_a_step(write, x, x, ids)):
            with pytest.raises(IndexError, match=line):
                result.compute()


@on("reference")
def test_an_update_that_cannot_be_right_is_refused_at_once(engine):
    x = gf.arange(4)
    with pytest.raises(IndexError, match="index 4"):
        x.at[[0, 4]].set(1)
    with pytest.raises(gf.InputError, match="broadcast"):
        x.at[[0, 1]].add([1, 2, 3])
    with pytest.raises(gf.InputError, match=r"test_updates\.py.*float64"):
        x.at[0].add(0.5)
    with pytest.raises(TypeError, match="complex"):
        (1j * x).at[0].min(0)


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
def test_bincount_is_numpys(engine):
    random = np.random.default_rng(0)
    ids, weights = random.integers(1500, size=3000), sample(random, 3000, "float32")
    x, expected = gf.sync_in(ids), np.bincount(ids, weights, 1600)
    counts, sums, traced = gf.sync_out(
        np.bincount(x),
        np.bincount(x, weights, minlength=1600),
        in_a_step(lambda x: np.bincount(x, weights, 1600), expected, x),
    )
    assert_same(counts, np.bincount(ids))
    for result in (sums, traced):
        assert_same(result, expected)
        assert not np.signbit(result[expected == 0]).any()


@on("reference")
def test_bincount_at_its_edges(engine):
    for ids, length in [(np.zeros(0, int), 0), (np.zeros(0, int), 3), ([True, True], 0), ([4], 2)]:
        counts = np.bincount(gf.sync_in(ids), minlength=length)
        assert_same(counts.compute(), np.bincount(ids, minlength=length))
    for ids in ([0, -1], [0.5], [[0]]):
        with pytest.raises(gf.InputError, match=r"test_updates\.py"):
            np.bincount(gf.sync_in(ids))
    for ids, length in [([0, 3], 3), ([-1, 0], 3), ([0, 1], 0)]:
        with pytest.raises(gf.InputError, match=r"test_updates\.py.*minlength"):
            like = np.zeros(length, int)
            in_a_step(
                lambda x, n=length: np.bincount(x, minlength=n), like, np.array(ids)
            ).compute()
