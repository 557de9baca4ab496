"""`gf.feed`, `gf.tap` and `gf.sync_out(wait=False)`."""

import gc
import subprocess
import sys
import threading
import time
from array import array
from concurrent.futures import Future
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.runtime.ports import RING
from tests.conftest import EVERY, on
from tests.engine.harm import await_the_main_thread_in
from tests.helpers import explained, total

OVERLAPPED = ("cpu", "cpu-2", "cuda", "cuda-nccl")
PATIENCE = 30


def summing(items, steps, seen=None, until=None, start=0.0):
    def step(total):
        total = total + gf.feed(items, like=0.0)
        if seen is not None:
            gf.tap(seen.append, total)
        return total

    return gf.loop(step, start, steps=steps, until=until)


@on(*EVERY, "cpu-comms", "cuda-comms")
def test_items_come_in_and_go_out_in_order_and_are_counted(engine):
    frames, seen = np.random.default_rng(0).integers(9, size=(12, 1500, 3)), []

    def camera():
        buffer = np.empty((1500, 3), np.uint8)
        for number, frame in enumerate(frames):
            buffer[...] = frame
            yield buffer, number

    def step(image):
        frame, number = gf.feed(camera(), like=(image, 0))
        gf.tap(lambda *arrays: seen.append(arrays), number, image + frame)
        return image + frame

    start = gf.zeros((1500, 3), int, split=gf.split.Cyclic(7)).persist()
    before = [total(engine, counter) for counter in ("bytes_in", "bytes_out")]
    image = gf.loop(step, start, steps=12)
    assert not seen
    image.persist()
    assert [number for number, _ in seen] == list(range(12))
    assert np.array_equal([image for _, image in seen], frames.cumsum(axis=0))
    if engine.device != "reference":
        moved = np.subtract([total(engine, c) for c in ("bytes_in", "bytes_out")], before)
        assert ((frames.nbytes <= moved) & (moved < frames.nbytes + 1000)).all()


def test_no_tap_fires_after_until_holds_and_no_item_is_lost_to_the_next_loop(engine):
    items, seen = map(float, count(1)), []
    first = summing(items, 100, seen, until=lambda total: total >= 10)
    second = summing(items, 2, seen, start=first)
    assert float(second) == 21 and seen == [1, 3, 6, 10, 15, 21]
    assert float(summing(items, 5, seen, until=lambda total: total == 0)) == 0
    assert float(summing(items, 1)) == 7 and len(seen) == 6


def test_a_loop_reads_no_more_than_its_steps_and_runs_once(engine):
    items, seen = iter(range(100)), []

    def outer(state):
        gf.tap(seen.append, state[0], when=state[0] % 2 == 0)
        return state[0] + 1, summing(items, 3, start=state[1])

    rounds, result = (2 * x for x in gf.loop(outer, (0, 0.0), steps=4))
    assert (float(result), int(rounds), next(items), seen) == (132, 8, 12, [0, 2])


def test_taps_keep_their_written_order_even_in_loops_whose_results_are_unused(engine):
    seen = []

    def inner(k):
        gf.tap(lambda: seen.append("inner"))
        return k

    def step(x, _):
        gf.tap(seen.append, (x / x.sum()).sum())
        gf.loop(inner, 0, steps=2)
        gf.tap(seen.append, 5)
        return x, x.max()

    assert gf.scan(step, gf.zeros(2048) + 1, steps=2)[1].compute().tolist() == [1, 1]
    assert seen == [1, "inner", "inner", 5] * 2


@on(*OVERLAPPED)
def test_a_feed_runs_ahead_of_the_loop_and_a_slow_tap_holds_it_back(engine):
    read, far_ahead, seen = [], threading.Event(), []

    def items():
        for number in range(30):
            read.append(number)
            if number == RING + 1:
                far_ahead.set()
            yield number

    def slow(item):
        assert far_ahead.wait(PATIENCE)
        threading.Event().wait(0.3 * (not seen))
        seen.append((item, len(read)))

    def step(k):
        gf.tap(slow, gf.feed(items(), like=0))
        return k + 1

    assert int(gf.loop(step, 0, steps=30)) == 30
    assert [item for item, _ in seen] == list(range(30))
    assert max(ahead - item for item, ahead in seen) <= 2 * RING + 4


@on(*OVERLAPPED)
def test_a_feed_may_wait_for_a_tap_or_for_an_item_that_never_comes(engine):
    seen, arrived, over = [], threading.Semaphore(), threading.Event()

    def replies():
        while arrived.acquire(timeout=PATIENCE) and len(seen) < 5:
            yield seen[-1] if seen else 1
        over.wait(PATIENCE)

    def step(total):
        total = total + gf.feed(replies(), like=0)
        gf.tap(lambda x: (seen.append(x), arrived.release()), total)
        return total

    assert int(gf.loop(step, 0, steps=99, until=lambda total: total > 10)) == 16
    over.set()


