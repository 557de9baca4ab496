import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg as scipys

import gpuflow as gf
from gpuflow.linalg import eigsh
from tests.conftest import long_only, on, on_partitions
from tests.helpers import INEXACT, T, assert_same, sample, total

GRID = sparse.kronsum(T(10), T(10)).tocsr()
CUBE = sparse.kronsum(GRID, T(10)).tocsr()
PARTITIONS = on("reference", "cpu", "cpu-2", "cpu-3", "cuda")


def wanted(spectrum, k, which):
    rising = np.sort(spectrum)
    if which == "BE":
        return np.r_[rising[: k // 2], rising[len(rising) - (k + 1) // 2 :]]
    score = {"LA": -rising, "SA": rising, "LM": -abs(rising), "SM": abs(rising)}[which]
    return np.sort(rising[np.argsort(score)[:k]])


def assert_pairs(A, w, v, expected):
    assert_same(w, np.asarray(expected, w.dtype), digits=np.finfo(w.dtype).precision - 3)
    assert_same(v.conj().T @ v, np.eye(len(w), dtype=v.dtype))
    assert_same(A @ v, v * w, digits=np.finfo(w.dtype).precision - 3)


@PARTITIONS
def test_the_repeated_values_of_a_grid(engine):
    w, v = eigsh(GRID, which="SA")
    np.testing.assert_allclose(
        w, [0.16202811, 0.39850699, 0.39850699, 0.63498587, 0.77129258, 0.77129258], atol=1e-8
    )
    assert_same(GRID @ v, v * w)


@on("reference", "cpu", "cpu-2", "cpu-3", "cuda", "cuda-nccl", long=["cpu-2"])
@pytest.mark.parametrize("seeds", [range(1), range(1, 20)], ids=["first", "others"])
def test_the_identity(engine, seeds):
    if engine.workers > 1 and len(seeds) > 1:
        long_only("a gang for each seed")
    for seed in seeds:
        assert_pairs(sparse.eye_array(100), *eigsh(sparse.eye_array(100), rng=seed), np.ones(6))


@on_partitions("reference", "cpu", "cuda")
def test_the_lowest_value_and_an_unconverged_one(engine):
    assert eigsh(T(100), 1, which="SA")[0] == pytest.approx(9.67435416e-4)
    with pytest.raises(gf.NotConverged, match=r"maxiter.*raise maxiter or ncv") as raised:
        eigsh(T(1000), 1, which="SA", maxiter=1)
    error = pickle.loads(pickle.dumps(raised.value))
    (w, v), info = error.x, error.info
    assert isinstance(error, scipys.ArpackNoConvergence) and error.eigenvalues is w
    assert (info.converged, info.iterations) == (False, 21) and 0 < w < 0.05
    assert info.residual == pytest.approx(np.linalg.norm(T(1000) @ v - w * v))


@on("reference")
@pytest.mark.parametrize("which", ["LA", "SA", "LM", "SM", "BE"])
@pytest.mark.parametrize("seed", range(3))
def test_repeated_and_clustered_values_are_all_found(engine, which, seed):
    random = np.random.default_rng(seed)
    distinct = np.r_[random.uniform(0.3, 1, 40), -random.uniform(0.3, 1, 40), 0.05, -0.1, 0.11]
    spectrum = np.repeat(distinct, random.integers(1, 5, len(distinct)))
    spectrum += random.choice([0, 0, 1e-11, 1e-7], len(spectrum))
    A, k = sparse.diags_array(random.permutation(spectrum)), 3 + 2 * seed
    assert_pairs(A, *eigsh(A, k, which=which, ncv=30), wanted(spectrum, k, which))


@on("reference")
@pytest.mark.parametrize(("which", "distinct"), [("BE", [-1, -0.6, 0.3, 0.6]), ("LM", [-1, 1])])
def test_values_that_repeat_more_often_than_the_basis_is_long(engine, which, distinct):
    Q = np.linalg.qr(np.random.default_rng(0).standard_normal((200, 200)))[0]
    A = Q * np.r_[np.repeat(distinct, 30), np.linspace(0, 0.2, 200)][:200] @ Q.T
    w, v = eigsh((A + A.T) / 2, 8, which=which, v0=np.ones(200), maxiter=60)
    assert_pairs(A, w, v, np.sign(w) if which == "LM" else [-1] * 4 + [0.6] * 4)


@on("reference", "cuda")
@pytest.mark.parametrize("dtype", INEXACT)
def test_every_dtype(engine, dtype):
    upper = sparse.diags_array(sample(np.random.default_rng(0), 299, dtype), offsets=1)
    A = (upper + upper.conj().T + T(300)).astype(dtype)
    w, v = eigsh(A, 4)
    assert (v.dtype, w.dtype) == (dtype, np.finfo(dtype).dtype)
    assert_pairs(A, w, v, np.linalg.eigvalsh(A.toarray())[-4:])


@on("reference")
def test_a_start_that_lacks_wanted_vectors(engine):
    spectrum, own = np.linalg.eigh(CUBE.toarray())
    for v0 in (np.ones(1000), own[:, 500]):
        assert_pairs(CUBE, *eigsh(CUBE, 4, which="SA", v0=v0), spectrum[:4])


@on("reference")
def test_small_empty_and_rank_one_matrices(engine):
    assert_pairs(T(5), *eigsh(T(5), 5), np.linalg.eigvalsh(T(5).toarray()))
    assert_pairs(np.zeros((50, 50)), *eigsh(np.zeros((50, 50)), 3), np.zeros(3))
    assert_pairs(np.ones((50, 50)), *eigsh(np.ones((50, 50), int), 3, which="LA"), [0, 0, 50])


@on("reference")
@pytest.mark.parametrize("which", ["LA", "SA", "LM", "SM", "BE"])
def test_values_alone_come_in_scipys_order(engine, which):
    A, options = sparse.diags_array(np.arange(-20, 21) + 0.2), {"return_eigenvectors": False}
    assert_same(eigsh(A, 5, which=which, **options), scipys.eigsh(A, 5, which=which, **options))


@on("reference")
def test_operators_kinds_and_reports(engine):
    A, expected = gf.csr(T(60)), np.linalg.eigvalsh(T(60).toarray())
    seen, residuals = [], []
    w, _ = eigsh(scipys.aslinearoperator(T(60)), 2, callback=seen.append, residuals=residuals)
    assert_same(w, expected[-2:])
    assert_same(seen[-1], w)
    assert len(seen) == len(residuals) and residuals[0] > 1e-3 > 1e-14 > residuals[-1]
    assert_same(eigsh(lambda x: A @ x, 2, v0=np.arange(60))[0], expected[-2:])
    w, v = eigsh(gf.linalg.Operator(A.shape, A.__matmul__), 2)
    assert isinstance(v, gf.Array)
    assert_same(w.compute(), expected[-2:])


@on("reference")
def test_the_values_near_sigma(engine):
    solve = scipys.splu((T(300) - sparse.eye_array(300) * 0.5).tocsc()).solve
    w, v = eigsh(T(300), 4, sigma=0.5, OPinv=scipys.LinearOperator((300, 300), solve))
    assert_pairs(T(300), w, v, wanted(np.linalg.eigvalsh(T(300).toarray()) - 0.5, 4, "SM") + 0.5)


@on("reference")
@pytest.mark.parametrize(("dtype", "sigma"), [("f4", 0), ("f4", -1e-6), ("f8", -1e-12), ("f8", 0)])
def test_a_sigma_next_to_a_value(engine, dtype, sigma):
    path = T(15) - sparse.diags_array(np.isin(np.arange(15), [0, 14]) * 1.0)
    A = (sparse.kronsum(path, path) / 10).astype(dtype)
    solve = scipys.splu((A - sparse.eye_array(225, dtype=dtype) * sigma).tocsc()).solve
    w, v = eigsh(A, sigma=sigma, OPinv=scipys.LinearOperator(A.shape, solve, dtype=dtype))
    assert_pairs(A, w, v, np.linalg.eigvalsh(A.toarray())[:6])


@on("reference")
def test_an_inverse_of_another_matrix_or_an_asymmetric_operator_is_found_out(engine):
    with pytest.raises(gf.NotConverged, match="stagnation"):
        eigsh(T(50), 2, sigma=0, OPinv=sparse.diags_array(1 / np.arange(1, 51)))
    for n in (15, 50):
        with pytest.raises(gf.NotConverged):
            eigsh(scipys.aslinearoperator(T(n) + sparse.eye_array(n, k=1) / 3), 2, maxiter=20)


@on("reference")
@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e-23), ("f4", 1e20), ("f8", 1e-170)])
def test_the_scale_does_not_matter(engine, dtype, scale):
    spectrum = np.r_[np.linspace(0, 1, 97), 1.5, 2, 3] * scale
    assert_same(
        eigsh(sparse.diags_array(spectrum.astype(dtype)), 2)[0] / scale, np.r_[2, 3].astype(dtype)
    )


