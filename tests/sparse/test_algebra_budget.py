"""Work on patterns stays within the budget, or says how many bytes it needs."""

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.sparse.matrix import as_sparse
from tests.conftest import on
from tests.engine.test_memory import budget, figures
from tests.helpers import T, assert_same, total
from tests.sparse.chains import assert_same_matrix


def full(rows, columns):
    return sparse.csr_array(np.random.default_rng(rows).random((rows, columns)))


def assert_usable(engine):
    assert total(engine, "working_bytes") == 0
    assert_same_matrix(gf.csr(T(50)) @ gf.csr(T(50)), T(50) @ T(50))


def power_law(n):
    i, j = (np.random.default_rng(0).random((2, 4 * n)) ** 8 * n).astype(int)
    return gf.csr((np.ones(8 * n), (np.r_[i, j], np.r_[j, i])), shape=(n, n))


TOO_LARGE = {
    "outer product": (lambda: (A := gf.csr(full(10**6, 1))) @ A.T, 10**12),
    "square": (lambda: (A := power_law(50_000)) @ A, 0),
    "square with new values": (lambda: (2 * (A := power_law(50_000))) @ A, 0),
    "repeated rows": (lambda: gf.csr(full(2, 10**5))[np.zeros(10**5, int)], 10**10),
    "repeated columns": (lambda: gf.csr(full(10**5, 2))[:, np.zeros(10**5, int)], 10**10),
    "kron": (lambda: gf.sparse.kron(full(500, 500), full(500, 500)), 500**4),
}


@on("cpu", "cpu-2", "cuda")
@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_result_that_cannot_fit_is_an_error_with_the_bytes(engine, name):
    make, entries = TOO_LARGE[name]
    with budget(engine, 10**8) as small:
        with pytest.raises(gf.OutOfMemory) as error:
            make().to_scipy()
        needed, free = figures(error)
        assert free <= 10**8 and needed > max(free, 12 * entries // engine.workers - 1)
        assert_usable(small)


@on("cpu-2")
def test_a_worker_needs_room_only_for_its_own_copies_of_a_repeated_row(engine):
    S, ids = full(3, 500), np.zeros(900, int)
    with budget(engine, 12 * 500 * 900 * 2 // 3):
        assert_same_matrix(gf.csr(S)[ids], S[ids])


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_a_masked_product_needs_no_room_for_the_product(engine):
    n = 2000
    S, R, M = full(n, 2), full(2, n), T(n)
    expected = sparse.csr_array(M.multiply(S.toarray() @ R.toarray()))
    with budget(engine, "8 MB"):
        A, B = gf.csr(S), gf.csr(R)
        C = gf.csr(M, split=gf.split.GBlock((*[0] * (engine.workers - 1), n)))
        with pytest.raises(gf.OutOfMemory, match="a product"):
            (A @ B).to_scipy()
        assert_same_matrix((A @ B).multiply(C), expected, exactly=False)
        assert_same_matrix(C.multiply(A @ B), expected, exactly=False)
        end = gf.loop(lambda x: ((x.max() * A) @ B).multiply(C) @ x, np.arange(n) / n, steps=2)
        x = np.arange(n) / n
        for _ in range(2):
            x = x.max() * (expected @ x)
        assert_same(end, x)


@on("cpu-2", "cuda-nccl")
def test_a_product_whose_halo_does_not_fit_goes_in_batches(engine):
    """Each row of A sums a hundred of the other worker's rows of B, which share their columns."""
    random, n = np.random.default_rng(0), 6400
    j = np.arange(n)
    S, R = sparse.csr_array((random.random(n), (j // 100, j[::-1]))), full(n, 50)
    with budget(engine, "8 MB"):
        A, B = gf.csr(S), gf.csr(R)
        assert_same_matrix(C := A @ B, S @ R)
        assert "batched" in as_sparse(C).pattern.stored.notes
        assert_same_matrix(A.with_values(2 * A.data) @ B, 2 * S @ R)
        M = sparse.eye_array(64, 50, format="csr")
        assert_same_matrix((A @ B).multiply(gf.csr(M)), (S @ R).multiply(M))
