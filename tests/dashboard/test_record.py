"""What `engine.stats()` says of jobs, on each kind of engine."""

import io
import json
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from scipy.sparse.linalg import cg as scipy_cg

import gpuflow as gf
from gpuflow.dashboard.board import KEPT_JOBS
from gpuflow_workers.contract.activity import MOST_POINTS
from gpuflow_workers.runtime.timeline import Sampler
from gpuflow_workers.transports.shared import SharedTransport
from tests.conftest import on, threaded_cluster
from tests.engine.harm import eventually
from tests.helpers import T, assert_same, total
from tests.workers.sparse.products import formats_of

WATCHED = ("cpu", "cpu-2", "cuda", "cuda-nccl")
ENDLESS = 10**15


def named(engine, name, kind=None):
    jobs = engine.stats().jobs
    return next((job for job in jobs if job["name"] == name and kind in (None, job["kind"])), None)


@contextmanager
def running(engine, array, until):
    """Gives the job once it is as wanted, and cancels it afterwards."""
    with gf.job("under test"):
        future = gf.sync_out(array, wait=False)
    seen = []

    def is_ready():
        seen[:] = [job for job in engine.stats().jobs[:1] if job["state"] == "running"]
        return seen and len(seen[0]["workers"]) == engine.workers and until(seen[0])

    try:
        eventually(is_ready, lambda: f"the job is {seen}")
        yield seen[0]
    finally:
        future.cancel()


def each_worker(job, key):
    return [share[key] for share in job["workers"].values()]


@on(*WATCHED, "cpu-comms")
def test_a_solves_curve_is_its_residuals(engine):
    A, b, expected = T(150), np.linspace(1, 2, 150), []
    scipy_cg(A, b, rtol=1e-3, callback=lambda x: expected.append(np.linalg.norm(b - A @ x)))
    with gf.job("line"):
        _, info = gf.linalg.cg(A, b, rtol=1e-3)
    job = named(engine, "line")
    assert (job["kind"], job["state"], job["outcome"]) == ("cg", "done", "converged")
    assert job["line"].startswith(__file__) and job["progress"] == 1
    assert job["iterations"] == info.iterations == len(expected)
    assert job["target"] == pytest.approx(1e-3)
    iterations, residuals = np.array(job["residuals"]).T
    assert len(iterations) > 3 and (np.diff(iterations) > 0).all()
    relative = np.array(expected)[iterations.astype(int) - 1] / np.linalg.norm(b)
    np.testing.assert_allclose(residuals, relative, rtol=1e-5, atol=1e-9)
    json.dumps(job)


@on("cpu", "cuda")
@pytest.mark.parametrize(
    "name", ["minres", "bicgstab", "gmres", "lsqr", "eigsh", "lobpcg", "pagerank"]
)
def test_every_algorithm_has_a_falling_curve_and_an_outcome(engine, name):
    A, random = T(200) + 0.2 * T(200).power(2), np.random.default_rng(0)
    with gf.job("mine"):
        if name == "pagerank":
            gf.pagerank(abs(A), alpha=0.99)
        elif name == "eigsh":
            gf.linalg.eigsh(A, 2, tol=1e-9)
        elif name == "lobpcg":
            gf.linalg.lobpcg(A, random.random((200, 2)), tol=1e-3, maxiter=999)
        else:
            getattr(gf.linalg, name)(A, random.random(200))
    job = named(engine, "mine", name)
    assert job["converged"] and job["outcome"] == "converged"
    assert job["residuals"][-1][1] <= min(1e-3, job["residuals"][0][1])


@on("cpu", "cpu-2")
def test_outcomes_name_their_cause(engine):
    with gf.job("short"):
        gf.linalg.cg(T(150), gf.sync_in(np.ones((150, 2))), maxiter=3)
    with gf.job("checked"), pytest.raises(gf.InputError):
        gf.linalg.cg(T(150), np.full(150, np.nan))
    with gf.job("raising"), pytest.raises(ZeroDivisionError):
        gf.on_host(lambda x: 1 / 0, gf.zeros(3), like=np.zeros(3)).compute()
    with running(engine, gf.loop(lambda x: x + 1, gf.zeros(9), steps=ENDLESS), bool):
        pass
    eventually(lambda: named(engine, "under test")["state"] == "cancelled", "it runs on")
    jobs = [named(engine, "short", "cg"), named(engine, "checked", "cg"), named(engine, "raising")]
    assert [(job["state"], job["outcome"], job["converged"]) for job in jobs] == [
        ("unconverged", "2 of 2 columns not converged (maxiter)", False),
        ("failed", "InputError: b has a NaN or an infinity", None),
        ("failed", "ZeroDivisionError: division by zero", None),
    ]


