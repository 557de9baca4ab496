"""Chains of sparse operations against SciPy. `GPUFLOW_TEST_SEEDS` gives more of them."""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow_workers.contract.splits import MOST_ROWS
from gpuflow_workers.primitives.arranging import Arranger
from tests.conftest import on, threaded_cluster
from tests.helpers import assert_same
from tests.sparse.chains import DTYPES, STEPS, Chain, assert_same_matrix, on_device

SEEDS = int(os.environ.get("GPUFLOW_TEST_SEEDS", 4))
REARRANGING = ("rows", "columns", "submatrix", "points", "transpose", "triangle", "reassemble")


def run_chains(engine, seeds, steps=STEPS, dtypes=DTYPES):
    """Each has every step once."""
    for seed in seeds:
        order = np.random.default_rng(seed).permutation(steps)
        Chain(seed, engine.workers, dtypes).run(order)


@on("reference")
@pytest.mark.parametrize("dtypes", [*zip(DTYPES), DTYPES], ids="-".join)
def test_chains_in_every_dtype(engine, dtypes):
    first = 1000 * DTYPES.index(dtypes[-1])
    run_chains(engine, range(first, first + SEEDS * len(dtypes) // 2), dtypes=dtypes)


@on("cpu", "cpu-2", "cpu-3", "cuda", "cuda-nccl", long=("cuda", "cuda-nccl"))
def test_compiled_chains(engine):
    """Compiling takes most of the time, so 1, 2 and 3 workers share out the steps of each seed."""
    for seed in range(max(1, SEEDS // 4)):
        run_chains(engine, [seed], STEPS[(seed + engine.workers) % 3 :: 3])


@on("cuda", "cuda-nccl")
def test_chains_that_rearrange_on_a_gpu(engine):
    run_chains(engine, range(max(1, SEEDS // 2)), REARRANGING, ("float64",))


def test_the_gpus_way_to_rearrange_with_numpy_in_the_place_of_cupy(monkeypatch):
    """Those branches are chosen by `xp is not np`, and rely on CuPy's sort being stable."""
    like_cupy = SimpleNamespace(**{**vars(np), "argsort": partial(np.argsort, kind="stable")})

    def always_on_device(self, device, entries):
        self.device, self.xp = device, like_cupy if entries else np

    monkeypatch.setattr(Arranger, "__init__", always_on_device)
    steps = ("rows", "columns", "submatrix", "transpose", "product")
    with threaded_cluster(2) as client:
        for workers in (None, client):
            with gf.Engine(workers, device="cpu") as engine:
                run_chains(engine, range(SEEDS // 2), steps, ("float64",))


def integers(random, count):
    return random.integers(1, 4, count) * random.choice([-1.0, 1.0], count)


@on("cpu", "cpu-2", "cuda")
def test_a_row_of_a_hundred_thousand_entries(engine):
    random, n = np.random.default_rng(0), 100_000
    i = np.r_[np.ones(n, int), random.integers(2, 5, 300)]
    j = np.r_[random.permutation(n), random.integers(n, size=300)]
    S = sparse.csr_array((integers(random, len(i)), (i, j)), (6, n))
    A, ids, mask = on_device(S), random.integers(n, size=n), random.random(n) < 0.5
    assert_same_matrix(A @ A.T, S @ S.T)
    assert_same_matrix((A @ A.T) @ A, (S @ S.T) @ S)
    assert_same_matrix(A[[1, 0, 1, 3]][:, ids], S[[1, 0, 1, 3]][:, ids])
    assert_same_matrix(A[:, mask].T, S[:, mask].T)
    assert_same_matrix(A - A[:, ::-1], S - S[:, ::-1])


@on("cpu", "cpu-2", "cuda-nccl")
def test_a_matrix_as_wide_as_the_workers_can_count(engine):
    """On two, its columns need 64 bits. SciPy works on the columns that are used."""
    random, width = np.random.default_rng(0), engine.workers * MOST_ROWS
    used = np.unique(np.r_[0, width - 1, random.integers(width, size=28)])
    narrow, other, left = (
        sparse.csr_array(integers(random, shape) * (random.random(shape) < 0.4))
        for shape in ((7, 30), (7, 30), (7, 7))
    )

    def wide(S):
        S = S.sorted_indices()
        return sparse.csr_array((S.data, used[S.indices], S.indptr), (S.shape[0], width))

    A, B, L = map(gf.csr, (wide(narrow), wide(other), left))
    assert_same_matrix(L @ A, wide(left @ narrow))
    assert_same_matrix((2 * L) @ A, wide(2 * left @ narrow))
    assert_same_matrix((L @ A).multiply(B), wide((left @ narrow).multiply(other)))
    assert_same_matrix(A - B, wide(narrow - other))
    assert_same_matrix(A[[6, 0, 0]], wide(narrow[[6, 0, 0]]))
    assert_same_matrix(A[:, used[::-1] - width], narrow[:, ::-1])
    assert_same_matrix(A[:, used[9] :], wide(narrow)[:, used[9] :])
    assert_same_matrix(A[:, :: width - 1], narrow[:, [0, -1]])
    assert_same_matrix(gf.sparse.triu(A, used[9]), sparse.triu(wide(narrow), used[9]))
    assert_same(A[np.arange(7), used[-7:]], narrow[:, -7:].diagonal())
    assert_same(A.max(axis=1), narrow.toarray().max(axis=1).clip(0))


@on("cpu-2")
def test_narrow_ids_that_are_negative_on_one_worker_alone(engine):
    S, ids = sparse.csr_array(np.arange(25.0).reshape(5, 5)), np.int32([4, 3, 1, -1, 0, -4])
    assert_same_matrix(gf.csr(S)[ids][:, ids], S[ids][:, ids])
