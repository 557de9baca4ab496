"""Every format, and unformatted CSR, in semirings, with traced values, and at several sizes."""

import re

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow_workers.runtime.emitted import Emitted
from gpuflow_workers.sparse import formats
from tests.conftest import on
from tests.helpers import assert_same, explained, random_matrix, sample
from tests.workers.sparse.products import as_it_lies, in_format, refilled
from tests.workers.sparse.test_binned import filled, power_law
from tests.workers.sparse.test_diagonal import banded, symmetric


def regular(random, n):
    return random_matrix(random, n, n + 7)


def bordered(random, n):
    dense = np.ones((1, n + 7))
    return sparse.vstack([dense, regular(random, n), dense], format="csr")


def with_a_very_long_row(random, n):
    """On the CPU it has more pieces than a thread adds up."""
    skewed = random_matrix(random, 40, 9 * n, skewed=True)
    return sparse.vstack([skewed, np.ones((1, 9 * n))], format="csr")


FORMATS = {
    "sliced by": regular,
    "diagonals": lambda _, n: symmetric(banded(shape=(n, n))),
    "binned": with_a_very_long_row,
    "binned.*renumbered": lambda random, _: power_law(random, 1),
    "sliced by.*long rows binned": bordered,
}
PLAIN = {"unformatted CSR \\(": regular, "with lanes for each row": bordered}
CASES = [(as_it_lies, name) for name in PLAIN]
CASES += [(way, name) for way in (in_format, refilled) for name in FORMATS]
SEMIRINGS = [
    (np.add, np.multiply, "f8", (13,)),
    (np.minimum, np.add, "f8", ()),
    (np.maximum, np.multiply, "f4", (2,)),
    (np.bitwise_xor, np.subtract, "i8", ()),
]


@pytest.fixture(autouse=True)
def small_hybrids(monkeypatch):
    monkeypatch.setattr(formats, "_FEWEST_HYBRID", 0)


def case_of(name, engine, n=2501):
    if "renumbered" in name and engine.device == "cuda":
        return power_law(np.random.default_rng(0), 10)
    return (FORMATS | PLAIN)[name](np.random.default_rng(0), n)


def folded(host, x, add, multiply, dtype):
    terms = multiply(host.data.reshape(-1, *[1] * (x.ndim - 1)), x[host.indices])
    empty = {np.minimum: np.inf, np.maximum: -np.inf}.get(add, 0)
    rows = np.split(terms, host.indptr[1:-1])
    return np.array([add.reduce(row, initial=empty) for row in rows], dtype)


@on("cpu-sliced", "cuda")
@pytest.mark.parametrize(("way", "name"), CASES)
def test_semirings_and_blocks(engine, way, name, capsys):
    random, pattern = np.random.default_rng(1), case_of(name, engine)
    for add, multiply, dtype, columns in SEMIRINGS[: 2 if way is refilled else None]:
        host = filled(pattern, sample(random, pattern.nnz, dtype))
        x = sample(random, (host.shape[1], *columns), dtype)
        y = way(host, x, add=add, multiply=multiply)
        plan = explained(capsys, y)
        assert re.search(name, plan) and ("refill" in plan.lower()) == (way is refilled)
        assert_same(y, host @ x if add is np.add else folded(host, x, add, multiply, dtype))


@on("cpu-sliced", "cpu-3", "cuda", "cuda-nccl")
@pytest.mark.parametrize(
    ("way", "dtype", "columns"),
    [(as_it_lies, "c8", 19), (in_format, "f4", 64), (refilled, "f8", 600)],
)
def test_a_wide_block_with_rows_of_every_length(engine, way, dtype, columns):
    random = np.random.default_rng(5)
    pattern = with_a_very_long_row(random, 1100)
    host = filled(pattern, sample(random, pattern.nnz, dtype))
    x = sample(random, (host.shape[1], columns), dtype)
    assert_same(way(host, x), host @ x, digits=4 if dtype != "f8" else None)
    if way is in_format:
        y = way(host, x, add=np.minimum, multiply=np.add)
        assert_same(y, folded(host, x, np.minimum, np.add, dtype))


@on("cpu", "cpu-3", "cuda-nccl")
@pytest.mark.parametrize("way", [as_it_lies, in_format, refilled])
def test_a_semiring_with_the_cpus_own_formats_and_with_a_halo(engine, way):
    random = np.random.default_rng(2)
    host = bordered(random, 900)
    x = sample(random, (host.shape[1], 2), "f8")
    y = way(host, x, add=np.minimum, multiply=np.add)
    assert_same(y, folded(host, x, np.minimum, np.add, "f8"))


@on("cpu-sliced", "cuda")
@pytest.mark.parametrize("name", ["sliced by", "diagonals", "binned"])
def test_a_format_of_equal_values_lends_its_indices_to_traced_ones(engine, name):
    random, pattern = np.random.default_rng(3), case_of(name, engine)
    A, x = gf.csr(filled(pattern, np.ones(pattern.nnz))), sample(random, pattern.shape[1], "f8")
    assert_same(in_format(A, x), A.to_scipy() @ x)
    values = sample(random, pattern.nnz, "f8")
    assert_same(refilled(A.with_values(gf.sync_in(values)), x), filled(pattern, values) @ x)
    assert_same(in_format(A, x), A.to_scipy() @ x)


@on("cpu-sliced", "cuda")
@pytest.mark.parametrize(("way", "name"), [case for case in CASES if "renumbered" not in case[1]])
def test_matrices_of_one_kind_and_two_sizes_share_their_kernels(engine, way, name, monkeypatch):
    random, emitted, emit = np.random.default_rng(4), [], Emitted.__init__
    monkeypatch.setattr(Emitted, "__init__", lambda *args: emitted.append(1) or emit(*args))
    counts = []
    for n in (2501, 2530, 2501):
        pattern = case_of(name, engine, n)
        host = (
            pattern if name == "diagonals" else filled(pattern, sample(random, pattern.nnz, "f8"))
        )
        x = sample(random, host.shape[1], "f8")
        assert_same(way(host, x), host @ x)
        counts.append(len(emitted))
    assert 0 < counts[0] == counts[-1]
