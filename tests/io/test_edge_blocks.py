"""Text in many blocks and many files, and on a cluster."""

import gzip
import random
from collections import Counter

import dask
import numpy as np
import pandas as pd
import pytest
from dask.callbacks import Callback
from distributed import futures_of

import gpuflow as gf
from gpuflow.io.edge_parts import read_edge_parts
from tests.io.graphs import edges, read_graph

IDS = {
    "integers": lambda rng: rng.randint(-20, 60),
    "strings": lambda rng: rng.choice(["a", "Z", "é", "中", "𝄞", "00", "NA"]) + rng.choice("123"),
    "mostly integers": lambda rng: rng.choice([*map(str, range(40)), "007"]),
}
NOTES = ["x", '"two\nlines"', '"1,2,3\n\n4,5,6 ""quoted""\n"', '5"']


@pytest.mark.parametrize("seed", range(16))
def test_any_block_size_gives_the_graph_that_was_written(save, seed):
    rng = random.Random(seed)
    draw, separator = IDS[rng.choice(list(IDS))], rng.choice(",;\t ")
    noted, directed = rng.random() < 0.4, rng.random() < 0.5
    mark = "." if separator in ", " else rng.choice(".,")
    lines = ["# note"] * rng.choice([0, 40]) + [separator.join(["src", "dst", "w", *"n" * noted])]
    expected = Counter()
    for _ in range(80):
        i, j, w = draw(rng), draw(rng), rng.randint(1, 20) / 4
        cells = [str(i), str(j), f"{w:g}".replace(".", mark), *[rng.choice(NOTES)] * noted]
        lines += [separator.join(cells), *rng.choice([[], [], [], [""], ['# a "note']])]
        expected.update(dict.fromkeys([(i, j), (i, j) if directed else (j, i)], w))
    if not any("007" in pair for pair in expected) and draw is not IDS["strings"]:
        expected = {(int(i), int(j)): w for (i, j), w in expected.items()}
    text = rng.choice(["", "\ufeff"]) + "\n".join(lines)
    path = save(text.replace("\n", rng.choice(["\n", "\r\n", "\r"])))
    for size in (10**6, rng.randint(60, 400)):
        assert edges(path, weight="w", directed=directed, block_size=size) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1;2;-1", ": the weight '-1' is negative"),
        ("1;;3", ": the target is missing"),
        ("1;2;3;4;5", " has 5 field(s) but line 2 has 4"),
        ("a;b;w;note", " repeats the header"),
        ("#1;2;3", " ('#1;2;3') may be a comment"),
        ("\xff;2;3", " is not UTF-8"),
        ("2.0;1;3", ": the source '2.0' is also spelled"),
        ("1;2;0,5", ": the weight '0,5' is not a finite number"),
        ('1;2;"3', " opens a quote that never closes"),
    ],
)
def test_fault_below_the_head_has_its_true_line(save, refusal, newline, line, message):
    top = '# note\na;b;w;note\n1;2;0.5;"two\nlines"\n\n' + f"3;4;1;{'x' * 300}\n" * 300
    text = top + '3;4;1;"two\nlines"\n' + line + "\n" + f"5;6;1;{'x' * 300}\n" * 100
    path = save(text.replace("\n", newline).encode("latin-1"))
    for size in (10**6, 25_000):
        assert f"line 308{message}" in refusal(read_graph, path, weight="w", block_size=size)


def test_judgements_take_all_blocks(save, refusal):
    filler = "5;6;1\n" * 20
    assert edges(save(f"1;2;1,250\n{filler}3;4;0,5\n"), weight=2, block_size=40)[1, 2] == 1.25
    assert ("a", "b") in edges(save("a b\n" + "c d\n" * 20 + "e a\n"), block_size=30)
    path = save("a b\n" + "c d\n" * 20)
    assert "may be a header" in refusal(read_graph, path, block_size=30)
    nodes = read_graph(save(f"{filler}5.0;6;1\n{filler}x;6;1\n"), block_size=40)[1]
    assert nodes.tolist() == ["5", "5.0", "6", "x"]


def test_only_the_first_byte_order_mark_is_dropped(save):
    assert read_graph(save("\ufeff1,2\n1,2\n\ufeff1,2\n"), block_size=1)[1][-1] == "\ufeff1"


