"""A matrix's values are an array: reading them and replacing them agree with SciPy."""

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.array.sync import persist
from tests.array.cases import EVERY_DTYPE, in_a_step
from tests.conftest import on
from tests.helpers import T, assert_same, random_matrix, sample, total

SHAPES = [(1, 1), (9, 9), (30, 7), (7, 30)]


def uses(A, x, y):
    """The same function serves SciPy's matrices and gpuflow's."""
    return [A @ x, A.T @ y, A.diagonal(), A.sum(0), A.sum(1), A.sum(), A.data]


def with_data(host, data):
    return sparse.csr_array((data, host.indices, host.indptr), host.shape)


def assert_traced_values_serve(host, dtype, random):
    A, values = gf.csr(host), sample(random, host.nnz, dtype)
    y, x = (sample(random, length, dtype) for length in host.shape)
    expected = uses(with_data(host, values), x, y)
    start = values, [np.zeros_like(each) for each in expected]
    traced = gf.loop(lambda s: (s[0], uses(A.with_values(s[0]), x, y)), start, steps=1)[1]
    for pair in zip(gf.sync_out(*traced), expected, strict=True):
        assert_same(*pair)


@on("reference")
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_data_coords_and_what_is_read_from_them_are_scipys(engine, dtype):
    random = np.random.default_rng(0)
    hosts = [random_matrix(random, *shape, dtype) for shape in SHAPES]
    for host in [*hosts, *(sparse.csr_array(s, dtype=dtype) for s in [(4, 3), (0, 3), (3, 0)])]:
        A, (y, x) = gf.csr(host), (sample(random, length, dtype) for length in host.shape)
        for ours, theirs in [(A, host), (A.T, host.T.tocsr())]:
            assert_same(ours.data.compute(), theirs.data)
            np.testing.assert_array_equal(gf.sync_out(*ours.coords), theirs.tocoo().coords)
        for pair in zip(gf.sync_out(*uses(A, x, y)), uses(host, x, y), strict=True):
            assert_same(*pair)
        assert_traced_values_serve(host, dtype, random)


@on("cpu", "cpu-3", "cuda", "cuda-nccl-3")
def test_compiled_traced_values_are_scipys(engine):
    random = np.random.default_rng(0)
    assert_traced_values_serve(random_matrix(random, 1500, 1200, skewed=True), "float64", random)
    assert_traced_values_serve(random_matrix(random, 2, 2, "float32"), "complex64", random)


@on("reference")
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_astype_is_scipys_between_all_dtypes(engine):
    random = np.random.default_rng(0)
    for old in EVERY_DTYPE:
        host = random_matrix(random, 9, 7, old)
        for new in EVERY_DTYPE:
            A, expected, x = gf.csr(host).astype(new), host.astype(new), sample(random, 7, new)
            assert_same(A.to_scipy().data, expected.data)
            assert_same((A @ x).compute(), expected @ x)


@on("reference", "cpu")
def test_the_values_of_a_sum_and_of_a_scaled_matrix_are_scipys(engine):
    random = np.random.default_rng(0)
    S, R, d = random_matrix(random, 20, 20), random_matrix(random, 20, 20), random.random(20) + 1
    A, B, D = gf.csr(S), gf.csr(R), sparse.diags_array(d)
    for ours, theirs in [
        (2 * A - B.T, 2 * S - R.T),
        (gf.diags(d) @ A @ gf.diags(d) + gf.diags(d), D @ S @ D + D),
        (A.with_values(A.data**2).T + B, S.power(2).T + R),
    ]:
        (theirs := theirs.tocsr()).sort_indices()
        assert_same(ours.data.compute(), theirs.data)
        np.testing.assert_array_equal(gf.sync_out(*ours.coords), theirs.tocoo().coords)


