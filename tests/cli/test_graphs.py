import json
from pathlib import Path

import numpy as np
import pytest

from tests.cli.test_cli import run


@pytest.fixture(autouse=True)
def roads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("roads.csv").write_text("from,to,km\na,b,4\na,c,1\nc,b,2\nb,a,9\nb,d,0\na,c,7\n=x,y,1\n")


def reported(capsys, command):
    status, text, _ = run(capsys, f"{command} --json")
    assert status == 0
    return json.loads(text)


def test_components(capsys):
    record = reported(capsys, "components roads.csv --out out.csv")
    assert (record["components"], record["top"]) == (2, [["a", 4], ["=x", 2]])
    assert Path("out.csv").read_text() == "id,component\n'=x,0\na,1\nb,1\nc,1\nd,1\ny,0\n"
    _, text, _ = run(capsys, "components roads.csv --connection strong --top 1 --out out.npy")
    assert "4 strong components" in text and text.endswith(" 3  a\n")
    assert np.load("out.npy").tolist() == [0, 1, 1, 1, 2, 3]


def test_paths(capsys):
    record = reported(capsys, "paths roads.csv --seed a --weight km --to d --out out.csv")
    assert record["path"] == [["a", 0], ["c", 1], ["b", 3], ["d", 3]] and record["reached"] == 4
    assert Path("out.csv").read_text().startswith("id,distance\n'=x,inf\na,0.0\nb,3.0\n")
    record = reported(capsys, "paths roads.csv --seed d --seed y --undirected --limit 1 --top 2")
    assert (record["top"], record["unused_columns"]) == ([["=x", 1], ["b", 1]], ["km"])
    assert run(capsys, "paths roads.csv --seed a --to y")[1].endswith("No path.\n")


@pytest.mark.parametrize(
    ("options", "cause"), [("--seed q", "--seed 'q' is not"), ("--seed a --limit -1", "limit must")]
)
def test_bad_options(capsys, options, cause):
    status, _, error = run(capsys, f"paths roads.csv {options}")
    assert status == 2 and cause in error
