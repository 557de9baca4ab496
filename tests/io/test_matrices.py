import bz2
import gzip
import lzma
import subprocess
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pytest
import scipy.io
from scipy import sparse

from gpuflow.io import limits
from gpuflow.io.matrices import read_matrix
from gpuflow.io.storage import locate
from gpuflow_workers.contract.errors import InputError
from tests.data import DATA, REFERENCE, needs_data


def mtx(body, kind="coordinate real general"):
    return f"%%MatrixMarket matrix {kind}\n{body}"


DIAGONAL = mtx("2 2 2\n1 1 1.5\n2 2 -2\n")


@needs_data
@pytest.mark.parametrize("case", REFERENCE["matrices"], ids=lambda case: case["file"])
def test_public_matrices(case):
    matrix = read_matrix(DATA / case["file"])
    assert isinstance(matrix, sparse.csr_array)
    assert (list(matrix.shape), matrix.nnz) == (case["shape"], case["nnz"])
    assert (matrix != scipy.io.mmread(DATA / case["file"], spmatrix=False)).nnz == 0


@needs_data
@pytest.mark.parametrize("case", REFERENCE["matrix_market"], ids=lambda case: case["file"])
def test_every_field_and_symmetry(case):
    dense = read_matrix(DATA / case["file"]).toarray()
    assert dense.real.tolist() == case["dense_real"]
    assert (dense.imag == case.get("dense_imag", 0)).all()


@pytest.mark.parametrize(
    ("kind", "body", "rows"),
    [
        ("coordinate real skew-symmetric", "2 2 1\n2 1 3\n", [[0, -3], [3, 0]]),
        ("coordinate real symmetric", "2 2 3\n1 1 2\n2 1 -1\n2 2 2\n", [[2, -1], [-1, 2]]),
        ("coordinate pattern symmetric", "3 3 2\n2 1\n3 3\n", [[0, 1, 0], [1, 0, 0], [0, 0, 1]]),
        ("coordinate pattern symmetric", "3 3 2\n2 1\n1 3\n", [[0, 1, 1], [1, 0, 0], [1, 0, 0]]),
        ("coordinate complex hermitian", "2 2 1\n2 1 0 1\n", [[0, -1j], [1j, 0]]),
        ("coordinate integer general", "1 1 2\n1 1 2\n1 1 3\n", [[5]]),
        ("coordinate real general", "1 2 0\n", [[0, 0]]),
        ("coordinate real skew-symmetric", "2 2 2\n1 1 0\n2 1 3\n", [[0, -3], [3, 0]]),
        ("coordinate complex hermitian", "1 1 1\n1 1 2 -0\n", [[2]]),
        ("coordinate pattern symmetric", "% 2 2 1\n2 1\n", [[0, 1], [1, 0]]),
        ("coordinate integer general", "% note\n% 2 2 2\n2 1 5\n1 2 7\n", [[0, 7], [5, 0]]),
        ("coordinate integer general", "% 9 9 2\n2 2 1\n1 2 7\n", [[0, 7], [0, 0]]),
        ("array real general", "0 0\n", []),
        ("array real symmetric", "2 2\n1\n2\n3\n", [[1, 2], [2, 3]]),
    ],
)
def test_small_matrices(save, kind, body, rows):
    assert read_matrix(save(mtx(body, kind))).toarray().tolist() == rows


@pytest.mark.parametrize(
    "content",
    [
        "%%matrixMARKET Matrix COORDINATE Real general\n\n  2 2 2\n\n 1 1 1.5e0\n \n2 2 -2.\n\n",
        "\ufeff" + DIAGONAL.replace("\n", "\r\n"),
        DIAGONAL.rstrip() + " ",
        mtx("2 2 2\n1\t1\t+0.15D+01\n% a note\n2 2 -20d-1\n"),
        mtx("% Müller\n2 2 2\n1 1 1.5\n2 2 -2\n").encode("latin-1"),
    ],
)
def test_other_spellings(save, content):
    assert read_matrix(save(content)).toarray().tolist() == [[1.5, 0], [0, -2]]


