"""Runs of a wide array's rows travel as one message each."""

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.runtime.messages import _copy_columns
from gpuflow_workers.transports.shared import SharedTransport
from tests.conftest import DISTRIBUTED, on, threaded_cluster
from tests.helpers import assert_same, sample
from tests.workers.language.running import compile_as_cuda

DTYPES = "bool", "int32", "float32", "complex128"


@on(*DISTRIBUTED, "cpu-comms", "cuda-comms", long=["cpu-2"])
@pytest.mark.parametrize("shape", [(1, 17), (19, 1031), (20_000, 17)])
def test_wide_arrays_of_several_dtypes_move_and_roll(engine, shape):
    random, rows = np.random.default_rng(0), shape[0]
    hosts = [(9 * sample(random, shape, "float64")).astype(dtype) for dtype in DTYPES]
    on_the_last = gf.split.GBlock([*[0] * (engine.workers - 1), rows])
    arrays = [gf.sync_in(host, split=on_the_last).persist() for host in hosts]
    moved = [gf.sync_in(x, split=gf.split.Block()) for x in arrays]
    rolled = gf.loop(lambda xs: [gf.shift(x, 1, periodic=True) for x in xs], moved, steps=11)
    for got, host in zip(gf.sync_out(*rolled), hosts, strict=True):
        assert_same(got, np.roll(host, 11, axis=0))


@pytest.mark.alone
def test_a_run_of_few_rows_is_one_message(monkeypatch):
    counts, start = [], SharedTransport.start

    def counted(transport, sends, receives, stream):
        counts.append(len(sends))
        start(transport, sends, receives, stream)

    monkeypatch.setattr(SharedTransport, "start", counted)
    host = np.arange(19_000.0).reshape(19, 1000)
    with threaded_cluster(2) as client, gf.Engine(client, device="cpu"):
        x = gf.sync_in(host, split=gf.split.GBlock([19, 0])).persist()
        assert_same(gf.sync_in(x, split=gf.split.GBlock([0, 19])) + 1, host + 1)
    assert max(counts) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_copies_compile_as_cuda(dtype, tmp_path):
    compile_as_cuda(_copy_columns(np.dtype(dtype)), tmp_path)
