"""Every ufunc that we run, on every dtype that NumPy has it for, against NumPy."""

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.contract.ops.ufuncs import ARITY, UFUNCS
from tests.conftest import on
from tests.helpers import INEXACT, assert_same

REAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, 1e-3, np.inf, -np.inf, np.nan]
VALUES = {
    "b": [False, True],
    "i": [0, 1, -1, 2, -3, 7, 31, 64, -(2**31), 2**31 - 1],
    "f": REAL,
    "c": [1, -1, 1j, 0.5 - 2j, -3 + 0.25j, 2, -4 - 1j],
}


@on("cpu", "cuda")
@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", *INEXACT])
def test_ufuncs_agree_with_numpy(engine, dtype):
    kind = np.dtype(dtype).kind
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(VALUES[kind], dtype)] * 2))
    expected, lazy = {}, {}
    for name in sorted(name for name, of in UFUNCS if of == kind and name not in ARITY):
        ufunc = getattr(np, name)
        operands = (a, b & 63 if (name, kind) == ("power", "i") else b)[: ufunc.nin]
        with np.errstate(all="ignore"):
            expected[name] = ufunc(*operands)
        lazy[name] = ufunc(*map(gf.sync_in, operands))
    for name, actual in zip(lazy, gf.sync_out(*lazy.values()), strict=True):
        wanted = (
            expected[name].astype("int32") if expected[name].dtype == "int8" else expected[name]
        )
        assert actual.dtype == wanted.dtype, name
        tolerance = 30 * np.finfo(wanted.dtype).eps if wanted.dtype.kind in "fc" else 0
        np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=name)
        if not tolerance:
            np.testing.assert_array_equal(actual, wanted, err_msg=name)


@on("cpu", "cuda")
def test_casts_agree_with_numpy(engine):
    dtypes = ["bool", "int32", "int64", *INEXACT]
    hosts = [np.array([0, 1, -2.75, 9]).astype(dtype) for dtype in dtypes]
    pairs = [(host, dtype) for host in hosts for dtype in dtypes]
    results = gf.sync_out(*(gf.sync_in(host).astype(dtype) for host, dtype in pairs))
    for (host, dtype), actual in zip(pairs, results, strict=True):
        assert_same(actual, host.real.astype(dtype))


@on("cpu", "cuda")
def test_fusing_changes_no_bit_of_an_elementwise_result(engine):
    a, b, c = np.random.default_rng(0).random((3, 5000))
    assert np.array_equal(gf.sync_out(gf.sync_in(a) * b + c), a * b + c)
