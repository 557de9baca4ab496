"""Matrices that were made from others outlive a worker."""

import numpy as np
from scipy import sparse

import gpuflow as gf
from gpuflow.sparse.matrix import as_sparse
from tests.engine.harm import assert_nothing_left, doom, kill, last_worker, one_warning, open_engine
from tests.helpers import T, assert_same
from tests.sparse.chains import assert_same_matrix


def a_dozen_steps(module, A):
    ids, mask = np.random.default_rng(0).permutation(60), np.arange(60) % 7 > 0
    A = (A @ A)[ids][:, ids]
    A = module.tril(A + A.T, 3)[mask]
    A = module.vstack([A, A[:9]], format="csr").multiply(np.arange(60.0))
    A = sparse.csr_array(A) if module is sparse else A
    A = (A.T @ A).multiply(abs(A) > 2)
    return module.kron(A[::2, 5:], T(2), format="csr").T


def test_a_chain_and_small_parts_of_large_matrices_that_are_held_outlive_a_kill(client):
    expected, S = a_dozen_steps(sparse, T(60)), T(30_000)
    with open_engine(client):
        A, large = a_dozen_steps(gf.sparse, gf.csr(T(60))), (gf.csr(S), gf.csr(2 * S))
        small = large[0][:9, :9].multiply(large[1][1:10, :9])[::-1]
        assert_same_matrix(A, expected)
        kill(client, *last_worker(client))
        with one_warning("was lost"):
            assert_same_matrix(A, expected)
        assert_same_matrix(small, S[:9, :9].multiply(2 * S[1:10, :9])[::-1])
        del A, large, small
        assert_nothing_left(client)


def test_lazy_values_outlive_a_kill_that_leaves_the_patterns_in_other_splits(client):
    """The worker that is lost has no row of A, so A is moved, and B is made again."""
    S, x = T(60), np.arange(60.0)
    with open_engine(client):
        A = gf.csr(S, split=gf.split.GBlock((50, 10, 0)))
        B = gf.csr(S)[np.arange(60) < 55].T
        C = A.with_values(2 * A.data) @ B
        expected = 2 * S @ S[:55].T
        assert_same(C @ x[:55], expected @ x[:55])
        D = A.with_values(3 * A.data) @ B
        masked = (A @ B).multiply(gf.csr(S[:, :55], split=gf.split.GBlock((1, 1, 58))))
        before = as_sparse(C).pattern.stored.rows
        doom(client, "gpuflow_workers.jobs.algebra.transposed_entries")
        with one_warning("was lost"):
            assert_same_matrix(D.T, 1.5 * expected.T)
        assert as_sparse(C).pattern.stored.rows != before
        assert_same_matrix(C, expected)
        assert_same_matrix(masked, (S @ S[:55].T).multiply(S[:, :55]))
        assert_same_matrix(A.with_values(4 * A.data) @ B, 2 * expected)
