"""Our arrays in Dask's own functions, and our matrices as Dask arrays."""

import gc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.array import dask_collection
from gpuflow.array.hosts import is_lazy
from gpuflow.sparse.valued import Sparse
from tests.conftest import on
from tests.helpers import assert_same, random_matrix

pytestmark = on("cpu", "cpu-3", "cuda", "cuda-nccl")
HOST = np.arange(7.0)


@pytest.fixture
def options(engine):
    return {"scheduler": engine._backend.client}


@pytest.fixture
def syncs(monkeypatch):
    """For each sync point, its number of arrays, and whether they came to the host."""
    seen, evaluate = [], dask_collection.evaluate

    def watched(wanted, fetch):
        seen.append((len(wanted), fetch))
        return evaluate(wanted, fetch)

    monkeypatch.setattr(dask_collection, "evaluate", watched)
    return seen


def test_compute_shares_one_sync_point(engine, options, syncs):
    x = gf.sync_in(HOST)
    y = x + 1
    assert dask.is_dask_collection(y) and not is_lazy(y) and not syncs
    ours, theirs, [named], later, again = dask.compute(
        y, da.ones(3).sum(), [{"total": x.sum()}], dask.delayed(abs)(-2), y, **options
    )
    assert syncs == [(2, True)]
    assert (theirs, named, later) == (3, {"total": 21}, 2)
    for each in (ours, again):
        assert type(each) is np.ndarray
        assert_same(each, HOST + 1)


@pytest.mark.filterwarnings("ignore:Computing mixed collections")
def test_results_keep_their_order_among_dasks_own(engine, options):
    x = gf.sync_in(HOST)
    kinds = {
        "g": lambda at: x[at],
        "a": lambda at: da.full((), at) + 0,
        "d": lambda at: dask.delayed(abs)(at),
        "f": lambda at: dd.from_dict({"column": [at]}, 1).column.sum(),
    }
    for order in ("aga", "gagdgdg", "fgfgag", "dagd"):
        given = [kinds[kind](at) for at, kind in enumerate(order)]
        if order == "dagd" and dask_collection._dask_misorders():
            with pytest.raises(gf.InputError, match="next to each other"):
                dask.compute(*given, **options)
            continue
        assert dask.compute(*given, **options) == tuple(range(len(order)))
    for order in ("aga", "gag", "gdgag"):
        given = [kinds[kind](at) for at, kind in enumerate(order)]
        named = dask.delayed(dict)(**dict(zip("vwxyz", given, strict=False)))
        listed, named = dask.compute(dask.delayed(list)(given), named, **options)
        assert listed == list(named.values()) == list(range(len(order)))
    first, ours, last = dask.persist(kinds["a"](0), x[1], kinds["a"](2), **options)
    assert (first.compute(**options), float(ours), last.compute(**options)) == (0, 1, 2)


def test_triples_may_mix_our_arrays_with_dasks(engine):
    A = gf.csr((gf.sync_in(HOST) + 1, (da.arange(7), gf.arange(7))))
    assert_same(A.to_scipy().toarray(), np.diag(HOST + 1))


def test_persist_leaves_them_on_the_devices(engine, options, syncs):
    x = gf.sync_in(HOST) + 1
    kept, theirs, [other] = dask.persist(x, da.ones(3), [-x], **options)
    assert kept is x and "computed" in repr(other) and isinstance(theirs, da.Array)
    assert not any(fetch for _, fetch in syncs)
    assert_same(dask.compute(other, **options)[0], -HOST - 1)


def test_delayed_gets_numpy(engine, options):
    x = gf.sync_in(HOST) + 1
    calls = dask.delayed(np.sort)(-x), dask.delayed(np.vstack)([x, -x]), dask.delayed(x)
    ordered, stacked, same = dask.compute(*calls, **options)
    assert_same(ordered, np.sort(-HOST - 1))
    assert_same(stacked, np.vstack([HOST + 1, -HOST - 1]))
    assert_same(same, HOST + 1)


def test_a_large_array_comes_from_the_workers(engine, options, syncs, monkeypatch):
    monkeypatch.setattr(dask_collection, "LARGE_BYTES", HOST.nbytes)
    x, client = gf.sync_in(HOST) + 1, options["scheduler"]
    large, small = dask.compute(x, x.sum(), **options)
    assert_same(large, HOST + 1)
    assert small == 28 and ((2, True) in syncs) == (client is None)
    assert_same(dask.compute(x, scheduler="sync")[0], HOST + 1)
    if client:
        assert_same(client.compute(x).result(), HOST + 1)


def test_a_failed_check_reaches_the_caller(engine, options):
    x = gf.sync_in(HOST)
    with pytest.raises(ValueError, match="has a zero"):
        dask.compute(gf.check(x > 0, x, ValueError("x has a zero")), **options)


@pytest.mark.parametrize("shape", [(20, 9), (2, 5), (0, 4)])
def test_a_matrix_goes_to_dask_and_back(engine, options, monkeypatch, shape):
    random = np.random.default_rng(0)
    host = random_matrix(random, *shape) if shape[0] else sparse.csr_array(shape)
    A, ranks = 2 * gf.csr(host), engine._backend.ranks
    with monkeypatch.context() as patch:
        if options["scheduler"] and shape[0]:
            patch.delattr(Sparse, "to_scipy")
        chunks = A.to_dask()
    del A
    gc.collect()
    gf.zeros(1).compute()  # which tells the workers what to release
    assert (chunks.shape, chunks.dtype) == (shape, host.dtype)
    assert chunks.numblocks == (max(1, min(ranks, shape[0])), 1)
    blocks = dask.compute(*chunks.to_delayed().flat, **options)
    assert {type(block) for block in blocks} == {sparse.csr_array}
    for whole in (sparse.vstack(blocks), chunks.compute(**options), gf.csr(chunks).to_scipy()):
        assert_same(whole.toarray(), 2 * host.toarray())
