"""Every public matrix, against what SciPy made of it."""

import os
from pathlib import Path

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on
from tests.data import DATA, REFERENCE, needs_data

pytestmark = needs_data
LONG = os.environ.get("GPUFLOW_TEST_LONG")
SOLVERS = {
    "bicgstab": lambda *args, M: gf.linalg.bicgstab(*args, rtol=1e-8, maxiter=10_000, M=M),
    "gmres30": lambda *args, M: gf.linalg.gmres(*args, rtol=1e-8, restart=30, maxiter=300, M=M),
}


def each(matrices):
    return pytest.mark.parametrize("entry", matrices, ids=lambda entry: Path(entry["file"]).name)


def scipys_runs(entry):
    solves = entry.get("solves", {})
    return [(name, M, run) for name, runs in solves.items() for M, run in runs.items()]


def fewest_iterations(entry):
    counts = (run["iterations"] for *_, run in scipys_runs(entry) if run["status"] == "converged")
    return min(counts, default=None)


def skip_if_slow(engine, iterations):
    if engine.workers > 1 and iterations > 1000 and not LONG:
        pytest.skip("slow where workers share cores; set GPUFLOW_TEST_LONG=1")


def problem(entry):
    A = gf.csr(DATA / entry["file"])
    host = A.to_scipy()
    b = host @ np.ones(A.shape[1])
    return A, b, lambda x: np.linalg.norm(b - host @ x) / np.linalg.norm(b)


@on("cpu", "cpu-3", "cuda")
@each([entry for entry in REFERENCE["matrices"] if "solves" in entry])
def test_we_solve_what_scipy_solves_and_otherwise_say_so(engine, entry):
    iterations = fewest_iterations(entry)
    skip_if_slow(engine, iterations or 0)
    A, b, residual = problem(entry)
    try:
        x, info = gf.solve(A, b, maxiter=None if iterations or LONG else 300, return_info=True)
    except gf.NotConverged as error:
        x, info = error.x, error.info
    assert info.residual == pytest.approx(residual(x), rel=1e-3)
    assert info.converged == (residual(x) <= 1e-8)
    assert info.converged or not iterations


@on("cpu", "cuda")
@each([entry for entry in REFERENCE["matrices"] if "gmres30" in entry.get("solves", {})])
def test_each_method_converges_where_scipys_does(engine, entry):
    A, b, residual = problem(entry)
    for name, M, run in scipys_runs(entry):
        if run["status"] == "converged" and (engine.device == "cuda" or LONG or A.dtype == float):
            x, info = SOLVERS[name](A, b, M=None if M == "none" else M)
            assert info == 0 and residual(x) <= 1e-8, (name, M)
            assert info.iterations <= 1.5 * run["iterations"], (name, M)


@on("cpu", "cpu-3", "cuda")
@pytest.mark.parametrize(("which", "key"), [("LA", "eigenvalue_max"), ("SA", "eigenvalue_min")])
@each([entry for entry in REFERENCE["matrices"] if "eigenvalue_max" in entry])
def test_the_extreme_eigenvalues(engine, entry, which, key):
    spread = entry["eigenvalue_max"] / abs(entry[key])
    if spread > 1e8:
        pytest.skip("beyond Lanczos without a preconditioner; see the tests of LOBPCG")
    skip_if_slow(engine, 30 * spread**0.5)
    w = gf.linalg.eigsh(DATA / entry["file"], 1, which=which, tol=1e-8, return_eigenvectors=False)
    assert w[0] == pytest.approx(entry[key], rel=1e-7)
