"""Input from Dask and results to Dask, none of which passes through the client."""

import gc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client
from scipy import sparse

import gpuflow as gf
from gpuflow.array import dask_frames
from gpuflow.engine.cluster.backend import ClusterBackend
from gpuflow_workers.sparse import block
from tests.conftest import DISTRIBUTED, PARTITIONS, cpu_cluster, on
from tests.helpers import T, assert_same, random_matrix, sample

HOST = random_matrix(np.random.default_rng(0), 70, 50)


@pytest.fixture
def scheduler(engine):
    return engine._backend.scheduler


def assert_is_host(A, host=HOST):
    x = np.arange(host.shape[1], dtype=float)
    assert (A.shape, A.nnz, A.dtype) == (host.shape, host.nnz, host.dtype)
    assert (A.to_scipy() != host).nnz == 0
    assert_same((A @ x).compute(), host @ x)


def test_each_worker_makes_its_own_rows(engine):
    host = HOST
    assert_is_host(gf.csr_from_rows(lambda start, stop: host[start:stop], host.shape))
    one_row = gf.csr_from_rows(
        lambda a, b: np.ones((b - a, 2), "f4"), (1, 2), split=gf.split.Block()
    )
    assert_is_host(one_row, sparse.csr_array(np.ones((1, 2), "f4")))


def test_row_blocks_of_any_height_and_kind(engine):
    blocks = [HOST[:3].toarray(), HOST[3:3], HOST[3:60].tocoo(), HOST[60:]]
    assert_is_host(gf.csr([dask.delayed(rows) for rows in blocks]))
    assert_is_host(gf.csr(blocks))
    assert_is_host(gf.csr(da.from_array(HOST.toarray(), chunks=(16, 30))))


@on(*PARTITIONS)
def test_a_dask_array_of_sparse_chunks_times_a_vector(engine):
    chunks = da.from_array(T(4).toarray(), chunks=(2, 4)).map_blocks(sparse.csr_matrix)
    assert (gf.csr(chunks) @ da.ones(4)).compute().tolist() == [1, 0, 0, 1]


@on("cuda", "cuda-nccl")
def test_a_dask_array_of_cupys_sparse_chunks_times_a_vector(engine):
    from cupyx.scipy.sparse import csr_matrix

    chunks = da.from_array(T(4).toarray(), chunks=(2, 4)).map_blocks(sparse.csr_matrix)
    A = gf.csr(chunks.map_blocks(csr_matrix, meta=np.empty((0, 0))))
    assert (A @ da.ones(4)).compute().tolist() == [1, 0, 0, 1]


@on("cpu", "cpu-2")
def test_row_blocks_as_futures(engine, client2):
    futures = [client2.submit(HOST.__getitem__, slice(a, a + 10)) for a in range(0, 70, 10)]
    assert_is_host(gf.csr(futures, split=gf.split.Cyclic(3)))


def test_triples_in_any_order_as_arrays_and_series(engine):
    coo, order = HOST.tocoo(), np.random.default_rng(1).permutation(2 * HOST.nnz)
    data, row, col = (np.tile(each, 2)[order] for each in (coo.data / 2, coo.row, coo.col))
    lazy = da.from_array(data, 41), (da.from_array(row, 100), col)
    assert_is_host(gf.csr(lazy, shape=HOST.shape))
    frame = dd.from_pandas(pd.DataFrame({"w": data, "i": row, "j": col}), npartitions=5)
    frame = frame[frame.i >= 10]
    kept = sparse.csr_array((data[row >= 10], (row[row >= 10], col[row >= 10])))
    assert_is_host(gf.csr((frame.w, (frame.i, frame.j))), kept)


@on("cpu", "cpu-2")
@pytest.mark.parametrize(
    "reorder",
    [
        lambda frame: frame.sort_values("i"),
        lambda frame: frame.shuffle("j"),
        lambda frame: frame.merge(frame[["i"]].drop_duplicates(), on="i"),
        lambda frame: frame.groupby(["i", "j"]).w.sum().reset_index(),
        lambda frame: frame.map_partitions(lambda part: part.sample(frac=1)),
        lambda frame: frame.astype({"i": "Int64", "j": "uint8[pyarrow]", "w": "Float64"}),
    ],
)
def test_the_columns_of_a_frame_stay_aligned_in_any_order_and_type(engine, reorder):
    coo = HOST.tocoo()
    table = pd.DataFrame({"w": coo.data, "i": coo.row, "j": coo.col}).sample(frac=1, random_state=0)
    frame = reorder(dd.from_pandas(table, npartitions=12, sort=False))
    assert_is_host(gf.csr((frame.w, (frame.i, frame.j)), shape=HOST.shape))


@on("cpu")
def test_the_rows_may_be_an_index_and_the_values_an_array(engine):
    coo = HOST.tocoo()
    frame = dd.from_pandas(pd.DataFrame({"i": coo.col, "j": coo.row}), 3).set_index("i")
    assert_is_host(
        gf.csr((np.ones(HOST.nnz, bool), (frame.index, frame.j)), shape=(50, 70)), HOST.T != 0
    )


