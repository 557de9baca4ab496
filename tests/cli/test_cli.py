import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import scipy.io

import gpuflow as gf
from gpuflow.cli import main
from gpuflow.io.vectors import read_vector
from tests.data import DATA, needs_data
from tests.helpers import T


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("T.mtx", T(4))
    scipy.io.mmwrite("wide.mtx", T(4)[:3])
    scipy.io.mmwrite("skew.mtx", np.array([[0.0, 1], [-1, 0]]), symmetry="general")
    Path("ones.csv").write_text("1\n1\n1\n1\n")
    Path("short.csv").write_text("1\n1\n")
    Path("edges.csv").write_text("from,to,w\na,b,3\na,=c,1\n")


def run(capsys, command):
    try:
        status = main(command.split())
    except SystemExit as exit_:
        status = exit_.code
    return status, *capsys.readouterr()


def gpuflow(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "gpuflow", *map(str, arguments)], text=True, **options
    )


@pytest.mark.parametrize("out", ["x.npy", "x.mtx", "x.csv"])
def test_solve_writes_the_answer(files, capsys, out):
    status, text, _ = run(capsys, f"solve T.mtx --rhs ones.csv --out {out} --json")
    record = json.loads(text)
    assert (status, record["converged"], record["reason"], record["iterations"]) == (
        0,
        True,
        "converged",
        1,
    )
    assert record["residual"] < 1e-14 and record["seconds"] > 0
    np.testing.assert_allclose(read_vector(out), [2, 3, 3, 2])


def test_pagerank_takes_a_graph_from_the_gallery(capsys):
    status, text, _ = run(capsys, "pagerank gallery:rmat:6 --seed 3 --top 64 --json")
    scores = gf.pagerank(gf.gallery.rmat(6), personalization={3: 1}).compute()
    assert status == 0 and dict(json.loads(text)["top"]) == pytest.approx(dict(enumerate(scores)))


def test_pagerank_says_how_large_a_graph_it_read(files, capsys):
    _, text, _ = run(capsys, "pagerank edges.csv --undirected --device reference")
    assert text.startswith("3 nodes, 4 directed edges, unweighted;")


