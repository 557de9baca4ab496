"""An update in place or a check must not vanish because nothing uses its result."""

import copy

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on

DROPPED = r"test_dropped\.py:\d+ uses an array that .*test_dropped\.py:\d+ meant to update in place"


def update(H, E):
    H += E
    H *= 2


@on("cpu", "cpu-3")
def test_an_update_that_a_function_drops_is_refused_when_the_old_array_is_used(engine):
    def step(state):
        H, E = state
        update(H, E)
        return H, E + 1

    with pytest.raises(gf.Error, match=DROPPED):
        gf.loop(step, (gf.zeros(5), gf.zeros(5)), steps=3)
    for part in (lambda H: H, lambda H: H[:, 0], lambda H: H.T[1:]):
        H = gf.zeros((4, 2))
        update(part(H), 1.0)
        assert H.shape == (4, 2) and "pending" in repr(H)
        with pytest.raises(gf.Error, match=DROPPED):
            H + 1
        assert not H.compute().any()


@on("reference")
def test_updates_that_are_used_or_made_of_copies_and_scalars_pass(engine):
    x = gf.arange(3.0)
    for copied in (x.copy(), np.copy(x), copy.deepcopy(x), x.astype(float), x[[0, 1]], x.sum()):
        update(copied, 1)
    old = x
    x += 1
    assert (x - old).compute().tolist() == [1, 1, 1]

    def shifted_sum(y):
        y += 1
        return float(y.sum())

    assert shifted_sum(x) == 9 and float(x.sum()) == 6

    def step(state):
        total, previous = state
        previous, scratch = total, x
        scratch += total
        total += scratch
        return total, previous

    def scanned(state, row):
        moved = state
        moved += row
        return state, moved

    assert gf.loop(step, (np.zeros(3, int),) * 2, steps=2)[1].compute().tolist() == [1, 2, 3]
    assert gf.scan(scanned, x, np.ones((2, 3)))[1].compute().tolist() == [[2, 3, 4]] * 2


def test_a_check_holds_as_a_statement_in_a_step_and_in_a_loop_whose_result_is_dropped(engine):
    def step(k, limit):
        gf.check(k < limit, k, ValueError("too far"))
        return k + 1

    def outer(k, limit):
        gf.loop(lambda j: step(j, limit), k, steps=2)
        gf.check(k >= 0, None, "negative")
        return k + 1

    assert int(gf.loop(lambda k: step(k, 5), 0, steps=5)) == 5
    assert int(gf.loop(lambda k: outer(k, 6), 0, steps=5)) == 5
    for body, limit in (step, 4), (outer, 5):
        with pytest.raises(ValueError, match="too far"):
            gf.loop(lambda k: body(k, limit), 0, steps=5).compute()  # noqa: B023


@on("reference", "cpu", "cpu-3")
def test_outside_a_loop_the_next_sync_point_makes_a_dropped_check_once(engine):
    x = gf.arange(3)
    gf.check(x >= 0, x, "negative")
    held = gf.check(x > 1, x, "small")
    assert int(x.sum()) == 3
    gf.check(x > 0, x, "has a zero")
    with pytest.raises(gf.Error, match="has a zero"):
        x.compute()
    with pytest.raises(gf.Error, match="small"):
        held.compute()
    del held
    assert int(x.sum()) == 3