@on("cpu", "cpu-2")
def test_sources_whose_chunks_have_unknown_lengths(engine):
    dense = HOST.toarray()
    frame, lazy = dd.from_pandas(pd.DataFrame(dense), npartitions=3), da.from_array(dense, 20)
    assert_is_host(gf.csr(frame))
    assert_is_host(gf.csr(lazy[lazy.sum(axis=1) > 0]), HOST[dense.sum(axis=1) > 0])
    assert_same(gf.sync_in(frame.assign(flag=True)).compute(), np.column_stack([dense, [1] * 70]))


@on("cpu", "cpu-2")
def test_a_dask_array_is_read_at_the_call(engine, tmp_path):
    stored = zarr.create_array(tmp_path / "x.zarr", shape=(4,), chunks=(2,), dtype="f8")
    arrays = []
    for value in (1, 2):
        stored[:] = value
        arrays.append(gf.sync_in(da.from_zarr(tmp_path / "x.zarr")))
    stored[:] = 3
    assert [x.tolist() for x in gf.sync_out(*arrays)] == [[1] * 4, [2] * 4]


def test_futures_of_the_users_own_client_serve_an_engine_given_the_address(client2):
    address = client2.scheduler.address
    with gf.Engine(address, device="cpu"):
        assert_is_host(gf.csr([client2.submit(HOST.copy, pure=False)]))
        assert float(gf.sync_in(client2.persist(da.arange(9, chunks=2))).sum()) == 36
    with Client(address) as mine:
        with gf.Engine(address, device="cpu"):
            assert mine.compute(gf.arange(9).to_dask().sum()).result() == 36
        assert mine.status == "running"


def series(values, dtype):
    return dd.from_pandas(pd.Series(values, dtype=dtype), npartitions=1)


def lazy_triples(data, row, col):
    return da.from_array(np.array(data), 1), (da.from_array(np.array(row), 1), np.array(col))


def fails(*_):
    raise ZeroDivisionError("from the user's function")


@on("cpu", "cpu-2")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gf.csr(lazy_triples([1, 1], [0, 5], [0, 0]), shape=(2, 2)), "row index 5"),
        (lambda: gf.csr(lazy_triples([1, 1], [0, 1], [0, -1])), "column index -1"),
        (lambda: gf.csr(lazy_triples([1, np.inf], [0, 3], [0, 2])), "inf at row 3, column 2"),
        (lambda: gf.csr(lazy_triples([1, 1], [0, 0.5], [0, 1])), "not integers"),
        (lambda: gf.csr(lazy_triples([1], [0, 1], [0, 1])), "of one length"),
        (lambda: gf.csr([dask.delayed(T)(2), dask.delayed(T)(3)]), "block 1 has 3 columns"),
        (lambda: gf.csr([dask.delayed(T)(2)], shape=(3, 2)), r"shape \(2, 2\), not"),
        (lambda: gf.csr([dask.delayed(np.ones)(2)]), "row block 0: .* two-dimensional"),
        (lambda: gf.csr_from_rows(lambda a, b: np.ones((9, 4)), (4, 4)), "rows . to . of .*shape"),
        (lambda: gf.csr_from_rows(np.ones, (4, -1)), "two whole numbers"),
        (lambda: gf.sync_in(series([1, None], "Int64")), "missing values"),
        (lambda: gf.sync_in(series([1, 2], "category")), "dtype category"),
        (lambda: gf.csr(da.from_delayed(dask.delayed(T)(7), (3, 7), float)), r"not \(3, 7\)"),
        (lambda: gf.sync_in(dask.delayed(np.ones)(2)), "no known shape"),
        (lambda: gf.sync_in(da.ones(4, chunks=2).map_blocks(np.diff)).sum().compute(), "declare"),
    ],
)
def test_bad_input_is_named(engine, make, message):
    with pytest.raises(gf.InputError, match=message):
        make()


@on("cpu", "cpu-2")
def test_a_users_error_is_raised_as_it_is(engine):
    for make in (
        lambda: gf.csr_from_rows(fails, (4, 4)),
        lambda: gf.csr([dask.delayed(fails)()]),
        lambda: gf.sync_in(da.ones(4).map_blocks(fails, dtype=float)).sum().compute(),
    ):
        with pytest.raises(ZeroDivisionError, match="user's function"):
            make()
    assert_is_host(gf.csr(HOST))


@on("cpu")
def test_large_rows_are_freed_and_made_again_only_if_they_are_the_same(engine, monkeypatch):
    monkeypatch.setattr(block, "_WORTH_DROPPING", 0)
    scales = iter([1, 1, 2])
    A = gf.csr_from_rows(lambda start, stop: next(scales) * T(5)[start:stop], (5, 5))
    assert gf.loop(lambda x: A @ x, np.ones(5), steps=1).compute().tolist() == [1, 0, 0, 0, 1]
    assert A.diagonal().compute().tolist() == [2] * 5
    with pytest.raises(gf.InputError, match="make it pure"):
        A.diagonal().compute()