def test_a_loop_that_may_end_early_leaves_its_iterator_at_the_next_item(engine):
    items = iter(range(1, 100))
    assert float(summing(items, 50, until=lambda total: total >= 6)) == 6 and next(items) == 4
    assert float(summing(items, gf.sync_in(2))) == 11 and next(items) == 7


def test_loops_take_a_shared_iterators_items_in_the_order_that_they_were_built(engine):
    items = count(1)
    first, second, third = (summing(items, 2) for _ in range(3))
    assert (float(third), float(first), float(second)) == (11, 3, 7)


def test_a_feed_gives_the_items_that_an_array_or_a_list_had_when_its_loop_was_built(engine):
    buffer, rows, x = np.zeros((2, 5)), [np.zeros(5), np.zeros(5)], gf.zeros(5)
    for k in (1, 2, 3):
        buffer[:], rows[0][:], rows[1] = k, 10 * k, np.full(5, 100 * k)
        x = gf.loop(lambda x: x + gf.feed(buffer, like=x) + gf.feed(rows, like=x), x, steps=2)
    assert x.compute().tolist() == [2 * 6 + 60 + 600] * 5


@on("reference")
def test_an_iterator_whose_inputs_have_changed_is_refused_and_others_are_not(engine):
    X, y, k = np.ones((3, 2)), np.ones(3), 1

    def loops():
        pair = lambda t: t + gf.feed(zip(X, y, strict=True), like=(X[0], 0.0))[0].sum()  # noqa: E731
        scaled = lambda t: t + gf.feed((k * v for v in y), like=t)  # noqa: E731
        return gf.loop(pair, 0.0, steps=3), gf.loop(scaled, 0.0, steps=3)

    assert gf.sync_out(*loops()) == (6, 3)
    paired, scaled = loops()
    X[1], k = 5, 2
    for result, name in (paired, "an array"), (scaled, "k"):
        with pytest.raises(gf.Error, match=rf"test_ports\.py:\d+ reads {name}, which has changed"):
            result.compute()
    X[1], k = 1, 1
    assert gf.sync_out(paired, scaled) == (6, 3)


