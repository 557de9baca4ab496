"""Seeded chains of all the operations on arrays give NumPy's results."""

import os

import numpy as np
import pytest

import gpuflow as gf
from tests.array.cases import in_a_step
from tests.array.operations import OPERATIONS, Draws
from tests.conftest import COMPILED, on
from tests.helpers import assert_same

ROUNDS = int(os.environ.get("GPUFLOW_TEST_SEEDS", 6)) // 6
PARTS, CHAIN, MOST_VALUES = 4, 2, 300_000
LARGE = [
    (1100, 40),
    (2000, 17),
    (1031, 3),
    (40, 30, 21),
    (130, 600),
    (3, 5000),
    (5000,),
    (70, 9, 5, 6),
]
ODD = [(0, 20), (1100, 0), (2, 0, 3), (2, 1500), (1, 20, 30), (2, 3), (1,)]
"""With empty axes, or more workers than rows."""


def finite(x):
    return np.where(np.isfinite(x := np.atleast_1d(x).astype(float)), x, 1)


def assert_chain_equals_numpys(names, seed):
    random = np.random.default_rng(seed)
    shapes, dtype = ODD if random.random() < 0.25 else LARGE, random.choice(["f8", "f8", "f4"])
    host = random.integers(-4, 5, shapes[random.integers(len(shapes))]).astype(dtype)
    splits = [None, None, gf.split.Block(), gf.split.Cyclic(3)]
    ours, results = gf.sync_in(host, split=splits[random.integers(4)]), []
    for step, name in enumerate(names):

        def operation(x, name=name, step=step):
            return OPERATIONS[name](Draws([*seed, step], x), x)

        wanted = np.asarray(operation(host))
        is_in_a_loop = random.random() < 0.4 and not name.startswith("sparse")
        got = in_a_step(operation, wanted, ours) if is_in_a_loop else operation(ours)
        results.append((f"{name} of {host.shape}, seed {seed}", got, wanted))
        if wanted.size <= MOST_VALUES:
            # Small whole numbers keep sums exact, and ties the same on every engine.
            exact = finite(wanted)
            host = (np.floor(3 * exact) % 9 - 4).astype(dtype)
            ours = host + np.rint((finite(got) - exact) / (1 + abs(exact))).astype(dtype)
    for (note, _, wanted), got in zip(results, gf.sync_out([r[1] for r in results]), strict=True):
        try:
            assert_same(got, wanted, digits=4 if dtype == "f4" else 11)
        except AssertionError as error:
            raise AssertionError(note) from error


def assert_part_equals_numpys(*seed, part):
    """The parts of one seed have every operation between them."""
    names = np.random.default_rng(seed).permutation(list(OPERATIONS))[part::PARTS].tolist()
    for start in range(0, len(names), CHAIN):
        assert_chain_equals_numpys(names[start : start + CHAIN], (*seed, part, start))


@on("reference")
@pytest.mark.parametrize("seed", range(8 * ROUNDS))
def test_the_interpreter_equals_numpy(engine, seed):
    for part in range(PARTS):
        assert_part_equals_numpys(seed, part=part)


@on(*COMPILED, long=["cpu-sliced", "cuda-nccl-3"])
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_compiled_equals_numpy(engine, seed, part):
    assert_part_equals_numpys(seed, engine.workers, part=part)
