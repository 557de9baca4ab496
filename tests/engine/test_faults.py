"""A rank that fails, or a client that stops, ends its gang. A hang trips pytest's timeout."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import CancelledError, wait

import dask.array as da
import numpy as np
import pytest
from distributed import Client, get_worker
from distributed.utils import get_mp_context

import gpuflow as gf
from gpuflow_workers.support.waiting import Latch
from tests.conftest import on
from tests.engine.harm import (
    assert_nothing_left,
    await_the_main_thread_in,
    eventually,
    once_iterating,
    open_engine,
)
from tests.helpers import T, total


def endless():
    return gf.loop(lambda u: u + 1e-9 * u.sum(), np.zeros(2000), steps=10**15)


def run_for_ever():
    A = gf.csr(T(2000))
    gf.loop(lambda u: u - 0.1 * (A @ u), np.ones(2000), steps=10**15).compute()


def assert_usable():
    assert (gf.csr(T(4)) @ np.ones(4)).compute().tolist() == [1, 0, 0, 1]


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


@pytest.mark.parametrize("waiting_for", ["result", "close"])
def test_an_interrupt_that_does_not_wake_the_main_thread_cancels_a_future(waiting_for):
    def interrupt():
        await_the_main_thread_in(Latch.wait)
        signal.raise_signal(signal.SIGINT)

    with gf.Engine(device="cpu") as engine:
        with once_iterating(engine, lambda: None):
            future = gf.sync_out(endless(), wait=False)
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            future.result() if waiting_for == "result" else engine.close()
        assert future.cancelled() and wait([future], timeout=60).done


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


@pytest.mark.parametrize("transport", ["shared", "comms"])
def test_a_wait_for_a_living_peer_has_a_deadline_too(client2, transport):
    def late(x):
        while x[0]:
            time.sleep(0.01)
        return x

    with open_engine(client2, timeout="0.5 s", transport=transport):
        x = gf.map_blocks(late, gf.arange(2000), like=np.arange(2000))
        with pytest.raises(gf.WorkerLost, match=r"heard nothing from worker.*gpuflow.timeout"):
            float(x.sum())
    with gf.Engine(client2, device="cpu"):
        assert_usable()


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_cancel_stops_the_gang_and_what_is_queued(engine):
    with once_iterating(engine, lambda: None):
        running, queued = (gf.sync_out(endless(), wait=False) for _ in range(2))
    assert running.running() and not queued.running()
    assert queued.cancel() and running.cancel()
    assert wait([running, queued], timeout=60).done == {running, queued}
    with pytest.raises(CancelledError):
        running.result()
    assert_usable()


@on("cpu", "cpu-2")
def test_a_cancelled_futures_callback_may_use_the_engine(engine):
    gate, seen = threading.Event(), []
    gf.sync_out(gf.loop(lambda x: gf.feed(iter(gate.wait, 0), like=x), True, steps=1), wait=False)
    future = gf.sync_out(endless(), wait=False)
    future.add_done_callback(lambda _: seen.append(int(gf.arange(3).sum())))  # before it begins
    enough = total(engine, "iterations") + 10
    gate.set()
    eventually(lambda: total(engine, "iterations") > enough, "it has not begun")
    assert future.cancel() and seen == [3]


@on("cpu-2", "cuda-nccl")
def test_cancel_ends_a_users_function_and_frees_its_worker(engine):
    client = engine._backend.client

    def for_ever(x):
        get_worker().has_begun = True
        while True:
            time.sleep(0.01)

    future = gf.sync_out(gf.map_blocks(for_ever, gf.zeros(2000), like=np.zeros(2000)), wait=False)
    eventually(
        lambda: all(client.run(lambda dask_worker: hasattr(dask_worker, "has_begun")).values()),
        "no call",
    )
    future.cancel()
    assert_usable()
    assert_nothing_left(client)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_leaving_an_engine_by_an_error_cancels_its_futures(device):
    with pytest.raises(ZeroDivisionError), gf.Engine(device=device):
        future = gf.sync_out(endless(), wait=False)
        eventually(future.running, "it has not begun")
        raise ZeroDivisionError
    assert future.cancelled()


@on("cpu-2")
def test_an_exit_in_a_users_function_costs_no_worker(engine):
    with pytest.raises(gf.Error, match=r"exit raised SystemExit"):
        gf.on_host(sys.exit, 3, like=0).compute()
    assert_usable()
    assert engine.workers == 2


@on("cpu-2", "cuda-nccl")
def test_ordinary_tasks_run_while_a_gang_does(engine):
    """Each worker has one thread."""
    with once_iterating(engine, lambda: None):
        future = gf.sync_out(endless(), wait=False)
    try:
        assert da.arange(100, chunks=10).sum().compute(scheduler=engine._backend.client) == 4950
    finally:
        assert future.cancel()


@on("cpu-2")
def test_a_killed_client_frees_the_workers(engine, client2):
    victim = get_mp_context().Process(target=run_as_client, args=[client2.scheduler.address])
    with once_iterating(engine, lambda: victim.kill()):
        victim.start()
    victim.join()
    assert_usable()
    assert_nothing_left(client2)


def test_a_terminals_interrupt_spares_the_engines_workers():
    with gf.Engine(workers=1, device="cpu") as engine:
        x = gf.loop(lambda x: x + 1, np.zeros(2000), steps=2).persist()
        (pid,) = engine._backend.client.run(os.getpid).values()
        os.kill(pid, signal.SIGINT)
        assert float(x.sum()) == 4000


def run_as_client(address):
    with gf.Engine(address, device="cpu"):
        run_for_ever()
