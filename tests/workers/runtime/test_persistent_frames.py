"""A small plan's frame stays between runs, and nothing of one run shows in another."""

import gc
import sys
import weakref
from contextlib import suppress
from functools import partial
from itertools import count, islice

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.devices.replay import runs
from gpuflow_workers.runtime import persistent_frames
from tests.conftest import on
from tests.engine.test_memory import budget
from tests.helpers import T, assert_same, total
from tests.workers.sparse.products import formats_of

N = 40


def idle(engine):
    return engine._backend._runtime.frames


def rotate(state):
    """A shift cannot be in place, so buffers trade places."""
    u, v = state
    roll = partial(gf.shift, periodic=True) if isinstance(u, gf.Array) else np.roll
    return roll(v, 1) + 1, roll(u, 2)


@on("cpu", "cpu-1", "cuda")
def test_later_runs_change_no_earlier_input_or_result(engine):
    hosts = [np.arange(N) + 100.0 * k for k in range(5)]
    inputs = [gf.sync_in(host).persist() for host in hosts]
    results = [gf.loop(lambda x: 2 * x, x, steps=3) for x in inputs]
    fetched = [result.compute() for result in results]
    for host, x, result, copy in zip(hosts, inputs, results, fetched, strict=True):
        assert np.array_equal(x.compute(), host)
        assert np.array_equal(result.compute(), 8 * host) and np.array_equal(copy, 8 * host)


@on("cpu", "cuda")
def test_a_loop_may_end_anywhere_whatever_it_did_last_time(engine):
    start = np.arange(N), -np.arange(N)
    for steps in (5, 5, 5, 6, 0, 0, 0, 1, 8, 8, 8, 9, 17, 32, 32, 32, 33, 100, 3, 64, 64, 64, 63):
        expected, before = start, total(engine, "iterations")
        for _ in range(steps):
            expected = rotate(expected)
        assert np.array_equal(gf.sync_out(*gf.loop(rotate, start, steps=steps)), expected)
        assert total(engine, "iterations") - before == steps


@on("cpu", "cuda")
def test_nested_loops_may_change_their_counts(engine):
    def outer(loop, turns, steps):
        def turn(state):
            return *rotate(loop(rotate, state[:2], steps=state[2])), state[2] + 3

        return loop(turn, (np.arange(N), -np.arange(N), steps), steps=turns)[:2]

    def plain(step, state, steps):
        for _ in range(steps):
            state = step(state)
        return state

    for counts in [(1, 4)] * 4 + [(1, 5), (0, 5), (2, 5), (2, 5), (2, 5), (2, 40), (3, 0), (1, 0)]:
        assert np.array_equal(gf.sync_out(*outer(gf.loop, *counts)), outer(plain, *counts))


@on("cpu", "cuda")
def test_arrays_of_any_order_and_dtype_come_in_and_go_out(engine):
    for k, order in enumerate("CFCF"):
        X = np.asarray(np.arange(3.0 * N).reshape(N, 3) * (k + 1j), order=order)
        mask, empty = np.arange(N) % (k + 2) == 0, np.zeros(0, np.int32)
        ours = gf.sync_in(X) * mask[:, None]
        found = gf.sync_out(ours, ours.T + np.float32(k), gf.sync_in(empty) + 1, ours.sum())
        expected = X * mask[:, None]
        assert all(map(np.array_equal, found, (expected, expected.T + k, empty, expected.sum())))


@on("cpu", "cuda")
def test_a_repeated_solve_captures_nothing_and_repeats_bit_for_bit(engine):
    A, b = gf.csr(T(N)), np.cos(np.arange(N))
    kept = [gf.linalg.cg(A, gf.sync_in(b))[0] for _ in range(4)]
    captured = total(engine, "graphs_captured")
    kept += [gf.linalg.cg(A, gf.sync_in(b))[0] for _ in range(10)]
    assert total(engine, "graphs_captured") == captured
    assert all(np.array_equal(x.compute(), kept[0].compute()) for x in kept)


@on("cpu", "cuda")
def test_a_failed_run_leaves_nothing_behind(engine):
    A, b = gf.csr(T(N)), np.ones(N)
    first, _ = gf.linalg.cg(A, b)
    for _ in range(3):
        with pytest.raises(gf.InputError, match="b has a NaN"):
            gf.linalg.cg(A, np.nan * b)
        assert np.array_equal(gf.linalg.cg(A, b)[0], first)


@on("cpu")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call_of_a_launch_leaves_the_engine_as_it_was(engine, monkeypatch):
    A, x, launch = gf.csr(T(N)), np.arange(N), engine._backend.launch

    def interrupted(countdown, *args):
        def profile(frame, event, _):
            if event == "call" and next(countdown) == 0:
                raise KeyboardInterrupt

        sys.setprofile(profile)
        try:
            return launch(*args)
        finally:
            sys.setprofile(None)

    product, expected = partial(gf.loop, A.__matmul__, x, steps=2), T(N) @ (T(N) @ x)
    for calls in count():
        product().compute()  # after this and the last, a run captures nothing
        result, countdown = product(), count(calls, -1)
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(engine._backend, "launch", partial(interrupted, countdown))
            result.compute()
        assert np.array_equal(result.compute(), expected)
        assert not total(engine, "working_bytes") and not engine._backend.live_jobs()
        if next(countdown) >= 0:
            break
    assert calls > 100


@on("cpu", "cuda")
def test_an_idle_frame_holds_no_matrix_and_goes_with_its_engine(engine):
    A = gf.csr(T(N))
    for _ in range(2):  # a frame stays from its second run
        gf.linalg.cg(A, np.ones(N))
    (matrix,) = map(weakref.ref, formats_of(engine))
    del A
    gc.collect()
    assert matrix() is None and (frames := idle(engine)).nbytes()
    engine.close()
    assert not frames.nbytes()


@on("cpu", "cuda")
def test_idle_frames_are_bounded_and_give_up_their_room(engine, monkeypatch):
    monkeypatch.setattr(persistent_frames, "_MOST_IDLE_BYTES", 500_000)
    with budget(engine, 2**21) as small:
        for n in range(10_000, 10_008):
            for _ in range(2):
                assert_same((gf.zeros(n) + 1).compute(), np.ones(n))
            assert 0 < idle(small).nbytes() <= 500_000
        large = (gf.zeros(2**18 - 1000) + 1).persist()
        assert not idle(small).nbytes()
        assert float(large.sum()) == len(large)


@pytest.mark.parametrize(
    ("expected", "lengths"),
    [(None, [32] * 4), (0, [8, 8, 32, 32]), (32, [32, 8, 32, 32]), (50, [32, 24, 8, 32])],
)
def test_runs_stop_short_where_the_loop_did(expected, lengths):
    assert [run.length for run in islice(runs(32, expected), 4)] == lengths
