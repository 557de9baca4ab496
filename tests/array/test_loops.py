from typing import NamedTuple

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on
from tests.helpers import T, assert_same, total

N = 1100


def python_loop(step, state, *, steps, until=lambda state: False):
    for _ in range(steps):
        if until(state):
            break
        state = step(state)
    return state


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_a_loop_can_end_at_every_position_of_a_run(engine):
    """`u` is double-buffered and `w` is updated in place. A run is at most 32 iterations."""
    host, u0 = T(N), np.linspace(0, 1, N) ** 2
    A = gf.csr(host)

    def run(loop, A, last, steps):
        def step(s):
            return s[0] + 1, s[1] - 0.2 * (A @ s[1]), s[2] + s[1].sum()

        return loop(step, (0, u0, u0), steps=steps, until=lambda s: s[0] >= last)

    for last in range(67 if engine.workers == 1 else 15):
        expected = run(python_loop, host, last, 1000)
        for by_until in (True, False):
            limits = (last, 1000) if by_until else (1000, last)
            for got, wanted in zip(gf.sync_out(*run(gf.loop, A, *limits)), expected, strict=True):
                assert_same(got, wanted)


class Wave(NamedTuple):
    before: object
    now: object


def test_state_can_be_permuted_repeated_and_passed_through(engine):
    host, u = T(N), np.sin(np.arange(N))

    def run(loop, A):
        def step(s):
            wave = Wave(
                s["wave"].now, 2 * s["wave"].now - s["wave"].before - 0.1 * (A @ s["wave"].now)
            )
            return {"twin": wave.now, "wave": wave, "fixed": s["fixed"], "swap": s["swap"][::-1]}

        return loop(step, {"wave": Wave(u, u), "twin": u, "fixed": u, "swap": (1.0, 2.0)}, steps=7)

    actual, expected = run(gf.loop, gf.csr(host)), run(python_loop, host)
    assert list(actual) == ["wave", "twin", "fixed", "swap"] and type(actual["wave"]) is Wave
    got = gf.sync_out(*actual["wave"], actual["twin"], actual["fixed"], *actual["swap"])
    for pair in zip(got, [*expected["wave"], expected["twin"], u, 2.0, 1.0], strict=True):
        assert_same(*pair)


def test_dtypes_reach_a_fixed_point_and_python_scalars_stay_weak(engine):
    def step(s):
        return s[0] * s[1], s[1] + 0.5, s[3], s[3] * 1j

    x, t, late, early = gf.loop(step, (np.ones(3, "f4"), 1, np.int32(0), np.float32(1)), steps=2)
    assert [a.dtype.name for a in (x, t, late, early)] == [
        "float32",
        "float64",
        "complex128",
        "complex64",
    ]
    assert [a.tolist() for a in gf.sync_out(x, t, late, early)] == [[1.5] * 3, 2.0, 1j, -1]


def test_loops_nest_and_close_over_values(engine):
    def run(loop, x):
        def outer(s):
            i, y = s
            return i + 1, loop(lambda z: z / 2 + y.max() * x, y, steps=i)

        return loop(outer, (0, x), steps=4)[1]

    host = np.linspace(-1, 1, N)
    assert_same(run(gf.loop, gf.sync_in(host)).compute(), run(python_loop, host))


def test_scan_feeds_rows_and_stacks_results(engine):
    host, forces = T(N), np.random.default_rng(0).random((5, N))
    A = gf.csr(host)

    def step(u, x, A=A):
        u = A @ u + x["force"] * x["gain"]
        return u, (u, u.sum())

    end, (fields, sums) = gf.scan(step, np.zeros(N), {"force": forces, "gain": np.arange(5)})
    expected = [np.zeros(N)]
    for gain, force in enumerate(forces):
        expected.append(step(expected[-1], {"force": force, "gain": gain}, host)[0])
    for pair in zip(
        gf.sync_out(end, fields, sums),
        (expected[-1], expected[1:], np.sum(expected[1:], 1)),
        strict=True,
    ):
        assert_same(*pair)


def test_scan_trims_to_the_steps_run(engine):
    for limit, expected in ((10, [1, 2, 4, 8]), (0, [])):
        _, ys = gf.scan(lambda x, _: (2 * x, x), 1, steps=5000, until=lambda x, top=limit: x > top)
        assert ys.compute().tolist() == expected
    end, ys = gf.scan(lambda s, x: (s + x, s), 0, np.arange(9), steps=gf.sync_in(4))
    assert (int(end), ys.compute().tolist()) == (6, [0, 0, 1, 3])


@on("cpu", "cuda")
def test_a_long_scan(engine):
    xs = np.arange(6000.0).reshape(2000, 3)
    _, ys = gf.scan(lambda s, x: (s + x, s + x), np.zeros(3), xs)
    assert_same(ys[::10].compute(), xs.cumsum(0)[::10])


def test_the_first_failed_check_ends_the_loop_and_is_raised(engine):
    def step(x):
        x = gf.check(x < 5, x + 1, OverflowError("too large"))
        return gf.check(x < 6, x, "the later check")

    x = gf.sync_in(np.zeros(N))
    with pytest.raises(OverflowError, match="too large"):
        gf.loop(step, x, steps=10**15).compute()
    assert gf.loop(step, x, steps=5).compute().tolist() == [5] * N
    assert not gf.loop(lambda y: y + gf.check(False, 1, "no step runs"), x, steps=0).any()


