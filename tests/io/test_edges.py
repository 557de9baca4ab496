import pytest

import gpuflow as gf
from tests.conftest import on
from tests.data import DATA, REFERENCE, needs_data
from tests.io.graphs import edges, read_graph, through_engine

MARKET = "%%MatrixMarket matrix coordinate real {}\n3 3 2\n2 1 {}\n2 2 4\n"


@needs_data
@pytest.mark.parametrize("case", REFERENCE["graphs"], ids=lambda case: case["file"])
def test_public_graphs(case):
    adjacency, nodes = read_graph(DATA / case["file"])
    assert (len(nodes), adjacency.nnz) == (case["nodes"], case["nnz"])
    assert adjacency.diagonal().sum() == case["self_loops"]
    assert (adjacency.sum(axis=1) == 0).sum() == case["dangling"]


def test_a_graph_shows_what_it_has(save):
    assert "3 .nodes and their .matrix" in repr(gf.read_edges(save("1,2\n2,3\n")))


@needs_data
def test_public_weights():
    assert edges(DATA / "graphs/flights-airport.csv", weight="count")["ABE", "ATL"] == 853
    assert len(edges(DATA / "graphs/ldbc/example-directed.e")) == 17
    undirected = edges(DATA / "graphs/ldbc/example-undirected.e", weight=2, directed=False)
    assert (len(undirected), undirected[3, 2]) == (24, 0.9)


@pytest.mark.parametrize(
    "content",
    [
        "10,2,0.5\n2,3,2\n",
        "\ufeffa,b,w\r\n10,2,0.5\r\n\r\n,,\r\n \r\n2,3,2",
        "# it's a \"note\n#a\tb\n10\t2\t0.5\n# more, and more\n2\t3\t2\n",
        "% konect\n  10   2 0.5 \n \t\n   2\t3   2\n",
        "sep=;\na;b;w\n10;2;0,5\n2;3;2\n",
        "10 2 0,5\n2 3 2,0\n",
        '"a", "b", "w"\n"10", "2", "0.5"\n2 , 3 , 2\n',
        "from node\tto node\tw\tnote\n10\t2\t0.5\ta, b\n2\t3\t2\n",
    ],
)
def test_forms_of_one_graph(save, content):
    assert edges(save(content), weight="2", block_size=3) == {(10, 2): 0.5, (2, 3): 2}
    assert edges(save(content), weight="2") == {(10, 2): 0.5, (2, 3): 2}
    assert edges(save(content)) == {(10, 2): 1, (2, 3): 1}


@pytest.mark.parametrize(
    ("content", "nodes"),
    [
        ("10 -9\n", [-9, 10]),
        ("# links\n%C3%81\tb\nb\t%C3%89\n", ["%C3%81", "%C3%89", "b"]),
        ("007,7\n", ["007", "7"]),
        ("NA,nan\nnan,null\n", ["NA", "nan", "null"]),
        ("e\u0301,1\n1,\xe9\n", ["1", "\xe9"]),
        (f"1,{2**63}\n", ["1", str(2**63)]),
        ('source,target\n"#ai",C#\n"Paris, TX",New York\n', ["#ai", "C#", "New York", "Paris, TX"]),
    ],
)
def test_ids_keep_their_spelling(save, content, nodes):
    assert read_graph(save(content))[1].tolist() == nodes


@pytest.mark.parametrize("odd", ["007", "+7", "-0", "7.5", "1e3", "x", str(2**63)])
def test_odd_id_far_down_a_file_of_numbers(save, odd):
    assert read_graph(save("1 2\n" * 200 + f"1 {odd}\n"))[1].tolist() == sorted(["1", "2", odd])


@pytest.mark.parametrize("last", ["1,2,-1", "1,2,inf", "1,2", "1,,3", "1,2,3,4", "a,b,w"])
def test_fault_far_down_a_file_of_numbers(save, refusal, last):
    path = save("a,b,w\n" + "1,2,3\n" * 200 + last)
    assert "line 202" in refusal(read_graph, path, weight="w")


def test_repeats_and_reverses(save):
    path = save("1 2 3\n1 2 4\n2 1 1\n2 2 5\n")
    assert edges(path) == edges(path, directed=False) == {(1, 2): 1, (2, 1): 1, (2, 2): 1}
    assert edges(path, weight=2) == {(1, 2): 7, (2, 1): 1, (2, 2): 5}
    assert edges(path, weight=2, directed=False) == {(1, 2): 8, (2, 1): 8, (2, 2): 5}


def test_ambiguous_first_row_is_settled_by_the_columns(save, refusal):
    path = save("boss,worker\nann,bob\n")
    assert "--source boss --target worker (source='boss', target='worker')" in refusal(
        read_graph, path
    )
    assert edges(path, source="boss", target="worker") == {("ann", "bob"): 1}
    assert edges(path, source="0", target=1) == {("boss", "worker"): 1, ("ann", "bob"): 1}


