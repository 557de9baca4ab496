"""`gf.launch`, `gf.run_units` and `gf.map_blocks`."""

import re

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import DISTRIBUTED, EVERY, on
from tests.helpers import T, assert_same, explained, total
from tests.steps import WANDERING, WEIGHTS, counting, halve, in_python, wander, wanderers


@gf.kernel
def blend(i, x, table, scale, y, wide, pair):
    y[i] += scale * x[i] + x[i - 1] + table[i % len(table)]
    if i % 3:
        wide[i, i % 20] = i
    pair[i, 1] = pair[i, 0] + len(x)


@gf.kernel
def relax(i, x, rate, y):
    y[i] = x[i] - rate * x[i] * x[i]


@pytest.mark.parametrize(("n", "split"), [(7, None), (2000, None), (50, gf.split.Cyclic(2))])
def test_a_launch_is_pythons_loop_over_copies_of_out(engine, n, split):
    random = np.random.default_rng(0)
    x, table = random.random(n, np.float32), random.random(5, np.float32)
    outs = random.random(n, np.float32), np.ones((n, 20), int), random.random((n, 2))
    there = [gf.sync_in(out, split=split) for out in outs]
    results = gf.sync_out(*gf.launch(blend, gf.sync_in(x, split=split), table, 0.1, out=there))
    assert all(map(np.array_equal, gf.sync_out(*there), outs))
    for i in range(n):
        blend(i, x, table, 0.1, *outs)
    assert all(
        a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(results, outs, strict=True)
    )


def test_launches_replay_in_a_loop_beside_products_and_stop_with_it(engine):
    host, A = T(1500) / 4, gf.csr(T(1500) / 4)

    def step(x, launch=gf.launch, A=A):
        return launch(relax, x + A @ x, 0.5, out=x)

    expected = np.linspace(0.5, 1, 1500)
    result = gf.loop(step, expected, steps=100, until=lambda x: x.max() < 0.2)
    while expected.max() >= 0.2:
        expected = step(expected, lambda kernel, x, rate, out: x - rate * x * x, host)
    assert_same(result.compute(), expected)


@on("cpu-2", "cuda-nccl")
def test_only_an_array_that_is_read_at_other_rows_is_gathered(engine, capsys):
    x = gf.random(2000)
    assert "exchange" not in explained(capsys, gf.launch(relax, x, 0.5, out=x))
    outs = x, gf.zeros((2000, 20)), gf.zeros((2000, 2))
    plan = explained(capsys, gf.launch(blend, x + 1, x[:5].compute(), 1, out=outs))
    assert re.findall(r"exchange .*, ([\d,]+) bytes", plan) == ["16,000"]


def test_a_bad_index_in_a_launch_names_the_line_and_ends_its_loop(engine):
    @gf.kernel
    def look_up(i, table, k, y):
        y[i] = table[k]

    def step(state):
        return state[0] + 1, gf.launch(look_up, np.arange(3.0), state[0], out=state[1])

    _, y = gf.loop(step, (0, gf.zeros(2000)), steps=10**9)
    with pytest.raises(IndexError, match="index 3"):
        y.compute()
    assert float(gf.launch(look_up, np.arange(3.0), 2, out=gf.zeros(2000)).sum()) == 4000


@gf.kernel
def share(i, parts, n, y):
    y[i] = max(parts[i], n) + 7 // int(parts[i])


@gf.kernel
def share_of_unit(unit):
    unit.y = max(unit.parts, 5) * 100 + 7 // int(unit.parts)


def test_kernels_compute_and_raise_as_their_python_does(engine):
    parts, y = np.full(2000, 3, np.int32), np.zeros(2000, int)
    units = {"parts": np.ones(2000, np.uint8), "y": y}
    for bad in (True, False):
        parts[1500], units["parts"][1500] = (0, 0) if bad else (3, 1)
        results = gf.launch(share, parts, 2**40, out=y), gf.run_units(share_of_unit, units)["y"]
        for result, expected in zip(results, (2**40 + 2, 507), strict=True):
            if not bad:
                assert result.compute().tolist() == [expected] * 2000
                continue
            with pytest.raises(ZeroDivisionError) as caught:
                result.compute()
            assert engine.device == "reference" or caught.match(r"row_wise.py:\d+: .*7 // int")


@on("reference", "cpu")
def test_a_launch_has_the_constants_of_its_call(engine):
    @gf.kernel
    def constant():
        return k

    @gf.kernel
    def fill(i, y):
        y[i] = constant() + k

    results, k = [], 1
    results.append(gf.launch(fill, out=gf.zeros(1)))
    k = 2
    results.append(gf.launch(fill, out=gf.zeros(1)))
    assert np.ravel(gf.sync_out(*results)).tolist() == [2, 4]


def test_the_interpreter_runs_a_launch_that_another_engine_has_run():
    for device in ("cpu", "reference"):
        with gf.Engine(device=device):
            x = np.full(11, 2.0)
            assert gf.launch(relax, x, 0.25, out=x).compute().tolist() == [1] * 11


@on("reference")
def test_a_launch_refuses_what_would_depend_on_the_workers(engine):
    @gf.kernel
    def scatter(i, y):
        y[i + 1] = 1

    x = np.zeros(4)
    for kernel, arrays, out, cause in [
        (scatter, (), x, r"only its row i can be used, .* y\[i \+ 1\] = 1"),
        (blend, (x, x, 1, x), (np.zeros((4, 20)), np.zeros((4, 2))), "y of blend is immutable"),
        (relax, (x.astype("u1"), 1), x, "x of relax is uint8, which an engine widens"),
        (relax, (x,), (x, np.zeros(5)), "equally many rows"),
        (relax, (x,), x, "needs 3 more, not 2"),
    ]:
        with pytest.raises(gf.InputError, match=cause):
            gf.launch(kernel, *arrays, out=out)


