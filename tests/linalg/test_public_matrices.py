"""Every public matrix, against what SciPy made of it."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import diags_array
from scipy.sparse.linalg import LinearOperator, splu

import gpuflow as gf
from tests.conftest import long_only, on
from tests.data import DATA, REFERENCE, needs_data

pytestmark = needs_data
LONG = os.environ.get("GPUFLOW_TEST_LONG")
HERMITIAN = [entry for entry in REFERENCE["matrices"] if "eigenvalue_max" in entry]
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


def skip_if_slow(engine, entry, names):
    if engine.workers > 1 and not any(name in entry["file"] for name in names):
        long_only("each matrix compiles kernels of its own on each worker")


def problem(entry):
    A = gf.csr(DATA / entry["file"])
    host = A.to_scipy()
    b = host @ np.ones(A.shape[1])
    return A, b, lambda x: np.linalg.norm(b - host @ x) / np.linalg.norm(b)


@on("cpu", "cpu-3", "cuda", "cuda-nccl-3", long=["cuda-nccl-3"])
@each([entry for entry in REFERENCE["matrices"] if "solves" in entry])
def test_we_solve_every_square_matrix(engine, entry):
    skip_if_slow(engine, entry, ("cryg2500",))
    A, b, residual = problem(entry)
    x, info = gf.solve(A, b, return_info=True)
    assert residual(x) <= 1e-8 and info.residual == pytest.approx(residual(x), 1e-3, 1e-12)


def error_in_units(A, expected, rows, columns):
    """That of x and its residual, back in the file's units. Both are NaN if gf.solve gives up."""
    try:
        x = gf.solve(diags_array(rows) @ A @ diags_array(columns), rows * (A @ expected))
    except gf.NotConverged:
        return np.nan, np.nan
    error, norm = columns * x - expected, np.linalg.norm
    return norm(error) / norm(expected), norm(A @ error) / norm(A @ expected)


@on("cpu", "cuda")
def test_units_over_twelve_decades_do_not_change_the_answer(engine):
    random, errors = np.random.default_rng(0), {}
    for entry in filter(fewest_iterations, REFERENCE["matrices"]):
        if fewest_iterations(entry) > 10_000 and not (LONG or engine.device == "cuda"):
            continue
        A = gf.csr(DATA / entry["file"]).to_scipy()
        expected, ones = random.uniform(1, 2, A.shape[0]), np.ones(A.shape[0])
        # One solve may overshoot the tolerance by a digit, so the measure is the worst of three.
        solutions = expected, expected[::-1], 3 - expected
        unscaled = np.max([error_in_units(A, x, ones, ones)[0] for x in solutions])
        assert unscaled < 1e-4, entry["file"]
        unscaled = max(unscaled, 1e-8)  # a strong method goes far past the tolerance
        for draw in range(5 if LONG else 1):
            rows, columns = 10.0 ** random.integers(-6, 7, (2, A.shape[0]))
            error, residual = error_in_units(A, expected, rows, columns)
            # An answer that meets the tolerance in the file's own units is as good as was asked.
            errors[entry["file"], draw] = 1 if residual <= 1e-8 else error / unscaled
    # The last iteration lands anywhere under the tolerance, so a digit is as near as two runs come.
    assert not {case: ratio for case, ratio in errors.items() if ratio > 10}
    assert np.isfinite(list(errors.values())).mean() >= 0.9, errors


@on("cpu", "cuda")
@each([entry for entry in REFERENCE["matrices"] if "gmres30" in entry.get("solves", {})])
def test_each_method_converges_where_scipys_does(engine, entry):
    A, b, residual = problem(entry)
    for name, M, run in scipys_runs(entry):
        if run["status"] == "converged" and (engine.device == "cuda" or LONG or A.dtype == float):
            x, info = SOLVERS[name](A, b, M=None if M == "none" else M)
            assert info == 0 and residual(x) <= 1e-8, (name, M)
            assert info.iterations <= 1.5 * run["iterations"], (name, M)


def spread(entry):
    return entry["eigenvalue_max"] / abs(entry["eigenvalue_min"])


def one_value(entry, **options):
    return gf.linalg.eigsh(DATA / entry["file"], 1, return_eigenvectors=False, **options)[0]


@on("cpu", "cpu-3", "cuda")
@each(HERMITIAN)
def test_the_largest_eigenvalue(engine, entry):
    skip_if_slow(engine, entry, ("gr_30_30", "ani4"))
    assert one_value(entry, which="LA") == pytest.approx(entry["eigenvalue_max"], rel=1e-12)


@on("cpu", "cpu-3", "cuda")
@each([entry for entry in HERMITIAN if spread(entry) < 1e8])
def test_the_smallest_eigenvalue(engine, entry):
    skip_if_slow(engine, entry, ("gr_30_30",))
    assert one_value(entry, which="SA") == pytest.approx(entry["eigenvalue_min"], rel=1e-8)


@on("reference")
@each([entry for entry in HERMITIAN if spread(entry) >= 1e8])
def test_the_smallest_eigenvalue_of_an_ill_conditioned_matrix_through_its_inverse(engine, entry):
    A = gf.csr(DATA / entry["file"]).to_scipy().tocsc()
    inverse = LinearOperator(A.shape, splu(A).solve, dtype=A.dtype)
    smallest = pytest.approx(entry["eigenvalue_min"], rel=1e-15 * spread(entry), abs=0)
    assert one_value(entry, sigma=0, OPinv=inverse) == smallest
