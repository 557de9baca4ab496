"""Corners of SciPy's meaning that its own tests leave open, or that they reach on one rank only."""

import numpy as np
import pytest
from scipy.sparse import csr_array, issparse

import gpuflow as gf
from tests.conftest import on, on_partitions

D = np.array([[1, 0, 0, 2], [0, 0, 0, 0], [3, 4, 0, 0], [0, 5, 0, 6], [0, 0, 7, 0]])


def assert_as_scipys(ours, theirs):
    if issparse(theirs) and theirs.ndim == 2:
        assert ours.nnz == theirs.nnz
        ours = ours.toarray()
    expected = theirs.toarray() if issparse(theirs) else theirs
    np.testing.assert_array_equal(ours.compute(), expected, strict=True)


@on_partitions("reference", "cpu-3", "cuda")
def test_a_key_may_have_two_axes_or_a_new_one(engine):
    A, S = gf.csr(D), csr_array(D)
    for key in (np.s_[[[0, 2], [3, 1]], [3, 1]], np.s_[2, :, None], np.s_[None, 1:, 1], D < 3):
        assert_as_scipys(A[key], S[key])


@on("reference")
def test_a_new_axis_cannot_be_a_third(engine):
    for key in (None, np.s_[:, None], np.s_[None, 1, :, None]):
        with pytest.raises(IndexError, match="has two axes"):
            gf.csr(D)[key]


@on("reference")
@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32, np.complex64])
def test_subtracting_booleans_keeps_the_dtype(engine, dtype):
    S, mask = csr_array(D.astype(dtype)), csr_array(D[::-1] > 0)
    assert_as_scipys(gf.csr(S) - gf.csr(mask), S - mask)
    assert_as_scipys(gf.csr(mask) - gf.csr(S), mask - S)


@on("reference")
def test_numpys_extremes_take_a_matrix(engine):
    A = gf.csr(D - 1)
    assert_as_scipys(np.max(A, axis=0), (D - 1).max(axis=0))
    assert_as_scipys(np.min(A), (D - 1).min())
