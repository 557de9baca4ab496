"""A job outlives its workers, or says at once what was lost. A hang trips pytest's timeout."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from unittest.mock import AsyncMock, Mock

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed.core import Status
from scipy import sparse

import gpuflow as gf
from gpuflow.engine.cluster import membership, progress
from gpuflow.engine.cluster.lease import NEWS_SECONDS
from gpuflow.engine.cluster.worker_group import WorkerGroup
from gpuflow_workers.contract.errors import Unreachable
from tests.conftest import cpu_cluster, nccl_cluster
from tests.engine.harm import (
    assert_nothing_left,
    await_no_lease,
    doom,
    doom_after_a_checkpoint,
    kill,
    last_worker,
    once_iterating,
    one_warning,
    open_engine,
    settle,
)
from tests.helpers import T, assert_same, total
from tests.workers.sparse.products import in_format

N = 3000
SOLUTION = np.arange(1, N + 1) * np.arange(N, 0, -1) / 2
RAMP = np.arange(float(N))


def assert_solves(A, **options):
    x, info = gf.linalg.cg(A, np.ones(N), rtol=1e-9, **options)
    assert info == 0
    assert_same(x, SOLUTION, digits=7)
    return info


def count_up(steps):
    """Each step shifts and adds 1, so a step that is lost or repeated shows."""
    shift = gf.csr(sparse.eye_array(N, k=1) + sparse.eye_array(N, k=1 - N))
    end = gf.loop(lambda u: shift @ u + 1, RAMP, steps=steps).compute()
    np.testing.assert_array_equal(end, np.roll(RAMP, -steps) + steps)


def count_up_until_after(harm, engine, folder):
    def step(state):
        u, steps, _ = state
        return u + 1, steps + 1, gf.on_host(lambda _: os.path.exists(ended), u.sum(), like=True)

    ended = folder / "ended"
    with once_iterating(engine, lambda: (harm(), ended.touch()), "checkpoints"):
        end = gf.loop(step, (RAMP, 0, False), steps=10**9, until=lambda state: state[2])
        u, steps = gf.sync_out(*end[:2])
    np.testing.assert_array_equal(u, RAMP + steps)


PHASES = {
    "joining": ("gpuflow_workers.transports.shared.mmap.mmap", 1, min),
    "loading": ("gpuflow_workers.jobs.matrices.store", 1),
    "preparing": ("gpuflow_workers.sparse.halo.parts", 1),
    "iterating": ("gpuflow_workers.runtime.executor.Executor._replay", 20),
    "gathering": ("gpuflow_workers.jobs.run.Frame.read", 1),
    "delivering": ("gpuflow_workers.service.plugin.parcel", 3),
}


@pytest.mark.parametrize("phase", PHASES)
def test_a_solve_outlives_a_kill_in_each_phase(client, phase):
    if phase == "joining":  # workers that an earlier test has joined stay so
        kill(client, *last_worker(client))
        settle(client, 3)
    with open_engine(client, checkpoint_interval="1 hour"):
        address = doom(client, *PHASES[phase])
        with one_warning(f"worker {address} was lost; gpuflow goes on"):
            assert_solves(T(N))
        assert_nothing_left(client)


@pytest.mark.parametrize(("transport", "steps"), [("shared", 100_001), ("comms", 301)])
def test_a_loop_goes_on_from_its_checkpoint(client, transport, steps):
    with open_engine(client, transport=transport) as engine:
        doom_after_a_checkpoint(client)
        with one_warning("from a checkpoint"):
            count_up(steps)
        assert total(engine, "checkpoints") > 0
        assert_nothing_left(client)


def test_nested_loops_go_on_from_the_innermost(client, monkeypatch):
    def nested(xp_loop, u, kept):
        def outer(state):
            u, total = state
            before = u.sum() + kept
            v = xp_loop(lambda v: (3 * v + kept + u) % 1009, u + 1, steps=30_000)
            return (v + before) % 1009, total + v.max()

        first = xp_loop(lambda u: u + 2, u, steps=3)
        end, total = xp_loop(outer, (first, np.int64(0)), steps=3)
        return end + first, total

    def plain(step, state, steps):
        for _ in range(steps):
            state = step(state)
        return state

    start = np.arange(1100)
    monkeypatch.setattr(progress, "remainder", resumed := Mock(wraps=progress.remainder))
    with open_engine(client):
        kept = gf.loop(lambda x: x + 1, start, steps=2).persist()
        doom_after_a_checkpoint(client)
        with one_warning("from a checkpoint"):
            ends = gf.sync_out(*nested(gf.loop, gf.sync_in(start), kept))
        for end, expected in zip(ends, nested(plain, start, start + 2), strict=True):
            assert_same(end, expected)
        assert_same(kept.compute(), start + 2)
    assert [len(call.args[2]) for call in resumed.call_args_list] == [2]


@pytest.mark.parametrize("how", ["restart_workers", "retire_workers", "restart"])
def test_a_loop_outlives_dasks_own_commands(client, how, tmp_path):
    args = [] if how == "restart" else [[last_worker(client)[0]]]
    with open_engine(client) as engine, pytest.warns(RuntimeWarning, match="lost; gpuflow goes on"):
        count_up_until_after(lambda: getattr(client, how)(*args), engine, tmp_path)
    if how == "retire_workers":
        settle(client, 2)


def test_a_checkpoint_that_is_lost_while_the_engine_regroups_is_not_used(client, tmp_path):
    regroup, has_restarted = WorkerGroup.regroup, threading.Event()

    def restart_then_regroup(group, *args):
        if group.lost and not has_restarted.is_set():
            has_restarted.set()
            client.restart()
        return regroup(group, *args)

    def lose_one():
        time.sleep(0.5)  # for the client to collect a checkpoint
        client.restart_workers([last_worker(client)[0]])
        has_restarted.wait(60)

    with (
        open_engine(client) as engine,
        pytest.MonkeyPatch.context() as patch,
        pytest.warns(RuntimeWarning, match="lost; gpuflow goes on"),
    ):
        patch.setattr(WorkerGroup, "regroup", restart_then_regroup)
        count_up_until_after(lose_one, engine, tmp_path)
    assert has_restarted.is_set()


def test_what_has_a_source_is_made_again(client, tmp_path):
    host = (sparse.diags_array(RAMP + 1) @ T(N)).tocsr().sorted_indices()
    (tmp_path / "edges.txt").write_text("a b\nb c\nc a\nc b\n")
    with open_engine(client):
        A, i = gf.csr(host), da.arange(N, chunks=700)
        matrices = [
            (gf.csr_from_rows(lambda start, stop: host[start:stop], (N, N)), host),
            (gf.csr([client.submit(lambda: host[:9]), dask.delayed(host[9:])]), host),
            (gf.csr((i + 1.0, (i, i))), sparse.diags_array(RAMP + 1)),
            (gf.csr(host).T, host.T),
            (A.with_values(2 * gf.sync_in(host.data)), 2 * host),
            (
                gf.csr(A - gf.diags(A.diagonal()), split=gf.split.Cyclic(7)),
                host - sparse.diags_array(host.diagonal()),
            ),
            (
                gf.read_edges(tmp_path / "edges.txt").matrix,
                sparse.csr_array([[0, 1, 0], [0, 0, 1], [1, 1, 0]]),
            ),
        ]
        arrays = [
            (gf.sync_in(RAMP, split=gf.split.GBlock([1, 0, N - 1])).persist(), RAMP),
            (gf.sync_in(i).persist(), np.arange(N)),
            ((gf.csr(host) @ A.diagonal()).persist(), host @ host.diagonal()),
            (gf.loop(lambda x: x + 1, RAMP, steps=2).checkpoint(), RAMP + 2),
            (gf.loop(lambda x: x + 1, RAMP[:5], steps=2).persist(), RAMP[:5] + 2),
        ]
        kill(client, *last_worker(client))
        with one_warning("goes on"):
            for array, expected in arrays:
                assert_same(array.compute(), expected)
            for matrix, expected in matrices:
                assert (matrix.to_scipy() != expected).nnz == 0
        del A, matrix, matrices, array, arrays
        assert_nothing_left(client)


def test_matrices_with_lazy_values_are_made_again(client):
    host = (sparse.diags_array(RAMP + 1) @ T(N)).tocsr().sorted_indices()
    i, j = np.random.default_rng(0).integers(N, size=(2, 2 * N))
    with open_engine(client):
        A, weights = gf.csr(host), gf.sync_in(np.arange(2.0 * N))
        B = A.with_values(2 * A.data)
        matrices = [
            (B, 2 * host),
            (B.T, 2 * host.T),
            (gf.csr(B + A.T), 2 * host + host.T),
            (A.astype("f4"), host),
            (
                gf.csr((weights + 1, (i, j)), shape=(N, N)),
                sparse.csr_array((np.arange(2.0 * N) + 1, (i, j)), (N, N)),
            ),
        ]

        def products():
            return gf.sync_out(*(in_format(matrix, RAMP) for matrix, _ in matrices))

        before = products()
        kill(client, *last_worker(client))
        with one_warning("goes on"):
            after = products()
        for at, (_, expected) in enumerate(matrices):
            assert_same([before[at], after[at]], [expected @ RAMP] * 2)
            assert (matrices[at][0].to_scipy() != expected).nnz == 0
        matrices.clear()
        del A, B, weights, _
        assert_nothing_left(client)


def test_a_loop_with_a_gather_and_a_scatter_goes_on_from_its_checkpoint(client):
    """Each step moves the items two places back and adds 1."""
    ahead, behind, steps = np.roll(np.arange(N), -1), np.roll(np.arange(N), 1), 20_001
    with open_engine(client):
        doom_after_a_checkpoint(client)
        with one_warning("from a checkpoint"):
            end = gf.loop(
                lambda u: (0 * u + 1).at[behind].add(u[ahead]), RAMP, steps=steps
            ).compute()
        np.testing.assert_array_equal(end, np.roll(RAMP, -2 * steps) + steps)
        assert_nothing_left(client)


def test_what_is_lost_is_named_and_the_engine_goes_on(client, tmp_path):
    (path := tmp_path / "edges.txt").write_text("1 2\n2 3\n3 1\n")
    with open_engine(client):
        address, pid = last_worker(client)
        scattered = gf.csr(client.scatter([T(N)], workers=[address]))
        changed = gf.read_edges(path).matrix
        path.write_text("1 3\n2 3\n3 1\n")
        kill(client, address, pid)
        with pytest.raises(gf.WorkerLost, match=f"{address} was lost.*matrix.*cannot be made"):
            scattered.to_scipy()
        with pytest.raises(gf.WorkerLost, match="now gives other entries"):
            changed.to_scipy()
        assert_solves(T(N))


def test_a_source_that_has_changed_is_not_read_in_silence(client, tmp_path):
    (edges := tmp_path / "edges.txt").write_text("1 2\n2 3\n")
    np.save(path := tmp_path / "x.npy", RAMP)
    with open_engine(client):
        x = gf.sync_in(da.from_delayed(dask.delayed(np.load)(path), (N,), float)).persist()
        graph, block = gf.read_edges(edges), T(N)
        A = gf.csr([block])
        edges.write_text("1 2\n2 4\n")
        np.save(path, -RAMP)
        block *= 2
        for address, pid in client.run(os.getpid).items():
            kill(client, address, pid)
        with pytest.warns(RuntimeWarning, match="goes on"):
            assert (A.to_scipy() != T(N)).nnz == 0
        with pytest.raises(gf.WorkerLost, match="its source now gives other values"):
            x.compute()
        with pytest.raises(gf.WorkerLost, match="its source has changed"):
            graph.nodes.tolist()
        del x, graph, A
        assert_nothing_left(client)


def test_a_small_result_keeps_no_large_source(client):
    with open_engine(client):
        large = gf.sync_in(np.ones((100_000, 2)))
        source = weakref.ref(large._value.data)
        sums = large.sum(axis=0).persist()
        del large
        assert source() is None
        assert sums.compute().tolist() == [100_000] * 2


def test_work_that_the_survivors_cannot_hold_waits_for_the_replacement(client):
    with open_engine(client, memory_limit=3_000_000) as engine:
        doom(client, "gpuflow_workers.jobs.run.Frame.read")
        with pytest.warns(RuntimeWarning, match="goes on"):
            assert not gf.zeros(1_000_000).compute().any()
        assert engine.workers == 3


def test_a_worker_that_dask_has_paused_is_named(client):
    def set_status(name, dask_worker):
        dask_worker.status = Status[name]

    address, _ = last_worker(client)
    with open_engine(client, frozen_after="0.7 s"):
        x = gf.sync_in(RAMP).persist()
        await_no_lease(client)
        client.run(set_status, "paused", workers=[address])
        try:
            with pytest.raises(gf.OutOfMemory, match=f"Dask has paused worker {address}"):
                x.compute()
        finally:
            client.run(set_status, "running", workers=[address])
        assert_same(x.compute(), RAMP)


def test_work_that_kills_its_workers_is_given_up(client):
    def fatal(x):
        os.kill(os.getpid(), signal.SIGKILL)

    given_up = pytest.raises(gf.WorkerLost, match=r"gpuflow\.retries allows no more than 1")
    with open_engine(client, retries=1), one_warning("goes on"), given_up:
        gf.on_host(fatal, RAMP, like=RAMP).compute()


def test_a_worker_that_breaks_its_links_long_before_it_dies_is_survived(client, tmp_path):
    def break_link(x):
        if marker.exists():
            return x + 1
        marker.touch()
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(3.5 * NEWS_SECONDS, os.kill, (pid, signal.SIGKILL)).start()
        raise Unreachable("a link is broken")

    (address, pid), marker = last_worker(client), tmp_path / "broken"
    with open_engine(client), one_warning(f"worker {address} was lost"):
        assert_same(gf.on_host(break_link, RAMP, like=RAMP).compute(), RAMP + 1)


def test_a_frozen_worker_is_replaced_and_a_slow_one_is_not(client, tmp_path):
    def slow(x):
        """The call holds Python's lock, which stops the worker's heartbeat."""
        start = time.monotonic()
        sum(range(10**6))
        return x + (sum(range(int(3.5 * 10**6 / (time.monotonic() - start)))) > 0)

    address, pid = last_worker(client)
    with open_engine(client, frozen_after="0.7 s") as engine:
        workers = set(engine.stats())
        assert_same(gf.on_host(slow, RAMP, like=RAMP).compute(), RAMP + 1)
        assert set(engine.stats()) == workers
        with one_warning(f"worker {address} was lost"):
            count_up_until_after(lambda: os.kill(pid, signal.SIGSTOP), engine, tmp_path)
    kill(client, address, pid)


def test_new_matrices_use_new_workers_and_holders_are_not_scaled_down(client):
    def closable():
        return set(client.sync(client.scheduler.workers_to_close, n=9))

    settle(client, 2)
    with open_engine(client) as engine:
        first = set(engine.stats())
        assert closable() == first
        tall = np.column_stack([RAMP, -RAMP])
        X = gf.loop(lambda x: x + 1, gf.sync_in(tall, split=gf.split.Cyclic(3)), steps=2).persist()
        old = gf.csr(T(N)).with_values(gf.loop(lambda v: -v, T(N).data, steps=2))
        assert_solves(old)
        settle(client, 3)
        assert engine.workers == 2 and len(closable() - first) == len(closable()) == 1
        assert_solves(gf.csr(T(N)))
        assert engine.workers == 3
        assert_solves(old)
        assert_same(X.compute(), tall + 2)
        assert not closable()
        del X, old
        assert_nothing_left(client)  # such as the segment of the first two


def test_scaling_down_ends_a_pod_of_several_workers_that_hold_values():
    """Kubernetes sends SIGTERM to the pod's first process, and asks Dask nothing."""
    with cpu_cluster(1) as client:
        command = [sys.executable, "-m", "dask", "worker", client.scheduler.address, "--nworkers=2"]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        pod = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            client.wait_for_workers(3, timeout=120)
            with open_engine(client) as engine:
                x = gf.loop(lambda x: x + 1, RAMP, steps=2).checkpoint()
                assert engine.workers == 3
                pod.terminate()
                pod.wait(30)
                with one_warning("were lost.*goes on with 1 worker"):
                    assert_same((x + 1).compute(), RAMP + 3)
        finally:
            pod.terminate()
            pod.wait(30)


