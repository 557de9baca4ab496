"""Each format is chosen by its rule, and multiplies as SciPy does."""

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from tests.conftest import long_only, on
from tests.helpers import INEXACT, T, assert_same, random_matrix, sample
from tests.workers.sparse.products import in_format


def multiply(host, x, capsys):
    y = in_format(host, x)
    gf.explain(y)
    assert_same(y.compute(), host @ x, digits=4 if x.dtype.char in "fF" else 12)
    return capsys.readouterr().out


@on("cpu", "cpu-sliced", "cuda")
@pytest.mark.parametrize("dtype", INEXACT)
@pytest.mark.parametrize("skewed", [False, True])
def test_regular_and_skewed_rows(engine, dtype, skewed, capsys, request):
    random = np.random.default_rng(3)
    host = random_matrix(random, 3001, 5003, dtype, skewed)
    plan = multiply(host, sample(random, 5003, dtype), capsys)
    if request.node.callspec.params["engine"] == "cpu":
        assert ("sliced by 1," if skewed else "sliced by 8,") in plan
    else:
        assert ("binned" if skewed else "sliced by 32") in plan
    multiply(host, sample(random, (5003, 3), dtype), capsys)


@on("cpu", "cuda")
@pytest.mark.parametrize(
    ("distinct", "expected"), [(1, "equal"), (2, "coded"), (255, "coded"), (256, "plain")]
)
def test_few_distinct_values_are_coded(engine, distinct, expected, capsys):
    host = T(9001)[::-1]
    host.data[:] = 0.5
    host.data[-distinct:] -= np.arange(distinct) / 4
    assert f"{expected} values" in multiply(host, np.sin(np.arange(9001)), capsys)


@on("cpu", "cpu-sliced", "cuda")
@pytest.mark.parametrize(("reach", "bits"), [(32735, 16), (32736, 32), (-32735, 16), (-32768, 32)])
def test_near_columns_take_16_bits(engine, reach, bits, capsys):
    host = sparse.diags_array([1.0, 2.0], offsets=[0, reach], shape=(33001, 33001)).tocsr()
    assert f"{bits}-bit" in multiply(host, np.arange(33001.0), capsys)


@on("cpu", "cpu-sliced", "cuda")
@pytest.mark.parametrize("skewed", [False, True])
def test_padding_does_not_spread_an_infinity(engine, skewed, capsys):
    random = np.random.default_rng(4)
    x = sample(random, 700, "f8")
    x[::9] = np.inf
    multiply(abs(random_matrix(random, 701, 700, skewed=skewed)), x, capsys)


@on("cpu", "cpu-2", "cpu-3", "cuda", "cuda-nccl")
@pytest.mark.parametrize("count", [20, 50])
def test_the_same_bits_on_every_run(engine, count):
    if engine.workers > 2 or count > 20:
        long_only("a gang for each run")
    random = np.random.default_rng(5)
    A = gf.csr(sparse.random_array((1000, 1000), density=0.25, dtype="f4", rng=random))
    x, long = sample(random, 1000, "f4"), gf.sync_in(sample(random, 400_001, "f4"))
    runs = [
        b"".join(y.tobytes() for y in gf.sync_out(A @ x, A.T @ x, long @ long))
        for _ in range(count)
    ]
    # The ninth product has a format, in which a GPU groups a long row's terms in another way.
    assert len(set(runs[:8])) == len(set(runs[8:])) == 1
    assert engine.device == "cuda" or engine.workers > 2 or runs[0] == runs[-1]
