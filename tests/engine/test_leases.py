"""A working client keeps its workers, an idle one holds none, and none starves."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client
from distributed.utils import get_mp_context

import gpuflow as gf
from gpuflow.engine.cluster import lease, routes
from gpuflow_workers.service.desk import Desk
from gpuflow_workers.service.protocol import Reply
from tests.conftest import on
from tests.engine.harm import assert_nothing_left, await_no_lease, eventually
from tests.helpers import T, assert_same, on_the_task_stream, total

RAMP = np.arange(2000.0)


def admitted(client):
    return client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.plugins["gpuflow"]._admitted
    )


@on("cpu-1", "cpu-2", "cuda-nccl")
def test_sync_points_share_a_lease_and_are_still_shown_one_by_one(engine):
    client, x = engine._backend.client, gf.sync_in(RAMP).persist()
    before = admitted(client)
    with on_the_task_stream(engine) as tasks, gf.job("steps"):
        assert [float((x + k).max()) for k in range(60)] == [1999 + k for k in range(60)]
    assert admitted(client) - before < 30
    assert tasks == ["gpuflow-sync"] * 60 * engine.workers
    assert sum(job["runs"] for job in engine.stats().jobs if job["name"] == "steps") == 60
    await_no_lease(client)


def test_a_gang_may_outnumber_its_clients_connections(client2):
    with (
        Client(client2.scheduler.address, set_as_default=False, connection_limit=2) as client,
        gf.Engine(client, device="cpu"),
    ):
        assert float(gf.sync_in(RAMP).max()) == 1999


@on("cpu-2")
def test_two_clients_and_ordinary_tasks_all_get_their_turns(engine, client2):
    """None stops before each of the three has got on while the others were at work."""
    done, has_failed = [0, 0, 0], threading.Event()

    def work(who, step):
        try:
            while min(done) < 20 and not has_failed.is_set():
                assert step() == RAMP.sum()
                done[who] += 1
        except BaseException:
            has_failed.set()
            raise

    def as_client(who):
        with gf.Engine(client2.scheduler.address, device="cpu"):
            work(who, lambda: float(gf.arange(2000).sum()))

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(as_client, who) for who in (0, 1)]
        work(2, lambda: client2.submit(np.sum, RAMP, pure=False).result())
        assert [each.result() for each in clients] == [None] * 2
    assert min(done) >= 20


def stop_after_a_sync_point(address):
    with gf.Engine(address, device="cpu"):
        float(gf.arange(2000).sum())
        os.kill(os.getpid(), signal.SIGSTOP)


@on("cpu-2")
def test_a_client_that_hangs_between_sync_points_holds_no_worker(engine, client2):
    other = get_mp_context().Process(
        target=stop_after_a_sync_point, args=[client2.scheduler.address]
    )
    before = total(engine, "gangs")
    other.start()
    try:
        eventually(lambda: total(engine, "gangs") > before, "it has not begun")
        assert float(gf.arange(2000).sum()) == RAMP.sum()
    finally:
        other.kill()
        other.join()
    assert_nothing_left(client2)


@on("cpu-2")
@pytest.mark.parametrize("leaving", [1, 2])
def test_a_job_that_finds_ranks_gone_runs_under_a_new_lease(engine, client2, leaving, monkeypatch):
    def leave(dask_worker):
        for desk in list(dask_worker.plugins["gpuflow"]._desks.values()):
            desk.close(gf.Error("it has waited too long"))

    monkeypatch.setattr(lease, "_IDLE_SECONDS", 60)
    monkeypatch.setattr(lease, "TERM_SECONDS", 60)
    x = gf.sync_in(RAMP).persist()
    client2.run(leave, workers=list(client2.nthreads())[:leaving])
    assert float(x.sum()) == RAMP.sum()
    assert engine.stats().jobs[0]["state"] == "done"


@on("cpu-2")
def test_a_client_that_cannot_reach_the_workers_goes_through_the_scheduler(engine, monkeypatch):
    async def no_answer(*args):
        pass

    monkeypatch.setattr(routes.Routes, "_probe", no_answer)
    seen = []
    x, _ = gf.linalg.cg(T(40), np.ones(40), rtol=1e-12, residuals=seen)
    assert_same(T(40) @ x, np.ones(40), digits=10)
    assert_same((gf.sync_in(large := np.arange(1e6)) + 1).compute(), large + 1)
    assert len(seen) == 20 and not engine._backend._routes._direct


def test_a_lease_that_ends_on_its_last_answer_aborts_nothing():
    """Or one rank would drop its end of a link that the others keep for the next lease."""
    desk, aborted = Desk(), []

    def perform(gang, order):
        desk.inbox(gang).on_abort(lambda: aborted.append(gang))
        return Reply()

    desk._orders.put((1, None, lambda reply: desk.close(gf.Error("dismissed"))))
    desk.serve(perform, 10)
    assert not aborted
