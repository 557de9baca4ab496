import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from tests.conftest import on

pytestmark = on("reference")


@pytest.mark.parametrize(
    ("name", "rows", "entries"),
    [
        ("poisson2d:6", 36, 5 * 36 - 4 * 6),
        ("diffusion3d:4", 64, 7 * 64 - 6 * 16),
        ("diffusion27:4", 64, 10**3),
        ("anisotropic:6", 36, 16**2),
        ("reservoir:4", 64, 7 * 64 - 6 * 16),
    ],
)
def test_stencils_have_their_size_and_are_positive_definite(engine, name, rows, entries):
    A = gf.gallery.by_name(name)
    dense = A.to_scipy().toarray()
    assert (A.shape, A.nnz) == ((rows, rows), entries)
    assert np.array_equal(dense, dense.T) and np.linalg.eigvalsh(dense)[0] > 9e-5


def test_convection_is_an_m_matrix_that_conserves_constants(engine):
    A = gf.gallery.convection(6).to_scipy()
    assert (A > 0).nnz == 216 and 9 < abs(A - A.T).max() <= 10
    np.testing.assert_allclose(A.sum(axis=1).reshape(6, 6, 6)[1:-1, 1:-1, 1:-1], 0, atol=1e-13)


def test_rigid_motions_strain_only_the_held_end(engine):
    A, B = gf.gallery.elasticity(3).to_scipy().toarray(), gf.gallery.rigid_motions(3).compute()
    assert abs(A - A.T).max() < 1e-14 < np.linalg.eigvalsh(A)[0] and np.linalg.matrix_rank(B) == 6
    assert abs(A @ B)[27:].max() < 1e-13 < abs(A @ B)[:27].max()


def test_the_mesh_is_a_banded_planar_laplacian(engine):
    A = gf.gallery.mesh2d(2000).to_scipy().tocoo()
    assert 6.9 * 2000 < A.nnz < 7 * 2000 and abs(A.row - A.col).max() < 400
    np.testing.assert_allclose(A.sum(axis=1), 1e-4, rtol=1e-6)


def test_rmat_is_skewed_and_follows_its_seed(engine):
    A, same, other = (gf.gallery.rmat(10, seed=seed).to_scipy() for seed in (0, 0, 1))
    assert (same != A).nnz == 0 < (other != A).nnz and set(A.data) == {1}
    assert 11 * 1024 < A.nnz < 13 * 1024 and A.sum(axis=1).max() > 250


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("poisson:3", "has no"),
        ("rmat", "has no"),
        ("mesh2d:2", "3 or more"),
        ("rmat:9999999999", "GiB"),
    ],
)
def test_bad_names_and_sizes_are_refused(engine, name, message):
    with pytest.raises(gf.InputError, match=message):
        gf.gallery.by_name(name)


@pytest.mark.parametrize(
    "name",
    ["poisson2d:9", "diffusion3d:23", "diffusion27:5", "reservoir:23", "elasticity:4", "rmat:9"],
)
def test_problems_are_the_same_on_any_number_of_workers(engine, client3, name):
    alone = gf.gallery.by_name(name).to_scipy()
    with gf.Engine(client3, device="cpu"):
        assert (gf.gallery.by_name(name).to_scipy() != alone).nnz == 0
    assert alone.has_canonical_format


def test_weighted_stencils_are_laplacians_with_a_small_shift(engine):
    A = gf.gallery.diffusion27(7, seed=3).to_scipy()
    weights = -sparse.triu(A, 1).data
    assert 0.5 <= weights.min() < 0.51 < 1.49 < weights.max() <= 1.5
    assert len(set(weights)) == len(weights)
    np.testing.assert_allclose(A.sum(axis=1), 1e-4, rtol=1e-6)