def test_not_converging_exits_with_1_and_says_why(files, capsys):
    status, text, _ = run(capsys, "solve gallery:poisson2d:30 --maxiter 3 --precond none")
    assert status == 1 and "not converged (maxiter) after 3 iterations" in text
    assert "raise maxiter" in text


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("solve missing.mtx", "missing.mtx"),
        ("solve wide.mtx --method cg", "needs a square matrix"),
        ("solve wide.mtx --precond amg", "no preconditioner"),
        ("solve T.mtx --rhs short.csv", "has 2 values"),
        ("solve T.mtx --out x.txt", "x.txt"),
        ("solve T.mtx --rhs=", "the name is empty"),
        ("solve T.mtx --out=", "the name is empty"),
        ("solve T.mtx --skip-rows 1", "--rhs"),
        ("solve T.mtx --rhs ones.csv --separator ab", "--separator"),
        ("solve T.mtx --rtol nan", "rtol"),
        ("solve T.mtx --workers 0", "--workers"),
        ("solve T.mtx --method lu", "lu"),
        ("solve skew.mtx --precond jacobi", "row 0"),
        ("solve gallery:nothing:3", "poisson2d"),
        ("eigs missing.mtx", "missing.mtx"),
        ("eigs wide.mtx", "wide.mtx: A has shape (3, 4), but it must be square"),
        ("eigs skew.mtx --device reference", "skew.mtx: eigsh needs a symmetric"),
        ("eigs T.mtx -k 5 --device reference", "only 4 eigenvalues"),
        ("eigs T.mtx -k 2 --ncv 2 --device reference", "ncv"),
        ("eigs T.mtx --which middle", "largest"),
        ("eigs missing.mtx --tol -1", "tol"),
        ("eigs missing.mtx --out v.txt", "v.txt"),
        ("solve missing.mtx --plot p.jpg", ".png, .svg or .pdf"),
        ("eigs missing.mtx --plot none/p.png", "does not exist"),
        ("pagerank gallery:rmat:4 --undirected", "not a file"),
        ("pagerank edges.csv --weight cost", "cost"),
        ("", "solve,eigs,pagerank,components,paths,info"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(files, capsys, command, cause):
    status, text, errors = run(capsys, command)
    assert (status, text) == (2, "") and cause in errors and errors.count("\n") == 1


@pytest.mark.parametrize(
    "command",
    [
        "solve T.mtx --out ./T.mtx",
        "solve T.mtx --rhs ones.csv --out ones.csv",
        "eigs T.mtx --out link.mtx",
        "pagerank edges.csv --out edges.csv",
        "pagerank e*.csv --out edges.csv",
        "pagerank . --out edges.csv",
    ],
)
def test_the_result_never_replaces_an_input(files, capsys, command):
    Path("link.mtx").symlink_to("T.mtx")
    before = Path(command.split()[-1]).read_bytes()
    status, _, errors = run(capsys, command)
    assert status == 2 and "is an input" in errors
    assert Path(command.split()[-1]).read_bytes() == before


def test_layout_options_reach_the_readers(files, capsys):
    Path("b.txt").write_text("2024\n" + "7:1\n" * 4)
    layout = "--separator : --skip-rows 1 --out x.csv --device reference"
    assert run(capsys, f"solve T.mtx --rhs b.txt --column 1 {layout}")[0] == 0
    np.testing.assert_allclose(read_vector("x.csv"), [2, 3, 3, 2])
    assert run(capsys, f"pagerank b.txt {layout}")[0] == 0
    assert read_vector("x.csv", column="id").tolist() == [1, 7]


@pytest.mark.parametrize(
    ("content", "note"),
    [("from,to\nann,bob\nbob,ANN\n", "'ANN' and 'ann'"), ("1.0,2.0\n2.0,10.0\n", "sorted as text")],
)
def test_doubtful_ids_stay_as_they_are_with_a_note(files, capsys, content, note):
    Path("odd.csv").write_text(content)
    status, text, errors = run(capsys, "pagerank odd.csv --json --device reference")
    assert (status, len(json.loads(text)["top"])) == (0, 3) and note in errors


def test_pagerank_with_weights_on_a_running_cluster(files, capsys, client2):
    where = f"--scheduler {client2.scheduler.address} --device cpu"
    status, text, _ = run(
        capsys, f"pagerank edges.csv --weight w --undirected --top 2 --json --out r.csv {where}"
    )
    record = json.loads(text)
    hub = 0.9 / 1.85
    assert status == 0 and record["workers"] == 2
    assert record["top"] == [
        ["a", pytest.approx(hub)],
        ["b", pytest.approx(0.05 + 0.85 * 0.75 * hub)],
    ]
    assert Path("r.csv").read_text().startswith("id,score\n'=c,")


@needs_data
def test_the_headline_commands_are_right_and_quiet():
    solved = gpuflow(
        "solve", DATA / "matrices/bcsstk16.mtx.gz", "--workers", 2, capture_output=True
    )
    assert (solved.returncode, solved.stderr) == (0, "")
    assert re.search(r"\nconverged after 20\d iterations.*\n.* 2 worker", solved.stdout)
    ranked = gpuflow("pagerank", DATA / "graphs/wiki-Vote.txt.gz", "--top", 5, capture_output=True)
    assert (ranked.returncode, ranked.stderr) == (0, "")
    assert ranked.stdout.splitlines()[3:5] == ["0.00460717  4037", "0.00367986  15"]


def test_progress_is_shown_on_a_terminal():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    assert (
        gpuflow(
            "solve", "gallery:poisson2d:30", stderr=terminal, stdout=subprocess.DEVNULL
        ).returncode
        == 0
    )
    assert b"starting" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


def test_info_says_what_is_missing(capsys, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    status, text, _ = run(capsys, "info")
    assert status == 0 and re.search("^cpu +missing: no C compiler", text, re.M)
    assert re.search(r"^cuda +(missing: \w+|CuPy \d)", text, re.M) and np.__version__ in text
