import gzip
import io
import tarfile
import zipfile

import pytest

from gpuflow.io.matrices import read_matrix
from gpuflow.io.vectors import read_vector
from tests.io.graphs import edges

MATRIX = "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 3\n2 1 4\n"
VECTOR = "%%MatrixMarket matrix array real general\n2 1\n5\n6\n"
COLLECTION = {
    "a_1/a_1_b.mtx": VECTOR,
    "a_1/._a_1.mtx": "\0",
    "a_1/a_1.mtx": MATRIX,
    "a_1/a_1_coord.mtx": VECTOR.replace("5", "7"),
    "a_1/a_1_nodename.txt": "x\ny\n",
}


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def tar_gz(members):
    return gzip.compress(tar(members))


def zip_(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "pack"), [("a.tar.gz", tar_gz), ("A.TGZ", tar_gz), ("a.tar", tar), ("a.zip", zip_)]
)
def test_the_collections_layout(save, name, pack):
    path = save(pack(COLLECTION), name)
    assert read_matrix(path).toarray().tolist() == [[0, 3], [4, 0]]
    assert read_vector(path).tolist() == [5, 6]
    assert edges(path, weight=2) == {(1, 2): 3, (2, 1): 4}
    assert list(path.parent.iterdir()) == [path]


def test_main_matrix_without_its_folder(save):
    assert read_matrix(save(tar_gz({"m_b.mtx": VECTOR, "m.mtx": MATRIX}), "a.tar.gz")).nnz == 2


def test_doubt_names_the_members_and_a_url_settles_it(save, refusal):
    path = save(tar_gz({"a/K.mtx": VECTOR, "a/M.mtx": MATRIX}), "a.tar.gz")
    assert "several matrices; choose among 'a/K.mtx', 'a/M.mtx'" in refusal(read_matrix, path)
    assert read_matrix(f"tar://a/M.mtx::{path}").shape == (2, 2)


def test_missing_members(save, refusal):
    path = save(tar_gz({"a/a.mtx": MATRIX}), "a.tar.gz")
    assert "no right-hand side a_b.mtx" in refusal(read_vector, path)
    assert "'a/a.rb'" in refusal(read_matrix, save(tar_gz({"a/a.rb": "1"}), "a.tar.gz"))


def test_zip_is_never_read_in_part(save, refusal):
    assert edges(save(zip_({"a.csv": "1,2\n"}), "one.zip")) == {(1, 2): 1}
    path = save(zip_({"a.csv": "1,2\n", "b.csv": "2,3\n"}), "two.zip")
    assert "'a.csv', 'b.csv'" in refusal(edges, path)
    assert edges(f"zip://*.csv::{path}") == {(1, 2): 1, (2, 3): 1}


def test_damage(save, refusal):
    whole = gzip.compress(tar(COLLECTION), compresslevel=0)
    for data, message in [
        (whole[:-5], "truncated"),
        (whole[: len(whole) // 4], "truncated"),
        (whole.replace(b"2 1 4", b"2 1 9"), "CRC"),
        (gzip.compress(MATRIX.encode()), "not a tar archive"),
        (tar_gz({"a/a.mtx": MATRIX.replace("4", "nan")}), "a/a.mtx: line 4"),
    ]:
        assert message in refusal(read_matrix, save(data, "a.tar.gz"))
