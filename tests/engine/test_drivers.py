"""A driver's sync points stay among the ranks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import dask.config
import numpy as np
import pytest

import gpuflow as gf
from gpuflow.call_settings import configured_choice
from gpuflow.drivers import drive
from gpuflow.engine.cluster import protection
from gpuflow.engine.engine import current_engine
from tests.conftest import on
from tests.engine.harm import (
    assert_nothing_left,
    doom,
    eventually,
    kill,
    last_member,
    once_iterating,
    one_warning,
    open_engine,
)
from tests.helpers import T, assert_same, on_the_task_stream

N = 3000
RAMP = np.arange(float(N))


class Level(NamedTuple):
    matrix: object
    vector: object


def coarsened(A, x):
    """How many levels there are, and their sizes, depend on the data. SciPy can run it too."""
    levels = [Level(A, x)]
    while A.shape[0] > 400:
        keep = x > x.mean()
        A, x = (0.5 * A @ A)[keep][:, keep], x[np.asarray(keep)] + 1
        levels.append(Level(A, x))
    return levels


def assert_coarsened(levels):
    expected = coarsened(T(N), RAMP)
    assert len(levels) == len(expected) == 4
    for ours, theirs in zip(levels, expected, strict=True):
        assert_same((ours.matrix @ ours.vector).compute(), theirs.matrix @ theirs.vector)


@on("cpu", "cpu-1", "cpu-2", "cpu-comms", "cuda-nccl")
def test_a_driver_is_one_job_and_leaves_only_its_results(engine):
    A, x = gf.csr(T(N)), gf.sync_in(RAMP).persist()
    if not (client := engine._backend.client):
        return assert_coarsened(drive(coarsened, A, x))
    with on_the_task_stream(engine) as tasks:
        levels = drive(coarsened, A, x)
    assert tasks == ["gpuflow-drive"] * engine.workers
    assert_coarsened(levels)
    del levels
    assert_same((A @ x).compute(), T(N) @ RAMP)
    del A, x
    assert_nothing_left(client)


@on("cpu-2")
def test_a_driver_can_solve_and_call_functions_of_its_own(engine):
    A = gf.csr(T(N), split=gf.split.Cyclic(7))

    def solved(b):
        x, info = gf.linalg.cg(A, gf.map_blocks(np.negative, b, like=b), rtol=1e-13)
        return {"x": x, "iterations": info.iterations, "process": os.getpid(), "sum": x.sum()}

    result = drive(solved, gf.sync_in(T(N) @ RAMP))
    assert result["process"] != os.getpid() and result["iterations"] > 100
    assert_same([*result["x"].compute(), float(result["sum"])], [*-RAMP, -RAMP.sum()], digits=6)


@on("cpu-2")
def test_errors_end_a_driver_even_if_it_catches_one_from_a_rank(engine):
    def fails(block):
        raise ZeroDivisionError

    def stubborn(x):
        with suppress(ZeroDivisionError):
            gf.map_blocks(fails, x, like=x).compute()
        return float(x.sum())

    x = gf.sync_in(RAMP).persist()
    with pytest.raises(ZeroDivisionError):
        drive(stubborn, x)
    with pytest.raises(KeyError):
        drive(lambda x: {}[float((x + 1).persist().sum())], x)
    assert float(x.sum()) == RAMP.sum()
    del x
    assert_nothing_left(engine._backend.client)


@on("cpu-2")
def test_a_driver_keeps_its_engine_and_its_clients_settings_to_itself(engine):
    def look_around():
        def as_another_task():
            with gf.Engine(device="reference") as other, ThreadPoolExecutor(1) as third:
                own.__enter__()  # so that the driver's is the latest
                own._thread = driver
                is_hidden = third.submit(current_engine).result() is other
            return is_hidden, dask.config.get("gpuflow.relabel", None)

        own, driver = current_engine(), threading.current_thread()
        with ThreadPoolExecutor(1) as pool:
            return configured_choice("gpuflow.relabel"), *pool.submit(as_another_task).result()

    with dask.config.set({"gpuflow.relabel": "rcm"}):
        assert drive(look_around) == ("rcm", True, None)


@on("cpu-2")
def test_a_driver_can_be_cancelled(engine):
    def endless(x):
        while True:
            x = gf.loop(lambda x: x + 1, x, steps=2).persist()

    with once_iterating(engine, lambda: None):
        future = engine._backend.sync_order.submit(lambda: drive(endless, gf.zeros(N)))
    assert future.cancel()
    eventually(lambda: not engine._backend.sync_order.is_busy(), "it goes on")
    assert_nothing_left(engine._backend.client)


@pytest.mark.parametrize("is_backed_up", [False, True])
def test_a_driver_and_its_results_outlive_a_worker(client, is_backed_up, monkeypatch):
    monkeypatch.setattr(protection.Protection, "_is_worth_it", lambda *args: is_backed_up)
    with open_engine(client) as engine:
        doom(client, "gpuflow.engine.cluster.driving._perform", 5)
        with one_warning("goes on"):
            levels = drive(coarsened, gf.csr(T(N)), gf.sync_in(RAMP))
        kill(client, *last_member(engine))
        with one_warning("goes on"):
            assert_coarsened(levels)
        del levels
        assert_nothing_left(client)
