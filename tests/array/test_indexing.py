"""Slices, reshapes and gathers give NumPy's bits."""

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
    random_slice,
)
from tests.conftest import on

SHAPES = [(0,), (1,), (7,), (40,), (0, 3), (5, 0), (1, 1), (6, 4), (3, 23)]


@on("reference")
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_any_key_reads_what_numpy_does(engine, dtype):
    random = np.random.default_rng(EVERY_DTYPE.index(dtype))
    for shape in SHAPES * 12:
        host, key = awkward(random, shape, dtype), random_key(random, shape)
        x = gf.sync_in(host)
        for result in gf.sync_out(x[key], x[on_device(key)]):
            assert_same_bits(result, host[key], (shape, key))


@on("reference")
def test_a_slice_of_a_slice_is_numpys(engine):
    random = np.random.default_rng(0)
    for shape in [(90,), (40, 30)] * 60:
        x = gf.sync_in(host := random.random(shape))
        for _ in range(3):
            key = tuple(random_slice(random, length) for length in host.shape)
            x, host = x[key], host[key]
        assert_same_bits(x.compute(), host)


@on("reference")
def test_a_reshape_is_in_cs_order(engine):
    random = np.random.default_rng(0)
    for shapes in (
        [(24,), (1, 24), (24, 1), (4, 6), (6, 4), (2, 12)],
        [(), (1,), (1, 1)],
        [(0,), (0, 3), (2, 0)],
    ):
        for old in shapes:
            x = gf.sync_in(host := awkward(random, old, "complex64"))
            assert_same_bits(x.T.ravel().compute(), host.T.ravel())
            for new in shapes:
                assert_same_bits(x.reshape(new).compute(), host.reshape(new))
    with pytest.raises(gf.InputError, match=r"test_indexing\.py.*size 6"):
        gf.zeros(6).reshape(4, -1)


@on("cpu", "cpu-3", "cuda", "cuda-nccl-3")
def test_compiled_reads_keep_every_bit(engine):
    random, n = np.random.default_rng(0), 3001
    ids = random.integers(-n, n, 2000)
    keys = [
        *(np.s_[5:-7], np.s_[::-1], np.s_[1::3], np.s_[-9:4:-2], np.s_[::700], np.s_[9:9]),
        *(ids, ids[:5], ids[:0], n // 2),
    ]
    for shape, dtype in [((n,), "float64"), ((n, 3), "complex64")]:
        x = gf.sync_in(host := awkward(random, shape, dtype))
        reads = [(x[key], host[key]) for key in keys]
        reads += [(x[gf.sync_in(ids).persist()], host[ids]), (x.T.ravel(), host.T.ravel())]
        reads += [(x[1:].reshape(-1, 20), host[1:].reshape(-1, 20))]
        reads += [(in_a_step(lambda x, i: x[i], host[ids], x, ids), host[ids])]
        results, expected = zip(*reads, strict=True)
        for number, pair in enumerate(zip(gf.sync_out(*results), expected, strict=True)):
            assert_same_bits(*pair, (dtype, number))


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
def test_an_index_out_of_range_names_the_users_line(engine):
    x = gf.arange(n := 2000)

    def read(x, ids):
        return x[ids]

    line = rf"test_indexing\.py\D+{read.__code__.co_firstlineno + 1}\b.*length 2000"
    for last in (n, -n - 1, 2**32 + 1):
        ids = np.array([0, -n, n - 1, last])
        for result in (read(x, gf.sync_in(ids)), in_a_step(read, ids, x, ids)):
            with pytest.raises(IndexError, match=line):
                result.compute()
    ids[-1] = -1
    assert in_a_step(read, ids, x, ids).compute().tolist() == [0, 0, n - 1, n - 1]


@on("reference")
def test_a_key_that_cannot_be_right_is_refused_at_once(engine):
    x = gf.zeros((4, 3))
    for key in (
        4,
        -5,
        [0, 4],
        (0, 3),
        (0, 0, 0),
        1.5,
        [True, False],
        ([0, 1], [0, 1, 2]),
        (..., ...),
    ):
        with pytest.raises(IndexError):
            x[key]
    for key in (x[:, 0], x[:, 0] > 0, slice(gf.sync_in(1), None)):
        with pytest.raises(TypeError):
            x[key]
    with pytest.raises(IndexError, match="length 0"):
        gf.zeros(0)[gf.sync_in([0])]
