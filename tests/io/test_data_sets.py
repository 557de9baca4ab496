"""Folders, globs, partitions, and tables that keep a log."""

import os
from pathlib import Path

import pandas as pd
import pytest

import gpuflow as gf
from tests.conftest import on
from tests.io.graphs import edges, through_engine

TRIPS = pd.DataFrame({"u": [1, 1, 2], "v": [5, 6, 5], "w": [70, 80, 90]})
EDGES = {(1, 5): 70, (1, 6): 80, (2, 5): 90}
NAMED = {"source": "u", "target": "v", "weight": "w"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@on("cpu", "cpu-3")
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_partition_columns_are_read_by_name(engine, tmp_path, ending):
    for u, rows in TRIPS.groupby("u"):
        (tmp_path / f"u={u}").mkdir()
        getattr(rows[["v", "w"]], f"to_{ending}")(tmp_path / f"u={u}/p.{ending}", index=False)
    files = sorted(tmp_path.glob("*/*"))
    for path in (tmp_path, tmp_path / "*/*", files):
        assert through_engine(path, **NAMED) == EDGES
    assert through_engine(files[1], **NAMED) == {(2, 5): 90}
    for path in (tmp_path, files, files[0]):
        for options in ({}, {"source": 0, "target": 1}):
            with pytest.raises(gf.InputError, match=r"'u' is in the folders' names.* by name"):
                through_engine(path, **options)


@pytest.mark.parametrize("keys", [["source"], ["target", "source"], ["w"], ["year"]])
def test_partitions_as_pyarrow_writes_them(tmp_path, keys):
    frame = TRIPS.assign(u=["a/b c", "007", "é=1"], year=2024)
    frame = frame.rename(columns={"u": "source", "v": "target"})
    frame.to_parquet(tmp_path, partition_cols=keys)
    found = edges(tmp_path, source="source", target="target", weight="w")
    assert found == {("a/b c", "5"): 70, ("007", "6"): 80, ("é=1", "5"): 90}


def test_a_null_partition_is_a_missing_id(tmp_path):
    TRIPS.assign(u=["a", None, "b"]).to_parquet(tmp_path, partition_cols=["u"])
    with pytest.raises(gf.InputError, match="row 1: the source is missing"):
        edges(tmp_path, **NAMED)


def test_a_partition_column_may_start_with_an_underscore(tmp_path):
    write(tmp_path, {"a.csv": "from,to\n1,2\n", "_day=2/a.csv": "from,to\n3,4\n"})
    write(tmp_path, {"_temporary/day=3/a.csv": "from,to\n5,6\n"})
    assert edges(tmp_path).keys() == {(1, 2), (3, 4)}


def test_partitioned_text(tmp_path):
    write(tmp_path, {"a/source=1/x/p.csv": "target\n5\n6\n", "b/day=1/p.csv": "1,5\n"})
    write(tmp_path, {"run=3/links/p.csv": "u,v\n1,5\n", "c/day=1/p.csv": "from,to\n1,5\n"})
    assert edges(tmp_path / "a") == {(1, 5): 1, (1, 6): 1}
    for path in ("b/day=1/p.csv", "run=3/links", "c"):
        assert edges(tmp_path / path) == {(1, 5): 1}
    assert edges(tmp_path / "b", source=0, target=1) == {(1, 5): 1}
    for options in ({}, {"source": "day", "target": 0}):
        with pytest.raises(gf.InputError, match=r"'day' is in the folders' names.*add a header"):
            edges(tmp_path / "b", **options)


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000000000000000000.json", "a Delta"),
        (".hoodie/hoodie.properties", "a Hudi"),
        ("metadata/v1.metadata.json", "an Iceberg"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_refused(tmp_path, refusal, log, name):
    data = tmp_path / "table" / ("data" if "Iceberg" in name else "")
    TRIPS.assign(year=1).to_parquet(data, partition_cols=["year"])
    assert edges(data, **NAMED) == EDGES
    write(tmp_path / "table", {log: "{}"})
    for path in (tmp_path, tmp_path / "table", data / "year=1", data / "*/*.parquet"):
        assert f"{name} table" in refusal(edges, path, **NAMED)
    assert edges(list(data.glob("*/*.parquet")), **NAMED) == EDGES


@on("cpu", "cpu-3")
def test_linked_folders_are_followed_once(engine, tmp_path):
    write(tmp_path, {"links/2024/a.csv": "1,2,5\n", "elsewhere/deep/b.csv": "2,3,7\n"})
    for link, target in {"more": "../elsewhere", "latest": "2024", "2024/up": ".."}.items():
        (tmp_path / "links" / link).symlink_to(target)
    for path in ("links", "links/**/*.csv", "links/**", "links/*"):
        assert through_engine(tmp_path / path, weight=2) == {(1, 2): 5, (2, 3): 7}


@on("cpu", "cpu-3")
def test_a_working_folder_that_looks_like_a_glob(engine, tmp_path, monkeypatch):
    write(tmp_path, {"br[1]/a.csv": "1,2\n", "br[1]/in/b.csv": "2,3\n", "br1/c.csv": "8,9\n"})
    monkeypatch.chdir(tmp_path / "br[1]")
    assert through_engine("*.csv").keys() == {(1, 2)}
    assert through_engine("in/?.csv").keys() == {(2, 3)}
    for path in (".", "*", "**/*.csv"):
        assert through_engine(path).keys() == {(1, 2), (2, 3)}
    assert through_engine(tmp_path / "br[0-9]/*.csv").keys() == {(8, 9)}


def test_nothing_is_left_out_in_silence(tmp_path, monkeypatch, refusal):
    write(tmp_path, {"a.csv": "1,2\n", "in/locked/b.csv": "2,3\n"})
    (tmp_path / "gone.csv").symlink_to("nowhere")
    with pytest.raises(gf.InputError, match=r"gone\.csv: cannot be opened"):
        edges(tmp_path)
    scandir = os.scandir

    def guarded(path):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert "locked cannot be read" in refusal(edges, tmp_path)
