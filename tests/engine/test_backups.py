"""Whatever the engine has computed outlives a worker, and the client keeps none of it."""

import os
import weakref
from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.engine.cluster import progress, protection
from gpuflow.engine.cluster.backups import keepers_for
from gpuflow_workers.service import plugin
from gpuflow_workers.support.host_memory import memory_limit
from gpuflow_workers.transports import parcels
from tests.conftest import cpu_cluster, on
from tests.engine.harm import (
    assert_nothing_left,
    doom,
    doom_after_a_checkpoint,
    kill,
    last_member,
    last_worker,
    one_warning,
    open_engine,
)
from tests.helpers import T, assert_same, total

N = 3000
RAMP = np.arange(float(N))


@pytest.fixture(params=["backed up", "made again"])
def way(request, monkeypatch):
    """Takes the choice from the clock."""
    monkeypatch.setattr(
        protection.Protection, "_is_worth_it", lambda *args: request.param == "backed up"
    )
    return request.param


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(protection.Protection, "_is_worth_it", lambda *args: True)


def counted_up(x, steps=2):
    return gf.loop(lambda x: x + 1, x, steps=steps).persist()


def streamed(x):
    """It cannot be made again."""
    return gf.loop(lambda x: x + gf.feed(iter([2.0]), like=0.0), x, steps=1).persist()


def test_results_of_loops_solvers_and_functions_outlive_one_worker_after_another(client, way):
    tall, offset = np.column_stack([RAMP, -RAMP]), [1.0]
    with open_engine(client) as engine:
        solved = gf.linalg.cg(T(N), gf.sync_in(T(N) @ RAMP), rtol=1e-13)[0].persist()
        chain = gf.sync_in(RAMP)
        for _ in range(30):
            chain = (chain + 1).persist()
        arrays = [
            (counted_up(RAMP), RAMP + 2),
            (counted_up(gf.sync_in(tall, split=gf.split.Cyclic(7))), tall + 2),
            (counted_up(gf.sync_in(tall).T), tall.T + 2),
            (counted_up(gf.sync_in(RAMP, split=gf.split.GBlock([0, 1, N - 1]))), RAMP + 2),
            (gf.on_host(lambda x: x + offset[0], RAMP, like=RAMP).persist(), RAMP + 1),
            (gf.map_blocks(np.negative, RAMP, like=RAMP).persist(), -RAMP),
            (streamed(RAMP), RAMP + 2),
            (chain, RAMP + 30),
            (solved, RAMP),
        ]
        offset[0] = 1000.0
        diagonal = gf.csr((counted_up(RAMP), (np.arange(N), np.arange(N))))
        assert (total(engine, "backup_bytes") > 10 * RAMP.nbytes) == (way == "backed up")
        for is_last in (False, True):  # the first recovery uses none of them
            kill(client, *last_member(engine))
            with one_warning("goes on"):
                assert float(gf.arange(N).sum()) == RAMP.sum()
            for array, expected in arrays if is_last else ():
                assert_same(array.compute(), expected, digits=6)
        assert_same(diagonal.diagonal().compute(), RAMP + 2)
        del arrays, array, chain, solved, diagonal
        assert_nothing_left(client)


def test_a_chain_of_any_length_is_made_again_in_little_memory(client, monkeypatch):
    monkeypatch.setattr(protection.Protection, "_is_worth_it", lambda *args: False)
    with open_engine(client, memory_limit=40 * RAMP.nbytes):
        x = gf.sync_in(RAMP)
        for _ in range(1100):  # past Python's limit on recursion
            x = (x + 1).persist()
        kill(client, *last_worker(client))
        with one_warning("goes on"):
            assert_same(x.compute(), RAMP + 1100)


def test_a_python_loop_keeps_one_backup(client, always):
    with open_engine(client) as engine:
        x = gf.sync_in(RAMP)
        for _ in range(20):
            x = counted_up(x)
        assert total(engine, "backup_bytes") == 2 * RAMP.nbytes


def test_backups_take_their_share_of_the_time_and_no_more(client):
    with open_engine(client) as engine:
        counted_up(RAMP)
        backend, x = engine._backend, counted_up(RAMP)
        is_worth_it = backend._protection._is_worth_it
        for own, in_all, verdict in [(60, 60, True), (0.01, 60, False), (60, 0.01, False)]:
            x._value.data.lineage.seconds, backend.busy_seconds = own, in_all
            backend._protection._spent = 0
            assert is_worth_it([x._value.data]) == verdict


def test_a_value_that_is_lost_with_its_backup_is_named(client):
    with open_engine(client):
        x, kept = streamed(RAMP), streamed(RAMP).checkpoint()
        later = (x + 1).persist()
        doomed = sorted(client.run(os.getpid).items())[1:]
        for address, pid in doomed:
            kill(client, address, pid)
        line = rf"the array float64\[{N}\] of .*test_backups.py:\d+"
        for lost in (x, later):
            with pytest.raises(gf.WorkerLost, match=f"{doomed[0][0]}.* were lost.*{line}.*backup"):
                lost.compute()
        assert_same(kept.compute(), RAMP + 2)


