import threading
import time
from contextlib import contextmanager
from functools import partial

import dask.config
import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.devices.staging import CHUNK_BYTES
from tests.conftest import on
from tests.helpers import on_host, total


@contextmanager
def held_up(pool, index, device):
    """Work that does not end before this does."""
    gate = threading.Event()
    if device == "cuda":
        pool[index].launch_host_func(lambda _: gate.wait(60), None)
    else:
        pool.submit(index, gate.wait, 60)
    try:
        yield
    finally:
        gate.set()


def test_it_grows_and_shrinks_and_the_rest_keep_their_identity(device):
    pool = gf.StreamPool(device=device)
    assert (len(pool), pool.add(), pool.add(3)) == (0, 1, 4)
    streams, events = list(pool), [pool.event(i) for i in range(4)]
    assert pool.remove() == 3 and len(set(map(id, streams))) == 4
    assert all(pool[i] is streams[i] and pool.event(i) is events[i] for i in range(3))
    assert (pool.remove(10), pool.remove(), pool.add(2), pool.clear()) == (0, 0, 2, 0)
    pool.add(2)
    for method in (pool.__getitem__, pool.event, pool.record, pool.wait, pool.wait_event):
        with pytest.raises(IndexError, match="no stream 2 in a pool of 2"):
            method(2)
    with pytest.raises(gf.InputError, match="count must be a whole number of 0 or more"):
        pool.add(-1)


def test_an_event_stands_for_the_work_before_it_alone(device, xp):
    pool, x = gf.StreamPool(1, device=device), xp.zeros(2)
    on_host(x)
    pool.wait_event(0)  # never recorded
    pool.submit(0, x.fill, 1)
    pool.record(0)
    with held_up(pool, 0, device):
        pool.submit(0, x.fill, 2)
        later = pool.mark(0)
        pool.wait_event(0)
        assert not later.done and on_host(x).tolist() == [1, 1]
    pool.wait(0)
    assert later.done and on_host(x).tolist() == [2, 2]


def test_a_stream_waits_for_another_without_the_host(device, xp):
    pool, x, y = gf.StreamPool(2, device=device), xp.ones(5), xp.zeros(5)
    xp.add(x, x, y), on_host(y)  # loading a kernel waits for the whole GPU
    with held_up(pool, 0, device):
        pool.submit(0, x.fill, 7)
        pool.follow(1, pool.record(0))
        pool.submit(1, xp.add, x, x, y)
        assert not pool.record(1).done
    assert pool.remove() == 1 and on_host(y).tolist() == [14] * 5


def test_an_error_in_a_streams_work_is_raised_once_by_the_wait_for_it(device):
    pool, done = gf.StreamPool(2, device=device), []
    pool.submit(0, done.append, "before")
    pool.record(0)
    pool.submit(0, divmod, 1, 0)
    pool.submit(0, done.append, "skipped")
    pool.wait_event(0)
    pool.wait(1)
    with pytest.raises(ZeroDivisionError):
        pool.wait_all()
    pool.submit(0, done.append, "after")
    pool.wait(0)
    assert done == ["before", "after"]


@pytest.mark.parametrize(
    ("elements", "streams"), [(10, 3), (2, 4), (0, 2), (1_000_003, 8), (CHUNK_BYTES + 5, 2)]
)
def test_striped_copies_are_exact(device, xp, elements, streams):
    pool, source = gf.StreamPool(streams, device=device), np.random.default_rng(0).random(elements)
    there, again, back = xp.zeros(elements + 1), xp.zeros(elements), np.zeros(elements + 1)
    pool.copy(there[:-1], source)
    pool.copy(again, there[:-1])
    pool.copy(back[:-1], again)
    assert np.array_equal(back[:-1], source) and back[-1] == 0 == there[-1]


def test_a_copy_follows_the_work_of_every_stream(device, xp):
    pool, x, y = gf.StreamPool(2, device=device), xp.zeros(4), np.zeros(4)
    on_host(x + 1)
    pause = partial(pool[0].launch_host_func, time.sleep) if device == "cuda" else time.sleep
    pool.submit(0, pause, 0.2)
    pool.submit(0, x.fill, 1)
    pool.copy(y, x)
    assert y.tolist() == [1] * 4


def test_a_copy_may_overlap_and_is_refused_if_it_would_mislead(device, xp):
    pool, x = gf.StreamPool(3, device=device), xp.arange(10)
    pool.copy(x[1:], x[:-1])
    assert on_host(x).tolist() == [0, *range(9)]
    for target, source, cause in [
        (x, np.zeros(10), r"float64\[10\] into int64\[10\]"),
        (x[::2], np.arange(5), "contiguous"),
        (xp.zeros((2, 3)), np.zeros((3, 2)).T, "same order"),
        (np.frombuffer(bytes(80), int), x, "read-only"),
        (x, [0] * 10, "not this list"),
    ]:
        with pytest.raises(gf.InputError, match=cause):
            pool.copy(target, source)
    with pytest.raises(gf.InputError, match="no stream to copy on"):
        gf.StreamPool(device=device).copy(x, np.arange(10))


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
@pytest.mark.parametrize("streams", [None, 3])
def test_large_arrays_sync_in_as_they_were_at_the_call_and_out_exactly(engine, streams):
    random = np.random.default_rng(0)
    hosts = [random.random(700_001), random.random((100_003, 3)), random.random((3, 100_003)).T]
    with dask.config.set({"gpuflow.transfer-streams": streams}):
        opened = gf.Engine(engine._backend.client, device=engine.device)
    with opened:
        before, originals = total(opened, "bytes_in"), [host.copy() for host in hosts]
        arrays = list(map(gf.sync_in, hosts))
        for host in hosts:
            host[...] = 0
        for negated, original in zip(gf.sync_out(*(-x for x in arrays)), originals, strict=True):
            assert np.array_equal(negated, -original)
        assert all(map(np.array_equal, gf.sync_out(*arrays), originals))
        assert total(opened, "bytes_in") - before == sum(host.nbytes for host in hosts)


@on("cuda")
def test_cupy_arrays_come_in_without_the_host_and_after_their_streams_work(engine):
    import cupy

    pool, x = gf.StreamPool(1), cupy.zeros((2000, 2))
    on_host(x.sum())
    with pool[0]:
        pool[0].launch_host_func(time.sleep, 0.2)
        x.fill(7)
        array = gf.sync_in(x)
        x.fill(0)
    assert array.sum(axis=0).compute().tolist() == [14000] * 2 and total(engine, "bytes_in") == 0
