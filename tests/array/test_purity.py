"""A step whose plain Python would differ from one step to the next is refused."""

import random
from itertools import count

import dask
import numpy as np
import pytest
from scipy import stats

import gpuflow as gf
from tests.conftest import on
from tests.helpers import T

RNG, NUMBERS, LONG = np.random.default_rng(0), count(1), 200_000


class Clock:
    time = 0.0

    def step(self, u):
        self.time += 0.5
        return u + np.sin(self.time)


def alternating(u):
    return u + 1 if next(NUMBERS) % 2 else u * 2


def with_host_function(u):
    k = next(NUMBERS)
    return gf.on_host(lambda a: a + k, u, like=u)


def with_inner_counter(u):
    numbers = count()
    return gf.loop(lambda v: v + next(numbers), u, steps=2)


IMPURE = {
    "an iterator": lambda u: u + next(NUMBERS),
    "an attribute": Clock().step,
    "a branch": alternating,
    "a generator": lambda u: u + RNG.normal(size=3),
    "NumPy's own": lambda u: u + np.random.randn(),
    "Python's own": lambda u: u + random.random(),
    "SciPy's": lambda u: u + stats.norm.rvs(size=3),
    "a large array": lambda u: u + gf.sync_in(RNG.normal(size=LONG)).sum(),
    "a seed": lambda u: u + gf.random(3, next(NUMBERS)),
    "a matrix": lambda u: gf.csr(T(3) * next(NUMBERS)) @ u,
    "a host function": with_host_function,
    "an inner loop": with_inner_counter,
}


@on("cpu", "cpu-3", "cuda")
@pytest.mark.parametrize("step", IMPURE.values(), ids=IMPURE)
def test_an_impure_step_is_refused_at_its_loop(engine, step):
    with pytest.raises(gf.Error, match=r"loop at .*test_purity\.py:\d+ is not pure.*gf\.feed"):
        gf.loop(step, np.zeros(3), steps=10)


@on("reference")
def test_so_are_a_scan_and_a_condition_and_the_error_shows_the_numbers(engine):
    numbers = count(1)
    with pytest.raises(gf.Error, match=r"used 2\.0 in place of 1\.0"):
        gf.loop(lambda x: x + next(numbers), 0.0, steps=10)
    with pytest.raises(gf.Error, match="is not pure"):
        gf.scan(lambda u, _: (u, u + RNG.normal()), 0.0, steps=2)
    with pytest.raises(gf.Error, match="is not pure"):
        gf.loop(abs, 0.5, steps=2, until=lambda u: u < RNG.random())


@on("cpu", "cpu-3", "cuda")
def test_a_pure_step_may_make_arrays_matrices_and_functions_anew(engine):
    n, seen = 40, []
    S, large = T(n), np.full(LONG, np.nan)
    large[0] = 1

    def step(u):
        noise = np.random.default_rng(1).normal(size=n)
        A = gf.csr(S)
        u = gf.linalg.cg(A.T, u + noise, M="jacobi", rtol=1e-12)[0] * gf.sync_in(large)[0]
        gf.tap(lambda: seen.append(n))
        return gf.on_host(lambda a: a / n, u, like=u)

    expected, noise = np.zeros(n), np.random.default_rng(1).normal(size=n)
    for _ in range(2):
        expected = np.linalg.solve(S.toarray(), expected + noise) / n
    with dask.config.set({"gpuflow.relabel": "rcm"}):
        np.testing.assert_allclose(gf.loop(step, np.zeros(n), steps=2).compute(), expected)
    assert seen == [n, n]


@on("reference")
def test_the_remedies_give_new_numbers(engine):
    rng = np.random.default_rng(1)

    def step(total, i):
        fed = gf.feed((rng.random() for _ in range(4)), like=total)
        return total + fed, gf.random((), 5, draw=i)

    total, drawn = gf.sync_out(gf.scan(step, 0.0, np.arange(4)))
    assert total == pytest.approx(np.random.default_rng(1).random(4).sum())
    assert drawn.tolist() == gf.random(4, 5).compute().tolist()