def test_a_small_value_lets_go_of_a_large_source_and_still_survives(client):
    dense = sparse.csr_array(np.ones((N, 200)))
    with open_engine(client):
        A = gf.csr(dense)
        source = weakref.ref(A._sparse.pattern.stored.lineage.parents[0])
        y, corner = (A @ np.ones(200)).persist(), A[:, :2]
        assert corner.nnz == 2 * N and source() is not None
        del A
        assert float(gf.arange(3).sum()) == 3
        assert source() is None
        kill(client, *last_worker(client))
        with one_warning("goes on"):
            assert_same(y.compute(), np.full(N, 200.0))
        assert (corner.to_scipy() != dense[:, :2]).nnz == 0


def test_backups_give_way_to_work_that_needs_their_memory(client):
    with open_engine(client, memory_limit=1_000_000) as engine:
        x = streamed(np.zeros(60_000))
        assert total(engine, "backup_bytes") == 2 * 480_000
        assert not gf.zeros(300_000).compute().any()
        assert total(engine, "backup_bytes") == 0
        kill(client, *last_worker(client))
        with pytest.raises(gf.WorkerLost, match="gave way to other work"):
            x.compute()


def test_backups_fit_the_host_where_dasks_limits_add_up_to_more():
    def limits(dask_worker):
        return [
            runtime.host_limit for runtime in dask_worker.plugins[plugin.NAME].runtimes.values()
        ]

    with cpu_cluster(2, memory_limit=memory_limit()) as client, open_engine(client):
        assert float(gf.sync_in(RAMP).sum()) == RAMP.sum()
        assert 0 < sum(map(sum, client.run(limits).values())) < memory_limit()


def test_a_value_with_no_room_for_a_backup_is_still_right(client):
    with open_engine(client, memory_limit=1_000_000), one_warning("no memory left for a backup"):
        assert (streamed(gf.zeros(135_000)).compute() == 2).all()


def test_the_client_keeps_what_a_single_worker_has_computed(way):
    with cpu_cluster(1) as client, open_engine(client):
        x, y = counted_up(RAMP), streamed(RAMP)
        corner = gf.csr(sparse.csr_array(np.ones((N, 200))))[:, :2]
        assert corner.nnz == 2 * N
        kill(client, *last_worker(client))
        with one_warning("goes on"):
            both = (x + y).persist()
        address = doom_after_a_checkpoint(client)
        with one_warning(f"{address} was lost.*from a checkpoint"):
            assert_same(counted_up(both, 300_000).compute(), 2 * RAMP + 300_004)
        assert corner.sum() == 2 * N


def test_checkpoints_stay_on_the_workers(client, monkeypatch):
    sizes, rest = [], progress._rest

    def measured(compiled, inputs, saved, *others):
        sizes.extend(piece.values.size for piece in saved.pieces.values())
        return rest(compiled, inputs, saved, *others)

    monkeypatch.setattr(progress, "_rest", measured)
    with open_engine(client):
        doom_after_a_checkpoint(client)
        with one_warning("from a checkpoint"):
            assert_same(counted_up(RAMP, 300_000).compute(), RAMP + 300_000)
        assert set(sizes) == {1}
        assert_nothing_left(client)


@pytest.mark.parametrize("call", [1, 2])
def test_a_kill_in_the_middle_of_a_backup_loses_nothing(client, call):
    with open_engine(client, replay_limit="1 kB"):
        doom(client, "gpuflow_workers.transports.parcels._carry", call)
        items = iter(np.ones(6))
        with one_warning("goes on"):
            x = gf.loop(lambda x: x + gf.feed(items, like=0.0), RAMP, steps=6).persist()
        assert_same(x.compute(), RAMP + 6)
        del x
        assert_nothing_left(client)


@pytest.mark.parametrize("count", range(2, 7))
def test_a_keeper_is_on_another_host_if_there_is_one(count):
    for hosts in product("abc", repeat=count):
        keepers = keepers_for(hosts)
        assert all(keeper != rank for rank, keeper in enumerate(keepers))
        if len(set(hosts)) > 1:
            assert all(hosts[keeper] != host for host, keeper in zip(hosts, keepers, strict=True))
        if len(set(hosts)) == 1 or 2 * max(Counter(hosts).values()) <= count:
            assert sorted(keepers) == list(range(count))


@on("cpu-3", "cpu-comms", "cuda-nccl")
def test_objects_of_any_size_cross_the_transport(engine):
    def exchange(rank):
        def parcel(sender, receiver):
            length = (parcels._AT_ONCE + 5) * (sender < receiver)
            return [np.full(length, sender + 1, np.uint8), np.eye(3, order="F")[:, :receiver]]

        store, gang, transport = rank
        outgoing = {peer: parcel(gang.rank, peer) for peer in range(gang.size)}
        came = parcels.exchange_objects(store.device, gang, transport, outgoing)
        return [all(map(np.array_equal, came[peer], parcel(peer, gang.rank))) for peer in outgoing]

    assert engine._backend.ask(exchange) == [[True] * engine.workers] * engine.workers


def test_a_backup_is_no_job_and_moves_nothing_out(client, always):
    with open_engine(client) as engine:
        b = gf.sync_in(np.ones(N)).persist()
        before = total(engine, "bytes_out")
        x, _ = gf.linalg.cg(T(N), b, rtol=1e-6)
        job = engine.stats().jobs[0]
        assert (job["kind"], job["converged"]) == ("cg", True)
        assert total(engine, "bytes_out") - before < 1000
        assert total(engine, "backup_bytes") >= 2 * RAMP.nbytes and len(x) == N
