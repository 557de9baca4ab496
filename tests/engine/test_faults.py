"""A rank that fails or dies ends its gang with an error. A hang trips pytest's timeout."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import dask.config
import numpy as np
import pytest
from distributed import Client

import gpuflow as gf
from tests.conftest import cpu_cluster, nccl_cluster, on
from tests.helpers import T, total


def run_for_ever():
    A = gf.csr(T(2000))
    gf.loop(lambda u: u - 0.1 * (A @ u), np.ones(2000), steps=10**15).compute()


def assert_usable():
    assert (gf.csr(T(4)) @ np.ones(4)).compute().tolist() == [1, 0, 0, 1]


@contextmanager
def once_iterating(engine, action):
    before = total(engine, "iterations")

    def wait_then_act():
        while total(engine, "iterations") == before:
            time.sleep(0.05)
        action()

    thread = threading.Thread(target=wait_then_act, daemon=True)
    thread.start()
    yield
    thread.join()


@on("cpu", "cpu-3", "cuda", "cuda-nccl")
def test_an_exception_in_one_rank_reaches_the_user(engine):
    def fails(x):
        raise ZeroDivisionError("from the user's function")

    x = gf.sync_in(np.ones(2000))
    with pytest.raises(ZeroDivisionError, match="from the user's function"):
        gf.loop(lambda y: gf.on_host(fails, y, like=y), x, steps=3).compute()
    assert_usable()
    assert float(x.sum()) == 2000


class CannotArrive:
    """A function that can be unpickled only in the process that made it."""

    def __init__(self, home):
        assert os.getpid() == home, "not on the worker"

    def __call__(self, x):
        return x

    def __reduce__(self):
        return CannotArrive, (os.getpid(),)


@on("cpu-2")
def test_a_function_that_cannot_travel_costs_no_worker(engine):
    x = gf.sync_in(np.ones(2000))
    with pytest.raises(AssertionError, match=r"not on the worker"):
        gf.on_host(CannotArrive(os.getpid()), x, like=x).compute()
    with pytest.raises(gf.InputError, match="cannot be sent to a worker"):
        gf.on_host(lambda y: x, x, like=x).compute()
    assert_usable()


@on("cpu", "cpu-2", "cpu-comms", "cuda", "cuda-nccl")
def test_an_interrupt_stops_the_gang(engine):
    interrupt = lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)  # noqa: E731
    with once_iterating(engine, interrupt), pytest.raises(KeyboardInterrupt):
        run_for_ever()
    assert_usable()


@on("cpu-2")
def test_a_closed_client_frees_the_workers(engine, client2):
    other = Client(client2.scheduler.address, set_as_default=False)
    with (
        once_iterating(engine, other.close),
        pytest.raises(gf.WorkerLost),
        gf.Engine(other, device="cpu"),
    ):
        run_for_ever()
    assert_usable()
    assert total(engine, "matrix_bytes") == 0


@pytest.mark.parametrize(
    ("device", "cluster"),
    [
        ("cpu", lambda: cpu_cluster(2)),
        ("cpu", lambda: cpu_cluster(1)),
        pytest.param("cuda", nccl_cluster, marks=pytest.mark.gpu),
    ],
)
def test_a_killed_worker_is_named(device, cluster):
    with cluster() as client:
        with gf.Engine(client, device=device) as engine:
            address, pid = max(client.run(os.getpid).items())
            kill = once_iterating(engine, lambda: os.kill(pid, signal.SIGKILL))
            with kill, pytest.raises(gf.WorkerLost, match=address):
                run_for_ever()
            with pytest.raises(gf.WorkerLost, match=address):
                assert_usable()
        client.wait_for_workers(engine.workers)  # the nanny starts another
        with gf.Engine(client, device=device):
            assert_usable()


@pytest.mark.parametrize("transport", ["shared", "comms"])
def test_a_frozen_worker_trips_the_deadline(client2, transport):
    address, pid = max(client2.run(os.getpid).items())
    settings = {"gpuflow.timeout": "3 s", "gpuflow.transport": transport}
    with dask.config.set(settings), gf.Engine(client2, device="cpu") as engine:
        try:
            freeze = once_iterating(engine, lambda: os.kill(pid, signal.SIGSTOP))
            with freeze, pytest.raises(gf.WorkerLost, match=f"nothing from worker {address}"):
                run_for_ever()
        finally:
            os.kill(pid, signal.SIGCONT)
    with gf.Engine(client2, device="cpu"):
        assert_usable()
