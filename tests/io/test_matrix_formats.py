"""MATLAB and Harwell-Boeing files."""

import struct
import zlib

import numpy as np
import pytest
import scipy.io
from scipy import sparse

import gpuflow as gf
from gpuflow.io import limits
from gpuflow.io.matrices import read_matrix
from gpuflow.io.vectors import read_vector
from tests.conftest import on
from tests.io.graphs import edges, through_engine

ROWS = [[4, -1.5, 0], [0, 2, 0], [7, 0, 1e-30]]
A = sparse.csc_array(np.array(ROWS))
B = np.array([[1.0], [2], [3]])


def harwell_boeing(kind, shape, pointers, indices, values, formats="(3D9.3)", rhs=()):
    cards = [len(pointers), len(indices), len(values), len(rhs)]
    entries = len("".join(indices))
    header = [
        "A title",
        "".join(f"{count:14}" for count in [sum(cards), *cards]),
        f"{kind:14}{shape[0]:14}{shape[1]:14}{entries:14}{0:14}",
        f"{'(9I1)':16}{'(9I1)':16}{formats}",
        *["F             1"] * bool(rhs),
    ]
    return "\n".join([*header, *pointers, *indices, *values, *rhs, ""])


def test_files_that_scipy_wrote(tmp_path):
    problem = {"title": "t", "A": A, "Zeros": 0 * A, "b": B, "aux": {"coord": B}}
    scipy.io.savemat(tmp_path / "problem.mat", {"Problem": problem}, do_compression=True)
    scipy.io.savemat(tmp_path / "plain.mat", {"K": A, "f": B, "n": 3, "note": "text"})
    scipy.io.savemat(tmp_path / "old.mat", {"M": 2 * A, "A": A, "b": B.T, "x": B}, format="4")
    scipy.io.hb_write(tmp_path / "a.rua", A)
    for path in tmp_path.iterdir():
        assert read_matrix(path).toarray().tolist() == ROWS
        if path.suffix == ".mat":
            assert read_vector(path).tolist() == [1, 2, 3]


@on("cpu", "cpu-3")
def test_they_are_matrices_and_graphs_on_an_engine(engine, tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"Problem": {"A": A}})
    scipy.io.hb_write(tmp_path / "a.rua", A)
    assert gf.csr(tmp_path / "a.rua").to_scipy().toarray().tolist() == ROWS
    for path in tmp_path.iterdir():
        assert through_engine(path).keys() == {(1, 1), (1, 2), (2, 2), (3, 1), (3, 3)}


def test_the_nodes_of_scipys_archive_count_from_0(tmp_path):
    sparse.save_npz(tmp_path / "a.npz", sparse.csr_array([[0, 3], [0, 0]]))
    assert edges(tmp_path / "a.npz", weight="values") == {(0, 1): 3}


@pytest.mark.parametrize(
    ("read", "variables", "message"),
    [
        (read_matrix, {"K": A, "M": A}, "more than one sparse matrix among K, M; save the one"),
        (read_matrix, {"D": np.eye(2)}, "no sparse matrix among D"),
        (read_matrix, {"A": A * np.nan}, "row 1, column 1"),
        (read_vector, {"Problem": {"A": A, "x": B}}, "no vector"),
        (edges, {"A": A[:2]}, "must be square"),
    ],
)
def test_matlab_refused(tmp_path, refusal, read, variables, message):
    scipy.io.savemat(tmp_path / "a.mat", variables)
    assert message in refusal(read, tmp_path / "a.mat")


def test_damaged_matlab_file(tmp_path, save, refusal, monkeypatch):
    scipy.io.savemat(tmp_path / "a.mat", {"A": A})
    whole = (tmp_path / "a.mat").read_bytes()
    assert "truncated" in refusal(read_matrix, save(whole[:-9]))
    indices = A.indices.astype("<i4").tobytes()
    assert "indices" in refusal(read_matrix, save(whole.replace(indices, b"\x09" + indices[1:])))
    tagged = struct.pack("<II", 5, len(indices)) + indices  # An unknown type crashes SciPy.
    assert "not an intact" in refusal(read_matrix, save(whole.replace(tagged, b"\5M" + tagged[2:])))
    monkeypatch.setattr(limits, "machine_memory", lambda: 2**30)
    packed = zlib.compress(struct.pack("<II", 14, 4 * 10**9))
    bomb = whole[:128] + struct.pack("<II", 15, len(packed)) + packed
    assert "declares 4,000,000,0" in refusal(read_matrix, save(bomb))


VALUES = ["0.400D+01-.150D+01-.200D-01"]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (harwell_boeing("RUA", (2, 2), ["134"], ["122"], VALUES), [[4, 0], [-1.5, -0.02]]),
        (harwell_boeing("rsa", (2, 2), ["13", "4"], ["122"], VALUES), [[4, -1.5], [-1.5, -0.02]]),
        (harwell_boeing("RZA", (2, 2), ["122"], ["2"], ["3."], "(1P,4F9.3)"), [[0, -3], [3, 0]]),
        (harwell_boeing("PSA", (2, 2), ["122"], ["2"], [], ""), [[0, 1], [1, 0]]),
        (harwell_boeing("RRA", (1, 3), ["1234"], ["111"], VALUES, rhs=["1."]), [[4, -1.5, -0.02]]),
    ],
    ids=["RUA", "RSA", "RZA", "PSA", "RRA"],
)
def test_harwell_boeing_as_fortran_writes_it(save, content, rows):
    for newline in ("\n", "\r\n", "\r"):
        assert read_matrix(save(content.replace("\n", newline))).toarray().tolist() == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (harwell_boeing("CUA", (1, 1), ["12"], ["1"], VALUES), "Harwell-Boeing matrix of type CUA"),
        (harwell_boeing("RSE", (1, 1), ["12"], ["1"], VALUES), "Harwell-Boeing matrix of type RSE"),
        (harwell_boeing("RUA", (2, 2), ["134"], ["122"], ["1."]), "has 1 values, not 3"),
        (harwell_boeing("RUA", (2, 2), ["134"], ["192"], VALUES), "indices"),
        (harwell_boeing("RUA", (2, 2), ["123"], ["122"], VALUES), "pointers account for 2 of 3"),
        (harwell_boeing("RSA", (2, 2), ["134"], ["121"], VALUES), "lower triangle"),
        (harwell_boeing("RUA", (3 * 10**9, 2), ["134"], ["122"], VALUES), "the limit is"),
    ],
    ids=lambda value: value[-20:].strip(),
)
def test_harwell_boeing_refused(save, refusal, content, message):
    assert message in refusal(read_matrix, save(content))
