"""The cusparse format in an engine."""

import weakref

import dask.config
import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.sparse.matrix import as_sparse
from tests.conftest import on
from tests.helpers import INEXACT, T, assert_same, explained, random_matrix, sample, total
from tests.workers.sparse.products import formats_of, refilled

GPUS = ("cuda", "cuda-nccl")


@on("cpu")
def test_the_cpu_refuses_it(engine):
    with pytest.raises(gf.InputError, match="needs the cuda device"):
        gf.CSRCache(format="cusparse", device="cpu")
    with pytest.raises(gf.InputError, match="needs the cuda device"):
        gf.csr(T(4), format="cusparse")
    with dask.config.set({"gpuflow.format": "cusparse"}):
        default, own = gf.csr(T(4)), gf.csr(T(4), format="auto")
    with pytest.raises(gf.InputError, match="needs the cuda device"):
        (default @ np.ones(4)).compute()
    assert (own @ np.ones(4)).compute().tolist() == [1, 0, 0, 1]


@on("reference")
def test_an_unknown_format_is_refused(engine):
    with pytest.raises(gf.InputError, match="one of auto, cusparse"):
        gf.csr(T(4), format="ell")
    with dask.config.set({"gpuflow.format": "ell"}), pytest.raises(gf.InputError, match="one of"):
        gf.csr(T(4))


@on("reference", *GPUS)
def test_relatives_inherit_it(engine, capsys):
    host = random_matrix(np.random.default_rng(0), 50, 50, "c16")
    x, own, A = np.arange(50.0), gf.csr(host), gf.csr(host, format="cusparse")
    with dask.config.set({"gpuflow.format": "cusparse"}):
        configured = gf.csr(host)
    for matrix, expected in [
        (configured, host),
        (gf.csr_from_rows(lambda a, b: host[a:b], (50, 50), format="cusparse"), host),
        (gf.csr(own, format="cusparse"), host),
        (gf.csr(own + 2 * own.T, format="cusparse"), host + 2 * host.T),
        (gf.csr(A, split=gf.split.Cyclic()), host),
        (A, host),
        (A.H, host.conj().T),
        (A.with_values(2 * host.data), 2 * host),
    ]:
        assert as_sparse(matrix).format == "cusparse"
        assert engine.device != "cuda" or "inner: cusparse" in explained(capsys, matrix @ x)
        assert_same((matrix @ x).compute(), expected @ x)
    assert "cusparse" not in explained(capsys, own @ x, gf.csr(A, format="auto") @ x)


@on(*GPUS)
@pytest.mark.parametrize("dtype", INEXACT)
def test_vectors_and_blocks_of_any_dtype(engine, dtype):
    random = np.random.default_rng(1)
    host = random_matrix(random, 3001, 5003, dtype, skewed=True)
    A = gf.csr(host, format="cusparse")
    for shape, of in [(5003, dtype), ((5003, 3), dtype), ((5003, 19), "f8"), (5003, "c16")]:
        x = sample(random, shape, of)
        assert_same((A @ x).compute(), host @ x, digits=4 if dtype in INEXACT[::2] else 12)


@on(*GPUS)
def test_our_own_format_serves_where_it_cannot(engine, capsys):
    A = gf.csr(T(6), format="cusparse")
    others = T(6, "?"), T(6)[:1], T(6)[:, :1], sparse.csr_array((3, 6)), sparse.csr_array((0, 6))
    for matrix, host in [
        (A, T(6)),
        (A.with_values(T(6, "i8").data), T(6, "i8")),
        *((gf.csr(m, format="cusparse"), m) for m in others),
    ]:
        x = np.arange(1, host.shape[1] + 1).astype(host.dtype)
        assert ("cusparse" in explained(capsys, matrix @ x)) == (matrix is A)
        assert_same((matrix @ x).compute(), host @ x)


@on("cuda-nccl")
def test_a_packed_halo_and_a_worker_with_no_rows(engine, capsys):
    host, x = sparse.random_array((4000, 4000), density=1e-4, rng=0) + T(4000), np.arange(4000.0)
    y = gf.csr(host, split=gf.split.Block(), format="cusparse") @ x
    plan = explained(capsys, y)
    assert "), packed" in plan and "outer: cusparse" in plan
    assert_same(y.compute(), host @ x)
    lopsided = gf.csr(host, split=gf.split.GBlock((0, 4000)), format="cusparse")
    assert_same((lopsided @ x).compute(), host @ x)


@on(*GPUS)
def test_replayed_loops_with_double_buffers_and_two_streams(engine):
    host, start = T(5001), np.sin(np.arange(5001.0))
    A, block = gf.csr(host, format="cusparse"), np.column_stack([start, start**2, -start])

    def step(matrix, state):
        return tuple(u - 0.25 * (matrix @ u) for u in state)

    for steps in (7, 12, 7):  # each ends in the middle of a run
        expected = (start, start[::-1], block)
        actual = gf.sync_out(*gf.loop(lambda state: step(A, state), expected, steps=steps))
        for _ in range(steps):
            expected = step(host, expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    assert total(engine, "graphs_replayed") >= 2  # a new plan's first steps need no graph


@on(*GPUS)
def test_cg_gives_the_same_bits_twice(engine):
    host, b = T(3000) + 2 * sparse.eye_array(3000), np.cos(np.arange(3000.0))
    A = gf.csr(host, format="cusparse")
    (x, info), (again, _) = (gf.linalg.cg(A, b, rtol=1e-10) for _ in range(2))
    assert info == 0 and np.array_equal(x, again)
    assert_same(host @ x, b, digits=8)


@on("cuda")
def test_an_eviction_frees_it_and_the_rebuild_keeps_it(engine):
    A, x = gf.csr(T(100), format="cusparse"), np.ones(100)
    for _ in range(2):
        assert_same((A @ x).compute(), T(100) @ x)
        (prepared,) = formats_of(engine)
        assert "cusparse" in prepared.caches["inner"].descriptor.description
        held = list(map(weakref.ref, prepared.caches["inner"].buffer))
        del prepared
        engine._backend._runtime.evictable.shrink(0)
        assert all(array() is None for array in held)


@on(*GPUS)
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_a_plan_refills_it_with_traced_values(engine, dtype, capsys):
    random = np.random.default_rng(2)
    host, x = random_matrix(random, 3001, 5003, "f4"), sample(random, (5003, 2), dtype)
    y = refilled(gf.csr(host, format="cusparse"), x)
    assert "inner: cusparse" in explained(capsys, y)
    assert_same(y, host @ x, digits=4)
