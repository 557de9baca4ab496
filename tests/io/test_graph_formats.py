"""Headers that declare what a graph means, and the formats that are refused by name."""

import gzip

import pytest

import gpuflow as gf
from gpuflow.io.matrices import read_matrix
from gpuflow.io.vectors import read_vector
from tests.conftest import on
from tests.io.graphs import edges, read_graph, through_engine

PATH = {(1, 2): 1, (2, 1): 1, (2, 3): 1, (3, 2): 1}
TWO_SETS = [("left:1", "right:1"), ("left:1", "right:2"), ("left:2", "right:2")]
ROADS = "c roads\np sp 3 2\na 1 2 7\na 2 3 5\n"


@on("cpu", "cpu-3")
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("% sym unweighted\n1 2\n2 3\n", PATH),
        ("% asym unweighted\n% 2 3 3\n1 2\n2 3\n", {(1, 2): 1, (2, 3): 1}),
        (
            "% bip unweighted\n1 1\n1 2\n2 2\n",
            {edge: 1 for pair in TWO_SETS for edge in (pair, pair[::-1])},
        ),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n% 3 3 2\n2 1\n3 2\n", PATH),
        ("# Undirected graph: a.ungraph.txt\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n", PATH),
        (ROADS, {(1, 2): 7, (2, 3): 5}),
        ("p edge 3 2\ne 1 2\nc between\nn 1 9\ne 3 2\n", PATH),
    ],
    ids=["sym", "asym", "bip", "commented size", "SNAP", "DIMACS arcs", "DIMACS edges"],
)
def test_a_header_is_obeyed(engine, save, content, expected):
    assert through_engine(save(content)) == expected


def test_undirected_twice_is_undirected_once(save):
    path = save("\ufeff%sym posweighted\r\n1 2 5\r\n2 2 3\r\n")
    expected = {(1, 2): 5, (2, 1): 5, (2, 2): 3}
    assert edges(path, weight=2) == edges(path, weight=2, directed=False) == expected
    assert edges(path, skip_rows=1).keys() == {(1, 2), (2, 2)}


@pytest.mark.parametrize(
    "comment",
    [
        "% symmetric links are rare",
        "1 2\n% sym unweighted",
        "# Directed graph (each unordered pair)",
    ],
)
def test_other_comments_declare_nothing(save, comment):
    assert edges(save(f"{comment}\n1 2\n")) == {(1, 2): 1}


@pytest.mark.parametrize("header", ["% sym unweighted", "# Undirected graph"])
def test_a_header_counts_anywhere_among_the_first_comments(save, header):
    for above, skip_rows in (("\n", None), ("% saved in May\n ", None), ("Our links\n", 1)):
        assert edges(save(f"{above}{header}\n1 2\n2 3\n"), skip_rows=skip_rows) == PATH


def test_dimacs_is_a_table_only_where_its_columns_are_chosen(save, refusal):
    assert "is DIMACS, so omit" in refusal(edges, save(ROADS), skip_rows=2)
    found = edges(save(ROADS), skip_rows=2, source=1, target=2, weight=3)
    assert found == {(1, 2): 7, (2, 3): 5}


def test_files_must_declare_the_same(save, tmp_path):
    save("% sym unweighted\n1 2\n", "a.txt")
    save("2 3\n", "b.txt")
    with pytest.raises(gf.InputError, match=r"b\.txt: is directed by its header"):
        edges(tmp_path)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_dimacs_in_blocks_keeps_isolated_nodes_and_true_lines(save, refusal, newline):
    arcs = {(k, k % 7 + 1): k / 2 for k in range(1, 21)}
    text = "c\n\np sp 25 20\n" + "".join(f"a {i} {j} {w}\nc x\n" for (i, j), w in arcs.items())
    text = text.replace("\n", newline)
    assert edges(save(gzip.compress(text.encode()), "a.gr.gz"), weight=3) == arcs
    for size in (5, 60, 10**6):
        assert edges(save(text), block_size=size) == arcs
        assert read_graph(save(text), block_size=size)[1].tolist() == list(range(1, 26))
    for size in (60, 10**6):
        for bad, message in [("a 20 26 1", "the nodes are 1 to 25"), ("a 20 7 -1", "should be an")]:
            found = refusal(edges, save(text.replace("a 20 7 10.0", bad)), block_size=size)
            assert f"line 42 ({bad!r})" in found and message in found


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (ROADS.removesuffix("a 2 3 5\n"), {}, "declares 2 edges, but the file is truncated"),
        (ROADS, {"source": 1}, "omit --source"),
        ("p edge 2 1\ne 1 2\n", {"weight": 2}, "omit --weight"),
        ("p sp 9000000000 1\na 1 2 3\n", {}, "the limit is"),
        ("p min 2 1\na 1 2 0 4 9\n", {}, "DIMACS problem of the kind 'min'"),
        ("% asym dynamic\n1 2 +1 5\n1 2 -1 6\n", {}, "KONECT log"),
        ("% a path\n3 2\n2\n1 3\n2\n", {}, "METIS"),
        ("5 4\n2 3 4\n1 3\n1 2\n1\n\n", {}, "METIS"),
        ("3 2 001\n2 7\n1 7 3 5\n2 5\n", {}, "METIS"),
        ("90000 180000\n" + "2 3 4\n1 2\n5 6 7 8\n" * 9000, {}, "METIS"),
        ('*Vertices 2\n1 "a"\n2 "b"\n*Arcs\n1 2\n', {}, "Pajek"),
        ("% made by hand\n*Network ring\n*vertices 2\n*edges\n1 2\n", {}, "Pajek"),
        ('Creator "x"\ngraph\n[\n node [\n id 1\n ]\n]\n', {}, "GML"),
        ('<?xml version="1.0"?>\n<graphml>\n', {}, "GraphML"),
        ("digraph G {\n a -> b\n}\n", {}, "DOT"),
        ('{"source": 1, "target": 2}\n{"source": 2, "target": 1}\n', {}, "JSON"),
        ("<!DOCTYPE html>\n<title>Sign in</title>\n", {}, "web page"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_refused_by_name(save, refusal, content, options, message):
    assert message in refusal(edges, save(content), **options)


@pytest.mark.parametrize("read", [edges, read_matrix, read_vector])
def test_every_reader_names_a_binary_format(save, refusal, read):
    assert "spreadsheet" in refusal(read, save(b"PK\x03\x04" + bytes(26) + b"xl/workbook.xml"))
    assert "save it with -v7" in refusal(read, save(b"MATLAB 7.3 MAT-file" + bytes(500)))


@pytest.mark.parametrize(
    "content",
    [
        "c d\np c\n",
        "graph tree\ntree graph\n",
        "<a> <b>\n<b> <a>\n",
        "BZh9 b\nb BZh9\n",
        "* a\na *\n",
    ],
)
def test_ids_that_only_resemble_a_format(save, content):
    assert len(edges(save(content))) == 2


def test_the_ending_of_a_name_does_not_refuse_an_edge_list(save):
    for name in ("a.graph", "a.net", "a.mat", "a.gz"):
        assert edges(save("1 2\n2 3\n", name)) == {(1, 2): 1, (2, 3): 1}
