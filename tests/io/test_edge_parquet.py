from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.conftest import on
from tests.io.graphs import edges, read_graph, through_engine


@pytest.fixture
def parquet(tmp_path):
    def parquet(name="edges.parquet", **columns):
        pq.write_table(pa.table(columns), tmp_path / name, row_group_size=2)
        return tmp_path / name

    return parquet


@pytest.mark.filterwarnings("ignore:The inplace keyword")  # Within Dask's writer.
@pytest.mark.parametrize("kind", ["int16", "uint64", "Int64", "str", "category"])
def test_same_graph_as_the_table_in_text(tmp_path, kind):
    rng = np.random.default_rng(0)
    ends = pd.DataFrame(rng.integers(0, 30, (200, 2)), columns=["u", "v"])
    ends = "n" + ends.astype(str) if kind in ("str", "category") else ends
    table = ends.astype(kind).assign(w=rng.integers(0, 9, 200) / 4)[["w", "v", "u"]]
    table.to_csv(tmp_path / "table.csv", index=False)
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path / "folder", row_group_size=25)
    expected = edges(tmp_path / "table.csv", source="u", target="v", weight="w")
    assert edges(tmp_path / "folder", source="u", target="v", weight="w") == expected
    glob = tmp_path / "folder/*.parquet"
    assert edges(glob, source=2, target=1, weight=0, block_size=500) == expected


@pytest.mark.parametrize(
    ("sources", "nodes"),
    [
        (pa.array([1, 2, 2**63 - 1], pa.uint64()), [1, 2, 10, 2**63 - 1]),
        (pa.array([1, 2, 2**64 - 1], pa.uint64()), ["1", "10", str(2**64 - 1), "2"]),
        ([Decimal(1), Decimal(2), Decimal(10**30)], ["1", "10", str(10**30), "2"]),
        (pa.DictionaryArray.from_arrays([2, 2, 0], ["a", "unused", "b"]), ["10", "a", "b"]),
        (["1", "2", "10"], ["1", "10", "2"]),
        (["3", "3.0", "NaN"], ["10", "3", "3.0", "NaN"]),
        (["1", "10", "007"], ["007", "1", "10"]),
        ([b"a", b"b", b"NA"], ["10", "NA", "a", "b"]),
    ],
)
def test_ids(parquet, sources, nodes):
    assert read_graph(parquet(u=sources, v=[10] * 3), block_size=1)[1].tolist() == nodes


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"u": [1, 2, 3, None]}, "row 4: the source is missing"),
        ({"u": pa.array(["a", "b", None, "a"]).dictionary_encode()}, "row 3: the source is miss"),
        ({"v": ["a", "b", "c", ""]}, "row 4: the target is missing"),
        ({"v": [1.0, 2, 3, 4]}, "row 1: the target '1.0' has the type double"),
        ({"w": [1, 2, None, 4]}, "row 3: the weight is missing"),
        ({"w": [1, 2, 3, np.nan]}, "row 4: the weight 'nan' is not a finite"),
        ({"w": [1, 2, -3, 4]}, "row 3: the weight '-3.0' is negative"),
        ({"w": list("1234")}, "row 1: the weight '1' has the type string"),
    ],
)
def test_refused(parquet, refusal, column, message):
    path = parquet(**dict.fromkeys("uvw", (1, 2, 3, 4)) | column)
    for size in (1, 1000):
        assert message in refusal(read_graph, path, weight="w", block_size=size)


def test_unusable_files(parquet, save, refusal):
    assert "needs two" in refusal(read_graph, parquet(u=[1]))
    assert "no edges" in refusal(read_graph, parquet(u=[], v=[]))
    assert "choose the columns" in refusal(read_graph, parquet(a=[0], b=[0], src=[1], dst=[2]))
    whole = parquet(u=[1], v=[2]).read_bytes()
    assert "Parquet" in refusal(read_graph, save(whole[:-9]))


def test_format_is_told_from_the_contents(parquet, save):
    assert edges(parquet("unnamed", u=[1], v=[2])) == {(1, 2): 1}
    assert edges(save("PAR1 2\n")) == {("PAR1", "2"): 1}


def test_empty_file_among_others(parquet, tmp_path):
    parquet("a.parquet", u=[], v=[])
    parquet("b.parquet", u=[1], v=[2])
    assert edges(tmp_path) == {(1, 2): 1}


@on("cpu", "cpu-3")
def test_string_ids_are_as_stored_and_join_back(engine, tmp_path):
    names = ["10", "ann ", "ann", "e\u0301", "\xe9", " "]
    frame = pd.DataFrame({"u": names, "v": [*names[1:], names[0]]})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=1)
    assert through_engine(tmp_path / "a.parquet").keys() == set(zip(frame.u, frame.v, strict=True))


TRIPS = pd.DataFrame({"u": [0, 1, 2], "v": [5, 6, 5], "w": [70, 80, 90]})
TRIP_EDGES = {(0, 5): 70, (1, 6): 80, (2, 5): 90}


@on("cpu", "cpu-3")
@pytest.mark.parametrize(
    "frame",
    [
        TRIPS.groupby(["u", "v"]).sum(),
        TRIPS.iloc[[1, 0, 2]].set_index("u"),
        TRIPS[["v", "w"]].set_index(pd.RangeIndex(3, name="u")),
        TRIPS.set_index("u", drop=False),
        TRIPS.iloc[[1, 0, 2]],
    ],
    ids=["two levels", "one level", "a range", "also a column", "row numbers"],
)
def test_an_index_comes_first_as_in_csv(engine, tmp_path, frame):
    frame.to_parquet(tmp_path / "a", row_group_size=2)
    assert through_engine(tmp_path / "a", weight="w") == TRIP_EDGES
    assert through_engine(tmp_path / "a").keys() == TRIP_EDGES.keys()


@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_the_index_of_a_dask_frame(tmp_path):
    dd.from_pandas(TRIPS, npartitions=2).to_parquet(tmp_path / "plain")
    dd.from_pandas(TRIPS, npartitions=2).set_index("u").to_parquet(tmp_path / "indexed")
    assert (
        edges(tmp_path / "plain", weight=2) == edges(tmp_path / "indexed", weight=2) == TRIP_EDGES
    )


def test_an_index_that_cannot_be_told_is_refused(tmp_path, refusal):
    TRIPS.set_index(["u", "v"]).rename_axis([None, None]).to_parquet(tmp_path / "a")
    assert "an index with no name" in refusal(edges, tmp_path / "a")
    assert edges(tmp_path / "a", source=0, target=1, weight="w") == TRIP_EDGES
    ranged = pa.Table.from_pandas(TRIPS[["v", "w"]].set_index(pd.RangeIndex(3, name="u")))
    pq.write_table(ranged.slice(1), tmp_path / "cut")
    assert "the index 'u' was not stored" in refusal(edges, tmp_path / "cut")


def test_page_checksums_are_compared(tmp_path, refusal):
    path, node = tmp_path / "a.parquet", 0x1122334455
    table = pa.table({"u": [1, node, 2**40], "v": [2, 3, 4]})
    pq.write_table(table, path, write_page_checksum=True, compression="none")
    assert (node, 3) in edges(path)
    spelled = node.to_bytes(8, "little")
    path.write_bytes(path.read_bytes().replace(spelled, (node ^ 1).to_bytes(8, "little"), 1))
    assert "checksum" in refusal(edges, path)
