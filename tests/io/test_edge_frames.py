"""Edges come from a frame and results go to one, with their ids as they were."""

import gc
from contextlib import nullcontext

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpuflow as gf
from gpuflow.sparse.matrix import as_sparse
from tests.conftest import on

ENDS = np.random.default_rng(0).integers(1, 60, (2, 200))


def frame_of(dtype):
    is_integer = pd.api.types.is_integer_dtype(dtype)
    ends = ENDS if is_integer else np.char.add("é", ENDS.astype(str))
    ends = (
        ends.astype("uint64") + 2**63 * (ends % 2).astype("uint64") if dtype == "uint64" else ends
    )
    return pd.DataFrame({"u": ends[0], "v": ends[1]}).astype(dtype).assign(w=np.arange(200.0))


def as_pairs(edges):
    entries = edges.matrix.to_scipy().todok().items()
    return {(edges.nodes[i], edges.nodes[j]): value for (i, j), value in entries}


@on("reference")
@pytest.mark.parametrize(
    "dtype", ["int32", "uint64", "Int16", "int64[pyarrow]", "str", object, "category"]
)
def test_ids_keep_their_dtype(engine, dtype):
    frame = frame_of(dtype)
    expected = frame.groupby(["u", "v"], observed=True)["w"].sum().to_dict()
    for given in (frame, dd.from_pandas(frame, 7)):
        with dask.config.set({"gpuflow.block-size": 500}):
            edges = gf.read_edges(given, weight="w")
        rows, table = edges.rows(frame["v"]), edges.to_frame(row=gf.arange(edges.matrix.shape[0]))
        assert "nodes" not in vars(edges) and edges.weighted
        assert as_pairs(edges) == expected and list(edges.nodes) == sorted(edges.nodes)
        assert edges.nodes[rows].tolist() == frame["v"].tolist()
        assert table.compute()["id"].tolist() == edges.nodes.tolist()
        if pd.api.types.is_integer_dtype(dtype):
            assert table.dtypes["id"] == table.compute().dtypes["id"] == dtype
        joined = table.merge(frame, left_on="id", right_on="v").compute()
        assert joined.sort_values("w")["row"].tolist() == rows.tolist()


@on("cpu", "cpu-3", "cuda")
def test_from_a_shuffled_frame_to_parquet(engine, tmp_path):
    frame = frame_of("str")
    with client.as_current() if (client := engine._backend.client) else nullcontext():
        lazy = dd.from_pandas(frame, 5).shuffle("v")
        edges = gf.read_edges(lazy[lazy["w"] < 150], directed=False)
        nodes, degrees = edges.nodes, edges.matrix.count_nonzero(axis=1)
        assert edges.unused_columns == ["w"] and edges.rows(nodes[7]) == 7
        asked = edges.rows(dd.from_pandas(frame["u"][:150], 3))
        assert nodes[asked.compute()].tolist() == frame["u"][:150].tolist()
        table = edges.to_frame(degree=degrees + 0, note=nodes.astype(str))
        del edges
        gc.collect()
        table.to_parquet(tmp_path)
    result = pd.read_parquet(tmp_path)
    assert result["id"].tolist() == result["note"].tolist() == nodes.tolist()
    assert result["degree"].tolist() == degrees.compute().tolist()


@on("reference")
def test_columns_are_chosen_as_in_a_file(engine):
    frame = pd.DataFrame({"dst": [1, 2], "src": [3, 3], 7: [5, 6]})
    assert as_pairs(gf.read_edges(frame)) == {(3, 1): 1, (3, 2): 1}
    assert as_pairs(gf.read_edges(frame.set_index("src"), weight=7)) == {(3, 1): 5, (3, 2): 6}
    assert as_pairs(gf.read_edges(frame, source=0, target=2)) == {(1, 5): 1, (2, 6): 1}
    named = frame.set_axis(["u", "v", "w"], axis=1).rename_axis("order")
    with pytest.raises(gf.InputError, match="its index 'order' may be an end"):
        gf.read_edges(named)
    for given in (named, dd.from_pandas(named, 1), named.set_index("u", append=True, drop=False)):
        assert as_pairs(gf.read_edges(given, source=0, target=1)) == {(1, 3): 1, (2, 3): 1}
    assert as_pairs(gf.read_edges(named.set_index("u")[["v"]])) == {(1, 3): 1, (2, 3): 1}
    coded = pa.table({name: pa.array(frame[name]).dictionary_encode() for name in ("src", "dst")})
    edges = gf.read_edges(coded.to_pandas(types_mapper=pd.ArrowDtype))
    assert edges.nodes[edges.rows(pa.array([3, 1]))].tolist() == [3, 1]


@on("reference", "cpu-3")
def test_repeated_lengths_keep_the_least(engine):
    roads = pd.DataFrame({"u": [1, 1, 2, 2], "v": [2, 2, 1, 3], "km": [5, 4, 6, 0]})
    edges = gf.read_edges(roads, weight="km", directed=False, repeats="min")
    assert as_pairs(edges) == {(1, 2): 4, (2, 1): 4, (2, 3): 0, (3, 2): 0}


