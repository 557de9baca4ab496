import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow_workers.jobs import matrices
from tests.conftest import PARTITIONS, on, threaded_cluster
from tests.helpers import T, assert_same, partition_of, total


@on(*PARTITIONS)
def test_products_from_both_sides_and_no_second_preparation(engine):
    A, before = gf.csr([[1, 0, 2], [0, 3, 0]]), total(engine, "matrix_builds")
    for _ in range(2):
        results = gf.sync_out(
            A @ [1, 2, 3], A.T @ [1, 2], np.array([1, 2]) @ A, A.sum(0), A.diagonal()
        )
        assert [r.tolist() for r in results] == [[7, 6], [1, 6, 2], [1, 6, 2], [1, 3, 2], [1, 3]]
    assert total(engine, "matrix_builds") == before
    for _ in range(2):
        x = gf.loop(lambda x: A.T @ (A @ x), np.array([1, 2, 3]), steps=1)
        assert x.compute().tolist() == [7, 18, 14]
        assert [r.tolist() for r in gf.sync_out(A @ [0, 0, 1], [5, 5] @ A)] == [[2, 0], [5, 15, 10]]
        formats = 0 if engine.device == "reference" else 2 * engine.workers
        assert total(engine, "matrix_builds") - before == formats


@on(*PARTITIONS)
def test_duplicates_are_summed_and_the_input_is_unchanged(engine):
    source = sparse.csr_array(([1, 2, 3, 4], [1, 0, 1, 0], [0, 3, 4]), shape=(2, 2))
    A = gf.csr(source)
    assert (source.indices.tolist(), source.data.tolist()) == ([1, 0, 1, 0], [1, 2, 3, 4])
    source.data[:] = 0
    flags = gf.csr(([False, True], ([0, 0], [1, 1])), shape=(2, 2))
    results = gf.sync_out(A @ [1, 10], flags @ [True, True])
    assert [r.tolist() for r in results] == [[42, 4], [True, False]]


@on(*PARTITIONS)
def test_an_empty_matrix_gives_zeros(engine):
    x = np.array([1.0, 2.0, 3.0])
    product = gf.csr(sparse.csr_array((3, 3))) @ np.full(3, np.nan)
    assert (x + product).compute().tolist() == [1, 2, 3]
    assert product.compute().tolist() == [0, 0, 0]


@on("cpu", "cpu-2", "cpu-3", "cuda")
def test_a_thousand_products_share_one_preparation(engine):
    before, A, ones = total(engine, "matrix_builds"), gf.csr(T(100)), np.ones(100)
    y = gf.loop(lambda y: y + A @ (ones + 0 * y), 0 * ones, steps=1000).compute()
    assert y.tolist() == [1000, *[0] * 98, 1000]
    assert total(engine, "matrix_builds") - before == engine.workers


def test_a_real_matrix_stays_real_and_a_complex_one_has_an_adjoint(engine):
    host, x = T(9, "f4"), np.arange(9) * (1 + 2j)
    A, Z = gf.csr(host), gf.csr(sparse.triu(host) * 1j)
    assert A.dtype == "float32"
    assert_same((A @ x).compute(), host @ x)
    assert_same((Z.H @ x).compute(), Z.to_scipy().conj().T @ x)


@on("reference")
@pytest.mark.parametrize("kind", ["coo", "csc", "bsr", "dia", "dok", "lil"])
def test_every_scipy_format_is_taken(engine, kind):
    A = gf.csr(sparse.csr_matrix(T(6)).asformat(kind))
    assert (A.shape, A.nnz) == ((6, 6), 16) and np.array_equal(
        A.to_scipy().toarray(), T(6).toarray()
    )


def _raw(indices, indptr):
    matrix = sparse.csr_array(np.eye(2))
    matrix.indices[:], matrix.indptr[:] = indices, indptr
    return matrix


