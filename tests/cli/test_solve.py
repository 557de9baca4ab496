"""`gpuflow solve` passes its options to `gf.solve`, and tells what that did."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
from scipy import sparse

from gpuflow.cli import solve as command
from gpuflow.engine.engine import current_engine
from gpuflow.io.vectors import read_vector
from gpuflow.linalg import choices
from tests.cli.test_cli import run
from tests.data import DATA, needs_data
from tests.helpers import T, total

INDEFINITE = T(20) - 0.5 * sparse.eye_array(20)
"""Its diagonal is positive, so CG is tried first."""
LOPSIDED = T(20) + 0.8 * sparse.eye_array(20, k=1)


@pytest.fixture(autouse=True)
def matrices(tmp_path, monkeypatch, iterating):
    monkeypatch.chdir(tmp_path)
    for name, A in {"T": T(20), "indefinite": INDEFINITE, "lopsided": LOPSIDED}.items():
        scipy.io.mmwrite(f"{name}.mtx", A)


def solve(capsys, options):
    return run(capsys, f"solve {options} --device reference")


def solved(capsys, options):
    status, text, _ = solve(capsys, f"{options} --json --out x.npy")
    return status, json.loads(text), read_vector("x.npy")


@pytest.mark.parametrize(
    ("options", "method", "precond"),
    [
        ("T.mtx", "cg", "jacobi"),
        ("lopsided.mtx", "bicgstab", "jacobi"),
        ("T.mtx --method MINRES --precond none", "minres", "none"),
        ("lopsided.mtx --method gmres --precond block-jacobi", "gmres", "block-jacobi"),
        ("lopsided.mtx --method lsqr", "lsqr", "none"),
        ("T.mtx --precond chebyshev", "cg", "chebyshev"),
        ("T.mtx --precond amg", "cg", "amg"),
        ("lopsided.mtx --precond ilu", "bicgstab", "ilu"),
        ("lopsided.mtx --method direct", "direct", "none"),
    ],
)
def test_it_says_what_solved_the_system(capsys, options, method, precond):
    status, record, x = solved(capsys, options)
    assert (status, record["method"], record["precond"]) == (0, method, precond)
    assert len(record["attempts"]) == 1 and record["attempts"][0].items() <= record.items()
    np.testing.assert_allclose(x, 1, atol=1e-6)


def test_failed_attempts_are_listed_in_order(capsys):
    status, record, x = solved(capsys, "indefinite.mtx")
    endings = [(tried["method"], tried["reason"]) for tried in record["attempts"]]
    assert (status, endings) == (0, [("cg", "indefinite"), ("minres", "converged")])
    np.testing.assert_allclose(x, 1, atol=1e-6)
    lines = solve(capsys, "indefinite.mtx")[1].splitlines()
    assert lines[0].startswith("tried cg, preconditioner jacobi: indefinite after ")
    assert lines[1] == "minres, preconditioner jacobi, 20 rows, 58 entries"


def test_maxiter_is_for_all_attempts_and_the_best_x_is_written(capsys):
    status, record, x = solved(capsys, "indefinite.mtx --maxiter 7")
    attempts, b = record["attempts"], INDEFINITE @ np.ones(20)
    assert (status, len(attempts), sum(tried["iterations"] for tried in attempts)) == (1, 2, 7)
    assert record["residual"] == min(tried["residual"] for tried in attempts)
    residual = np.linalg.norm(b - INDEFINITE @ x) / np.linalg.norm(b)
    assert record["residual"] == pytest.approx(residual) and "raise maxiter" in record["advice"]
    text = solve(capsys, "indefinite.mtx --maxiter 7")[1]
    assert re.match("tried cg.*\ntried minres.*\nthe best was minres.*\n.*\nnot converged", text)


@pytest.mark.parametrize("method", ["cg", "minres", "gmres"])
@pytest.mark.parametrize("matrix", ["lopsided", "T"])
def test_asymmetry_is_blamed_only_where_it_matters(capsys, matrix, method):
    status, _, errors = solve(capsys, f"{matrix}.mtx --method {method} --maxiter 3")
    assert status == 1
    assert ("not symmetric" in errors) == (matrix == "lopsided" and method != "gmres")


def test_single_precision_files_reach_the_default_tolerance(capsys):
    b = np.random.default_rng(0).normal(size=20).astype(np.float32)
    np.save("b.npy", b)
    sparse.save_npz("single.npz", sparse.csr_array(T(20), dtype=np.float32))
    status, _, x = solved(capsys, "single.npz --rhs b.npy")
    assert status == 0 and abs(T(20) @ x - b).max() < 1e-7


@needs_data
def test_a_tall_matrix_is_least_squares(capsys):
    matrix, rhs = DATA / "matrices/well1850.mtx", DATA / "matrices/well1850_b.mtx"
    status, record, x = solved(capsys, f"{matrix} --rhs {rhs}")
    A, b = scipy.io.mmread(matrix, spmatrix=False), read_vector(rhs)
    exact = np.linalg.solve((A.T @ A).toarray(), A.T @ b)
    assert (status, record["method"]) == (0, "lsqr")
    assert np.linalg.norm(x - exact) < 1e-7 * np.linalg.norm(exact)


def test_the_reported_time_covers_the_finished_work(capsys, monkeypatch):
    """This clock counts the iterations that the device has run."""
    clock = SimpleNamespace(perf_counter=lambda: total(current_engine(), "iterations"))
    monkeypatch.setattr(command, "time", clock)
    told = json.loads(run(capsys, "solve T.mtx --device cpu --json")[1])
    assert told["seconds"] == told["iterations"] > 0


def test_the_change_to_multigrid_is_not_blamed_on_maxiter(capsys, monkeypatch):
    monkeypatch.setattr(choices, "multigrid_cost", lambda A: 5)
    status, text, _ = run(capsys, "solve gallery:poisson2d:40 --device reference")
    slow, multigrid, *_ = text.splitlines()
    assert status == 0 and "jacobi: slow after 5 iterations" in slow and "amg" in multigrid


def test_the_report_says_what_b_is(capsys):
    np.save("b.npy", np.arange(20.0))
    assert "b is A @ ones" in solve(capsys, "T.mtx")[1]
    assert "ones" not in solve(capsys, "T.mtx --rhs b.npy")[1]
    assert solved(capsys, "T.mtx")[1]["rhs"] == "A @ ones"
    assert solved(capsys, "T.mtx --rhs b.npy")[1]["rhs"] == "b.npy"


@pytest.mark.parametrize("command", ["solve T.mtx", "eigs gallery:poisson2d:20 -k 1"])
def test_only_a_converged_result_replaces_a_file(capsys, tmp_path, command):
    out, command = tmp_path / "x.csv", f"{command} --device reference --out x.csv"
    out.write_text("7\n")
    status, _, errors = run(capsys, f"{command} --maxiter 1")
    assert (status, out.read_text()) == (1, "7\n") and "x.csv is kept" in errors
    assert run(capsys, command)[0] == 0 and len(out.read_text().splitlines()) >= 20


def test_the_answer_does_not_depend_on_units(capsys):
    rows, columns = 10.0 ** np.random.default_rng(0).integers(-6, 7, (2, 20))
    scipy.io.mmwrite("A.mtx", sparse.diags_array(rows) @ LOPSIDED @ sparse.diags_array(columns))
    np.save("b.npy", rows * (LOPSIDED @ np.ones(20)))
    status, _, x = solved(capsys, "A.mtx --rhs b.npy")
    assert status == 0
    np.testing.assert_allclose(x * columns, 1, rtol=1e-6)
