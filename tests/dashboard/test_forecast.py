import math

import pytest

from gpuflow.dashboard import charts, words
from gpuflow.dashboard.forecast import forecast, trend
from gpuflow_workers.contract.activity import Reading
from gpuflow_workers.runtime.timeline import waiting_share


def falling(factor, **facts):
    curve = [(n, factor**n) for n in range(0, 301, 10)]
    return Reading(curve=curve, iteration_seconds=0.5, **facts)


def test_the_time_left_follows_the_slope_to_the_target():
    reading = falling(10**-0.01, target=1e-9, most_iterations=10**6)
    assert trend(reading, True) == ("converging", pytest.approx(100))
    assert forecast(reading, True) == (pytest.approx(1 / 3), pytest.approx(600 * 0.5), False)


@pytest.mark.parametrize(
    ("factor", "word"), [(1, "stalled"), (1.01, "rising"), (0.9999, "stalled")]
)
def test_a_limit_that_comes_first_bounds_the_time_left(factor, word):
    reading = falling(factor, target=1e-9, most_iterations=400)
    assert trend(reading, True) == (word, None)
    assert forecast(reading, True) == (0.75, 50, True)


@pytest.mark.parametrize(
    ("limit", "word"), [(10**6, "converging"), (30_000, "too slow"), (9000, "stalled")]
)
def test_a_residual_that_falls_too_slowly_for_the_limit_is_not_converging(limit, word):
    curve = [(n, 10 ** (-n / 10_000)) for n in range(0, 3001, 100)]
    solver = Reading(curve=curve, target=1e-6, most_iterations=limit)
    loop = Reading(curve=curve, target=1e-6, steps=limit)
    assert trend(solver, True) == trend(loop, False) == (word, pytest.approx(10_000))


def test_a_solver_inside_a_users_loop_does_not_set_the_progress():
    reading = falling(0.9, target=1e-14, is_nested=True, step=1, steps=10, step_seconds=2)
    assert forecast(reading, False) == (0.1, 18, False)
    assert forecast(reading, True).progress > 0.9
    reading.entered_at = 280
    assert (trend(reading, False)[0], trend(reading, True)[0]) == ("repeating", "converging")


@pytest.mark.parametrize("may_end_early", [False, True])
def test_a_target_that_has_not_ended_the_loop_is_no_end(may_end_early):
    steps = {"step": 300, "steps": 3000, "step_seconds": 2, "may_end_early": may_end_early}
    assert forecast(falling(0.9, target=1e-3, **steps), False) == (0.1, 5400, may_end_early)


@pytest.mark.parametrize("last", [0, -1, 5e-324, 1e308, math.inf, math.nan])
@pytest.mark.parametrize("target", [None, 0, -1, 1e-8, math.inf, math.nan])
def test_any_residual_can_be_drawn(last, target):
    reading = falling(0.9, target=target)
    reading.curve.append((301, last))
    assert (trend(reading, True)[0] == "not finite") == (not math.isfinite(last))
    assert 0 <= (forecast(reading, True).progress or 0) <= 1
    drawn = charts.curve(reading.curve, target)
    assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y in drawn.points)
    assert 2 <= len(drawn.down) <= 9 and drawn.across[-1] == (100, 350)


def test_an_exchange_beside_a_kernel_is_no_wait():
    spans = [
        (0, "compute", "", 0, 4),
        (1, "peer", "", 1, 5),
        (0, "compute", "", 5, 8),
        (0, "peer", "", 8, 10),
    ]
    assert waiting_share(spans) == 0.3


def test_durations_are_short():
    seconds = [2.34e-6, 9.97e-3, 0.25, 45.6, 600, 9000, 1e6, 1e12]
    expected = ["2.3 µs", "10 ms", "250 ms", "46 s", "10 min", "2.5 h", "12 days", "over a year"]
    assert list(map(words.duration, seconds)) == expected