def test_first_row_of_strings_is_an_edge_on_evidence(save):
    assert ("a", "b") in edges(save("a b\nb c\n"))
    assert ("ann", "7") in edges(save("ann 7\nbob 8\n"))


def test_digits_are_a_name_only_in_a_header(save):
    assert edges(save("1 0\n5 6\n"), source="0", target="1") == {(1, 0): 1, (5, 6): 1}
    assert edges(save("a,b,2020\nx,y,3\n"), weight="2020") == {("x", "y"): 3}
    assert edges(save("from,to,3,2\nx,y,7,8\n"), weight="2") == {("x", "y"): 8}


def test_matrix_market(save):
    path = save(MARKET.format("general", 3))
    assert read_graph(path)[1].tolist() == [1, 2, 3]
    assert edges(path) == {(2, 1): 1, (2, 2): 1}
    both_ways = {(2, 1): 3, (1, 2): 3, (2, 2): 4}
    assert edges(path, weight=2, directed=False) == both_ways
    assert edges(save(MARKET.format("symmetric", 3)), weight=2, directed=False) == both_ways


def test_matrix_market_without_its_banner(save, refusal):
    assert "banner" in refusal(read_graph, save("3 3 1\n1 2 1\n", "graph.mtx"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("# note\n", {}, "only comments"),
        ("source,target\n", {}, "no edges"),
        ("a,b\n1,2\na,b\n", {"source": "A"}, "line 3 repeats the header"),
        ("1st,2nd\n1,2\n", {}, "may be a header or an edge"),
        ("home,away,2020\nx,y,3\n", {}, "may be a header or an edge"),
        ("a,b,w\nx,y,\n", {"weight": 2}, "line 1 (a, b) may be a header or an edge"),
        ("1,2.0\n2,1.0\n", {}, "line 1: the target '2.0' is also spelled as a plain integer"),
        ("1;3,000\n3000;1\n", {}, "line 1: the target '3,000' is also spelled"),
        ("1,\uff12\n2,1\n", {}, "is also spelled"),
        ("#REF!,2\n1,2\n", {}, "line 1"),
        ("1\n2\n", {}, "one column"),
        ("# note\n1,2\n\n3,\n", {}, "line 4: the target is missing"),
        ("# note\n1,2\n\n3,4,5\n", {}, "line 4 has 3 field(s) but line 2 has 2"),
        ("New York Boston\nBoston Austin\n", {}, "line 2 has 2 field(s)"),
        ("from,to\n#ai,#ml\n", {}, "line 2 ('#ai,#ml') may be a comment or data"),
        ('from,to\n"a,b\n"c,d\n', {}, "line 2: the source"),
        ("from,to\nZürich,Bern\n".encode("cp1252"), {}, "line 2 is not UTF-8"),
        ("u,v,from,to\n0,1,2,3\n", {}, "--source and --target (source=, target=)"),
        (",a,b\n0,1,2\n", {}, "choose the columns"),
        ("1,2,1\n\n2,3,-1\n", {"weight": 2}, "line 3: the weight '-1' is negative"),
        ("1,2,nan\n2,3,1\n", {"weight": 2}, "line 1: the weight 'nan'"),
        ("1,2,1\n2,3\n", {"weight": 2}, "line 2: the weight is missing"),
        ("1;2;1,234\n", {"weight": 2}, "line 1: the weight '1,234'"),
        ("a,b\n1,2\n", {"weight": "w"}, "--weight w (weight='w') matches no columns"),
        ("1,2\n", {"weight": 2}, "a position from 0 to 1"),
        ("1,2\n", {"source": 1}, "two roles"),
        (MARKET.format("general", -3), {"weight": 2}, "line 3 ('2 1 -3')"),
        (MARKET.format("general", 3), {"source": 1}, "omit --source and --target"),
    ],
)
def test_refused(save, refusal, content, options, message):
    whole = refusal(read_graph, save(content), **options)
    assert message in whole
    assert refusal(read_graph, save(content), block_size=3, **options) == whole


@pytest.mark.parametrize(
    "content",
    [
        "Nr;Von;Nach\n1;a;b\n2;b;c\n",
        "edge_id,u,v\n5,10,20\n9,20,30\n",
        "Fahrt;Von;Nach\n1;a;b\n2;b;c\n3;c;a\n",
        "0 a b\n1 b c\n2 c a\n3 a c\n",
    ],
)
def test_a_row_number_is_not_taken_for_the_source(save, refusal, content):
    assert "choose the columns" in refusal(edges, save(content))