def test_links_last_while_an_open_engine_uses_them(client):
    def segments():
        def mapped():
            return {m.path for m in psutil.Process().memory_maps() if "/shm/gpuflow" in m.path}

        return set().union(*client.run(mapped).values())

    def run_a_gang(engine):
        assert engine._backend.ask(lambda rank: rank.gang.size) == [engine.workers] * engine.workers

    settle(client, 2)
    with open_engine(client) as early:
        run_a_gang(early)
        settle(client, 3)
        with open_engine(client) as late:
            run_a_gang(late)
            both = segments()
            for engine in (early, late, early):
                run_a_gang(engine)
            assert len(both) == 2 and segments() == both
    with open_engine(client) as last:
        run_a_gang(last)
    assert len(segments()) == 1


def test_dasks_limit_on_silence_never_comes_before_ours():
    with cpu_cluster(1, scheduler_kwargs={"worker_ttl": "30 s"}) as client:
        refusal = rf"frozen-after is 600 s .*{__file__}:\d+.* 30 s.*worker-ttl"
        with (
            dask.config.set({"gpuflow.frozen-after": "10 minutes"}),
            pytest.raises(gf.InputError, match=refusal),
        ):
            gf.Engine(client, device="cpu")
        for settings, patience in [({}, 15), ({"frozen_after": "30 s"}, 30)]:
            with open_engine(client, **settings) as engine:
                assert engine._backend.group._patience == patience
    with dask.config.set({"gpuflow.frozen-after": "1 day"}), gf.Engine(workers=1, device="cpu"):
        assert int(gf.arange(4).sum()) == 6


