"""The waits, the timelines and the memory of two workers, over shared memory and over NCCL."""

import gc
import time
from collections import namedtuple

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on
from tests.dashboard.test_record import ENDLESS, each_worker, running
from tests.dashboard.test_scheduler import get
from tests.engine.harm import eventually
from tests.helpers import T, total

ROWS = 2_000_000
KINDS = "array_bytes", "matrix_bytes", "working_bytes"
Span = namedtuple("Span", "stream doing label start end")


def allocated(engine):
    """By worker, what the GPU's allocator has handed out."""

    def used_bytes():
        import cupy

        gc.collect()  # an earlier test's arrays must not be freed between two readings
        return cupy.get_default_memory_pool().used_bytes()

    return engine._backend.client.run(used_bytes) if engine.device == "cuda" else {}


def waits(job):
    return np.array([seconds["peer"] for seconds in each_worker(job, "seconds")])


def has_sampled_and_waited(job):
    """Under NCCL the 32nd run of iterations is the first sampled, and waits count from there."""
    return all(each_worker(job, "timeline")) and waits(job).all()


@on("cpu-2", "cuda-nccl")
def test_the_record_has_each_workers_waits_timeline_and_memory(engine):
    def step(x):
        y = A @ x + 1
        return y / y.sum()

    eventually(lambda: not total(engine, "working_bytes"), "an earlier plan is still there")
    counted, before = engine.stats(), allocated(engine)
    A = gf.csr(T(ROWS), split=gf.split.Block())
    start = gf.sync_in(gf.random(ROWS, seed=0), split=gf.split.Block()).persist()
    began = time.monotonic()
    with running(engine, gf.loop(step, start, steps=ENDLESS), has_sampled_and_waited) as job:
        eventually(lambda: (waits(engine.stats().jobs[0]) > waits(job)).all(), "no more waiting")
        metrics, after, page = engine.stats(), allocated(engine), get(engine)
    elapsed = time.monotonic() - began

    assert len(job["workers"]) == 2 and set(job["workers"]) == set(metrics)
    for address, share in job["workers"].items():
        seconds, own = share["seconds"], metrics[address]
        assert min(seconds.values()) >= 0 and seconds["compute"] > 0
        assert seconds["host"] == seconds["feed"] == seconds["tap"] == 0
        assert sum(seconds.values()) <= elapsed
        assert own["peer_seconds"] > counted[address]["peer_seconds"]
        assert (share["rows"], share["halo_bytes"]) == (ROWS // 2, 8)
        assert share["entries"] == (3 * ROWS - 2) // 2

        spans = {span.label: span for span in map(Span._make, share["timeline"])}
        halo, gather = spans["halo"], spans["all-gather"]
        inner, outer = spans["product + reduce, before the halo"], spans["product + reduce"]
        assert {label for label in spans if spans[label].doing == "peer"} == {"halo", "all-gather"}
        assert halo.stream != inner.stream == outer.stream
        assert all(0 <= span.start < span.end < job["seconds"] for span in (halo, inner, gather))
        assert max(halo.end, inner.end) <= outer.start <= outer.end <= gather.start
        assert gather.end <= spans["update"].start < spans["update"].end

        held = {kind: own[kind] - counted[address][kind] for kind in KINDS}
        assert held["array_bytes"] == pytest.approx(8 * ROWS // 2, rel=0.01)
        assert held["matrix_bytes"] > 0 and held["working_bytes"] >= 8 * ROWS // 2
        assert sum(held.values()) < own["budget_bytes"]
        if after:
            assert sum(held.values()) == pytest.approx(after[address] - before[address], rel=0.05)
    assert page.count(" GB/s") == 2 and "before the halo" in page
