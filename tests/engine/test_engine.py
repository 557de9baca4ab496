import gc
import io
import logging
import multiprocessing
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import dask.config
import numpy as np
import pytest
from distributed import Client
from distributed.deploy import Cluster

import gpuflow as gf
from gpuflow.engine.engine import current_engine
from tests.conftest import on, threaded_cluster
from tests.helpers import T, assert_same, on_the_task_stream, total

T40 = np.arange(1, 41) * np.arange(40, 0, -1) / 2


def test_values_belong_to_their_engine():
    with gf.Engine(device="reference"):
        x = gf.sync_in([1.0])
        with gf.Engine(device="cpu") as inner:
            y = gf.sync_in([2.0])
            with pytest.raises(gf.Error, match="another engine"):
                x + y
        assert inner.closed and (x + 1).compute() == 2
        with pytest.raises(gf.Error, match="closed"):
            y.compute()


@pytest.mark.parametrize(
    "options",
    [
        {"device": "tpu"},
        {"workers": 0},
        {"workers": 2, "device": "reference"},
        {"client": "a", "workers": 1},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(gf.InputError):
        gf.Engine(**options)


def test_an_address_or_the_current_client_is_used(client2):
    with gf.Engine(client2.scheduler.address, device="cpu") as engine:
        assert engine.workers == 2
        assert_same(gf.linalg.cg(T(40), np.ones(40), rtol=1e-12)[0], T40)
    with client2.as_current(), gf.Engine(device="cpu") as engine:
        assert engine.workers == 2
    assert client2.status == "running"


@pytest.mark.parametrize(
    ("device", "workers"),
    [("cpu", 2), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (1, 3))],
)
def test_an_engine_starts_its_workers_on_loopback(device, workers):
    with gf.Engine(workers=workers, device=device) as engine:
        assert_same(gf.linalg.cg(T(40), np.ones(40), rtol=1e-12)[0], T40)
        assert [address[:16] for address in engine.stats()] == ["tls://127.0.0.1:"] * workers


def test_dask_logs_only_errors_until_the_last_started_cluster_has_closed(monkeypatch):
    log, close = logging.getLogger("distributed.late"), Cluster._close
    console = logging.StreamHandler(io.StringIO())
    console.addFilter(logging.Filter(log.name))

    async def close_and_log(cluster):
        """As a batch of news does that falls due just after the scheduler has gone."""
        await close(cluster)
        log.info("late")
        log.error("failed")

    monkeypatch.setattr(Cluster, "_close", close_and_log)
    monkeypatch.setattr(log.parent, "handlers", [console])
    for engine in [gf.Engine(workers=1, device="cpu") for _ in range(2)]:
        engine.close()
    log.info("closed")
    assert console.stream.getvalue().splitlines() == ["failed", "failed", "closed"]


@on("cuda-nccl", "cuda-comms")
def test_nccl_exchanges_are_replayed_and_never_touch_the_host(engine):
    before = total(engine, "bytes_staged"), total(engine, "graphs_replayed")
    assert_same(gf.linalg.cg(T(40), np.ones(40), rtol=1e-12)[0], T40)
    if engine._backend.transport == "nccl":
        assert (
            total(engine, "bytes_staged") == before[0]
            and total(engine, "graphs_replayed") > before[1]
        )
    else:
        assert total(engine, "bytes_staged") > before[0]


@on("cpu-2")
def test_the_number_of_tasks_does_not_depend_on_the_iterations(engine):
    A = gf.csr(T(300))
    gf.linalg.cg(A, np.ones(300), maxiter=1)
    for iterations in (2, 100):
        with on_the_task_stream(engine) as tasks:
            assert gf.linalg.cg(A, np.ones(300), maxiter=iterations)[1] == iterations
        assert tasks == ["gpuflow-cg"] * 2


@on("cpu-2", "cuda-nccl")
def test_large_inputs_and_exchanges(engine):
    x = np.arange(600_000.0)
    assert_same((gf.csr(T(len(x))) @ gf.sync_in(x)[::-1]).compute(), T(len(x)) @ x[::-1])


@on("cpu-2")
def test_rounds_of_build_solve_and_free_leave_nothing(engine, request):
    gc.collect()
    gc.disable()  # values must not wait for it
    request.addfinalizer(gc.enable)
    for size in range(3, 23):
        x, info = gf.linalg.cg(T(size), gf.sync_in(np.ones(size)))
        assert info == 0 and total(engine, "array_bytes") > 0
    del x
    assert total(engine, "array_bytes") == total(engine, "matrix_bytes") == 0


def test_gangs_of_several_clients_and_threads_take_turns(client2):
    """On one-thread workers, two gangs that each held one worker would wait for ever."""

    def solve(_):
        with gf.Engine(client2.scheduler.address, device="cpu"):
            return [gf.linalg.cg(T(40), np.ones(40), rtol=1e-12)[0] for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(solve, range(3))), [[T40] * 3] * 3)


def test_workers_that_are_threads_of_this_process():
    with (
        threaded_cluster(2) as client,
        gf.Engine(client, device="cpu"),
    ):
        assert_same(gf.linalg.cg(T(40), np.ones(40), rtol=1e-12)[0], T40)


@pytest.mark.parametrize(
    ("key", "ending"),
    [
        ("gpuflow.memory-limt", r"mean gpuflow.memory-limit\?"),
        ("gpuflow_memory_limit", r"mean gpuflow.memory-limit\?"),
        ("gpuflow.cpu_threads", r"mean gpuflow.cpu.threads\?"),
        ("gpuflow.cpu.colour", ""),
    ],
)
def test_a_misspelt_setting_is_named(key, ending):
    with (
        dask.config.set({key: 2, "gpuflow.block_size": 100}),
        pytest.warns(UserWarning, match=f"is not a setting.*{ending}") as caught,
    ):
        gf.Engine(device="reference").close()
    assert len(caught) == 1


def test_a_device_is_not_taken_for_an_address():
    with pytest.raises(gf.InputError, match="give device='cuda'"):
        gf.Engine("cuda")


def test_a_port_that_is_not_dasks_does_not_hang():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2 s"}),
        pytest.raises(gf.Error, match=r"gives no reply.*not its dashboard's"),
    ):
        gf.Engine(f"tcp://127.0.0.1:{silent.getsockname()[1]}")


def test_the_implicit_engine_moves_on_to_a_new_client(client2, monkeypatch):
    monkeypatch.setattr("gpuflow.engine.engine._open", [])
    with dask.config.set({"gpuflow.device": "cpu"}):
        with Client(client2.scheduler.address, set_as_default=False) as old, old.as_current():
            first = current_engine()
        assert current_engine() is first  # rather than compute in this process unasked
        with client2.as_current(), current_engine() as second:
            assert first.closed and second.workers == 2


def test_workers_that_do_not_start_name_the_usual_cause(monkeypatch):
    failure = Mock(side_effect=RuntimeError("Nanny failed to start."))
    monkeypatch.setattr("gpuflow.engine.cluster.private.LocalCluster", failure)
    with pytest.raises(gf.Error, match="under `if __name__"):
        gf.Engine(workers=2, device="cpu")
    monkeypatch.setattr(multiprocessing.current_process(), "_inheriting", True, raising=False)
    with pytest.raises(SystemExit, match="a worker cannot start workers"):
        gf.Engine(workers=2, device="cpu")
    assert failure.call_count == 1
