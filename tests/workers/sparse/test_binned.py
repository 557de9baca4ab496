"""Long rows: binned, with panels and folds, or parted from the others."""

import re
from functools import cache

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from tests.conftest import on
from tests.helpers import assert_same, sample
from tests.workers.parts.caches import settings
from tests.workers.sparse.products import in_format


def power_law(random, scale):
    """A GPU's panels are a hundred times as wide as the CPU's, and need a larger graph."""
    nodes, edges = 4000 * scale, 40_000 * scale
    ends = (
        random.permutation(nodes)[(nodes * random.random(edges) ** 5).astype(int)] for _ in "ij"
    )
    return sparse.csr_array((np.ones(edges), tuple(ends)), shape=(nodes, nodes))


def with_dense_rows(random, scale):
    n = 60_001 * min(scale, 10)
    dense = sparse.csr_array(np.ones((2, n)))
    band = sparse.eye_array(n - 2, n, k=1) + sparse.random_array(
        (n - 2, n), density=2 / n, rng=random
    )
    return sparse.vstack([dense[:1], band, dense[1:]], format="csr")


def long_rows(random, scale):
    return sparse.random_array((301, 250), density=0.9, format="csr", rng=random)


def long_rows_of_many_columns(random, scale):
    shape = 301, 1000 * scale
    return sparse.random_array(shape, density=0.3, format="csr", rng=random)


CASES = {
    power_law: "renumbered, panels",
    with_dense_rows: "long rows binned, .* folded",
    long_rows: "^binned, 16-bit columns, plain values$",
    long_rows_of_many_columns: "plain values, panels",
}


@cache
def structure(case, device):
    matrix = case(np.random.default_rng(0), 100 if device == "cuda" else 1)
    matrix.sum_duplicates()
    return matrix


def filled(matrix, values):
    return sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


@settings("cpu-sliced", "cuda")
@pytest.mark.parametrize("case", CASES)
def test_each_is_chosen_by_its_rule_and_takes_new_values(setting, case):
    random, matrix = np.random.default_rng(1), structure(case, setting.device)
    x, prepared = sample(random, matrix.shape[1], "f8"), setting.cache()
    for values in (np.ones(matrix.nnz), *sample(random, (2, matrix.nnz), "f8")):
        prepared.update(filled(matrix, values))
        assert_same(prepared.matvec(x), filled(matrix, values) @ x, digits=11)
    assert re.search(CASES[case], prepared.descriptor.description)
    assert prepared.builds == 2


@on("cpu-sliced", "cuda")
@pytest.mark.parametrize("case", [power_law, with_dense_rows])
@pytest.mark.parametrize(
    ("dtype", "columns"), [("f4", (2,)), ("c16", ()), ("i8", ()), ("f8", (17,)), ("f8", (0,))]
)
def test_any_operand_in_a_loop(engine, case, dtype, columns):
    random, matrix = np.random.default_rng(2), structure(case, engine.device)
    matrix = filled(matrix, random.integers(-2, 3, matrix.nnz).astype(dtype))
    x = random.integers(-2, 3, (matrix.shape[1], *columns)).astype(dtype)
    A, expected = gf.csr(matrix), x
    for _ in range(3):
        expected = np.clip((matrix @ expected).real, -2, 2).astype(dtype)
    actual = gf.loop(lambda x: np.clip((A @ x).real, -2, 2).astype(dtype), x, steps=3)
    assert np.array_equal(actual.compute(), expected)


@on("cpu-sliced", "cuda")
@pytest.mark.parametrize("case", CASES)
def test_other_values_share_the_structure(engine, case):
    random, matrix = np.random.default_rng(3), structure(case, engine.device)
    x, values = sample(random, matrix.shape[1], "f8"), sample(random, matrix.nnz, "f8")
    A = gf.csr(matrix)
    assert_same(in_format(A, x), matrix @ x)
    assert_same(in_format(A.with_values(values), x), filled(matrix, values) @ x, digits=11)
