"""Bad input to the sparse algebra is an error that names the cause."""

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from tests.conftest import on
from tests.sparse.chains import assert_same_matrix

S = sparse.csr_array([[1.0, 0, 2], [0, 3, 0]])
HUGE_ROW = sparse.diags_array([1, 1e200]) @ S
NOT_FINITE, DENSE = "a NaN or an infinity", "the result would be dense"
HERE = r"test_algebra_errors.py:\d+: "


def in_a_loop(step):
    return gf.loop(lambda u: step(u).sum(0) * u, np.ones(3), steps=1)


FOUND_BY_WORKERS = [
    (lambda A: A[[0, 2]], IndexError, HERE + "index 2 is out of range for 2 rows"),
    (lambda A: A[:, gf.arange(4) - 4], IndexError, HERE + "index -4 is out of range for 3 columns"),
    (lambda A: gf.csr(HUGE_ROW) @ gf.csr(HUGE_ROW.T), ValueError, "inf at row 1, column 1"),
    (lambda A: (1e200 * A) @ (1e200 * A.T), ValueError, NOT_FINITE),
    (lambda A: gf.sparse.diags_array([1, np.nan]), ValueError, "nan at row 1, column 1"),
]
FOUND_HERE = [
    (lambda A: A[0, 3], IndexError, HERE + "index 3 is out of range for 3 columns"),
    (lambda A: A[[True]], IndexError, "a mask of length 2"),
    (lambda A: A[[0.5]], IndexError, "by integers, a slice or a mask"),
    (lambda A: A[0, 0, 0], IndexError, "too many indices"),
    (lambda A: A[[0, 1], [0, 1, 2]], IndexError, r"\(2,\) and \(3,\) do not pair up"),
    (lambda A: A[A], IndexError, r"a mask of shape \(2, 3\)"),
    (lambda A: in_a_loop(lambda u: A[u[:2] > 0]), IndexError, "change in a loop"),
    (lambda A: in_a_loop(lambda u: (u[0] * A).without_zeros()), gf.Error, "inside the loop"),
    (lambda A: A @ A, ValueError, r"\(2, 3\) and \(2, 3\) do not fit a matrix product"),
    (lambda A: A @ S.T, TypeError, "give this csc_array to gf.csr"),
    (lambda A: A * A, TypeError, r"A.multiply\(x\)"),
    (lambda A: A.multiply(A.T), ValueError, "cannot be broadcast"),
    (lambda A: A.multiply(np.ones((1, 2, 3))), ValueError, "a matrix has two axes"),
    (lambda A: A / np.array([1, 0, 1]), ValueError, HERE + ".*" + NOT_FINITE),
    (lambda A: (-A).sqrt(), ValueError, HERE + ".*" + NOT_FINITE),
    (lambda A: A == 0, ValueError, DENSE),
    (lambda A: A >= A, ValueError, DENSE),
    (lambda A: np.array([1, -1, 1]) < A, ValueError, DENSE),
    (lambda A: in_a_loop(lambda u: u[0] > A), ValueError, DENSE),
    (lambda A: A.maximum(1), ValueError, DENSE),
    (lambda A: A > A.T, ValueError, r"one shape, not \(2, 3\) and \(3, 2\)"),
    (lambda A: A**0, ValueError, "would fill the matrix"),
    (lambda A: A ** np.array(0), ValueError, "would fill the matrix"),
    (lambda A: in_a_loop(lambda u: A ** (u[0] - 1)), ValueError, "would fill the matrix"),
    (lambda A: A.sum(2), ValueError, "no axis 2"),
    (lambda A: A[:0].max(0), ValueError, "an empty matrix has no maximum"),
    (lambda A: gf.sparse.diags_array([1, 2], shape=(3, 3)), ValueError, "does not fit shape"),
    (lambda A: gf.sparse.diags_array([1, 2], offsets=[0, 0]), ValueError, "a duplicate"),
    (lambda A: gf.sparse.hstack([A, A.T]), ValueError, "has 3 rows, and its neighbours 2"),
    (lambda A: gf.sparse.block_array([[A], [A, A]]), ValueError, "rows of one length"),
]


def assert_refused(cases):
    A = gf.csr(S)
    for make, error, cause in cases:
        with pytest.raises(error, match=cause):
            result = make(A)
            result.to_scipy() if isinstance(result, gf.Matrix) else result.compute()
    assert_same_matrix(A[[1, 0]] @ A.T, S[[1, 0]] @ S.T)


@on("reference")
def test_what_the_client_refuses(engine):
    assert_refused(FOUND_HERE)


@on("reference", "cpu", "cpu-2")
def test_what_one_worker_finds_stops_them_all(engine):
    assert_refused(FOUND_BY_WORKERS)


@on("reference")
def test_their_neighbours_are_let_through(engine):
    A = gf.csr(S)
    assert_same_matrix(A[[-2, 1]][:, gf.arange(3) - 3], S)
    assert_same_matrix(A ** gf.sync_in(2), S**2)
    assert_same_matrix(np.array([1, 0, 1]) < A, S.toarray() > [1, 0, 1])
    divisors = np.array([[1, 0, 2], [0, 3, 0]])  # zero only where there is no entry
    assert_same_matrix(A / divisors, 1.0 * (S != 0))
