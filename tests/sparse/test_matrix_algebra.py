import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import connected_components

import gpuflow as gf
from tests.conftest import COMPILED, on
from tests.helpers import T, assert_same, partition_of, random_matrix, sample, total


def assert_acts_as(matrix, host):
    random, (rows, columns) = np.random.default_rng(0), host.shape
    x, y = sample(random, (columns, 3), "float32"), sample(random, rows, "float32")
    assert (matrix.shape, matrix.dtype) == (host.shape, host.dtype)
    results = gf.sync_out(
        matrix @ x, y @ matrix, matrix.H @ y, matrix.diagonal(), *map(matrix.sum, (0, 1, None))
    )
    expected = [
        host @ x,
        y @ host,
        host.conj().T @ y,
        host.diagonal(),
        *map(host.sum, (0, 1, None)),
    ]
    for pair in zip(results, expected, strict=True):
        assert_same(*pair, digits=5)
    assert_same(matrix.to_scipy().toarray(), host.toarray(), digits=5)
    assert matrix.nnz == matrix.to_scipy().nnz


def in_a_loop(A, x):
    """`A @ x`, by a format."""
    start = x, np.zeros(A.shape[:1] + x.shape[1:])
    return gf.loop(lambda state: (-state[0], A @ state[0]), start, steps=1)[1].compute()


@pytest.mark.parametrize("shape", [(40, 40), (23, 50), (50, 2)])
def test_algebra_is_scipys(engine, shape):
    random = np.random.default_rng(1)
    a, b = (random_matrix(random, *shape, dtype) for dtype in ("complex64", "float32"))
    u, v = (sample(random, n, "float64") for n in shape)
    A, B, left, right = gf.csr(a), gf.csr(b), sparse.diags_array(u), sparse.diags_array(v)
    assert_acts_as(A, a)
    assert_acts_as(2.5 * A - B / 4, 2.5 * a - b * 0.25)
    assert_acts_as(-(gf.diags(u) @ A @ gf.diags(v) + B).H, -(left @ a @ right + b).conj().T)


@on("reference")
def test_a_narrow_scale_costs_a_wide_matrix_no_digits(engine):
    A, three = gf.csr(T(3)), np.float32(3)
    assert_same((three * (0.1 * A)).diagonal().compute(), [0.6] * 3, digits=15)
    assert_same((A / three).diagonal().compute(), [2 / 3] * 3, digits=15)
    assert float((A * np.int32(50_000) * np.int32(50_000) * 10**30).sum()) == 5e39


@on("reference", "cpu")
def test_normalising_rows_leaves_empty_ones_empty(engine):
    dense = np.array([[0, 1.0, 3, 0], [0, 0, 0, 0], [1, 0, 0, 3], [0, 1, 0, 0]])
    A, expected = gf.csr(dense), sparse.csr_array(dense / [[4], [1], [4], [1]])
    P = gf.diags(1 / A.sum(axis=1)) @ A
    assert_acts_as(P, expected)
    assert_acts_as(sum([P.T, P.T]), 2 * expected.T)
    inside = gf.loop(lambda _: gf.pagerank(P), np.zeros(4), steps=1)
    for scores in gf.sync_out(inside, gf.pagerank(P)):
        assert_same(scores, gf.pagerank(expected))


def test_a_laplacian_from_its_parts(engine):
    host = random_matrix(np.random.default_rng(2), 30, 30, "bool")
    A = gf.csr(host)
    W, weights = A + A.T, host + host.T
    assert_acts_as(W, weights)
    degrees = sparse.diags_array(weights.sum(axis=1), dtype=None)
    assert_acts_as(gf.diags(W.sum(axis=1)) - W, degrees - weights)
    assert_acts_as(2 * gf.diags([1.0, 2]) @ gf.diags([3.0, 4]), sparse.diags_array([6.0, 16]))


def test_a_traced_shift_works_inside_a_loop_and_prepares_nothing_more(engine):
    A, identity = gf.csr(T(30)), gf.diags(np.ones(30))
    in_a_loop(A, np.ones(30))
    builds = total(engine, "matrix_builds")

    def implicit_step(state):
        dt, u = state
        return 2 * dt, gf.linalg.cg(identity + dt * A, u, rtol=1e-12, M="jacobi")[0]

    u = expected = np.arange(30.0)
    for dt in (0.5, 1, 2):
        expected = np.linalg.solve(np.eye(30) + dt * T(30).toarray(), expected)
    assert_same(gf.loop(implicit_step, (0.5, u), steps=3)[1].compute(), expected, digits=9)
    assert total(engine, "matrix_builds") == builds


def test_pagerank_takes_a_sum(engine):
    host = abs(random_matrix(np.random.default_rng(3), 20, 20)) + sparse.eye_array(20)
    A = gf.csr(host)
    without_loops = host - sparse.diags_array(host.diagonal())
    assert_same(gf.pagerank(A - gf.diags(A.diagonal())).compute(), gf.pagerank(without_loops))


@on("reference", *COMPILED)
@pytest.mark.parametrize("skewed", [False, True])
def test_new_values_share_the_structure(engine, skewed):
    random = np.random.default_rng(4)
    host, x = random_matrix(random, 900, 900, skewed=skewed), sample(random, 900, "float64")
    A = gf.csr(host)
    in_a_loop(A, x)
    alone = total(engine, "matrix_bytes")
    for values in (sample(random, host.nnz, "float64"), gf.arange(host.nnz) % 3 * 1.0):
        B, expected = A.with_values(values), host.copy()
        expected.data = np.asarray(values)
        assert_same(in_a_loop(B, x), expected @ x)
        assert partition_of(B) == partition_of(A)
        assert total(engine, "matrix_bytes") <= 1.85 * alone
    assert_same((A @ x).compute(), host @ x)