@pytest.mark.parametrize(("ending", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed(save, refusal, ending, codec):
    data = codec.compress(DIAGONAL.encode())
    assert read_matrix(save(data, f"a[1].mtx.{ending}")).diagonal().tolist() == [1.5, -2]
    assert "ended before" in refusal(read_matrix, save(data[:-12], f"cut.mtx.{ending}"))


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_compressed_by_arrows_codecs(save, refusal, codec):
    data = b"".join(pa.compress(part.encode(), codec) for part in (DIAGONAL[:60], DIAGONAL[60:]))
    assert read_matrix(save(data)).diagonal().tolist() == [1.5, -2]
    assert "Truncated" in refusal(read_matrix, save(data[:-2]))
    with locate(save(data)).examined(None).open(seeking=True) as stream:
        assert stream.seek(0, 2) == len(DIAGONAL)


def test_url():
    with fsspec.open("memory://matrices/a.mtx.gz", "wt", compression="infer") as file:
        file.write(DIAGONAL)
    assert read_matrix("memory://matrices/a.mtx.gz").diagonal().tolist() == [1.5, -2]


def test_large_column_index_survives(save, monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: 2**40)
    matrix = read_matrix(save(mtx(f"1 {2**31 + 10} 1\n1 {2**31 + 6} 7\n")))
    assert matrix.indices.tolist() == [2**31 + 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("2 2 1\n1 1 1\n", "line 1 ('2 2 1') is not a Matrix Market banner"),
        (mtx("% only a comment\n"), "truncated"),
        (mtx("3 3\n2 1\n", "coordinate pattern symmetric"), "line 2 ('3 3') should be the size"),
        (mtx("9 9 3000000000\n"), "3,000,000,000 entries, but the file is truncated"),
        (mtx("99999 99999\n1\n", "array real general"), "truncated"),
        (mtx("2 2\n1\n2\n", "array real symmetric"), "truncated"),
        (mtx("2 3\n1\n2\n3\n", "array real symmetric"), "must be square"),
        (mtx("3000000000 1 1\n1 1 1\n"), "3,000,000,000 rows"),
        (mtx("2 2 1\n1 1 1\n2 2 1\n"), "too long"),
        (mtx("% note\n\n2 2 1\n\n3 1 1\n"), "Line 6: Row index out of bounds"),
        (mtx("2 2 1\n1 0 1\n"), "Line 3: Column index out of bounds"),
        (mtx("2 2 1\n1 1 nan\n"), "line 3 ('1 1 nan')"),
        (mtx("2 2 1\n2 1 1e999\n"), "row 2, column 1 (counted from 1) is inf"),
        (mtx("2 2 1\n1 1 1,5\n"), "line 3 ('1 1 1,5')"),
        (mtx("2 2 1\n1 1 1 5\n"), "line 3"),
        (mtx("2 2 1\n1 1 1.5e"), "line 3"),
        (mtx("2 2 1\n1 1 1\0\n"), "damaged"),
        (mtx("2 2 1\n1 1 1.5\n", "coordinate integer general"), "one integer"),
        (mtx("2 2 2\n2 1 1\n1 2 1\n", "coordinate real symmetric"), "'2 1' and '1 2'"),
        (mtx("2 2 2\n2 1 1\n\n2 2 5\n", "coordinate real skew-symmetric"), "line 5 ('2 2 5')"),
        (mtx("2 2 1\n1 1 1 2\n", "coordinate complex hermitian"), "line 3 ('1 1 1 2'): the diag"),
        (mtx("2 2\n1 0\n2 3\n4 5\n", "array complex hermitian"), "line 5 ('4 5'): the diag"),
        (mtx("2 2 1\n2 1\n", "coordinate pattern skew-symmetric"), "have no sign"),
        (mtx("2 2 1\n2 1 1\n", "coordinate unsigned-integer skew-symmetric"), "have no sign"),
        (mtx("% 3 3 3\n2 1\n3 2\n", "coordinate pattern general"), "truncated"),
    ],
)
def test_refused(save, refusal, content, message):
    assert message in refusal(read_matrix, save(content))


def test_missing_file(tmp_path, refusal):
    assert "no such file" in refusal(read_matrix, tmp_path / "none.mtx")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(tmp_path, layout):
    sparse.save_npz(tmp_path / "a.npz", sparse.coo_matrix([[1, 2], [0, 3]]).asformat(layout))
    matrix = read_matrix(tmp_path / "a.npz")
    assert isinstance(matrix, sparse.csr_array)
    assert matrix.toarray().tolist() == [[1, 2], [0, 3]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"indices": [0, 2]}, "indices"),
        ({"indices": [0, -1]}, "indices"),
        ({"indptr": [0, 9, 0]}, "indptr"),
        ({"data": [1, np.nan]}, "row 2, column 2"),
    ],
)
def test_damaged_npz(tmp_path, refusal, damage, message):
    parts = {"shape": [2, 2], "data": [1, 2], "indices": [0, 1], "indptr": [0, 1, 2]}
    np.savez(tmp_path / "a.npz", format="csc", **parts | damage)
    assert message in refusal(read_matrix, tmp_path / "a.npz")


def test_import_leaves_pandas_unloaded():
    code = "import sys, gpuflow.io.matrices, gpuflow.io.vectors; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_file_has_the_engines_row_limit(save):
    with pytest.raises(InputError, match="the limit is 2,130,706,432"):
        read_matrix(save(mtx(f"{2**31 - 2} 1 1\n1 1 7\n")))


def test_a_dense_binary_array_is_refused(tmp_path, refusal):
    np.save(tmp_path / "matrix.npy", np.eye(2))
    assert "is a NumPy array, which is dense" in refusal(read_matrix, tmp_path / "matrix.npy")
