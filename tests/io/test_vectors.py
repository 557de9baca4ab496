import os
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.io

from gpuflow.io.output import check_output, write_vector
from gpuflow.io.vectors import read_vector
from gpuflow_workers.contract.errors import InputError
from tests.data import DATA, needs_data

RANDOM = np.random.default_rng(0).normal(size=200) * np.logspace(-30, 30, 200)


@pytest.mark.parametrize("ending", ["npy", "mtx", "csv", "NPY", "MTX"])
@pytest.mark.parametrize(
    "values",
    [
        np.append(RANDOM, [-0.0, 5e-324, 1.7976931348623157e308]),
        RANDOM.astype(np.float32),
        np.append(RANDOM + 1j * RANDOM[::-1], [2j, 3]),
        np.array([0.1]),
        np.arange(3),
    ],
)
def test_round_trip_is_exact(tmp_path, ending, values):
    path = tmp_path / f"x.{ending}"
    write_vector(path, values)
    assert read_vector(path).tolist() == values.tolist()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "content",
    [
        "1.5\n0\n-2\n",
        "\ufeffb\r\n1.5\r\n\r\n0\r\n-2",
        "right-hand side\n1.5\n0\n-2\n",
        '# note\n"b",\n"1.5",\n,\n0,\n-2,\n',
        "1.5, 0, -2\n",
        " 1.5  0 -2 \n",
        "a;b;c\n1,5;0;-2\n",
        "%%MatrixMarket matrix array real general\n1 3\n1.5\n0\n-2\n",
        "%%MatrixMarket matrix coordinate real general\n3 1 2\n3 1 -2\n1 1 1.5\n",
    ],
)
def test_text_forms(save, content):
    assert read_vector(save(content)).tolist() == [1.5, 0, -2]


@needs_data
def test_public_right_hand_side():
    assert read_vector(DATA / "matrices" / "well1850_b.mtx").shape == (1850,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("b\n", "no values"),
        ("1,2\n3,4\n", "shape (2, 2)"),
        ("1\n\nx\n", "line 3: the value 'x'"),
        ("nan\n1\n", "line 1: the value 'nan'"),
        ("NA\n1\n", "line 1: the value 'NA'"),
        ("#N/A\n1\n", "line 1"),
        ("1.5x\n1\n", "line 1: the value '1.5x'"),
        ("1,,3\n", "line 1: the value is missing"),
        ('"1,234"\n5\n', "line 1: the value '1,234'"),
        ("1\n2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_refused_text(save, refusal, content, message):
    assert message in refusal(read_vector, save(content))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.eye(2), "shape (2, 2)"),
        (np.array([1, None]), "pickle"),
        (np.array(["1"]), "not numbers"),
        (np.array([1, np.inf]), "value 2"),
    ],
)
def test_refused_npy(tmp_path, refusal, array, message):
    np.save(tmp_path / "b.npy", array)
    assert message in refusal(read_vector, tmp_path / "b.npy")


@pytest.mark.parametrize("shape", [(5, 3), (2, 2), (4, 1), (1, 3)])
@pytest.mark.parametrize("values", [RANDOM, RANDOM + 1j * RANDOM[::-1], np.ones(20)])
def test_columns_are_written_exactly(tmp_path, shape, values):
    columns = np.asfortranarray(np.resize(values, shape))
    for ending, read in {
        "npy": np.load,
        "mtx": scipy.io.mmread,
        "csv": lambda path: np.loadtxt(path, columns.dtype, delimiter=",", ndmin=2),
    }.items():
        write_vector(tmp_path / f"v.{ending}", columns)
        assert read(tmp_path / f"v.{ending}").tolist() == columns.tolist()


def test_scores_with_ids(tmp_path):
    path = tmp_path / "scores.csv"
    write_vector(path, [0.5, 0.25, 0.1], ids=np.array(["=A1", "a,b", "007"], dtype=object))
    assert path.read_text() == 'id,score\n\'=A1,0.5\n"a,b",0.25\n007,0.1\n'
    write_vector(path, [1.0], ids=np.array([-3]))
    assert path.read_text() == "id,score\n-3,1.0\n"
    write_vector(tmp_path / "scores.mtx", [0.75, 0.25], ids=["b", "a"])
    assert read_vector(tmp_path / "scores.mtx").tolist() == [0.75, 0.25]


def test_output_is_checked(tmp_path, refusal):
    assert ".npy, .mtx or .csv" in refusal(check_output, tmp_path / "x.txt")
    assert "does not exist" in refusal(check_output, tmp_path / "none" / "x.csv")
    assert "1 ids for 2 values" in refusal(write_vector, tmp_path / "x.csv", [1, 2], ids=["a"])


def test_targets_that_cannot_be_replaced(tmp_path, refusal):
    os.mkfifo(tmp_path / "pipe.csv")
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "link.csv").symlink_to(tmp_path / "none" / "x.csv")
    for name, message in [
        ("pipe.csv", "not a file"),
        ("folder.csv", "not a file"),
        ("link.csv", "does not exist"),
        ("x" * 300 + ".csv", "too long"),
    ]:
        assert message in refusal(check_output, tmp_path / name)
    assert "local files" in refusal(check_output, "memory://x.csv")
    assert "not writable" in refusal(check_output, "/proc/x.csv")


def test_existing_target_keeps_its_mode_and_its_link(save, tmp_path):
    path = save("1\n", "x.csv")
    path.chmod(0o600)
    (tmp_path / "link.csv").symlink_to(path)
    write_vector(tmp_path / "link.csv", [2.0])
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("2.0\n", 0o600)


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(28, "no space left"), InputError), (KeyboardInterrupt,) * 2]
)
def test_failed_write_keeps_the_old_file(save, monkeypatch, fault, raised):
    path = save("1\n", "x.csv")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=fault))
    with pytest.raises(raised):
        write_vector(path, [2, 3])
    assert path.read_text() == "1\n"
    assert list(path.parent.iterdir()) == [path]
