"""One budget for each worker."""

import gc
import re
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager

import dask.config
import numpy as np
import pytest
from distributed import Client

import gpuflow as gf
from gpuflow_workers.contract.csr import nbytes
from gpuflow_workers.service import plugin
from gpuflow_workers.sparse import block
from tests.conftest import LOOPBACK, on
from tests.helpers import T, assert_same, random_matrix, total
from tests.workers.sparse.products import in_format

BUDGETED = ("cpu", "cpu-2", "cuda", "cuda-nccl", "cuda-nccl-3")


@contextmanager
def budget(engine, nbytes):
    """An engine on the same workers."""
    with dask.config.set({"gpuflow.memory-limit": nbytes}):
        opened = gf.Engine(engine._backend.client, device=engine.device)
    with opened:
        yield opened


def figures(error):
    needed, free = re.search(
        r"needs ([\d,]+) bytes .* ([\d,]+) are free", str(error.value)
    ).groups()
    return int(needed.replace(",", "")), int(free.replace(",", ""))


@on(*BUDGETED)
def test_half_a_matrixs_bytes_is_an_early_error_with_the_bytes_needed(engine):
    host = abs(random_matrix(np.random.default_rng(0), 5000, 5000))
    half = nbytes(host) // 2 // engine.workers**2
    with budget(engine, half), pytest.raises(gf.OutOfMemory, match="the matrix") as error:
        gf.pagerank(host)
    needed, free = figures(error)
    assert free <= half and free < needed


