"""A loop with feeds and taps outlives a worker, and each item and each tap counts once."""

import numpy as np
import pytest

import gpuflow as gf
from gpuflow.engine.port_threads import PortThreads
from gpuflow.engine.ports import Feeding
from tests.engine.harm import (
    assert_nothing_left,
    await_the_main_thread_in,
    doom,
    eventually,
    kill,
    last_worker,
    one_warning,
    open_engine,
)
from tests.helpers import T, assert_same, total

N = 3000
RAMP = np.arange(float(N))
PORTS = "gpuflow_workers.runtime.ports.Ports"


def refilled(count, read):
    """One array serves for every item."""
    frame = np.empty(N)
    for number in range(count):
        read.append(number)
        frame[:] = number
        yield frame


@pytest.mark.parametrize("limit", ["100 kB", "1 GB"])
@pytest.mark.parametrize("kind", ["generator", "until", "list"])
def test_each_item_and_each_tap_counts_once(client, kind, limit):
    read, seen, late, steps = [], [], [], 40
    items = refilled(steps + 5, read)
    items = [frame.copy() for frame in items] if kind == "list" else items

    def inner(u):
        u = 2 * u % 1009 + gf.feed(items, like=RAMP)
        gf.tap(lambda u: seen.append(u[-1]), u)
        return u

    def outer(state):
        u = gf.loop(inner, state[0], steps=8)
        gf.tap(late.append, u[-1])
        return u, state[1] + 1

    with open_engine(client, replay_limit=limit, checkpoint_interval="1 hour"):
        doom(client, f"{PORTS}.receive", 22)
        has_checkpoints = limit == "100 kB" and kind != "list"
        ending = {"steps": 99, "until": lambda s: s[1] == 5} if kind == "until" else {"steps": 5}
        with one_warning("from a checkpoint" if has_checkpoints else r"worker\(s\)$"):
            end = gf.loop(outer, (RAMP, 0), **ending)[0].compute()
        assert_nothing_left(client)
    u, expected = RAMP, []
    for number in range(steps):
        expected.append((u := 2 * u % 1009 + number)[-1])
    np.testing.assert_array_equal(end, u)
    assert seen == expected and late == expected[7::8]
    assert read == list(range(steps + 5 * (kind == "list")))


def test_the_items_kept_for_a_replay_are_bounded(client, monkeypatch):
    kept, item = [], Feeding.item
    monkeypatch.setattr(Feeding, "item", lambda f, n: kept.append(len(f._kept)) or item(f, n))
    with open_engine(client, replay_limit=10 * RAMP.nbytes, checkpoint_interval="1 hour") as engine:
        before, items = total(engine, "checkpoints"), refilled(200, [])
        end = gf.loop(lambda u: u + gf.feed(items, like=RAMP), RAMP, steps=200).compute()
        assert total(engine, "checkpoints") - before == 19 * engine.workers
    assert_same(end, RAMP + 199 * 100)
    assert max(kept) <= 2 * 10 + 4  # two checkpoints' worth, and the ring


def test_a_solve_with_a_callback_and_residuals_goes_on(client):
    residuals, calls = [], []
    with open_engine(client):
        doom(client, f"{PORTS}.send", 100)
        with one_warning("goes on"):
            options = {"residuals": residuals, "callback": calls.append, "rtol": 1e-10}
            x, info = gf.linalg.cg(T(300), np.ones(300), **options)
    assert_same(T(300) @ x, np.ones(300), digits=8)
    assert len(residuals) == len(calls) == info.iterations


def test_a_feed_that_is_waiting_during_a_loss_loses_no_item(client, monkeypatch):
    def items():
        yield 1.0
        kill(client, *doomed)
        eventually(lambda: asked.count(1) > 1, "the next attempt has not asked for this item")
        yield from (10.0, 100.0)

    asked, item = [], Feeding.item
    monkeypatch.setattr(Feeding, "item", lambda f, n: asked.append(n) or item(f, n))
    doomed, source = last_worker(client), items()
    with open_engine(client), one_warning("goes on"):
        end = gf.loop(lambda u: u + gf.feed(source, like=0.0), RAMP, steps=3).compute()
    assert_same(end, RAMP + 111)


def test_an_error_of_a_tap_that_was_firing_during_a_loss_is_raised(client):
    def fails_late(u):
        kill(client, *doomed)
        await_the_main_thread_in(PortThreads.settle)
        raise ZeroDivisionError

    def step(u):
        gf.tap(fails_late, u)
        return u

    doomed = last_worker(client)
    with open_engine(client), pytest.raises(ZeroDivisionError):
        gf.loop(step, RAMP, steps=3).compute()
