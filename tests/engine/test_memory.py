"""One budget for each worker."""

import gc
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import dask.config
import numpy as np
import pytest
from distributed import Client

import gpuflow as gf
from gpuflow_workers.contract.csr import nbytes
from gpuflow_workers.service import plugin
from tests.conftest import LOOPBACK, on
from tests.helpers import T, assert_same, random_matrix, total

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
    assert free <= half < needed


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
        (A @ x).compute()
        limit = int(4.5 * max(worker["matrix_bytes"] for worker in engine.stats().values()))
        del A
        with budget(engine, limit) as small:
            matrices, products = list(map(gf.csr, hosts)), []
            for A in matrices:
                products += [(matrices[0] @ x).compute(), (A @ x).compute()]
                assert all(w["matrix_bytes"] <= limit for w in small.stats().values())
            misses = total(small, "matrix_misses")
            assert np.array_equal((matrices[0] @ x).compute(), products[0])
            assert total(small, "matrix_misses") == misses
            assert np.array_equal((matrices[1] @ x).compute(), products[3])
            assert total(small, "matrix_evictions") > 0 < total(small, "matrix_misses") - misses
    for product, host in zip(products[1::2], hosts, strict=True):
        assert_same(product, host @ x)


@on("cpu", "cuda")
def test_the_bytes_of_builds_and_rebuilds_are_counted_apart(engine):
    host, x = T(100), np.ones(100)
    A = gf.csr(host)
    for runs in (1, 2, 3):
        (A @ x).compute()
        counted = [total(engine, f"bytes_{name}") for name in ("in", "out", "prepared", "rebuilt")]
        assert counted == [runs * 800, runs * 800, nbytes(host), (runs - 1) * nbytes(host)]
        engine._backend._runtime.cache.shrink(0, ())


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
