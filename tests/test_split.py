"""Explicit splits, moving rows between them, and `gf.shift`."""

import gc
import re
from itertools import pairwise
from types import SimpleNamespace

import dask.config
import numpy as np
import pytest

import gpuflow as gf
from gpuflow.split import Block, Cyclic, GBlock, Like, resolved
from gpuflow_workers.primitives.orders import own_ids, positions_of
from tests.conftest import DISTRIBUTED, on
from tests.helpers import T, assert_same, explained, partition_of, random_matrix, sample


@pytest.mark.parametrize(
    ("width", "owned"),
    [(1, [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]]), (2, [[0, 1, 8, 9], [2, 3], [4, 5], [6, 7]])],
)
def test_cyclic_deals_rows_in_turn(width, owned):
    split = resolved(Cyclic(width), 10, 4)
    ids = [own_ids(split, rank, {}) for rank in range(4)]
    assert [own.tolist() for own in ids] == owned
    positions = positions_of(SimpleNamespace(xp=np, size=4), np.arange(10), split, {})
    assert np.concatenate(ids)[positions].tolist() == list(range(10))


@on("reference")
@pytest.mark.parametrize(
    "make", [lambda: Cyclic(0), lambda: Cyclic(1.5), lambda: GBlock((2, 0, 5, 3)), lambda: "block"]
)
def test_bad_splits_are_refused(engine, make):
    with pytest.raises(gf.InputError, match=r"width|split"):
        gf.sync_in(np.ones(9), split=make())


def some_splits(rows, workers):
    lopsided = GBlock([0] * (workers - 1) + [rows])
    return [Block(), Cyclic(1), Cyclic(7), lopsided]


def test_rows_move_between_any_two_splits_bit_for_bit(engine):
    host = sample(np.random.default_rng(0), (101, 2), "float64")
    host[5] = -0.0, np.nan
    splits = some_splits(101, engine.workers)
    starts = [gf.sync_in(host, split=split).persist() for split in splits]
    moved = [gf.sync_in(x, split=split) for x in starts for split in splits]
    assert {result.tobytes() for result in gf.sync_out(*starts, *moved)} == {host.tobytes()}


def test_rows_keep_their_numbers_in_any_split(engine):
    host = np.arange(50.0)
    for split in some_splits(50, engine.workers):
        x = gf.sync_in(host, split=split)
        other = gf.sync_in(host, split=Cyclic(3))
        results = gf.sync_out(x - gf.arange(50), x * other, x[17], x.at[4].set(-1), x[3:40:5])
        expected = [0 * host, host**2, host[17], np.where(host == 4, -1, host), host[3:40:5]]
        for pair in zip(results, expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("shape", [(60, 60), (60, 45)])
def test_a_matrix_can_be_split_cyclically(engine, shape):
    host = random_matrix(np.random.default_rng(1), *shape)
    A = gf.csr(host, split=Cyclic(4))
    x, y = np.arange(shape[1], dtype=float), np.arange(shape[0], dtype=float)
    for pair in zip(gf.sync_out(A @ x, A.T @ y), (host @ x, host.T @ y), strict=True):
        assert_same(*pair)
    assert (A.to_scipy() != host).nnz == 0


def relabelled(host):
    with dask.config.set({"gpuflow.relabel": "rcm"}):
        return gf.csr(host)


def test_a_matrix_between_two_others_takes_their_splits(engine, capsys):
    host = random_matrix(np.random.default_rng(1), 60, 45)
    A, B = relabelled(T(60)), gf.csr(T(45), split=Cyclic(4))
    between = gf.csr(host, split=(Like(A), Like(B)))
    start = gf.arange(45.0, split=Like(B)), gf.zeros(60, split=Like(A))
    _, y = gf.loop(lambda state: (-state[0], A @ (between @ (B @ state[0]))), start, steps=1)
    own = partition_of(between)
    assert (own.rows, own.columns) == (partition_of(A).rows, partition_of(B).rows)
    assert not re.search("move|unpack", explained(capsys, y))
    assert_same(y.compute(), T(60) @ host @ T(45) @ np.arange(45.0))


@on("cpu-2")
def test_a_relabelling_outlives_the_matrix_that_it_was_taken_from(engine):
    x = gf.sync_in(np.arange(60.0), split=Like(relabelled(T(60))))
    A = gf.csr(T(60), split=(Like(relabelled(T(60))), Like(relabelled(T(60)))))
    gc.collect()
    assert_same((A @ x).compute(), T(60) @ np.arange(60.0))


@on("reference")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Like(T(4)), "needs a gf.Matrix"),
        (lambda: Like(gf.csr(T(5))), "does not split 4 rows"),
        (lambda: (Block(), None), "a pair"),
        (lambda: (Block(), GBlock([5])), "does not split 4 rows"),
    ],
)
def test_bad_splits_of_a_matrix_are_refused(engine, make, message):
    with pytest.raises(gf.InputError, match=message):
        gf.csr(T(4), split=make())


def shifted(x, k, fill):
    rolled = np.roll(x, k, axis=0)
    rolled[slice(k) if k >= 0 else slice(k, None)] = fill
    return rolled


@pytest.mark.parametrize(
    ("shape", "split", "steps"),
    [
        ((11,), Block(), (-12, -5, -1, 0, 1, 9)),
        ((11,), None, (-3, 2)),
        ((11, 3), Cyclic(1), (-6, 2)),
        ((3, 2000), None, (1,)),
    ],
)
def test_shift_moves_rows_as_roll_does(engine, shape, split, steps):
    host = sample(np.random.default_rng(2), shape, "int32")
    x = gf.sync_in(host, split=split)
    both = [y for k in steps for y in (gf.shift(x, k, periodic=True), gf.shift(x, k, fill=77))]
    expected = [y for k in steps for y in (np.roll(host, k, axis=0), shifted(host, k, 77))]
    assert_same(gf.sync_out(*both), expected)


@on(*DISTRIBUTED)
def test_a_stencil_of_shifts_exchanges_only_its_shadow_rows(engine, capsys):
    start = np.sin(np.arange(5000.0))
    u = gf.loop(lambda u: u - 0.1 * (2 * u - gf.shift(u, 1) - gf.shift(u, -1)), start, steps=9)
    inside = explained(capsys, u).split("loop,")[1]
    assert re.findall(r"exchange .* (\d+) bytes", inside) == [str(16 * (engine.workers - 1))]
    assert inside.count("over 5,000 rows") == 1
    for _ in range(9):
        start = start - 0.1 * (T(5000) @ start)
    assert_same(u.compute(), start)


@on("reference")
def test_shift_keeps_a_mask_a_mask_and_refuses_what_it_cannot_do(engine):
    assert_same(gf.shift([True, True], 1).compute(), [False, True])
    assert gf.shift(np.ones(0), 3, periodic=True).compute().shape == (0,)
    for arguments in [(1.0, 1), ([1.0], 0.5), ([1.0], gf.sync_in(1)), ([1.0], 1, np.ones((2, 2)))]:
        with pytest.raises(gf.InputError):
            gf.shift(*arguments)


def test_block_and_gblock_give_runs():
    bounds = resolved(GBlock((2, 0, 5, 3)), 10, 4).bounds
    assert list(pairwise(bounds)) == [(0, 2), (2, 2), (2, 7), (7, 10)]
    assert resolved(Block(), 10, 4).sizes == (3, 3, 3, 1)
    assert resolved(Block(), 9, 4).sizes == (3, 3, 3, 0)
