"""`gf.csr((v, (i, j)))` with values on the devices is SciPy's sum of duplicates."""

from unittest import mock

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.sparse import recipes
from tests.array.cases import EVERY_DTYPE, assert_same_bits, in_a_step
from tests.conftest import on
from tests.helpers import assert_same, sample


def coordinates(random, shape, count):
    """Many come more than once, and the odd rows are empty."""
    return random.integers(shape[0], size=count) // 2 * 2, random.integers(shape[1], size=count)


@on("reference")
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_it_is_scipys_matrix(engine, dtype):
    random = np.random.default_rng(0)
    for shape, count in [((1, 1), 5), ((9, 4), 60), ((30, 50), 20), ((3, 2), 0)]:
        places, values = coordinates(random, shape, count), sample(random, count, dtype)
        expected = sparse.csr_array((values, places), shape)
        for given in (places, tuple(map(gf.sync_in, places))):
            made = gf.csr((gf.sync_in(values), given), shape=shape).to_scipy()
            assert made.shape == shape
            assert_same(made.data, expected.data)
            np.testing.assert_array_equal(made.tocoo().coords, expected.tocoo().coords)


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl-3")
@pytest.mark.parametrize("shape", [(2, 3), (1500, 12)])
def test_each_step_assembles_its_own_values_with_the_same_bits_on_every_run(engine, shape):
    random = np.random.default_rng(0)
    places, start = coordinates(random, shape, 20_000), random.random(20_000)
    x = random.random(shape[1])

    def step(state, csr=gf.csr):
        values, y = state
        return np.cos(values), y + csr((values, places), shape=shape) @ x

    expected = first = start, np.zeros(shape[0])
    for _ in range(3):
        expected = step(expected, sparse.csr_array)
    assert_same(result := gf.loop(step, first, steps=3)[1].compute(), expected[1], digits=12)
    assert_same_bits(gf.loop(step, first, steps=3)[1].compute(), result)


@on("reference")
def test_a_loop_sorts_each_pattern_once_and_refuses_one_that_python_changes(engine):
    random, x = np.random.default_rng(0), np.arange(5.0)
    i, j, k = np.array([0, 1, 1, 4, 4]), np.array([0, 2, 2, 3, 4]), gf.sync_in([4, 3, 2, 1, 0])

    def step(x, csr=gf.csr, k=k):
        return csr((x, (i, j))) @ x + csr((x, (j, i))) @ x + csr((x, (i, k))) @ x

    with mock.patch.object(recipes, "of_coordinates", wraps=recipes.of_coordinates) as sorting:
        result = gf.loop(lambda x: gf.loop(step, x, steps=1), x, steps=1)
    assert sorting.call_count == 3
    assert_same(result.compute(), step(x, sparse.csr_array, k.compute()))
    with pytest.raises(gf.Error, match="not pure"):
        gf.loop(lambda x: gf.csr((x, (random.permutation(5), j))) @ x, x, steps=2)


@on("reference")
def test_the_shape_follows_from_the_indices_and_entries_that_cancel_stay(engine):
    A = gf.csr((gf.sync_in([1.0, -1, 2]), ([0, 0, 2], [4, 4, 1])))
    assert (A.shape, A.nnz, A.data.compute().tolist()) == ((3, 5), 2, [0, 2])


@on("reference")
def test_bad_triples_are_refused(engine):
    v, x = gf.sync_in([1.0, 2.0]), np.ones(2)
    for places, fault in [
        (([0, 2], [0, 1]), "row index 2"),
        (([0, 1], [-1, 1]), "column index -1"),
    ]:
        for given in (places, tuple(map(gf.sync_in, places))):
            with pytest.raises(gf.InputError, match=rf"test_assembly\.py.*{fault}"):
                gf.csr((v, given), shape=(2, 2))
    with pytest.raises(gf.InputError, match="one length"):
        gf.csr((v, ([0], [0])))
    with pytest.raises(gf.InputError, match="not integers"):
        gf.csr((v, (x, x)))
    with pytest.raises(gf.InputError, match=r"test_assembly\.py.*change in a loop"):
        in_a_step(lambda i: gf.csr((v, (i, i)), shape=(2, 2)) @ x, x, np.arange(2))
    overflows = in_a_step(lambda v: gf.csr((v, ([1, 1], [1, 1]))) @ x, x, 1e308 * x)
    with pytest.raises(gf.InputError, match=r"test_assembly\.py.*infinity"):
        overflows.compute()
