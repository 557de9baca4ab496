import json
from pathlib import Path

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
