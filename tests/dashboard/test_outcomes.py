"""No view shows a job as going well if it has failed, diverged or is not being heard from."""

import inspect
import io
import os
import re
import signal
import threading
from collections import Counter
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import gpuflow as gf
from gpuflow.dashboard.board import Board
from gpuflow.dashboard.jobs import Title
from gpuflow.dashboard.prometheus import Collector
from tests.conftest import cpu_cluster, on
from tests.dashboard.test_record import ENDLESS, named, running
from tests.dashboard.test_scheduler import scrape
from tests.engine.harm import eventually, last_worker
from tests.helpers import T

SHORT = "unconverged", "stopped short of its target"
DONE, DIVERGED = ("done", "done"), ("diverged", "diverged")


def scaled(factor, target=None, steps=100, until=None, start=1.0):
    def step(x):
        gf.watch(abs(x), target)
        return factor * x

    return gf.loop(step, gf.sync_in(np.full(4, start)), steps=steps, until=until)


def halved(steps, until):
    return gf.loop(lambda x: x / 2, gf.sync_in(np.ones(4)), steps=steps, until=until)


def solves(maxiter):
    A = gf.csr(T(50))
    return gf.loop(lambda x: gf.linalg.cg(A, x, maxiter=maxiter)[0], np.ones(50), steps=2)


LOOPS = {
    "overflowing": (lambda: scaled(1e10, 1e-3), DIVERGED),
    "growing": (lambda: scaled(1.4, 1e-3), DIVERGED),
    "growing with no target": (lambda: scaled(1.4), DIVERGED),
    "slow": (lambda: scaled(0.99, 1e-3), SHORT),
    "out of steps": (lambda: halved(5, lambda x: x.max() < 1e-3), SHORT),
    "out of time": (lambda: halved(99, lambda x: (x.max() < 1e-3) | (x[0] == 0.25)), SHORT),
    "out of steps, unwatched": (
        lambda: halved(5, lambda x: (x < 1e-3).all()),
        ("unconverged", "stopped at its step limit"),
    ),
    "before a good one": (lambda: scaled(0.5, 1e-3) + scaled(1.4) + scaled(0.1, 1), DIVERGED),
    "of short solves": (lambda: solves(3), SHORT),
    "of solves": (lambda: solves(99), DONE),
    "fast": (lambda: scaled(0.5, 1e-3), DONE),
    "with no target": (lambda: scaled(0.99), DONE),
    "growing below its target": (lambda: scaled(1.4, 1, start=1e-30), DONE),
    "ended by its condition": (lambda: halved(99, lambda x: (x < 1e-3).all()), DONE),
    "ended at its last step": (lambda: halved(10, lambda x: x.max() < 1e-3), DONE),
    "watched a step late": (lambda: scaled(0.5, 1e-3, until=lambda x: x.max() < 1e-3), DONE),
    "of no steps": (lambda: halved(0, lambda x: x.max() < 1e-3), DONE),
}


def here(offset=0):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + offset}"


def ending(engine, name, kind=None):
    job = named(engine, name, kind)
    return job["state"], job["outcome"]


@on("cpu", "cpu-3")
def test_a_loop_is_done_only_if_it_got_where_it_was_going(engine):
    for name, (make, _) in LOOPS.items():
        with gf.job(name):
            make().persist()
    endings = {name: ending(engine, name, "loop") for name in LOOPS}
    assert endings == {name: expected for name, (_, expected) in LOOPS.items()}


@on("cpu")
def test_gmres_on_a_plateau_has_only_the_time_to_its_limit(engine):
    def look(x):
        if next(cycles) == 400:
            seen.append(engine.stats().jobs[0])
            raise InterruptedError

    n, cycles, seen = 40_000, count(1), []
    b = 0.1 + np.random.default_rng(0).normal(size=n)
    b[::2] += 1
    with pytest.raises(InterruptedError):
        gf.linalg.gmres(T(n), b, restart=3, maxiter=8000, callback=look, callback_type="x")
    (job,) = seen
    assert job["trend"] == "stalled" and job["is_upper_bound"]
    assert job["progress"] == job["iterations"] / 24_000
    assert job["seconds_left"] <= job["seconds"] / job["progress"]


@on("cpu", "cpu-3")
def test_an_error_has_the_users_line_that_raised_it(engine):
    def helper(x):
        return np.linalg.inv(np.outer(x, x))[0]

    line = here(-2)

    def tapped(x):
        gf.tap(helper, x)
        return x

    def fed(x):
        return x + gf.feed(map(helper, [np.zeros(3)]), like=np.zeros(3))

    x = gf.sync_in(np.zeros(3))
    for array in (
        gf.on_host(lambda x: helper(x), x, like=x),
        gf.map_blocks(helper, x, like=x),
        gf.loop(tapped, x, steps=1),
        gf.loop(fed, x, steps=1),
    ):
        with pytest.raises(np.linalg.LinAlgError):
            array.compute()
        job = engine.stats().jobs[0]
        assert (job["state"], job["outcome"]) == ("failed", "LinAlgError: Singular matrix")
        assert job["raised_at"] == line