@on("reference")
def test_a_column_from_the_host_keeps_its_type_and_its_gaps(engine):
    edges = gf.read_edges(pd.DataFrame({"u": ["a", "b"], "v": ["b", "c"]}))
    given = {"via": edges.nodes[::-1], "kind": pd.Categorical(["x", "y", "x"])}
    given |= {"big": pd.array([1, None, 2**60 + 1]), "some": np.ma.masked_equal([1.0, 2, 3], 2)}
    found = edges.to_frame(**given).compute()
    assert found["via"].tolist() == ["c", "b", "a"] and found["kind"].dtype == "category"
    assert found["big"][2] == 2**60 + 1 and found[["big", "some"]].isna().sum().tolist() == [1, 1]
    with pytest.raises(gf.InputError, match="not indexed by the rows"):
        edges.to_frame(x=pd.Series([1, 2, 3], ["c", "b", "a"]))


@on("reference")
@pytest.mark.parametrize(
    ("u", "v", "w", "cause"),
    [
        (["a", None], ["b", "c"], 1, "row 2: the source is missing"),
        ([1, 2], [1.5, 2], 1, "must be an integer or a string"),
        ([1, 2], ["1", "2"], 1, "give them one with astype"),
        ([1, "a"], [1, 2], 1, "source column mixes types"),
        ([1, 2], [2, 3], [1, -1], "row 2: the weight .* is negative"),
        ([1, 2], [2, 3], [np.nan, 1], "row 1: the weight is missing"),
        ([], [], [], "holds no edges"),
    ],
)
def test_a_bad_frame_is_refused(engine, u, v, w, cause):
    with pytest.raises(gf.InputError, match=cause):
        gf.read_edges(pd.DataFrame({"u": u, "v": v, "w": w}), weight="w")


@on("reference", "cpu-3")
def test_an_absent_id_is_named(engine, tmp_path):
    (path := tmp_path / "edges.csv").write_text("10,30\n20,30\n")
    numbers, names = gf.read_edges(path), gf.read_edges(frame_of("str"))
    assert numbers.rows([30, 10, 30]).tolist() == [2, 0, 2] and numbers.rows([]).shape == (0,)
    for edges, ids, cause in (
        (numbers, [10, 25], "25 is not a node"),
        (numbers, "10", "'10' is not a node of the graph, whose ids are integers"),
        (numbers, [10, 2**70], f"{2**70} is not a node"),
        (numbers, np.array([10.5]), "10.5 is not"),
        (names, ["é1", None], "None is not a node of the graph, whose ids are strings"),
        (names, pd.Series(["é1", "x"]), "'x' is not a node"),
    ):
        with pytest.raises(gf.InputError, match=cause):
            edges.rows(ids)
    for arrays, cause in (
        ({"x": [1, 2]}, "each of the 3 nodes"),
        ({"x": np.ones((2, 3))}, "give x.T"),
        ({"id": [1, 2, 3]}, "another"),
        ({"x_1": [1, 2, 3], "x": np.ones((3, 2))}, "a column x_1 already"),
    ):
        with pytest.raises(gf.InputError, match=cause):
            numbers.to_frame(**arrays)


@on("reference")
def test_the_result_of_a_groupby_is_an_edge_list(engine):
    frame = frame_of("str")
    expected = frame.groupby(["u", "v"])["w"].sum().to_dict()
    for given in (frame, dd.from_pandas(frame, 2)):
        for chosen in ("w", ["w"]):
            sums = given.groupby(["u", "v"])[chosen].sum()
            assert as_pairs(gf.read_edges(sums, source="u", target="v", weight="w")) == expected


@on("reference")
def test_an_embedding_gives_a_column_for_each_of_its_own(engine):
    edges, u = gf.read_edges(pd.DataFrame({"u": [1, 2], "v": [2, 3]})), np.arange(6.0).reshape(3, 2)
    found = edges.to_frame(a=gf.sync_in(u), b=u).compute()
    assert list(found) == ["id", "a_0", "a_1", "b_0", "b_1"]
    assert np.array_equal(found.iloc[:, 1:], np.hstack([u, u]))


@on("reference")
def test_what_is_mistaken_for_a_matrix_is_told_the_next_step(engine):
    frame = pd.DataFrame({"u": [1, 2, 3], "v": [2, 3, 1]})
    for given, step in ((frame, "gf.read_edges"), (gf.read_edges(frame), r"its \.matrix")):
        with pytest.raises(gf.InputError, match=step):
            gf.pagerank(given)


@on("reference")
def test_an_index_with_no_name_is_not_offered_as_the_weight(engine, tmp_path):
    dd.from_pandas(frame_of("str"), 1).to_parquet(tmp_path)
    assert gf.read_edges(tmp_path).unused_columns == ["w"]


@on("cpu-2")
def test_an_edge_list_is_relabelled_only_on_request(engine):
    ring = np.random.default_rng(0).permutation(1100)
    frame = pd.DataFrame({"u": ring, "v": np.roll(ring, 1)})
    assert as_sparse(gf.read_edges(frame).matrix).pattern.row_split().order is None
    with dask.config.set({"gpuflow.relabel": "rcm"}):
        assert as_sparse(gf.read_edges(frame).matrix).pattern.row_split().order.method == "rcm"