@on("cpu", "cuda", "reference")
def test_a_users_loop_is_watched_by_its_condition_or_by_a_call(engine):
    def told(x):
        gf.watch(abs(x), target=1e-9)
        return 0.9 * x

    x = np.array([1.0, -2.0, 0.5], np.float32)
    with gf.job("implied"):
        ended = gf.loop(lambda x: 0.9 * x, x, steps=999, until=lambda x: abs(x).max() < 1e-5)
        assert abs(ended.compute()).max() < 1e-5
    with gf.job("told"):
        np.testing.assert_allclose(gf.loop(told, x, steps=75), 0.9**75 * x, rtol=1e-4)

    def timed(state):
        return state[0] + 0.5, state[1]

    with gf.job("timed"):
        assert float(gf.loop(timed, (0.0, 9.0), steps=99, until=lambda s: s[0] >= s[1])[0]) == 9
    with gf.job("rising"):
        assert float(gf.loop(lambda t: t + 0.5, 0.0, steps=999, until=lambda t: t >= 50)) == 50
    if engine.device == "reference":
        assert engine.stats().jobs == []
        return
    for name, lag, target in (("implied", 0, 1e-5), ("told", 1, 1e-9)):
        iterations, residuals = np.array(named(engine, name)["residuals"]).T
        np.testing.assert_allclose(residuals, 2 * 0.9 ** (iterations - lag), rtol=1e-4)
        assert named(engine, name)["target"] == pytest.approx(target)
    assert named(engine, "rising")["residuals"] == named(engine, "timed")["residuals"] == ()
    assert named(engine, "rising")["iterations"] == 100


@on("cpu")
def test_the_outermost_watched_loop_gives_the_curve(engine):
    def halve(x):
        return gf.linalg.cg(lambda v: 2 * v, x)[0]

    with gf.job("outer"):
        gf.loop(halve, np.ones(4), steps=99, until=lambda x: x.max() < 0.1).compute()
    assert named(engine, "outer")["residuals"] == ((1, 0.5), (2, 0.25), (3, 0.125), (4, 0.0625))


@on("cpu", "cpu-2")
def test_a_failure_is_kept_apart_from_its_lines_successes(engine):
    def step(x):
        gf.tap(lambda x: 1 / 0, x)
        return x

    with gf.job("sweep"):
        for maxiter in (999, 999, 999, 2, 999):
            gf.linalg.cg(T(150), np.ones(150), maxiter=maxiter)
    jobs = [job for job in engine.stats().jobs if (job["name"], job["kind"]) == ("sweep", "cg")]
    assert [(job["runs"], job["converged"]) for job in jobs] == [(4, True), (1, False)]
    with pytest.raises(ZeroDivisionError):
        gf.loop(step, 1.0, steps=ENDLESS).compute()
    job = engine.stats().jobs[0]
    assert (job["state"], job["outcome"]) == ("failed", "ZeroDivisionError: division by zero")


@on("cpu")
def test_a_later_loop_does_not_inherit_an_earlier_ones_ending(engine):
    x = gf.loop(lambda x: 0.99 * x, 1.0, steps=10**4, until=lambda x: x < 1e-6)
    x = gf.loop(lambda x: x + 1, x, steps=10**14)
    with running(engine, x, lambda job: job["iterations"] > 10**4) as job:
        assert job["progress"] < 1e-3 and job["seconds_left"] > 1e3 and not job["residuals"]


@on("reference")
def test_misuse_is_refused(engine):
    with pytest.raises(gf.Error, match=r"test_record.py:\d+: call gf.watch inside a loop's step"):
        gf.watch(1.0)
    with pytest.raises(gf.InputError, match="must be real"):
        gf.loop(lambda z: gf.watch(z) or z, 1j, steps=1)
    with pytest.raises(gf.InputError, match="must be a string"):
        gf.job(7)