@on(*COMPILED)
@pytest.mark.parametrize("skewed", [False, True])
def test_products_with_any_number_of_columns(engine, skewed):
    random = np.random.default_rng(5)
    host = random_matrix(random, 700, 600, skewed=skewed)
    A, blocks = gf.csr(host), [sample(random, (600, k), "float64") for k in (0, 1, 4, 16, 37)]
    as_it_lies = gf.sync_out(*(A @ X for X in blocks))
    in_a_loop(A, blocks[1])
    for *products, X in zip(as_it_lies, gf.sync_out(*(A @ X for X in blocks)), blocks, strict=True):
        assert_same(products, [host @ X] * 2)


@on("cpu-sliced")
def test_a_product_with_several_columns_loads_each_entry_once(engine):
    A = gf.csr(random_matrix(np.random.default_rng(6), 50, 50))
    in_a_loop(A, np.ones((50, 8)))
    (body,) = (c.body for c in engine._backend._runtime.device._functions if "gathered" in c.body)
    before, each_column, *_ = body.split("for (int c = 0; c < 8; c++)")
    assert "values[u] = k + u < length ? READ_ONCE" in before and "READ_ONCE" not in each_column


@on("reference")
def test_what_cannot_be_done_is_refused(engine):
    A = gf.csr(T(3))
    for wrong in (lambda: A * A, lambda: A * np.ones(3), lambda: A + 1):
        with pytest.raises(TypeError):
            wrong()
    for wrong, message in [
        (lambda: A + gf.csr(T(4)), "cannot be added"),
        (lambda: gf.diags(np.ones(4)) @ A, "do not fit"),
        (lambda: gf.diags(np.ones((3, 3))), "needs a vector"),
        (lambda: A.with_values(np.ones(6)), "has 7 entries"),
        (lambda: A.with_values([1, 1, 1, np.nan, 1, 1, 1]), "nan at row 1, column 1"),
    ]:
        with pytest.raises(gf.InputError, match=message):
            wrong()
    with pytest.raises(gf.Error, match="inside the loop"):
        gf.loop(lambda v: A.with_values(v).to_scipy().data, np.ones(7), steps=1)


def test_sums_and_products_drop_their_zeros_as_scipys_do(engine):
    path, mask = T(5), np.array([1.0, 1, 0, 1, 1])
    A, D, host_D = gf.csr(path), gf.diags(gf.sync_in(mask) * 1), sparse.diags_array(mask)
    for ours, theirs in [
        (D @ A @ D, host_D @ path @ host_D),
        (A - gf.diags(A.diagonal()), path - sparse.diags_array(path.diagonal())),
        (D @ A, host_D @ path),
        (A - A, path - path),
        (0 * A, 0 * path),
        (D, host_D.tocsr()),
    ]:
        assert ours.nnz == ours.to_scipy().nnz == theirs.nnz and not (ours.to_scipy() != theirs).nnz
        assert ours.with_values(np.arange(theirs.nnz)).nnz == theirs.nnz
    assert connected_components((D @ A @ D).to_scipy())[0] == 3
    counts = []
    gf.loop(lambda v: (counts.append((gf.diags(v) @ A).nnz), v)[1], mask, steps=1)
    assert set(counts) == {path.nnz}


def test_new_values_come_as_a_matrix_where_the_source_had_another_order(engine):
    S = random_matrix(np.random.default_rng(0), 30, 30)
    shuffled = np.random.default_rng(1).permutation(S.nnz)
    data, row, column = (x[shuffled] for x in (S.data, *S.tocoo().coords))
    coo = sparse.coo_array((data, (row, column)), S.shape)
    lazy = gf.csr((da.from_array(data), (row, column)), shape=S.shape)
    pairs = [(gf.csr(x), x) for x in (S.tocsc(), S @ S, coo)]
    for A, source in [*pairs, (lazy, coo), (gf.csr(S).T, S.T), (3 * gf.csr(coo), coo)]:
        with pytest.raises(gf.InputError, match=r"algebra\.py:\d+: .* another order.*\(2 \* S\)"):
            A.with_values(2 * source.data)
        for values in (
            2 * source,
            2 * gf.csr(source),
            gf.sync_in(2 * gf.csr(source).to_scipy().data),
        ):
            assert_same(A.with_values(values).to_scipy().toarray(), 2 * source.toarray())
        assert float(A.with_values(np.ones(A.nnz)).sum()) == A.nnz
    for source in S, S.tocoo(), S.astype(np.float32), S.toarray(), S.tolil():
        assert_same(gf.csr(source).with_values(2 * S.data).to_scipy().toarray(), 2 * S.toarray())
    with pytest.raises(gf.InputError, match=r"lacks the one at row (0|2), column 1"):
        gf.csr(T(4)).with_values(sparse.eye_array(4))


@on("reference")
def test_numpy_cannot_read_a_matrix(engine):
    A = gf.csr(T(3))
    for convert in np.asarray, np.linalg.det, gf.sync_in, T(3).__matmul__, sparse.csr_array:
        with pytest.raises((TypeError, ValueError)) as caught:
            convert(A)
        assert "use A.to_scipy()" in f"{caught.value} {caught.value.__cause__}"
