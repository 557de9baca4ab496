"""When `gf.solve` factorizes, and when it does not."""

from unittest import mock

import dask.config
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg as scipys

import gpuflow as gf
from gpuflow.linalg import superlu
from tests.conftest import on
from tests.helpers import T, assert_same

N = 60
B = np.cos(np.arange(N))
LOPSIDED = T(N) + sparse.eye_array(N, k=2) / 9


def methods(*args, **options):
    return [attempt.method for attempt in gf.solve(*args, return_info=True, **options)[1].attempts]


def waves(side):
    """Helmholtz's equation with some loss, on which every iteration struggles."""
    return sparse.kronsum(T(side), T(side), "csr") - (3.9 + 1e-6j) * sparse.eye_array(side**2)


@pytest.mark.parametrize(("dtype", "of_b"), [("f8", "c16"), ("c8", "f4")])
def test_a_small_system_goes_first_in_any_units(engine, dtype, of_b):
    rows, columns = 10.0 ** np.random.default_rng(0).integers(-5, 6, (2, N))
    A = (sparse.diags_array(rows) @ LOPSIDED @ sparse.diags_array(columns)).astype(dtype)
    X = np.column_stack([B, 2 + B, 0 * B])
    x, info = gf.solve(A, (rows[:, None] * (LOPSIDED @ X)).astype(of_b), return_info=True)
    assert info.method == "direct" and x.dtype == np.result_type(dtype, of_b)
    assert abs(columns[:, None] * x - X).max() < 1e4 * np.finfo(dtype).eps


@on("reference")
@pytest.mark.parametrize(
    "options",
    [{"M": "jacobi"}, {"x0": B}, {"maxiter": 999}, {"callback": len}, {"residuals": []}],
    ids=str,
)
def test_it_does_not_go_first_for_whoever_counts_on_iterations(engine, options):
    assert methods(LOPSIDED, B, **options) == ["bicgstab"]


@on("cpu")
def test_a_matrix_keeps_its_factors_and_a_loop_factorizes_only_if_asked(engine):
    A = gf.csr(LOPSIDED)
    with mock.patch.object(scipys, "splu", wraps=scipys.splu) as splu:
        gf.loop(lambda x: gf.solve(A, x), B, steps=2).persist()
        assert not splu.called
        x = gf.loop(lambda x: gf.solve(A, x, method="direct"), B, steps=2).compute()
        assert_same(x, gf.solve(A, gf.solve(A, B)))
    assert splu.call_count == 1


@on("reference")
def test_a_singular_system_is_left_to_the_iterations(engine):
    A = sparse.csgraph.laplacian(sparse.diags_array(2 + B[1:], offsets=1), symmetrized=True)
    assert methods(A, A @ B) == ["direct", "cg"]


@on("cpu")
def test_it_is_the_last_resort_within_the_memory(engine):
    A, b = waves(75), np.ones(75**2)
    *others, last = methods(A, b)
    assert others and last == "direct"
    with (
        dask.config.set({"gpuflow.memory-limit": "30 MiB"}),
        gf.Engine(device="cpu"),
        pytest.raises(gf.NotConverged, match=r"precond.* direct solve would take .* MiB"),
    ):
        gf.solve(A, b, maxiter=5000)


@pytest.mark.parametrize("name", ["poisson2d:150", "diffusion3d:22"])
def test_the_estimate_of_the_fill_is_near_the_truth(name):
    with gf.Engine(device="reference"):
        A = gf.gallery.by_name(name).to_scipy().tocoo()
    count = scipys.splu(A.tocsc()).nnz
    assert count / 2 < superlu.fill(A.shape[0], False, count, A.data, *A.coords) < 3 * count
