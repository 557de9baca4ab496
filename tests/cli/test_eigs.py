"""`gpuflow eigs` finds the values that a dense solver does."""

import json

import numpy as np
import pytest
import scipy.io
import scipy.linalg
from scipy import sparse

from tests.cli.test_cli import run
from tests.helpers import T

A = T(30) - 2.53 * sparse.eye_array(30)
RISING = np.linalg.eigvalsh(A.toarray())


@pytest.fixture(autouse=True)
def matrix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("A.mtx", A)


def eigs(capsys, options):
    return run(capsys, f"eigs {options} --device reference")


@pytest.mark.parametrize(
    ("word", "code", "expected"),
    [
        ("largest", "la", RISING[-2:]),
        ("smallest", "SA", RISING[:2]),
        ("magnitude", "Lm", RISING[:2]),
        ("nearest-zero", "sm", np.sort(sorted(RISING, key=abs)[:2])),
        ("both-ends", "BE", RISING[[0, -1]]),
    ],
)
def test_which_takes_words_and_codes(capsys, word, code, expected):
    for which in (word.title(), code):
        status, text, _ = eigs(capsys, f"A.mtx -k 2 --which {which} --ncv 30 --json")
        record = json.loads(text)
        assert (status, record["which"], record["values"]) == (0, word, pytest.approx(expected))


def test_the_vectors_written_belong_to_the_values_printed(capsys):
    status, text, _ = eigs(capsys, "A.mtx -k 3 --which largest --tol 1e-11 --out v.csv")
    values, vectors = np.loadtxt(text.splitlines()[3:]), np.loadtxt("v.csv", delimiter=",")
    assert status == 0 and values == pytest.approx(RISING[-3:], rel=1e-11)
    np.testing.assert_allclose(A @ vectors, vectors * values, atol=1e-10)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-10)


def test_not_converging_still_gives_the_best_pairs(capsys):
    status, text, _ = eigs(capsys, "A.mtx -k 2 --maxiter 1 --out v.npy")
    assert status == 1 and "not converged (maxiter)" in text and "raise maxiter or ncv" in text
    assert np.loadtxt(text.splitlines()[3:]) == pytest.approx(RISING[:2], abs=0.1)
    assert np.load("v.npy").shape == (30, 2)


def test_a_small_hermitian_matrix_gives_all_its_values(capsys):
    scipy.io.mmwrite("H.mtx", np.array([[2, 1j], [-1j, 2]]))
    status, text, _ = eigs(capsys, "H.mtx --json")
    assert (status, json.loads(text)["values"]) == (0, pytest.approx([1, 3]))


def test_a_mass_matrix_and_a_value_to_be_near(capsys):
    M = sparse.diags_array(np.linspace(1, 2, 30))
    scipy.io.mmwrite("M.mtx", M)
    status, text, _ = eigs(capsys, "A.mtx --mass M.mtx --near -0.5 -k 3 --json")
    record, every = json.loads(text), scipy.linalg.eigvalsh(A.toarray(), M.toarray())
    assert (status, record["which"]) == (0, "near -0.5")
    np.testing.assert_allclose(record["values"], np.sort(every[abs(every + 0.5).argsort()[:3]]))
    status, _, errors = eigs(capsys, "A.mtx --near 0 --which largest")
    assert status == 2 and "leave out --which" in errors
    assert eigs(capsys, "A.mtx --mass M.mtx --out M.mtx")[0] == 2
