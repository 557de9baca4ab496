from itertools import count

import numpy as np
import pytest
from scipy import stats

import gpuflow as gf
from gpuflow.array import rng
from gpuflow_workers.support.seeds import PROCESS
from tests.conftest import on
from tests.helpers import assert_same, total


def test_zeros_and_arange_are_numpys_and_sync_nothing_in(engine):
    before = total(engine, "bytes_in")
    for arguments in [(5000,), (3, 17), (9, -4, -3), (0.5, 2.25, 0.1), (5, 2), (0, 9, 2, "f4")]:
        assert_same(gf.arange(*arguments).compute(), np.arange(*arguments), digits=15)
    for arguments in [(5000,), ((3, 4), "int32"), ((), complex)]:
        assert_same(gf.zeros(*arguments).compute(), np.zeros(*arguments))
    assert total(engine, "bytes_in") - before < 1000


def test_random_numbers_are_the_same_on_any_engine_and_split(engine):
    expected = rng.uniform(np.arange(6000), rng.start_of(7))
    made = [
        gf.random(6000, 7),
        gf.random(6000, 7, split=gf.split.Cyclic(3)),
        gf.random((2000, 3), 7),
    ]
    assert all(np.array_equal(x.ravel(), expected) for x in gf.sync_out(*made))
    assert gf.random((), 7).compute() == expected[0]
    assert_same(gf.random(6000, 7, "float32").compute(), expected.astype("float32"), digits=6)


def test_random_numbers_are_uniform_and_unrelated():
    x, y = (rng.uniform(np.arange(100_000), rng.start_of(seed)) for seed in (0, 1))
    counts = np.bincount((100 * x).astype(int))
    assert len(counts) == 100 and ((counts - 1000) ** 2 / 1000).sum() < 150
    assert max(abs(np.corrcoef(x, other)[0, 1]) for other in (y, np.roll(x, 1))) < 0.012


@on("reference")
@pytest.mark.parametrize(
    "make",
    [
        lambda: gf.zeros(-1),
        lambda: gf.zeros((1,) * 33),
        lambda: gf.zeros(2.5),
        lambda: gf.arange(0, 5, 0),
        lambda: gf.arange(np.inf),
        lambda: gf.random(3, -1),
        lambda: gf.random(3, 0, int),
        lambda: gf.normal(3, 0, complex),
        lambda: gf.integers(2, 2, 3),
        lambda: gf.integers(0, 2**31 + 1, 3, dtype=np.int32),
        lambda: gf.linspace(0, 1, -1),
    ],
)
def test_bad_arguments_are_refused(engine, make):
    with pytest.raises(gf.InputError):
        make()


@on("cpu-2", "cuda-nccl")
def test_rows_and_columns_past_two_to_the_31(engine):
    n, column = 2**31 + 10, 2**31 + 5
    ends = gf.sync_out(gf.arange(n).sum(), gf.arange(n).max())  # an assert would hold the arrays
    assert ends == (n * (n - 1) // 2, n - 1)
    A = gf.csr(([True, True], ([0, 1], [column, 5])), shape=(2, n))
    assert A.to_scipy().indices.tolist() == [column, 5]
    picked = A @ (gf.arange(n) == column)
    assert picked.compute().tolist() == [True, False]


@on("cpu", "cuda")
def test_one_worker_refuses_so_many_rows(engine):
    with pytest.raises(gf.InputError, match=r"past the limit .* more workers"):
        gf.arange(2**31).sum().compute()


@on("reference", "cpu")
def test_each_draw_goes_on_where_the_last_ended(engine):
    stream = gf.random(30, seed=4).compute()
    _, draws = gf.scan(lambda n, _: (n + 1, gf.random(10, 4, draw=n)), 0, steps=3)
    assert draws.compute().ravel().tolist() == stream.tolist()
    with pytest.raises(gf.InputError, match="draw must be one whole number"):
        gf.random(10, draw=0.5)


@gf.kernel
def draw(unit):
    unit.x = unit.random()
    return False


DRAWS = {
    "random": lambda n: gf.random(n),
    "run_units": lambda n: gf.run_units(draw, {"x": gf.zeros(n)})["x"],
}


@on("cpu", "cpu-3", "cuda")
@pytest.mark.parametrize("numbers", DRAWS.values(), ids=DRAWS)
def test_with_no_seed_every_call_and_every_step_gets_numbers_of_its_own(engine, numbers):
    n = 40_000
    assert float(4 * (numbers(n) ** 2 + numbers(n) ** 2 < 1).mean()) == pytest.approx(np.pi, 0.02)

    def outer(total):
        return gf.loop(lambda t: t + numbers(n) + numbers(n), total, steps=2)

    first, second = (gf.loop(outer, gf.zeros(n), steps=3).compute() for _ in range(2))
    assert first.var() == pytest.approx(1, 0.05) and first.mean() == pytest.approx(6, 0.01)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


@on("reference")
def test_a_script_gets_the_same_numbers_on_each_run_and_on_each_device(engine, monkeypatch):
    def script(device):
        monkeypatch.setattr(PROCESS, "_numbers", count())
        with gf.Engine(device=device):
            return gf.loop(lambda x: x + gf.random(5), gf.random(5), steps=3).compute().tolist()

    assert script("cpu") == script("cpu") == script("reference")


@on("reference", "cpu")
def test_the_other_constructors_equal_numpys(engine):
    def made(xp):
        lines = [xp.linspace(-1, 2.5, n, end) for n in (0, 1, 7) for end in (True, False)]
        eyes = [xp.eye(3), xp.eye(2, 5, -1, np.int32)]
        return *lines, *eyes, xp.linspace(0, 9, 5, dtype=int), xp.ones((2, 0)), xp.full(2, 1j)

    for got, wanted in zip(gf.sync_out(*made(gf)), made(np), strict=True):
        assert_same(got, wanted)


def test_normal_and_whole_numbers_have_their_distributions_on_any_split(engine):
    def drawn(**options):
        whole = gf.integers(-3, 7, (300, 100), 1, np.int32, **options)
        large = gf.integers(0, 3 << 61, 30_000, 2, **options)
        return gf.sync_out(gf.normal((300, 100), 0, **options), whole, large)

    normal, whole, large = ours = drawn(split=gf.split.Cyclic(7))
    with gf.Engine(device="reference"):
        for got, wanted in zip(ours, drawn(), strict=True):
            assert_same(got, wanted)
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.01
    assert stats.chisquare(np.bincount(whole.ravel() + 3)).pvalue > 0.01 and whole.max() == 6
    assert stats.kstest(large / (3 << 61), "uniform").pvalue > 0.01
