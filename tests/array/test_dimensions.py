"""Arrays of three or more dimensions give NumPy's answers, or are refused."""

import dask.array as da
import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on
from tests.helpers import T, assert_same, sample

IDS = np.array([1, 0, 1, -1])


def updated(x, key, value, method="set"):
    if isinstance(x, gf.Array):
        return getattr(x.at[key], method)(value)
    x = x.copy()
    if method == "set":
        x[key] = value
    else:
        np.add.at(x, key, value)
    return x


def moved(x):
    return (
        x.T,
        np.transpose(x, (1, 2, 0)) + x.mT.swapaxes(0, 2),
        x.reshape(len(x), -1),
        np.reshape(x, (2, -1, 1, x.shape[2]))[1],
        x[::-2, 1:, ::2],
        x[1, :, None, -1],
        x[IDS, 1],
        x[..., IDS],
        np.roll(x, 3, axis=0),
        np.concatenate([x, x[:, :1]], axis=1),
    )


def reduced(x):
    return (
        x.sum(),
        x.sum(0),
        x.max((0, 2), keepdims=True),
        x.mean(1),
        x.argmin(2),
        x.argmax(),
        np.linalg.norm(x, axis=(1, 2)),
        np.vecdot(x, x, axis=1),
        x.mT @ x,
        x @ x[0, 0],
        x[0].T @ x[:, None],
    )


def written(x):
    return (
        updated(x, (slice(None), 1), x[:, 0]),
        updated(x, (1, slice(None), 0), 7),
        updated(x, (slice(1, None, 2), slice(None), slice(2)), x[0, :, :2]),
        updated(x, IDS, x[:4], "add"),
        updated(x, (..., IDS), x[..., IDS], "add"),
        updated(x, (slice(None), 0, IDS), x[:, 1, IDS]),
    )


def assert_as_numpy(program, x, given):
    for got, wanted in zip(gf.sync_out(*program(given)), program(x), strict=True):
        assert_same(got, wanted, digits=12)


@on("reference", "cpu", "cpu-3", "cuda")
@pytest.mark.parametrize("program", [moved, reduced, written])
def test_a_split_stack(engine, program):
    x = sample(np.random.default_rng(0), (1030, 6, 3), float)
    assert_as_numpy(program, x, gf.sync_in(x, split=gf.split.Cyclic(5)))


@on("reference", "cpu", "cpu-3", long=["cpu", "cpu-3"])
@pytest.mark.parametrize("program", [moved, reduced, written])
@pytest.mark.parametrize("shape", [(4, 2, 3), (1030, 2, 2), (4, 1030, 3), (6, 19, 1030)])
def test_any_axis_may_be_the_long_one(engine, program, shape):
    x = sample(np.random.default_rng(1), shape, float)
    assert_as_numpy(program, x, gf.sync_in(x))


@on("reference", "cpu-3")
def test_the_middle_axis_is_split(engine):
    x = sample(np.random.default_rng(2), (3, 1100, 2), float)
    assert_as_numpy(lambda x: (x[:, 1:] * x[:, :-1], x.sum(1), x.ravel()), x, gf.sync_in(x))


@on("reference")
def test_the_rest_of_the_surface(engine):
    x = sample(np.random.default_rng(3), (5, 4, 3), float)

    def program(x):
        return np.dot(x, x[0].T), np.dot(x[0, :, 0], x), np.column_stack([x, x]), np.vdot(x, x)

    assert_as_numpy(program, x, gf.sync_in(x))
    assert_same(gf.random(x.shape, 7).compute(), gf.random(60, 7).compute().reshape(x.shape))
    assert_same(gf.shift(x, 2).compute(), np.concatenate([np.zeros((2, 4, 3)), x[:3]]))
    assert_same(gf.zeros((2, 0, 3)).sum(1).compute(), np.zeros((2, 3)))


def test_loops_carry_scan_feed_and_tap_stacks(engine):
    xs, seen = sample(np.random.default_rng(4), (3, 2, 1100, 3), float), []
    ids = np.arange(1100) // 2

    def step(total):
        total = total + gf.feed(items, like=xs[0])
        gf.tap(seen.append, total)
        return total

    items = iter(xs)
    assert_same(gf.loop(step, gf.zeros(xs[0].shape), steps=3).compute(), xs.sum(0))
    assert_same(np.array(seen), xs.cumsum(0))
    _, ys = gf.scan(lambda total, x: (total + x, total + x), gf.zeros(xs[0].shape), xs)
    assert_same(ys.compute(), xs.cumsum(0))
    x = xs[0].swapaxes(0, 1)
    folded = gf.loop(lambda x: updated(x, ids, x, "add"), x, steps=1)
    assert_same(folded.compute(), updated(x, ids, x, "add"))


def test_stacks_come_from_and_go_to_the_host_and_dask(engine):
    x = sample(np.random.default_rng(5), (2, 1100, 3), float)
    client = engine._backend.client
    given = gf.sync_in(da.from_array(x, chunks=(1, 400, 2)))
    assert_same((-given).to_dask().compute(scheduler=client or "sync"), -x)
    assert_same(gf.on_host(np.flip, given, like=x).compute(), np.flip(x))
    assert_same(gf.map_blocks(lambda x: x[:, ::-1], given, like=x).compute(), x[:, ::-1])
    large = np.arange(2.0**21).reshape(64, -1, 8)
    assert_same(gf.sync_in(large.T).sum(1).compute(), large.T.sum(1))


@gf.kernel
def copy(i, x, y):
    y[i] = x[i, 1, 1]


@on("reference")
@pytest.mark.parametrize(
    "use",
    [
        lambda A, x: A @ x,
        lambda A, x: x @ A,
        lambda A, x: gf.diags(np.arange(4.0)) @ x,
        lambda A, x: gf.product(A, x, add=np.minimum, multiply=np.add),
        lambda A, x: gf.csr(x),
        lambda A, x: gf.csr(np.ones(x.shape)),
        lambda A, x: gf.diags(x),
        lambda A, x: gf.linalg.jacobi(A) @ x,
        lambda A, x: gf.solve(A, x),
        lambda A, x: gf.solve(x, np.ones(4)),
        lambda A, x: gf.linalg.cg(A, x),
        lambda A, x: gf.linalg.cg(A, x[0], x),
        lambda A, x: gf.linalg.gmres(A, x),
        lambda A, x: gf.linalg.minres(A, x),
        lambda A, x: gf.linalg.lsqr(A, x),
        lambda A, x: gf.linalg.eigsh(A, 1, v0=x),
        lambda A, x: gf.linalg.expm_multiply(A, x),
        lambda A, x: gf.pagerank(abs(T(4)), personalization=x),
        lambda A, x: gf.launch(copy, x, out=gf.zeros(4)),
        lambda A, x: x.transpose(1, 0),
        lambda A, x: x[(None,) * 30],
    ],
)
def test_what_takes_no_stack_refuses_it(engine, use):
    with pytest.raises(gf.InputError, match=r"shape|dimension|axes|array"):
        use(gf.csr(T(4)), gf.zeros((4, 4, 4)) + 1)