def test_a_first_column_that_counts_can_still_be_the_source(save):
    tree = {(1, 0), (2, 0), (3, 1), (4, 1)}
    rows = "".join(f"{node},{parent},1\n" for node, parent in sorted(tree))
    assert edges(save(rows)).keys() == tree
    assert edges(save("id,parent,w\n" + rows), weight="w").keys() == tree
    assert edges(save("id,parent,w\n" + rows), source="id").keys() == tree


@on("cpu", "cpu-3")
def test_text_in_quotes_is_never_a_comment(engine, save):
    rows = 'from,to,note\n1,2,"a\n# heading"\n2,3,x\n# a "note\n3,4,"b\n#tag\n% ""c"""\n4,1,5"\n'
    assert through_engine(save(rows)).keys() == {(1, 2), (2, 3), (3, 4), (4, 1)}


@pytest.mark.parametrize("separator", ",;\t |")
def test_quotes_and_comments_in_blocks_of_any_size(save, separator):
    rows = 'from,to,note\n1,2,"a\n# b"\n2,3,5"\n# c,"d\n3,4,"\n# e"\n4,1,x\n'
    path = save(rows.replace(",", separator))
    for size in (1, 4, 9, 100):
        assert edges(path, block_size=size).keys() == {(1, 2), (2, 3), (3, 4), (4, 1)}


@on("cpu", "cpu-3")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#a #b\n#b c\nc #a\nc d\nd c\n", "line 1 may be a comment, or an edge of the node '#a'"),
        ("from,to\nNaN,2\n2,3\n3,1\n", "line 2: the source 'NaN' marks a missing id"),
        ("3 3\n1 2\n2 0\n0 1\n", "line 1 ('3 3') may be an edge, or count the nodes and edges"),
    ],
)
def test_a_row_that_may_mean_two_things_is_refused(engine, save, refusal, content, message):
    assert message in refusal(through_engine, save(content))


def test_an_edge_that_starts_like_a_comment(save, refusal):
    path = save("# tags\n%x,c\nc,d\nd,c\n")
    assert "line 2 may be a comment" in refusal(edges, path)
    assert edges(path, skip_rows=2).keys() == {("c", "d"), ("d", "c")}
    assert len(edges(save('"#a" #b\n"#b" c\nc #a\nc d\nd c\n'))) == 5


@pytest.mark.parametrize("comment", ["#from to", "# a b", "#about a b", "#---- a", "## a"])
def test_ordinary_comments_above_words(save, comment):
    assert edges(save(f"{comment}\na b\nb a\n")).keys() == {("a", "b"), ("b", "a")}


@pytest.mark.parametrize("mark", ["nan", "NA", "<NA>", "NULL", "None", "\\N", "#N/A", "#REF!", "?"])
def test_a_missing_id_among_numbers(save, refusal, mark):
    for rows in ("1,2\n", "1.0,2.0\n", "ann,2\n"):
        path = save("from,to\n" + rows * 30 + f"3,{mark}\n")
        assert f"line 32: the target {mark!r} marks a missing" in refusal(
            edges, path, block_size=50
        )


def test_such_a_word_among_names_is_an_id(save):
    path = save("from,to\n" + "1,NA\n" * 30 + "2,DE\n")
    assert edges(path, block_size=50).keys() == {("1", "NA"), ("2", "DE")}


@pytest.mark.parametrize(
    "top", ["3 3", "# n m\n3 3", "3 3 3"], ids=["counts", "below a comment", "a matrix's size"]
)
def test_skip_rows_settles_a_row_of_counts(save, refusal, top):
    weight, line = " 1" * (top == "3 3 3"), top.count("\n") + 1
    path = save(f"{top}\n1 2{weight}\n2 0{weight}\n0 1{weight}\n")
    assert f"(skip_rows={line}) if it counts them" in refusal(edges, path, block_size=4)
    assert edges(path, skip_rows=line).keys() == {(1, 2), (2, 0), (0, 1)}
    assert edges(path, skip_rows=0).keys() == {(3, 3), (1, 2), (2, 0), (0, 1)}


@pytest.mark.parametrize("content", ["4 5\n1 2\n2 1\n1 4\n4 1\n2 4\n", "2 2\na b\nb a\n"])
def test_counts_above_isolated_nodes_or_names(save, refusal, content):
    assert "count the nodes and edges" in refusal(edges, save(content))


@pytest.mark.parametrize(
    "content", ["1 2\n2 3\n3 1\n", "3 4\n1 2\n2 0\n0 1\n", "0 0\n", "3 1\n1 2\n"]
)
def test_a_first_edge_that_counts_nothing_is_kept(save, content):
    assert len(edges(save(content))) == content.count("\n")
