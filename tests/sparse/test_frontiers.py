"""A frontier's steps are those of their definition, whichever way they go."""

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.codegen import frontiers
from tests.compiler.plans import planned
from tests.conftest import on
from tests.csgraph.graphs import path, random_graph
from tests.workers.language.running import compile_as_cuda

SOME = on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
KINDS = {
    "levels": (np.int32, np.minimum, {"weight": 1}),
    "lengths": (np.float64, np.minimum, {"window": 1.5}),
    "widths": (np.float32, np.maximum, {"multiply": np.minimum}),
    "labels": (np.int64, np.maximum, {"multiply": None, "window": 9}),
}


def by_definition(S, values, mask, add, multiply=np.add, weight=None, window=np.inf):
    sends = mask & (abs(values - add.reduce(values[mask])) <= window) if mask.any() else mask
    edges, new = S.tocoo(), values.copy()
    sent, offers = sends[edges.row], values[edges.row]
    if multiply:
        offers = multiply(edges.data if weight is None else weight, offers)
    add.at(new, edges.col[sent], offers[sent])
    return new, (new != values) | (mask & ~sends)


def start_of(n, dtype, add):
    random = np.random.default_rng(0)
    mask = random.random(n) < 2 / n + 1e-3
    values = np.where(mask, 0, 50) + random.integers(20, size=n)
    return (values - 9 if add is np.minimum else 12 - values).astype(dtype), mask


@SOME
@pytest.mark.parametrize("kind", KINDS)
def test_each_step_is_that_of_the_definition(engine, kind):
    dtype, add, options = KINDS[kind]
    for seed, n, degree in ((1, 3000, 1.5), (3, 9000, 20)):
        A = gf.csr(S := random_graph(seed, n, degree, "float32"))
        values, mask = start_of(n, dtype, add)
        frontier = gf.Frontier(values, mask, add=add)
        for steps in (1, 1, 2, 5):
            for _ in range(steps):
                values, mask = by_definition(S, values, mask, add, **options)
            frontier = gf.loop(lambda old, A=A: old.advance(A, **options), frontier, steps=steps)
            found = gf.sync_out(frontier.values, frontier.mask, frontier.size, frontier.best)
            np.testing.assert_array_equal(found[0], values, strict=True)
            np.testing.assert_array_equal(found[1], mask)
            assert found[2] == mask.sum()
            assert not mask.any() or found[3] == add.reduce(values[mask])


@on("cpu", "cuda")
@pytest.mark.parametrize("share", [0, 10])
def test_the_direction_does_not_show(engine, monkeypatch, share):
    monkeypatch.setattr(frontiers, "_PULLS_FROM", {True: share, False: share})
    for kind in KINDS:
        test_each_step_is_that_of_the_definition(engine, kind)


@SOME
def test_a_frontier_never_changes_and_may_move_between_graphs(engine):
    n, graphs = 2000, [random_graph(seed, 2000, 1.5) for seed in (1, 3)]
    A, B = gf.csr(graphs[0]), gf.csr(graphs[1], split=gf.split.Cyclic())
    values, mask = start_of(n, float, np.minimum)
    first = gf.Frontier(values, mask).advance(A)
    last = gf.loop(lambda old: old.advance(B).advance(A), first, steps=2)
    found = gf.sync_out(first.values, last.values)
    for step, S in enumerate([*graphs, *graphs, graphs[0]]):
        values, mask = by_definition(S, values, mask, np.minimum)
        assert step or np.array_equal(found[0], values)
    np.testing.assert_array_equal(found[1], values)


@on("reference", "cpu", "cpu-3", "cuda")
def test_with_no_edges_no_nodes_or_more_workers_than_nodes(engine):
    for S in (np.zeros((0, 0)), np.zeros((3, 3)), np.eye(2, k=1)):
        mask = np.arange(len(S)) == 0
        end = gf.Frontier(np.where(mask, 0, np.inf), mask).advance(S)
        assert end.values.compute().tolist() == [0, 1 if S.any() else np.inf, np.inf][: len(S)]
        assert int(end.size) == S.sum()


@on("cpu", "cpu-2")
def test_a_step_works_in_place_with_no_other_pass_and_sends_only_the_halo(engine):
    A, is_first = gf.csr(path(50_000)), gf.arange(50_000) == 0
    start = gf.Frontier(np.where(is_first, 0, np.inf), is_first)
    end = gf.loop(lambda f: f.advance(A, window=1.0), start, steps=9, until=lambda f: f.size == 0)
    plan = planned(end.values)
    assert len(plan.passes(plan.loop.body, 50_000)) == 1 and not plan.double_buffers()
    assert sum(plan.bytes_crossing(plan.loop.body)) < 100


@on("cpu")
def test_its_cuda_compiles(engine, tmp_path):
    A = gf.csr(random_graph(0, 100, 2))
    for dtype, add, options in KINDS.values():
        gf.Frontier(*start_of(100, dtype, add), add=add).advance(A, **options).values.compute()
    codes = [code for code in engine._backend._runtime.device._functions if "HEADER" in code.body]
    assert len(codes) == 3 * len(KINDS)
    for code in codes:
        compile_as_cuda(code, tmp_path)


@on("reference")
def test_what_is_refused(engine):
    start, A = gf.Frontier([0.0, 1], [True, False]), np.eye(2)
    for call, cause in {
        lambda: gf.Frontier([True], [True]): "integers or floats",
        lambda: gf.Frontier([1, 2], [0]): r"mask must be bool\[2\]",
        lambda: gf.Frontier([1], [True], add=np.add): "np.minimum or np.maximum",
        lambda: start.advance(np.eye(3)): "2 nodes",
        lambda: start.advance(A * 1j): "real",
        lambda: start.advance(A, multiply=np.less): "multiply",
        lambda: start.advance(A, weight=[1, 2]): "one number",
    }.items():
        with pytest.raises(gf.InputError, match=cause):
            call()


@on("reference")
@pytest.mark.parametrize("window", [np.inf, 1e30, 0.5])
def test_any_window_serves_integers(engine, window):
    start, A = gf.Frontier([0, 9, 9], [True, False, False]), gf.csr(np.eye(3, k=1, dtype=int))
    end = gf.loop(lambda f: f.advance(A, window=window), start, steps=2)
    assert end.values.compute().tolist() == [0, 1, 2]