@on(*BUDGETED)
def test_a_format_that_does_not_fit_leaves_the_engine_usable(engine):
    host = random_matrix(np.random.default_rng(0), 20_000, 20_000)
    with budget(engine, nbytes(host) // 2 // engine.workers) as small:
        with pytest.raises(gf.OutOfMemory, match="the matrix"):
            in_format(host, np.ones(20_000)).compute()
        assert total(small, "working_bytes") == 0
        assert_same(in_format(T(100), np.ones(100)), T(100) @ np.ones(100))


@on("cpu", "cpu-2")
def test_an_array_that_only_garbage_holds_gives_up_its_room(engine):
    n = 10**5 * engine.workers
    with budget(engine, "2 MB"):
        gc.disable()
        try:
            cycle = [gf.zeros(n).persist()]  # as the traceback of a failed sync point is
            cycle.append(cycle)
            del cycle
            assert float(gf.zeros(2 * n).persist().sum()) == 0
        finally:
            gc.enable()


@on(*BUDGETED)
def test_a_plan_that_cannot_fit_on_one_rank_launches_nothing_on_any(engine):
    on_the_last = gf.split.GBlock([0] * (engine.workers - 1) + [10**6])
    with budget(engine, "10 MB") as small:
        kept, launches = gf.zeros(10**6, split=on_the_last).persist(), total(small, "launches")
        with pytest.raises(gf.OutOfMemory, match="the plan") as error:
            (kept + 1).compute()
        needed, free = figures(error)
        assert 8e6 <= needed < 8.1e6 and free == 2e6 and total(small, "launches") == launches
        assert float(kept.sum()) == 0
        del kept, error
        assert float(gf.zeros(10**6, split=on_the_last).persist().sum()) == 0


@on("cpu", "cuda")
def test_arrays_that_no_plan_has_used_and_failed_runs_give_up_their_room(engine):
    with budget(engine, "8 MiB") as small:
        arrays = [gf.sync_in(np.full((2**16, 2), float(k))) for k in range(12)]
        assert float(gf.random(6 * 2**17).persist().max()) < 1
        assert [float(arrays.pop().max()) for _ in range(12)] == list(range(12))[::-1]
        gc.disable()
        try:
            for _ in range(6):
                with pytest.raises(gf.Error, match="refused"):
                    gf.check(False, gf.zeros(2**18).persist().sum(), "refused").compute()
        finally:
            gc.enable()
        assert total(small, "array_bytes") <= 8 * 2**20


@on(*BUDGETED)
@pytest.mark.parametrize("relabel", ["none", "rcm"])
def test_the_least_recently_used_matrix_is_evicted_and_rebuilt(engine, relabel):
    random, x = np.random.default_rng(1), np.arange(3000.0)
    hosts = [random_matrix(random, 3000, 3000) for _ in range(7)]
    with dask.config.set({"gpuflow.relabel": relabel}):
        A = gf.csr(hosts[0])
        in_format(A, x).compute()
        held = max(worker["matrix_bytes"] for worker in engine.stats().values())
        limit = int(4.5 * held)
        del A
        with budget(engine, limit) as small:
            matrices, products = list(map(gf.csr, hosts)), []
            for A in matrices:
                products += [in_format(M, x).compute() for M in (matrices[0], A)]
                assert all(w["matrix_bytes"] <= limit for w in small.stats().values())
            misses = total(small, "matrix_misses")
            assert np.array_equal(in_format(matrices[0], x).compute(), products[0])
            assert total(small, "matrix_misses") == misses
            assert np.array_equal(in_format(matrices[1], x).compute(), products[3])
            assert total(small, "matrix_evictions") > 0 < total(small, "matrix_misses") - misses
    for product, host in zip(products[1::2], hosts, strict=True):
        assert_same(product, host @ x)


@on("cpu", "cuda")
def test_the_bytes_of_builds_and_rebuilds_are_counted_apart(engine):
    host, x = T(100), np.ones(100)
    A = gf.csr(host)
    for _ in range(8):  # the next product gets a format
        A @ x
    for runs in (1, 2, 3):
        (A @ x).compute()
        counted = [total(engine, f"bytes_{name}") for name in ("in", "out", "prepared", "rebuilt")]
        assert counted == [runs * 800, runs * 800, nbytes(host), (runs - 1) * nbytes(host)]
        engine._backend._runtime.evictable.shrink(-1)  # even what takes no room, on a CPU


@on("cpu-2")
def test_dropped_values_are_freed_with_no_further_call(engine, client2):
    def held(dask_worker):
        runtime = dask_worker.plugins[plugin.NAME].runtimes["cpu"]
        return sum(map(len, runtime._kinds))

    with dask.config.set({"gpuflow.relabel": "rcm"}):
        A = gf.csr(T(2000))
    x = (A.T @ np.ones(2000)).persist()
    assert all(client2.run(held).values())
    del A, x
    while any(client2.run(held).values()):  # pytest's timeout ends a wait that is in vain
        time.sleep(0.05)


def analyses_kept(rank):
    """How many there are, and the longest of the records that go with them."""
    evictable = rank.store.evictable
    records = evictable._owners, evictable._evicted, set().union(*evictable._owned.values())
    return len(evictable.items()), max(map(len, records))


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_analyses_end_with_the_values_and_the_indices_that_they_are_of(engine):
    host, x, random = T(3000), np.ones(3000), np.random.default_rng(2)
    A, kept = gf.csr(host), []
    for scale in range(1, 5):
        ids = random.integers(3000, size=2000)
        B, at = A.with_values(scale * A.data), gf.sync_in(ids).persist()
        y = gf.loop(lambda y, B=B, at=at: (B @ y).at[at].add(y[at]), x, steps=1).compute()
        assert_same(y, scale * host @ x + np.bincount(ids, minlength=3000))
        del B, at
        kept.append((engine._backend.ask(analyses_kept), total(engine, "matrix_bytes")))
    assert kept == kept[:1] * 4
    del A
    assert engine._backend.ask(analyses_kept) == [(0, 0)] * engine.workers
    assert total(engine, "matrix_bytes") == total(engine, "array_bytes") == 0


@on("cpu-2")
def test_the_analyses_of_cyclic_splits_are_few_and_end_with_their_engine(engine):
    with budget(engine, "1 GB"):
        for n in range(2000, 2020):
            x = gf.sync_in(np.arange(n), split=gf.split.Cyclic(3)).persist()
            assert_same(gf.sync_in(x, split=gf.split.Block()), np.arange(n))
        assert engine._backend.ask(analyses_kept) == [(16, 16)] * 2
    assert engine._backend.ask(analyses_kept) == [(0, 0)] * 2


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_all_that_was_evicted_or_spilled_comes_back(engine):
    random = np.random.default_rng(3)
    host, ids = random_matrix(random, 3000, 3000), random.integers(3000, size=2000)
    x, at = np.sin(np.arange(3000.0)), gf.sync_in(ids).persist()
    A = gf.csr(host)
    B = A.with_values((2 * A.data).persist())
    expected = 2 * host @ x + host.T @ x + np.bincount(ids, x[ids], 3000)
    for _ in range(2):
        y = gf.loop(lambda y: (B @ y + A.T @ y).at[at].add(y[at]), x, steps=1)
        assert_same(y, expected)
        engine._backend.ask(lambda rank: rank.store.evictable.shrink(0))
        assert total(engine, "matrix_bytes") == 0
        assert_same(B.data, 2 * host.data)


@on("cpu")
def test_a_cpu_frees_large_generated_rows_once_they_have_a_format(engine, monkeypatch):
    monkeypatch.setattr(block, "_WORTH_DROPPING", 1000)
    host, x, made = T(3000), np.arange(3000.0), []

    def rows(start, stop):
        made.append(stop - start)
        return host[start:stop].copy()

    A = gf.csr_from_rows(rows, host.shape)
    (stored,) = engine._backend._runtime.blocks.values()
    arrays = [weakref.ref(stored[name].host) for name in ("indices", "data")]
    for _ in range(2):
        assert_same(in_format(A, x), host @ x)
        assert not any(array() is not None for array in arrays) and sum(made) == 3000
    assert_same(A.diagonal(), host.diagonal())
    assert (A.to_scipy() != host).nnz == 0 and not stored.arrays


@on("cpu", "cuda")
def test_a_device_that_is_fuller_than_the_budget_says_so(engine):
    with budget(engine, "1 PB"):
        with pytest.raises(
            gf.OutOfMemory, match=r"needs 160,000,000,0\d\d,... bytes .* has [\d,]+ free"
        ):
            gf.zeros((10**9, 20_000)).persist()
        assert float(gf.zeros(9).sum()) == 0


def test_the_cpus_budget_keeps_to_a_jobs_limit():
    """Slurm tells a job its limit in this way. Dask reads a container's from its cgroup."""
    script = """if True:
        import resource, sys, gpuflow as gf, pytest
        resource.setrlimit(resource.RLIMIT_RSS, (10**9, 10**9))
        with gf.Engine(device="cpu") as engine:
            assert engine.stats()["local"]["budget_bytes"] == 9 * 10**8
            pytest.raises(gf.OutOfMemory, gf.zeros(2 * 10**8).persist)
            pytest.raises(gf.Error, gf.gallery.poisson2d, 20_000)
        assert "distributed" not in sys.modules
        with gf.Engine(workers=2, device="cpu") as engine:
            assert float(gf.zeros(9).sum()) == 0
            assert [own["budget_bytes"] for own in engine.stats().values()] == [45 * 10**7] * 2
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("limit", ["plenty", 0, 0.5, -3])
def test_a_bad_limit_is_refused(limit):
    with (
        dask.config.set({"gpuflow.memory-limit": limit}),
        pytest.raises(gf.InputError, match="size"),
    ):
        gf.Engine(device="cpu")


@pytest.mark.gpu
def test_dask_cudas_rmm_pool_holds_the_arrays():
    pytest.importorskip("rmm")
    from dask_cuda import LocalCUDACluster

    def held():
        import cupy
        import rmm

        in_rmm = rmm.mr.get_current_device_resource().get_allocated_bytes()
        return in_rmm, cupy.get_default_memory_pool().total_bytes()

    pool = {"rmm_pool_size": "256 MiB", "rmm_maximum_pool_size": "512 MiB"}
    with (
        LocalCUDACluster(n_workers=1, rmm_track_allocations=True, **pool, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
        gf.Engine(client, device="cuda"),
    ):
        x, info = gf.linalg.cg(gf.gallery.poisson2d(300), gf.random(90_000))
        ((in_rmm, in_cupy),) = client.run(held).values()
        assert info == 0 and in_rmm >= x.size * 8 and in_cupy == 0
        with pytest.raises(gf.OutOfMemory):
            gf.zeros(10**8).persist()
        assert float(x.sum()) > 0