@on(*EVERY)
def test_units_end_as_in_python_on_any_workers(engine):
    done = gf.run_units(halve, counting(8))
    assert done["runs"].compute().tolist() == [1, 2, 1, 3, 1, 2, 1, 4]
    units = wanderers(np.random.default_rng(0), 1100)
    expected, _ = in_python(wander, units, WEIGHTS, 0.3, **WANDERING)
    for capacity in (None, 7):
        done = gf.run_units(wander, units, WEIGHTS, 0.3, capacity=capacity, **WANDERING)
        assert all(np.array_equal(done[name].compute(), expected[name]) for name in units)


def test_units_come_from_the_graph_and_go_back_into_it_in_a_loop(engine):
    def step(state):
        done = gf.run_units(halve, {"v": state[0], "runs": 0 * state[0]})
        return state[0] + done["runs"], state[1] + done["runs"].sum()

    v, runs = np.arange(1200), 0
    result = gf.sync_out(*gf.loop(step, (gf.arange(1200), 0), steps=3))
    for _ in range(3):
        counts = in_python(halve, {"v": v, "runs": 0 * v})[0]["runs"]
        v, runs = v + counts, runs + counts.sum()
    assert np.array_equal(result[0], v) and result[1] == runs
    for n in (0, 1):
        assert gf.run_units(halve, counting(n))["runs"].compute().tolist() == [1] * n


@on("cpu", "cuda")
def test_an_engine_keeps_one_ordered_queue_for_all_runs_of_a_plan(engine, monkeypatch):
    queues, consume = [], gf.OrderedQueue.consume

    def spy(queue, *args, **options):
        queues.append(queue)
        return consume(queue, *args, **options)

    monkeypatch.setattr(gf.OrderedQueue, "consume", spy)
    for _ in range(3):
        assert int(gf.run_units(halve, counting(8), capacity=5)["runs"].sum()) == 15
    assert queues == queues[:1] * 3 and queues[0].stats.runs == 15


@on("cpu", "cuda")
def test_an_engine_merges_with_a_kernel_merger_once_for_all_sizes(engine, monkeypatch):
    @gf.kernel
    def add_row(i, y):
        y[i] += 3 * i

    mergers, link = [], gf.KernelMerger.link
    monkeypatch.setattr(gf.KernelMerger, "link", lambda *a: mergers.append(a[0]) or link(*a))
    for sizes in ((1500, 2500), (1700, 9000)):
        results = gf.sync_out(*(gf.launch(add_row, out=np.ones(n)) for n in sizes))
        assert all(
            np.array_equal(y, 1 + 3 * np.arange(n)) for y, n in zip(results, sizes, strict=True)
        )
    assert list(map(len, mergers)) == [2]


@on(*DISTRIBUTED)
def test_clustered_slow_units_are_shared_among_the_workers(engine):
    units = {"v": np.where(np.arange(30_000) < 3000, 2**60 - 1, 0), "runs": np.zeros(30_000, int)}
    before = [worker["unit_runs"] for worker in engine.stats().values()]
    assert int(gf.run_units(halve, units)["runs"].sum()) == 3000 * 61 + 27_000
    runs = np.subtract([worker["unit_runs"] for worker in engine.stats().values()], before)
    assert runs.sum() == 3000 * 61 + 27_000 and runs.max() < 1.1 * runs.min()


def test_a_unit_that_never_ends_is_named_by_its_own_id(engine):
    units = counting(500)
    units["v"][401] = -1
    with pytest.raises(gf.Error, match="unit 401 is still running after 50 steps"):
        gf.run_units(halve, units, max_steps=50)["v"].compute()
    assert int(gf.run_units(halve, counting(8))["runs"].sum()) == 15


@on(*EVERY)
def test_map_blocks_gets_each_workers_rows_on_its_device(engine):
    def describe(X, weights, scale):
        assert X.flags.c_contiguous
        X.sort(axis=1)  # its own copy
        module = type(X).__module__ == "cupy"
        return scale * (X @ weights), len(X) + 1000 * module + 0 * X[:, 0].astype(int)

    host, weights = np.random.default_rng(0).random((10, 3)), np.arange(3.0)
    X = gf.sync_in(host).persist()
    moved = total(engine, "bytes_out")
    y, sizes = gf.map_blocks(describe, X, weights, 2, like=(np.zeros(10), np.zeros(10, int)))
    y, sizes = gf.sync_out(y, sizes)
    assert_same(y, 2 * np.sort(host) @ weights)
    assert engine.device == "reference" or total(engine, "bytes_out") - moved == 160
    blocks = {1: [10] * 10, 2: [5] * 10, 3: [4] * 8 + [2] * 2}[engine.workers]
    assert (sizes - 1000 * (engine.device == "cuda")).tolist() == blocks
    assert np.array_equal(X.compute(), host)


def test_map_blocks_in_a_loop_and_with_a_wrong_result(engine):
    x = gf.loop(lambda x: gf.map_blocks(np.sqrt, x, like=x) + 1, gf.arange(2.0), steps=2)
    assert_same(x.compute(), np.sqrt(np.sqrt(np.arange(2.0)) + 1) + 1)
    with pytest.raises(gf.InputError, match=r"sum returned float64\[\], but like= declares"):
        gf.map_blocks(np.sum, x, like=x).compute()
    with pytest.raises(gf.InputError, match="like= has 3 rows, but no array has"):
        gf.map_blocks(np.sqrt, x, like=np.zeros(3))