@pytest.mark.parametrize("shape", [(5000,), (2000, 3), (2, 3000), (4,), (0,), ()])
def test_dask_arrays_go_in_and_come_out(engine, scheduler, shape):
    host = sample(np.random.default_rng(2), shape, "float32")
    x = gf.sync_in(da.from_array(host, chunks=700))
    dealt = gf.sync_in(x, split=gf.split.Cyclic(5)) if shape else x
    result = (dealt + da.from_array(host)).to_dask()
    assert isinstance(result, da.Array) and result.npartitions <= engine.workers
    assert_same(result.compute(scheduler=scheduler), 2 * host)


@on(*DISTRIBUTED, long=["cpu-3"])
def test_a_solve_from_dask_to_zarr_never_brings_rows_to_the_client(
    engine, scheduler, tmp_path, monkeypatch
):
    n, gathered, gather = 3001, [], ClusterBackend._gather

    def recording(backend, futures):
        gathered.append(gather(backend, futures))
        return gathered[-1]

    monkeypatch.setattr(ClusterBackend, "_gather", recording)
    i = da.arange(n, chunks=500)
    A = gf.csr((i + 1.0, (i, i))) + gf.csr_from_rows(lambda a, b: T(n)[a:b], (n, n))
    x, info = gf.linalg.cg(A.T, da.ones(n, chunks=999), rtol=1e-12, M="jacobi")
    with dask.config.set(scheduler=scheduler):
        x.to_zarr(tmp_path / "x.zarr")
    assert info == 0 and len(repr(gathered)) < 20_000 and "..." not in repr(gathered)
    solution = zarr.open_array(tmp_path / "x.zarr")[:]
    assert_same(T(n) @ solution + np.arange(1, n + 1) * solution, np.ones(n), digits=9)


def test_dask_computes_on_the_cluster_that_an_engine_connects_to(client2):
    with gf.Engine(client2.scheduler.address, device="cpu"):
        assert (gf.arange(2000).to_dask() + 1).sum().compute() == 2001 * 1000
        with gf.Engine(device="cpu") as inner:
            assert inner.workers == 1
    assert da.ones(3).sum().compute() == 3


def test_a_lost_chunk_is_an_error_and_not_a_wait():
    with cpu_cluster(2) as client, gf.Engine(client, device="cpu") as engine:
        result, address = gf.arange(2000).to_dask(), max(engine.stats())
        client.restart_workers([address])
        with pytest.raises(gf.WorkerLost, match=address):
            result.compute(scheduler=client)


def ties():
    random, n = np.random.default_rng(0), 3000
    columns = {name: random.integers(40, size=n) for name in "krc"}
    return pd.DataFrame({**columns, "v": random.random(n)})


LOOKUP = pd.DataFrame({"k": np.arange(40), "z": 1})
SHUFFLES = {
    "sort": lambda f: f.sort_values("k"),
    "merge": lambda f: f.merge(dd.from_pandas(LOOKUP, 5), on="k").assign(v=lambda g: g.v * g.z),
    "index": lambda f: f.set_index("k").reset_index(),
}


@on("cpu", "cpu-3")
@pytest.mark.parametrize("shuffle", SHUFFLES.values(), ids=SHUFFLES)
def test_the_columns_of_a_shuffled_frame_stay_paired_or_are_refused(engine, scheduler, shuffle):
    host = ties()
    matrix = sparse.csr_array((host.v, (host.r, host.c)))
    with dask.config.set(scheduler=scheduler):
        f = shuffle(dd.from_pandas(host, 6))
        v, r = gf.sync_in(f.v), gf.sync_in(f.r + 1) - 1
        assert float(v @ r) == pytest.approx(host.v @ host.r)
        assert (gf.sync_in(f[["v", "r"]])[:, 1] == r).all()
        for read in lambda g: gf.sync_in(g.v.values), lambda g: gf.csr(as_triples(g)):
            with pytest.raises(gf.InputError, match=r"test_dask\.py:\d+: .*frame\.persist\(\)"):
                read(f)
        assert_same(gf.csr(as_triples(f.optimize().persist())).to_scipy().data, matrix.data)
        both = f[["r", "c"]].to_dask_array(lengths=True)
        assert gf.csr((both[:, 0], (both[:, 0], both[:, 1]))).nnz == matrix.nnz


def as_triples(frame):
    return frame.v.values, (frame.r.values, frame.c.values)


@on("cpu")
def test_a_shuffled_frame_is_kept_no_longer_than_its_user_keeps_it(engine):
    frame = dd.from_pandas(ties(), 6).sort_values("k")
    gf.sync_in(frame.v)
    assert len(dask_frames._shuffled[engine._backend]) == 1
    del frame
    gc.collect()
    assert not dask_frames._shuffled[engine._backend]


@on("cpu", "cpu-3")
def test_chunks_of_the_sparse_package(engine):
    pydata = pytest.importorskip("sparse")
    assert_is_host(gf.csr(da.from_array(HOST.toarray(), (20, 30)).map_blocks(pydata.COO)))
    assert_is_host(gf.csr(pydata.GCXS.from_scipy_sparse(HOST)))
    with pytest.raises(gf.InputError, match="fill_value"):
        gf.csr(pydata.COO.from_numpy(np.ones((2, 2)), fill_value=1))