@on("cpu", "cpu-sliced", "cpu-3", "cuda", "cuda-nccl")
def test_an_inner_loop_multiplies_by_the_values_of_each_outer_step(engine):
    host = random_matrix(np.random.default_rng(0), 1500, 1500) / 6
    A, x = gf.csr(host), np.ones(1500)

    def step(state):
        values, x = state
        B = A.with_values(values)
        return np.cos(values) / 6, gf.loop(lambda x: B @ x + 1, x, steps=2)

    result, values = gf.loop(step, (A.data, x), steps=3)[1], host.data
    for _ in range(3):
        B = with_data(host, values)
        values, x = np.cos(values) / 6, B @ (B @ x + 1) + 1
    assert_same(result.compute(), x)


@on("reference", "cpu")
def test_values_that_are_not_finite_name_the_users_line(engine):
    A, x = gf.csr(T(3)), np.ones(3)
    for bad in (np.inf, np.nan):
        result = in_a_step(lambda v: A.with_values(v) @ x, x, np.array([1, 1, 1, bad, 1, 1, 1]))
        with pytest.raises(gf.InputError, match=r"test_values\.py.*NaN or an infinity"):
            result.compute()
    with pytest.raises(gf.InputError, match=r"test_values\.py.*NaN or an infinity"):
        (gf.csr(1e300 * T(3)).astype("float32") @ x).compute()
    with pytest.raises(gf.InputError, match="7 entries"):
        A.with_values(gf.zeros(6))


def on_gpu(host, kind):
    from cupyx.scipy import sparse as gpu

    if kind != "unsorted":
        return getattr(gpu, f"{kind}_matrix")(host.asformat(kind))
    matrix, rows = gpu.csr_matrix(host), host.tocoo().row
    backwards = np.lexsort((-host.indices, rows))
    matrix.data, matrix.indices = matrix.data[backwards], matrix.indices[backwards]
    return matrix


@on("cuda")
@pytest.mark.parametrize("kind", ["csr", "unsorted", "csc", "coo"])
@pytest.mark.parametrize("n", [5000, 200_000])
def test_a_cupy_matrix_never_visits_the_host(engine, kind, n):
    def moved():
        counters = "bytes_in", "bytes_out", "bytes_staged", "bytes_prepared", "bytes_rebuilt"
        return {counter: total(engine, counter) for counter in counters}

    def results(A, x, with_values):
        B = with_values(A, A.data**2 + 1)
        return [*uses(A, x, x), *uses(B, x, x)]

    host, x = random_matrix(np.random.default_rng(0), n, n), gf.random(n, seed=0).persist()
    A = gf.csr(on_gpu(host, kind))
    ours = [*results(A, x, gf.Matrix.with_values), gf.loop(lambda x: A @ x, x, steps=2)]
    persist(*ours)
    # Scalars and counts do cross. The least of the matrix's arrays has four bytes a row.
    assert sum(moved().values()) < n, moved()
    x = x.compute()
    theirs = [*results(host, x, with_data), host @ (host @ x)]
    for pair in zip(gf.sync_out(*ours), theirs, strict=True):
        assert_same(*pair, digits=11)


@on("cuda")
@pytest.mark.parametrize("kind", ["csr", "unsorted", "csc", "coo"])
def test_a_faulty_cupy_matrix_gets_a_clear_error(engine, kind):
    host = T(50)
    host[7, 8] = np.nan
    with pytest.raises(gf.InputError, match="nan at row 7, column 8"):
        gf.csr(on_gpu(host, kind))
    for outside in (50, -1):
        matrix = on_gpu(T(50), kind)
        (matrix.col if kind == "coo" else matrix.indices)[20] = outside
        with pytest.raises(gf.InputError, match=r"ind(ex|ices)"):
            gf.csr(matrix)
    if kind != "coo":
        matrix = on_gpu(T(50), kind)
        matrix.indices = matrix.indices.astype(np.int64)
        matrix.indices[20] += 2**32
        with pytest.raises(gf.InputError, match=r"ind(ex|ices)"):
            gf.csr(matrix)
        matrix = on_gpu(T(50), kind)
        matrix.indptr[9] = 140
        with pytest.raises(gf.InputError, match="indptr"):
            gf.csr(matrix)
    assert_same((gf.csr(on_gpu(T(50), kind)) @ np.ones(50)).compute(), T(50).sum(1))