def test_several_files(save, tmp_path):
    save("u,v,w\n1,2,3\n", "a.csv")
    save(gzip.compress(b"u;v;w\n1;2;0,5\n2;10;1\n"), "b.csv.gz")
    save("u,v,w\n", "c.csv")
    save("10 1 2\n", "d.csv")
    save("", "_SUCCESS")
    save(b"\0", ".a.csv.crc")
    (tmp_path / "_temporary").mkdir()
    save("7 8 9\n", "_temporary/e.csv")
    listed = [tmp_path / "[ab].csv*", f"file://{tmp_path}/d.csv"]
    for path in (tmp_path, tmp_path / "*", tmp_path / "**/*.csv*", listed):
        found = edges(path, source=0, target=1, weight=2, block_size=4)
        assert found == {(1, 2): 3.5, (2, 10): 1, (10, 1): 2}


def test_files_must_agree(save, tmp_path):
    save("u,v\n1,2\n", "a.csv")
    save("v,u\n3,4\n", "b.csv")
    assert edges(tmp_path, source="u", target="v") == {(1, 2): 1, (4, 3): 1}
    with pytest.raises(gf.InputError, match=r"b.csv: the columns would be \['v', 'u'\]"):
        edges(tmp_path)
    pd.DataFrame({"u": [1], "v": [2]}).to_parquet(tmp_path / "c.parquet")
    with pytest.raises(gf.InputError, match=r"c\.parquet: is not in the format of"):
        edges(tmp_path, source="u", target="v")


def test_first_fault_in_file_order_is_raised(save, tmp_path):
    save("1,2\n" * 30 + "1,\n" + "1,2\n" * 30 + ",2\n", "a.csv")
    save("1,2\n3,\n", "b.csv")
    with pytest.raises(gf.InputError, match=r"a\.csv: line 31: the target is missing"):
        edges(tmp_path, block_size=50)


def test_nothing_to_read(save, tmp_path, refusal):
    assert "no files" in refusal(read_graph, tmp_path)
    assert "no files" in refusal(read_graph, tmp_path / "*.csv")
    assert "no such file" in refusal(read_graph, tmp_path / "a.csv")
    assert "empty" in refusal(read_graph, save(""))
    for path in ([], "", None):
        with pytest.raises(gf.InputError, match="expected a path"):
            read_graph(path)
    for size in (0, "large"):
        with pytest.raises(gf.InputError, match=r"gpuflow\.block-size"):
            read_graph(save("1 2\n"), block_size=size)


def test_name_that_looks_like_a_glob(save):
    assert edges(save("1 2\n", "edges[1].txt")) == {(1, 2): 1}


def test_many_parts_take_few_tasks_and_none_holds_most_ids(save):
    ids = np.random.default_rng(0).permutation(20_000).reshape(-1, 2)
    path = save("".join(f"{i} {j}\n" for i, j in ids))
    held = []

    def measure(key, result, *_):
        items = result if isinstance(result, list | tuple) else [result]
        held.append(sum(item.size for item in items if isinstance(item, pd.Index | np.ndarray)))

    with dask.config.set({"gpuflow.block-size": 1100}), Callback(posttask=measure):
        read = read_edge_parts(path, scheduler="threads")
    assert len(read.chunks) > 90 and read.ids.total == 20_000
    assert len(held) < 15 * len(read.chunks) and max(held) < 4_000
    found = [np.column_stack(chunk[1:]) for chunk in dask.compute(*read.chunks, scheduler="sync")]
    assert np.array_equal(np.concatenate(found), ids)


def test_on_a_cluster(client2, save, tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(tmp_path)
    pairs = {(f"n{k}", f"n{k * k % 97}"): k for k in range(1, 200)}
    save("from,to,w\n" + "".join(f"{i},{j},{w}\n" for (i, j), w in pairs.items()), "a.csv")
    pd.read_csv("a.csv").to_parquet("a.parquet", row_group_size=30)
    options = {"weight": "w", "scheduler": client2, "block_size": 400}
    assert edges("a.csv", **options) == edges("a.parquet", **options) == pairs
    assert futures_of(read_edge_parts("a.csv", scheduler=client2).chunks)

    save("from,to,w\n" + "1,2,3\n" * 200 + "1,2,-3\n", "bad.csv")
    assert "line 202" in refusal(read_graph, "bad.csv", **options)
    advice = f"the workers must be able to read it at {tmp_path}/absent.csv"
    assert advice in refusal(read_graph, "absent.csv", **options)
    logs = str(client2.get_worker_logs())
    assert "is negative" not in logs and "absent.csv" not in logs
