"""A function in the graph sees its outer variables as they were when it was handed over."""

# ruff: noqa: B023
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator, aslinearoperator, splu

import gpuflow as gf
from gpuflow.closures import Closure
from tests import data
from tests.conftest import on
from tests.helpers import T

K = TOTAL = 0
ENGINES = "reference", "cpu", "cpu-3", "cuda"


def helper():
    return K


class Adder:
    def __init__(self):
        self.weights, self.lock = {"k": [np.zeros(1)]}, threading.Lock()

    def __call__(self, a):
        with self.lock:
            return self.once(a) / 2 + (a + K) / 2

    def once(self, a):
        return a + self.weights["k"][0][0]


@on(*ENGINES)
@pytest.mark.parametrize("node", [gf.on_host, gf.map_blocks])
def test_a_for_loops_counter_keeps_its_value(engine, node):
    def three(x):
        for k in (1, 2, 3):
            x = node(lambda a: a + k, x, like=x)
        return x

    assert three(gf.zeros(7)).compute().tolist() == [6] * 7
    assert gf.loop(three, gf.zeros(7), steps=2).compute().tolist() == [12] * 7


@on("cpu")
def test_so_do_globals_arrays_and_objects(engine, monkeypatch):
    array, settings, adder = np.zeros(3), SimpleNamespace(), Adder()
    functions = [
        lambda a: a + K,
        lambda a: a + helper(),
        lambda a: a + array,
        lambda a: a + settings.k,
        lambda a: a + data.REFERENCE,
        partial(np.add, array),
        array.__add__,
        adder.once,
        adder,
    ]
    results = [gf.zeros(3)] * len(functions)
    for k in (1, 2, 3):
        monkeypatch.setitem(globals(), "K", k)
        monkeypatch.setattr(data, "REFERENCE", k)
        array[:] = adder.weights["k"][0][0] = settings.k = k
        results = [gf.on_host(f, x, like=x) for f, x in zip(functions, results, strict=True)]
    assert [x.tolist() for x in gf.sync_out(*results)] == [[6] * 3] * len(functions)


@on(*ENGINES)
def test_a_linear_operator_in_a_loop_keeps_its_matrix(engine):
    S, x = T(5), gf.zeros(5) + 1
    wrapped, expected = aslinearoperator(S), np.ones(5)
    for k in (2, 3):
        S.data *= k
        for A in wrapped, LinearOperator((5, 5), lambda v: k * v, dtype=float):
            x = gf.loop(lambda x: gf.linalg.cg(A, x, rtol=1e-12)[0], x, steps=1)
        expected = np.linalg.solve(S.toarray(), expected) / k
    np.testing.assert_allclose(x.compute(), expected)


@on(*ENGINES)
@pytest.mark.parametrize("wait", [True, False])
def test_a_tap_keeps_its_variables_and_still_reports_through_those_that_it_changes(engine, wait):
    seen, calls, x, before = [], 0, 0, TOTAL
    for k in (1, 2, 3):

        def note(x):
            nonlocal calls
            global TOTAL
            seen.append((k, int(x)))
            calls, TOTAL = calls + 1, TOTAL + k

        x = gf.loop(lambda x: (gf.tap(note, x), x + 1)[1], x, steps=1)
        if not wait:
            gf.sync_out(x, wait=False)
    assert int(x) == 3 and seen == [(1, 0), (2, 1), (3, 2)] and (calls, TOTAL - before) == (3, 6)


@on("cpu")
def test_an_unchanged_function_is_called_itself_and_handles_are_shared(engine):
    calls, factors, gate = [], splu(T(4).tocsc()), threading.Event()

    def solve(v):
        calls.append(gate.wait(30))
        return factors.solve(v) * later

    x = gf.on_host(solve, np.ones(4), like=np.ones(4))
    future = gf.sync_out(gf.on_host(lambda: gate.wait(30), like=True), wait=False)
    later = 2
    gate.set()
    assert future.result() and x.compute() == pytest.approx([4, 6, 6, 4]) and calls == [True]


def test_closures_over_one_unchanged_array_share_one_copy():
    array = np.arange(5.0)
    first, second = (Closure(lambda: array, copy_objects=True) for _ in range(2))
    array += 1
    third = Closure(lambda: array, copy_objects=True)
    for closure in (first, second, third):
        closure.begin(is_future=False)
    assert first.function() is second.function() and first.function()[0] == 0
    assert third.function() is array
