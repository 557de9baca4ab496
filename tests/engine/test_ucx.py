"""Where UCX's comms differ from Dask's own, with stand-ins for them."""

import asyncio
import threading
import time

import dask.config
import numpy as np
import pytest
from distributed.comm import CommClosedError

import gpuflow as gf
from gpuflow.engine.cluster import worker_group
from gpuflow_workers.service import post
from tests.conftest import threaded_cluster
from tests.helpers import T


def test_a_roll_call_that_swallows_its_cancellation_still_ends_the_watch(client1, monkeypatch):
    calls, reading = [], threading.Event()

    async def read_as_ucx_does():
        calls.append(None)
        reading.set()
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError as error:
            raise CommClosedError from error

    with gf.Engine(client1, device="cpu") as engine, monkeypatch.context() as patch:
        patch.setattr(worker_group, "_ROLL_CALL_SECONDS", 0.01)
        patch.setattr(engine._backend.group, "_call_roll", read_as_ucx_does)
        with engine._backend.group.watched():
            assert reading.wait(30)
        time.sleep(0.2)
        assert len(calls) == 1


def test_an_error_that_is_no_oserror_fails_the_gang(monkeypatch):
    async def connect(address, **options):
        raise RuntimeError("no route")

    monkeypatch.setattr(post, "connect", connect)
    with (
        dask.config.set({"gpuflow.retries": 0, "gpuflow.timeout": "30 s"}),
        threaded_cluster(2) as client,
        gf.Engine(client, device="cpu"),
        pytest.raises(gf.WorkerLost, match="no route"),
    ):
        gf.linalg.cg(T(40), np.ones(40))
