import json
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.test_cli import run


@pytest.fixture(autouse=True)
def cycles(tmp_path, monkeypatch):
    """Each file is a cycle of three nodes."""
    monkeypatch.chdir(tmp_path)
    for name, (a, b, c) in {
        "numbers": (30, -4, 2**53 + 1),
        "decimals": ("30.0", "4.0", "5.0"),
        "text": ("007", "7", "é"),
    }.items():
        Path(f"{name}.csv").write_text(f"from,to\n{a},{b}\n{b},{c}\n{c},{a}\n", "utf-8")


def ranked(capsys, options):
    status, text, _ = run(capsys, f"pagerank {options} --json")
    return status, json.loads(text)


@pytest.mark.parametrize(
    ("options", "sevenths"),
    [
        ("numbers.csv --seed -4", {-4: 4, 2**53 + 1: 2, 30: 1}),
        (f"numbers.csv --seed {2**53 + 1}", {2**53 + 1: 4, 30: 2, -4: 1}),
        ("decimals.csv --seed 30.0", {"30.0": 4, "4.0": 2, "5.0": 1}),
        ("text.csv --seed 007", {"007": 4, "7": 2, "é": 1}),
        ("text.csv --seed 7 --seed é --seed 7", {"é": 3, "7": 2.5, "007": 1.5}),
    ],
)
def test_seeds_are_ids_as_in_the_file(capsys, options, sevenths):
    status, record = ranked(capsys, f"{options} --alpha 0.5")
    assert status == 0
    assert {node: 7 * score for node, score in record["top"]} == pytest.approx(sevenths)


def test_tol_and_maxiter_end_the_iteration(capsys):
    """The change is 1 in the first step, and halves in each."""
    options = "numbers.csv --seed 30 --alpha 0.5 --tol 0.01"
    status, record = ranked(capsys, options)
    assert (status, record["iterations"], record["residual"]) == (0, 8, 2**-7)
    status, record = ranked(capsys, f"{options} --maxiter 3")
    assert (status, record["reason"], record["residual"]) == (1, "maxiter", 2**-2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("numbers.csv --seed 30 --seed 31", "'31' is not a node"),
        ("numbers.csv --seed 030", "'030'"),
        ("numbers.csv --seed 30.5", "'30.5'"),
        ("numbers.csv --seed a", "'a'"),
        (f"numbers.csv --seed {2**53}", str(2**53)),
        (f"numbers.csv --seed {2**63}", str(2**63)),
        ("text.csv --seed 07", "'07'"),
        ("text.csv --seed ü", "'ü'"),
        ("unread.csv --alpha 1.5", "alpha must be from 0 to 1"),
        ("unread.csv --alpha nan", "alpha"),
        ("unread.csv --tol -1", "tol must be 0 or more"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(capsys, options, cause):
    status, text, errors = run(capsys, f"pagerank {options}")
    assert (status, text) == (2, "") and cause in errors and errors.count("\n") == 1


def test_the_report_says_when_a_column_was_left_out(capsys):
    Path("w.csv").write_text("source,target,weight\na,b,100\na,c,1\nb,a,1\nc,a,1\n")
    Path("w.txt").write_text("1 2 100\n2 1 1\n")
    Path("w.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 5\n")
    for options, ending in {
        "w.csv": "edges, unweighted; --weight can choose the column 'weight'",
        "w.txt": "edges, unweighted; --weight can choose the column '2'",
        "w.mtx": "edges, unweighted; --weight can choose the column 'values'",
        "w.mtx --weight values": "edges, weighted",
        "numbers.csv": "edges",
    }.items():
        assert run(capsys, f"pagerank {options}")[1].splitlines()[0].endswith(ending)
    record = ranked(capsys, "w.csv")[1]
    assert (record["weighted"], record["unused_columns"]) == (False, ["weight"])
    record = ranked(capsys, "w.csv --weight weight")[1]
    scores = dict(record["top"])
    assert record["weighted"] and scores["b"] > 5 * scores["c"]


@pytest.mark.parametrize("seed", ["e\u0301", "\xe9", "10"])
def test_seeds_are_ids_as_parquet_stores_them(capsys, seed):
    ids = ["e\u0301", "\xe9", "10"]
    pd.DataFrame({"u": ids, "v": ids[1:] + ids[:1]}).to_parquet("a.parquet")
    assert ranked(capsys, f"a.parquet --seed {seed}")[1]["top"][0][0] == seed