@on("cpu", "cpu-3")
def test_an_error_after_the_gang_fails_the_last_job_of_its_block(engine):
    with pytest.raises(KeyError), gf.job("outer"):
        for _ in range(3):
            with gf.job("inner"):
                float(gf.zeros(3).sum())
        raise KeyError("late")
    line = here(-1)
    with pytest.raises(KeyError), gf.job("with no job"):
        raise KeyError("idle")
    failed, *others = (job for job in engine.stats().jobs if job["name"] == "inner")
    assert (failed["state"], failed["outcome"]) == ("failed", "KeyError: 'late'")
    assert (failed["runs"], failed["raised_at"]) == (1, line)
    assert {job["state"] for job in others} == {"done"} and sum(job["runs"] for job in others) == 2

    with pytest.raises(gf.NotConverged), gf.job("short"):
        gf.pagerank(abs(T(50)), maxiter=2)
    assert ending(engine, "short") == ("unconverged", "not converged (maxiter)")
    with pytest.raises(gf.InputError, match="negative"):
        gf.pagerank(T(50))
    assert engine.stats().jobs[0]["state"] == "failed"


@pytest.fixture
def newest_client():
    """A process serves the metrics of its latest scheduler only, which a shared one may not be."""
    with cpu_cluster(2) as client:
        yield client


@pytest.fixture
def scraped_engine(newest_client):
    with gf.Engine(newest_client, device="cpu") as engine:
        yield engine


def test_metrics_count_a_job_by_its_last_state(scraped_engine):
    engine = scraped_engine
    before = scrape(engine)
    with pytest.raises(gf.Error, match="wrong"):
        gf.check(False, gf.zeros(3), "wrong").compute()
    scaled(1.4).persist()
    scaled(0.99, 1e-3).persist()
    engine.stats()  # it waits until the board has been told
    after = scrape(engine)
    ended = {key[1]: after[key] - before[key] for key in after if "jobs_ended_total" in key[0]}
    assert +Counter(ended) == {"failed": 1, "diverged": 1, "unconverged": 1}


def test_late_verdicts_part_their_jobs_from_the_rest_and_no_counter_falls():
    def run(gang):
        board.submit(gang, Title("", "cg", "script.py:1"), "owner", ["worker"])
        board.end(gang, "done")

    def done():
        (ended,) = (each for each in collector.collect() if each.name == "gpuflow_jobs_ended")
        return next(each.value for each in ended.samples if each.labels["outcome"] == "done")

    collector = Collector(board := Board())
    run("a")
    run("b")
    assert done() == 2 and board.present_id("b") == "a"
    board.conclude("a", "not converged", False)  # another client's job has ended meanwhile
    assert done() == 2
    run("c")
    run("d")
    board.fail("d", "Error", None)
    rows = [(job["id"], job["state"], job["runs"]) for job in board.history()["jobs"]]
    assert sorted(rows) == [("a", "unconverged", 1), ("b", "done", 2), ("d", "failed", 1)]
    assert done() == 2


def test_every_view_names_a_frozen_worker(scraped_engine):
    engine = scraped_engine

    def step(t):
        gf.watch(np.exp(-0.01 * t.sum()))
        return t + 1

    (address, pid), screen = last_worker(engine._backend.client), io.StringIO()
    x = gf.loop(step, gf.sync_in(np.zeros(2), split=gf.split.Block()), steps=ENDLESS)
    with gf.progress(file=screen), running(engine, x, lambda job: job["trend"] == "converging"):
        os.kill(pid, signal.SIGSTOP)
        try:
            said = f"no word from worker {address.split('://')[1]} for"
            eventually(lambda: said in screen.getvalue(), screen.getvalue)
            stats, scraped = engine.stats(), scrape(engine)
        finally:
            os.kill(pid, signal.SIGCONT)
        eventually(lambda: engine.stats().jobs[0]["trend"] == "converging", "it is still silent")
    job = stats.jobs[0]
    assert address in job["silent"] and (job["trend"], job["seconds_left"]) == ("", None)
    assert len(stats) == 2 and stats[address]["iterations"] > 0
    assert scraped["gpuflow_job_silent_seconds",] > 3
    assert ("gpuflow_job_left_seconds",) not in scraped


@on("cpu", "cpu-2")
def test_a_bar_ends_as_its_work_did(engine):
    def last_line(work):
        screen = io.StringIO()
        with suppress(KeyError), gf.progress(file=screen, leave=True):
            work()
        return screen.getvalue().split("\r")[-1]

    def solve(maxiter):
        x, _ = gf.linalg.cg(T(50), gf.sync_in(np.ones(50)), maxiter=maxiter)
        return x.compute()

    assert re.match(r"loop +99%.* diverged, 100 iterations", last_line(scaled(1.4).compute))
    assert re.match(r"cg +99%.* not converged \(maxiter\), 3 it", last_line(lambda: solve(3)))
    assert last_line(lambda: None).split() == ["done"]
    assert re.match(r"cg 100%.* done", last_line(lambda: solve(99)))
    assert last_line(lambda: {}[len(solve(99))]).split()[-1] == "failed"


@on("cpu")
def test_a_bar_says_when_the_scheduler_is_silent(engine, monkeypatch):
    screen, answer = io.StringIO(), threading.Event()
    monkeypatch.setattr("gpuflow.observe.progress.SILENT_SECONDS", 0.1)
    monkeypatch.setattr(engine._backend, "live_jobs", lambda ended: answer.wait() and [])
    with gf.progress(file=screen, leave=True):
        eventually(lambda: "no word from the scheduler for" in screen.getvalue(), screen.getvalue)
    answer.set()
    assert screen.getvalue().split("\r")[-1].strip() == "no word from the scheduler"