def test_host_functions_run_inside_loops(engine):
    def step(x):
        ordered, peak = gf.on_host(lambda v: (np.sort(v), v.argmax()), -x, like=(x, 0))
        return ordered + peak

    host = np.sin(np.arange(N))
    expected = python_loop(lambda x: np.sort(-x) + (-x).argmax(), host, steps=3)
    assert_same(gf.loop(step, host, steps=3).compute(), expected)


def test_a_host_function_is_held_to_its_declaration_and_skipped_after_a_check(engine):
    x = gf.sync_in(np.ones(N))
    with pytest.raises(
        gf.InputError, match=r"returned float64\[\], but like= declares float64\[1100\]"
    ):
        gf.on_host(np.sum, x, like=x).compute()
    with pytest.raises(gf.Error, match="checked first"):
        gf.on_host(lambda v: 1 / 0, gf.check(x < 0, x, "checked first"), like=x).compute()


@on("cpu", "cuda")
def test_a_loop_runs_once_however_its_results_are_asked_for(engine):
    x = gf.sync_in(np.ones(N))
    for _ in range(40):
        x, y = gf.loop(lambda s: (s[0] + 1, s[1] - 1), (x, x), steps=3)
    assert (float(x[0]), float(y[0]), total(engine, "iterations")) == (121, 115, 120)


@on("cpu")
def test_crossing_the_edge_of_a_trace_names_the_line_and_the_remedy(engine):
    with pytest.raises(gf.Error, match=r"test_loops.py:\d+ needs a value.*np.where"):
        gf.loop(lambda x: x + 1 if x > 0 else x, 1.0, steps=3)
    leaked = []
    gf.loop(lambda x: leaked.append(x) or x, 1.0, steps=3)
    for use in (lambda x: x + 1, float):
        with pytest.raises(gf.Error, match=r"test_loops.py:\d+ uses a value from inside.*gf.scan"):
            use(leaked[0])


@on("cpu")
@pytest.mark.parametrize(
    ("message", "action"),
    [
        (r"changes a shape from \(3,\) to \(\)", lambda x: gf.loop(np.sum, x, steps=1)),
        (r"got: array, not \(array, array\)", lambda x: gf.loop(lambda s: (s, s), x, steps=1)),
        ("must return a state like", lambda x: gf.loop(lambda s: s[0], (x, x), steps=1)),
        ("one whole number", lambda x: gf.loop(abs, x, steps=2.5)),
        ("one truth value", lambda x: gf.loop(abs, x, steps=2, until=lambda s: s > 0)),
        ("only 3 rows", lambda x: gf.scan(lambda s, r: (s, r), 0, x, steps=4)),
        ("needs xs or", lambda x: gf.scan(lambda s, r: (s, s), 0)),
        (r"return \(state, y\)", lambda x: gf.scan(lambda s, r: s, 0, x)),
    ],
)
def test_bad_loops_say_why(engine, message, action):
    with pytest.raises(gf.InputError, match=message):
        action(gf.sync_in(np.ones(3)))


@pytest.mark.parametrize("how", ["index", "host", "loop"])
def test_until_may_do_anything_and_is_not_asked_after_the_last_step(engine, how):
    host = np.array([5, 4, 0, 1])
    table = gf.sync_in(host)
    read = {
        "index": lambda i: table[i],
        "host": lambda i: gf.on_host(lambda j: host[j], i, like=0),
        "loop": lambda i: gf.loop(lambda s: s + table[i], 0, steps=1),
    }[how]

    def search(wanted, start, steps):
        return int(gf.loop(lambda i: i + 1, start, steps=steps, until=lambda i: read(i) == wanted))

    assert [search(0, 0, 10**30), search(9, 0, 4), search(9, 7, 0)] == [2, 4, 7]
    with pytest.raises(IndexError):
        search(9, 0, 5)


@on("reference", "cpu")
def test_python_scalars_in_the_state_behave_as_pythons(engine):
    def step(s):
        i, count, series, x, big, _ = s
        counted = count + ((i > 0) + (i > 1))
        return i + 1, counted, series + (i + 1) ** -2, x * (0.5 + (i > 0)), 2 * big, k < big

    k = np.array([1, -1], "i4")
    start = 0, 0, 0.0, np.ones(2, "f4"), 2**31, k < 0
    actual = gf.sync_out(*gf.loop(step, start, steps=4))
    for pair in zip(actual, python_loop(step, start, steps=4), strict=True):
        assert_same(*pair)
    with pytest.raises(OverflowError, match="int32"):
        gf.loop(lambda s: (2 * s[0], s[1] + s[0]), (2**30, k), steps=2)[1].compute()
    with pytest.raises(gf.InputError, match="use a float"):
        gf.loop(lambda s: (s[0] + 1, s[1] + 2 ** -s[0]), (0, 0.0), steps=4)[1].compute()


@on("reference")
def test_a_deferred_array_stays_pending_however_deep(engine):
    seen = []
    with gf.deferred():
        x = gf.on_host(lambda: seen.append(1) or 0.0, like=0.0)
        for _ in range(100):
            x = x + 1
    assert not seen and float(x) == 100


def test_a_scan_stacks_grids(engine):
    grids = np.random.default_rng(0).random((4, 40, 3, 20))
    _, sums = gf.scan(lambda total, x: (total + x,) * 2, np.zeros(grids.shape[1:]), grids)
    np.testing.assert_allclose(sums.compute(), grids.cumsum(axis=0))