@on(*WATCHED, "cpu-comms")
def test_a_running_job_has_progress_shares_and_a_timeline(engine):
    n, ranks = 4000, engine.workers
    A = gf.csr(T(n), split=gf.split.Block())
    x = gf.loop(lambda x: x - 0.1 * (A @ x), np.ones(n), steps=10**12)
    start = time.monotonic()
    with running(engine, x, lambda job: all(each_worker(job, "timeline"))) as job:
        metrics, elapsed = engine.stats(), time.monotonic() - start
    assert job["name"] == "under test" and job["line"].startswith(__file__)
    assert job["progress"] == job["iterations"] / 10**12 > 0 and job["seconds"] <= elapsed
    assert job["seconds_left"] > 1e4 and not job["is_upper_bound"]
    assert each_worker(job, "rows") == [n // ranks] * ranks
    assert sum(each_worker(job, "entries")) == 3 * n - 2
    assert each_worker(job, "halo_bytes") == [8 * (ranks > 1)] * ranks
    for address, share in job["workers"].items():
        own = metrics[address]
        assert own["rows"] == share["rows"] and own["working_bytes"] > 3 * 8 * n // ranks
        assert 0 < sum(share["seconds"].values()) <= elapsed
        spans = {label: (doing, end - start) for _, doing, label, start, end in share["timeline"]}
        assert all(0 <= seconds < elapsed for _, seconds in spans.values())
        assert spans["product"][0] == "compute" and spans["product"][1] > 0
        assert ("halo" in spans) == ("product, before the halo" in spans) == (ranks > 1)
    eventually(lambda: not total(engine, "working_bytes"), "the plan's memory is still counted")


@on("cpu", "cuda")
def test_bytes_moved_are_the_passes_over_vectors_and_the_matrix(engine):
    n = 5000
    A, b = gf.csr(T(n)), gf.sync_in(np.ones(n)).persist()

    def moved(solver, **options):
        before = total(engine, "bytes_moved")
        solver(A, b, rtol=0, **options)
        return total(engine, "bytes_moved") - before

    each = (moved(gf.linalg.cg, maxiter=27) - moved(gf.linalg.cg, maxiter=7)) / 20
    (prepared,) = formats_of(engine)
    read = prepared.caches["inner"].descriptor.read_arrays
    assert each == 10 * 8 * n + sum(array.nbytes for array in read if array is not None)
    # A step reads the basis twice, which on average has half of its columns.
    cycle = moved(gf.linalg.gmres, restart=40, maxiter=2) - moved(
        gf.linalg.gmres, restart=40, maxiter=1
    )
    assert 40 < cycle / 40 / (8 * n) < 60


@on("cpu", "cpu-2", "cuda")
@pytest.mark.parametrize("doing", ["feed", "tap", "host"])
def test_a_job_says_what_it_is_waiting_for(engine, doing):
    pause = threading.Event().wait

    def slowly(*args):
        threading.Event().wait(0.03)
        return 1.0

    def step(x):
        if doing == "tap":
            gf.tap(lambda _: pause(0.03), x)
            return x + 1
        items = iter(slowly, None)
        return x + (
            gf.feed(items, like=0.0) if doing == "feed" else gf.on_host(slowly, x, like=0.0)
        )

    def has_waited(job):
        first, *others = each_worker(job, "seconds")
        all_wait = all(seconds["peer" if doing == "host" else doing] > 0.1 for seconds in others)
        return first[doing] > 0.3 and all_wait and each_worker(job, "timeline")[0]

    with running(engine, gf.loop(step, gf.zeros(8), steps=ENDLESS), has_waited) as job:
        if doing == "tap":
            eventually(lambda: total(engine, "tap_items"), "no tap is queued")
    first = each_worker(job, "seconds")[0]
    assert doing in [span[1] for span in each_worker(job, "timeline")[0]]
    assert {name for name in ("feed", "tap", "host") if first[name]} == {doing}


@on("cpu-2", "cpu-comms", "cuda-nccl")
def test_the_peers_of_a_slow_worker_are_waiting(engine):
    def uneven(x):
        threading.Event().wait(0.02 * (len(x) == 3))
        return x

    def has_a_clear_lead(job):
        fast, slow = each_worker(job, "seconds")
        return fast["peer"] > slow["peer"] + 0.3

    x = gf.sync_in(np.ones(8), split=gf.split.GBlock([5, 3]))
    x = gf.loop(lambda x: x / gf.map_blocks(uneven, x, like=x).sum(), x, steps=ENDLESS)
    with running(engine, x, has_a_clear_lead) as job:
        fast, slow = each_worker(job, "seconds")
    assert fast["host"] < slow["host"]


@gf.kernel
def count_down(unit):
    unit.left -= 1
    return unit.left > 0


@on("cpu", "cuda")
def test_a_queue_has_its_occupancy_and_progress(engine):
    left = np.where(np.arange(100) < 90, 1, ENDLESS)
    done = gf.run_units(count_down, {"left": left}, capacity=32, max_steps=ENDLESS)
    with running(engine, done["left"], lambda job: job["progress"] == 0.9):
        eventually(lambda: total(engine, "queue_units") == 10, "ten units are left")
        assert total(engine, "queue_capacity") == 32
    eventually(lambda: not total(engine, "queue_capacity"), "the queue is still there")


@on("cpu")
def test_history_is_bounded(engine):
    with gf.job("long"):
        gf.loop(lambda x: 0.9999 * x, 1.0, steps=10**5, until=lambda x: x < 0).compute()
    iterations, residuals = np.array(named(engine, "long")["residuals"]).T
    assert MOST_POINTS // 2 <= len(iterations) <= MOST_POINTS and iterations[-1] == 10**5
    assert np.diff(iterations).max() < 10**5 / 64
    np.testing.assert_allclose(residuals, 0.9999**iterations)

    for _ in range(2 * KEPT_JOBS):
        assert float(gf.zeros(3).sum()) == 0
    assert [job["runs"] for job in engine.stats().jobs] == [2 * KEPT_JOBS, 1]
    for number in range(2 * KEPT_JOBS):
        with gf.job(f"{number}\x1b[2J\udc80" + "x" * 999):
            float(gf.zeros(3).sum())
    jobs = engine.stats().jobs
    assert len(jobs) == KEPT_JOBS and jobs[0]["name"] == "63?[2J?".ljust(200, "x")


@on("cpu", "cpu-2")
def test_a_bar_follows_the_running_job(engine):
    screen = io.StringIO()
    x = gf.loop(lambda x: (1 - 1e-12) * x, gf.sync_in(1.0), steps=ENDLESS, until=lambda x: x < 0.1)
    with gf.progress(file=screen), running(engine, x, bool):
        eventually(lambda: "residual 1.0e+00" in screen.getvalue(), screen.getvalue)
    assert "under test: loop   0%|" in screen.getvalue() and " iterations" in screen.getvalue()


@pytest.mark.alone
def test_ranks_that_must_be_in_step_sample_the_same_turns(monkeypatch):
    """As under NCCL, which cannot tell how long it has waited."""
    sampled, fetch = {}, Sampler.fetch

    def noted(self, stamps):
        sampled.setdefault(self, []).append(self._turns)
        fetch(self, stamps)

    monkeypatch.setattr(Sampler, "fetch", noted)
    monkeypatch.setattr(SharedTransport, "is_in_step", True)
    monkeypatch.setattr(SharedTransport, "waited", lambda self: None)
    with threaded_cluster(2) as client, gf.Engine(client, device="cpu") as engine:
        x = gf.loop(
            lambda x: x / x.sum(), gf.sync_in(np.ones(8), split=gf.split.Block()), steps=3000
        )
        assert_same(x, np.full(8, 1 / 8))
        assert all(own["peer_seconds"] > 0 for own in engine.stats().values())
    first, second = sampled.values()
    assert first == second and first[:2] == [32, 64]


@on("cuda")
def test_launches_are_in_named_ranges_for_profilers(engine, monkeypatch):
    from cupy.cuda import nvtx

    A, device, stack, seen = gf.csr(T(150)), engine._backend._runtime.device, [], set()
    launch = device.launch
    monkeypatch.setattr(nvtx, "RangePush", stack.append)
    monkeypatch.setattr(nvtx, "RangePop", stack.pop)
    monkeypatch.setattr(device, "launch", lambda *args: seen.add(tuple(stack)) or launch(*args))
    with gf.job("mine"):
        gf.linalg.cg(A, np.ones(150))
    assert ("mine: cg", "loop", "loop", "product + dot") in seen and not stack