@on("cpu", "cpu-2", "cpu-3")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (_raw([0, 2], [0, 1, 2]), "must be < 2"),
        (_raw([0, -1], [0, 1, 2]), "must be >= 0"),
        (_raw([0, 1], [0, 3, 2]), "non-decreasing"),
        (_raw([0, 1], [0, 2, 0]), "non-decreasing"),
        (([1.0], ([0], [-1])), "negative"),
        (([1.0], ([0.5], [0])), "not integers"),
        ([[1, 2], [3, np.nan]], "nan at row 1, column 1"),
        (np.ones(3), "two-dimensional"),
    ],
)
def test_bad_matrices_are_refused_before_any_launch(engine, source, message):
    gangs = total(engine, "gangs")
    with pytest.raises(gf.InputError, match=message):
        gf.csr(source)
    assert total(engine, "gangs") == gangs
    assert (gf.csr(T(4)) @ np.ones(4)).compute().tolist() == [1, 0, 0, 1]


@on("cpu", "cpu-2", "cpu-3")
def test_a_column_past_two_to_the_31_survives_or_is_refused(engine):
    source = sparse.coo_array(([1.0], ([0], [2**31 + 5])), shape=(1, 2**31 + 10))
    if engine.workers > 1:
        assert gf.csr(source).to_scipy().indices.tolist() == [2**31 + 5]
    else:
        with pytest.raises(gf.InputError, match="past the limit"):
            gf.csr(source)


def test_the_entries_of_four_parts_add_up_past_32_bits(monkeypatch):
    info = matrices.StoredRowsInfo
    monkeypatch.setattr(matrices, "StoredRowsInfo", lambda *facts: info(*facts[:3], 2**30))
    with threaded_cluster(4) as client, gf.Engine(client, device="cpu"):
        assert gf.csr(T(4)).nnz == 2**32


@on("cpu-3")
def test_rows_are_split_by_cost(engine):
    heavy_top = sparse.vstack([np.ones((30, 300)), sparse.eye_array(270, 300)])
    sizes = partition_of(gf.csr(heavy_top)).rows.sizes
    assert sum(sizes) == 300 and sizes[0] < 15 and sizes[2] > 270


@on("cpu-2")
def test_the_halo_holds_only_what_is_needed(engine, capsys):
    host = sparse.csr_array(([1, 2, 3, 2, 5, 4, 1], [0, 3, 4, 0, 2, 1, 4], [0, 3, 5, 7]))
    y = gf.csr(host, split=gf.split.GBlock((2, 1))) @ np.arange(1, 6)
    gf.explain(y)
    assert "halos (2, 1)" in capsys.readouterr().out
    assert y.compute().tolist() == [24, 17, 13]


@on("cuda")
def test_cupy_in_cupy_out(engine):
    import cupy
    import cupyx.scipy.sparse

    with cupy.cuda.Stream(non_blocking=True):
        b = cupy.zeros(4)
        cupy.RawKernel(
            'extern "C" __global__ void late(double *b) {'
            " for (long t = clock64(); clock64() - t < 2e8;); b[threadIdx.x] = 1; }",
            "late",
        )((1,), (4,), (b,))
        x, info = gf.linalg.cg(cupyx.scipy.sparse.csr_matrix(T(4)), b)
        assert isinstance(x, cupy.ndarray) and info == 0
        assert_same(x.get(), [2.0, 3, 3, 2])


@on("reference")
@pytest.mark.parametrize("dense", [np.eye(2), np.tri(2)])
def test_scipys_three_arrays_are_not_taken_for_three_rows(engine, dense):
    A = sparse.csr_array(dense)
    with pytest.raises(gf.InputError, match="csr_array"):
        gf.csr((A.data, A.indices, A.indptr))


@on("reference")
def test_coordinates_may_be_one_array_but_triples_are_not_three_rows(engine):
    data, coords = np.array([1.0, 2, 3]), np.array([[0, 1, 1], [1, 0, 0]])
    for given in (coords, gf.sync_in(coords)):
        assert gf.csr((data, given)).to_scipy().toarray().tolist() == [[0, 1], [5, 0]]
    with pytest.raises(gf.InputError, match=r"triples as \(data, \(row, col\)\)"):
        gf.csr((*coords, data))


@on("reference")
def test_an_absent_method_of_scipys_names_its_replacement(engine):
    A = gf.csr(np.eye(2))
    for name, advice in (
        ("tocsr", "to_scipy"),
        ("indptr", "to_scipy"),
        ("setdiag", "gf.diags"),
        ("trace", "diagonal"),
        ("other", "'other'$"),
    ):
        with pytest.raises(AttributeError, match=advice):
            getattr(A, name)