def pinned(n, penalty):
    """A penalty holds both ends, so the small values are nearly those of T(n - 2)."""
    return T(n) + sparse.diags_array(np.isin(np.arange(n), [0, n - 1]) * penalty)


@on_partitions("reference", "cpu", "cuda")
@pytest.mark.parametrize("n", [12, 100], ids=["dense", "lanczos"])
def test_the_small_values_beside_a_penalty(engine, n):
    inner = np.linalg.eigvalsh(T(n - 2).toarray())[:3]
    for penalty, which in ((1e8, "SA"), (1e16, "SM"), (1e30, "SA")):
        assert eigsh(pinned(n, penalty), 3, which=which)[0] == pytest.approx(inner)
    lowered = pinned(n, 1e30) - sparse.eye_array(n)
    assert eigsh(lowered, 3, which="SA")[0] == pytest.approx(inner - 1)
    A = gf.csr(pinned(n, 1e16))
    with pytest.raises(gf.NotConverged, match=r"breakdown.*huge entries.*sigma"):
        eigsh(gf.linalg.Operator(A.shape, lambda x: A @ x), 3, which="SA")
    assert eigsh(pinned(n, 1e30), 2, which="LA")[0] == pytest.approx([1e30, 1e30])


@on("reference")
def test_the_cures_for_a_penalty(engine):
    A, inner = pinned(100, 1e16), np.linalg.eigvalsh(T(98).toarray())[:3]
    inverse = scipys.LinearOperator(A.shape, scipys.splu(A.tocsc()).solve)
    assert_same(eigsh(A, 3, sigma=0, OPinv=inverse)[0], inner)
    guess = np.random.default_rng(0).normal(size=(100, 3))
    values, _ = gf.linalg.lobpcg(A, guess, M="jacobi", largest=False, maxiter=500)
    assert values == pytest.approx(inner)