def test_a_loop_that_starts_again_after_a_tap_has_raised_fires_each_tap_once(engine):
    seen = []

    def step(k):
        gf.tap(lambda k: (seen.append(int(k)), 1 // (int(k) - 2)), k)
        return k + 1

    end = gf.loop(step, 0, steps=4)
    with pytest.raises(ZeroDivisionError):
        end.compute()
    assert int(end) == 4 and seen == [0, 1, 2, 3]


UNAWAITED = """
import time
import gpuflow as gf

def step(k):
    gf.tap(lambda k: (time.sleep(0.1), print("tap", k, flush=True)), k)
    return k + 1

if __name__ == "__main__":
    gf.Engine(workers={workers}, device="cpu")
    gf.sync_out(gf.loop(step, 0, steps=3), wait=False)
    gf.sync_out(gf.check(False, 0, "the last word"), wait=False)
"""


@pytest.mark.parametrize("workers", [None, pytest.param(3, marks=pytest.mark.alone)])
def test_a_script_finishes_the_futures_that_nobody_awaited(tmp_path, workers):
    script = tmp_path / "script.py"
    script.write_text(UNAWAITED.format(workers=workers))
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert ran.stdout == "tap 0\ntap 1\ntap 2\n" and ran.returncode == 0
    assert "nobody asked for its result: Error: the last word" in ran.stderr


def broken(items):
    yield from items
    raise OSError("the camera is unplugged")


def test_a_feed_that_ends_or_fails_is_the_error_and_earlier_taps_arrive(engine):
    for items, error, cause in [
        (iter([1, 2]), gf.InputError, r"test_ports\.py:\d+ ended after 2 items"),
        (broken([1, 2]), OSError, "unplugged"),
        (iter([1, 2, np.ma.masked]), gf.InputError, "item 2 .* masked entries"),
        (iter([1, 2, [3]]), gf.InputError, r"item 2 .* is int64\[1\], but like= declares float64"),
    ]:
        seen = []
        result = summing(items, 9, seen)
        with pytest.raises(error, match=cause):
            result.compute()
        assert seen == [1, 3]
        with pytest.raises(gf.Error, match="partly used by a run that failed"):
            result.compute()
    assert float(summing(broken([1, 2]), 9, until=lambda total: total == 3)) == 3


def test_an_error_in_a_tap_ends_the_loop_and_a_failed_check_ends_the_taps(engine):
    def tapping(function, steps, limit=10**9):
        def step(k):
            k = gf.check(k < limit, k + 1, "too far")
            gf.tap(function, k)
            return k

        return gf.loop(step, 0, steps=steps)

    for steps in (3, 10**9):
        with pytest.raises(ZeroDivisionError):
            tapping(lambda k: 1 // (3 - int(k)), steps).compute()
    seen = []
    with pytest.raises(gf.Error, match="too far"):
        tapping(seen.append, 9, limit=2).compute()
    assert seen == [1, 2]
    if engine.device != "reference":
        with pytest.raises(gf.Error, match="cannot use the engine whose loop waits"):
            tapping(lambda k: float(gf.sync_in(k) + 1), 9).compute()


def test_a_finished_loop_is_not_lost_or_repeated_when_a_later_node_fails(engine):
    buffer, seen = array("d", [0]), []

    def items():
        for buffer[0] in count(1):
            yield buffer

    def step(state):
        state = {"sum": state["sum"] + gf.feed(source, like=np.zeros(1))}
        gf.tap(lambda state: seen.append(state["sum"][0]), state)
        return state

    source = items()
    first = gf.loop(step, {"sum": gf.zeros(1)}, steps=9, until=lambda state: state["sum"][0] > 2)
    with pytest.raises(gf.Error, match="refused"):
        gf.check(False, first["sum"], "refused").compute()
    assert gf.loop(step, first, steps=2)["sum"].compute() == 10 and seen == [1, 3, 6, 10]


@on("cpu")
def test_misplaced_feeds_and_taps_say_so(engine, capsys):
    items, seen = iter(range(9)), []
    with pytest.raises(gf.Error, match="inside a loop's step"):
        gf.feed(items, like=0)
    with pytest.raises(gf.Error, match="until= only tests the state"):
        gf.loop(lambda x: x, 0, steps=1, until=lambda x: gf.feed(items, like=0) > 0)
    with pytest.raises(gf.InputError, match="share an iterator"):
        int(gf.loop(lambda x: gf.feed(items, like=0) + gf.feed(items, like=0), 0, steps=1))
    with pytest.raises(gf.InputError, match="give an array or a number"):
        gf.loop(lambda x: gf.feed(items, like=np.float32), 0, steps=1)
    gf.tap(seen.append, gf.sync_in(2) + 1)
    assert seen == [3]
    with pytest.warns(RuntimeWarning, match=r"the tap at .*test_ports\.py:\d+ never fired"):
        plan = explained(capsys, summing(items, 1, seen))
        gc.collect()
    assert "  feed v" in plan and "  tap v" in plan and next(items) == 0


def test_a_sync_out_that_does_not_wait_is_a_future(engine):
    gate = threading.Event()
    slow = summing((gate.wait(PATIENCE) for _ in range(2)), 2)
    first, second = gf.sync_out(slow, wait=False), gf.sync_out(slow + 1, gf.arange(2), wait=False)
    failing = gf.sync_out(gf.check(False, slow, "refused"), wait=False)
    later = slow * 5
    assert not first.done()
    gate.set()
    assert float(later) == 10
    engine.close()
    assert first.done() and first.result() == 2 and second.result()[1].tolist() == [0, 1]
    assert str(failing.exception()) == "refused"


@on("reference", "cpu", "cpu-2", "cuda")
def test_what_needs_the_devices_waits_for_every_earlier_future(engine):
    items = count()
    *earlier, last = (summing(items, 1) for _ in range(4))
    futures = [gf.sync_out(x, wait=False) for x in earlier]
    assert float(last) == 3 and [future.result(0) for future in futures] == [0, 1, 2]

    futures = [gf.sync_out(x, wait=False) for x in [summing(items, 1) for _ in range(3)]]
    gf.csr(np.eye(2))
    assert [future.result(0) for future in futures] == [4, 5, 6]


@on("cpu")
@pytest.mark.parametrize("how", ["waits", "chains", "closes"])
def test_a_futures_callback_takes_its_turn_behind_the_other_futures(engine, how):
    gate, seen = threading.Event(), Future()
    items = (gate.wait(PATIENCE) * k for k in range(3))
    *earlier, last = (summing(items, 1) for _ in range(3))
    first, second = (gf.sync_out(x, wait=False) for x in earlier)
    act = {
        "waits": last.compute,
        "chains": lambda: gf.sync_out(last, wait=False).result(),
        "closes": engine.close,
    }[how]
    first.add_done_callback(lambda _: seen.set_result(act()))
    gate.set()
    assert seen.result(PATIENCE) == (None if how == "closes" else 2) and second.result(0) == 1


@on("cpu")
@pytest.mark.parametrize("callback_closes", [False, True])
def test_closing_waits_for_callbacks_and_what_they_ask_for(engine, callback_closes):
    gate, chained = threading.Event(), []

    def callback(_):
        await_the_main_thread_in(gf.Engine.close)
        chained.append(gf.sync_out(summing((time.sleep(0.1) or 3 for _ in "x"), 1), wait=False))
        if callback_closes:
            engine.close()

    first = gf.sync_out(summing((gate.wait(PATIENCE) for _ in "x"), 1), wait=False)
    first.add_done_callback(callback)
    gate.set()
    engine.close()
    assert chained[0].result(0) == 3


@on("cpu")
def test_an_interrupt_while_a_future_is_asked_for_leaves_the_engine_usable(engine):
    with (
        patch.object(threading.Thread, "start", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        gf.sync_out(gf.arange(3), wait=False)
    assert int(gf.arange(3).sum()) == gf.sync_out(gf.arange(3).sum(), wait=False).result() == 3