@pytest.mark.parametrize("is_at_work", [True, False])
def test_work_counts_as_the_heartbeat_that_dask_waits_for(is_at_work, monkeypatch):
    monkeypatch.setattr(membership, "_PROBE_SECONDS", 0.01)
    monkeypatch.setattr(membership, "_used_by", Mock(side_effect=[0, is_at_work]))
    worker, lost = Mock(address="silent", last_seen=0, nanny=None, host="here"), []
    scheduler = Mock(workers={"silent": worker}, ip="here", restart_workers=AsyncMock())
    scheduler.rpc().identity.side_effect = OSError

    async def call_roll():
        membership.Membership(scheduler, lost.append).call(patience=1)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(call_roll())
    assert (worker.last_seen > 0, lost) == ((True, []) if is_at_work else (False, ["silent"]))


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [2, 3])
def test_a_kill_in_the_middle_of_an_nccl_graph_is_survived(workers):
    with nccl_cluster(workers) as client, open_engine(client, "cuda", transport="nccl") as engine:
        address, pid = last_worker(client)
        act = once_iterating(
            engine, lambda: time.sleep(0.5) or os.kill(pid, signal.SIGKILL), "checkpoints"
        )
        with one_warning(f"{address} was lost.*from a checkpoint"), act:
            count_up(1001)
        assert total(engine, "graphs_replayed") and not total(engine, "bytes_staged")
        assert_nothing_left(client)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["join", "exchange"])
def test_a_kill_while_nccl_connects_leaves_nothing_waiting(call):
    with nccl_cluster(3) as client, open_engine(client, "cuda", transport="nccl"):
        address = doom(client, f"gpuflow_workers.transports.nccl_ffi.Handle.{call}")
        with one_warning(f"{address} was lost"):
            count_up(11)
        assert_nothing_left(client)