@on("reference")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_value_of_zero_is_not_taken_for_a_swamped_one(engine, dtype):
    spectrum = np.r_[0, 1e-20, np.linspace(1, 2, 98)].astype(dtype)
    w, _ = eigsh(sparse.diags_array(spectrum), 3, which="SA")
    np.testing.assert_allclose(w, spectrum[:3], atol=100 * np.finfo(dtype).eps)


@on("reference")
def test_the_largest_magnitude_may_be_at_the_slower_end(engine):
    A = sparse.diags_array(np.r_[1, np.linspace(-1.002, 0, 600)])
    for v0 in (None, np.eye(1, 601)[0]):
        assert eigsh(A, 1, tol=1e-4, v0=v0)[0] == pytest.approx(-1.002)


@on("reference")
def test_the_smallest_magnitude_may_be_on_the_slower_side(engine):
    A = sparse.diags_array(np.r_[0.1, np.linspace(0.7, 1, 20), np.linspace(-1, -0.099, 400)])
    assert eigsh(A, 1, which="SM", tol=1e-3)[0] == pytest.approx(-0.099, rel=1e-3)


@on("reference")
def test_a_search_that_enters_the_null_space(engine):
    for values in np.sort(np.random.default_rng(0).random((12, 2))):
        A = sparse.diags_array(np.r_[values, np.zeros(78)])
        assert_pairs(A, *eigsh(A, 2, which="LA", v0=np.ones(80)), values)


@on("reference", "cuda")
def test_inside_a_loop(engine):
    A = gf.csr(GRID)
    scale = gf.loop(lambda s: eigsh(s * A, 1, tol=1e-10)[0][0], 1.0, steps=2)
    assert float(scale) == pytest.approx(np.linalg.eigvalsh(GRID.toarray())[-1] ** 2)


@on("cpu")
def test_a_second_search_is_one_gang_and_compiles_nothing(engine):
    A = gf.csr(GRID)
    eigsh(A, which="SA", tol=1e-6)
    counters = "kernels_compiled", "kernels_from_disk", "gangs"
    before = [total(engine, name) for name in counters]
    eigsh(A, which="LA", tol=1e-7, rng=3)
    assert [total(engine, name) for name in counters] == [*before[:2], before[2] + 1]


@on("reference")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 1j}, "needs a real number as sigma"),
        ({"M": T(20)}, "it must be 30 x 30"),
        ({"M": sparse.triu(T(30))}, "and M is not"),
        ({"Minv": T(30)}, "Minv is only for a problem with M"),
        ({"mode": "cayley", "sigma": 0}, "needs a sigma that is not zero"),
        ({"which": "LR"}, "which must be one of"),
        ({"k": 31}, "has only 30 eigenvalues"),
        ({"k": 0}, "k must be a whole number of 1"),
        ({"ncv": 6}, "ncv must be a whole number of 7"),
        ({"v0": np.zeros(30)}, "v0 is all zero"),
        ({"v0": np.ones(3)}, "v0 has 3 rows"),
        ({"A": sparse.triu(T(30))}, "symmetric or Hermitian matrix"),
        ({"A": abs}, "its shape is unknown"),
    ],
)
def test_bad_input_names_the_cause(engine, options, message):
    with pytest.raises(gf.InputError, match=message):
        eigsh(**{"A": T(30)} | options)
