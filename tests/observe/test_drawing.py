"""`visualize` draws the pending graph, and computes nothing."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import gpuflow as gf
from gpuflow.array.sync import visualize
from gpuflow.observe import diagram
from gpuflow.sparse.matrix import as_sparse
from tests.conftest import on
from tests.helpers import T, total

pytest.importorskip("graphviz")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")


def laid_out(drawing):
    """As Graphviz reads it: each node's lines, the edges between titles, and each loop's titles."""
    run = subprocess.run(["dot", "-Tjson"], input=drawing.source.encode(), capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
    graph = json.loads(run.stdout)
    objects = graph["objects"]
    nodes = {
        x["_gvid"]: [op["text"] for op in x["_ldraw_"] if "text" in op]
        for x in objects[graph["_subgraph_cnt"] :]
    }
    edges = {(nodes[e["tail"]][0], nodes[e["head"]][0]) for e in graph["edges"] if "dir" not in e}
    loops = [[nodes[n][0] for n in x["nodes"]] for x in objects if x["name"].startswith("cluster")]
    return list(nodes.values()), edges, loops


@needs_dot
@on("cpu")
def test_an_expression_is_drawn_and_nothing_runs(engine):
    A, kept = gf.csr(T(8)), gf.zeros(8).persist()
    y, before = A @ np.ones(8) + 2 * kept - 1, total(engine, "gangs")
    _, edges, _ = laid_out(visualize(y, y.max()))
    expression = "multiply, add, subtract"
    assert edges == {
        ("matrix", "matrix product"),
        ("sync in", "matrix product"),
        ("matrix product", expression),
        ("resident", expression),
        (expression, "max"),
        (expression, "sync out"),
        ("max", "sync out"),
    }
    assert ("multiply", "add") in laid_out(y.visualize(collapse=False, rankdir="LR"))[1]
    assert total(engine, "gangs") == before and as_sparse(A).pattern.data.prepared is None


@needs_dot
@on("reference")
def test_a_matrix_is_one_box_and_other_values_are_another(engine):
    A, x = gf.csr(T(8, "f4")), np.ones(8)
    nodes, *_ = laid_out(visualize(A @ x, A.data, *A.coords))
    assert [n for n in nodes if n[0] == "matrix"] == [["matrix", "float32[8, 8]", "22 entries"]]
    assert "resident" not in [node[0] for node in nodes]
    nodes, *_ = laid_out((A.with_values(gf.sync_in(np.arange(22))) @ x).visualize())
    assert ["matrix", "[8, 8]", "22 entries"] in nodes and ["sync in", "int64[22], 176 B"] in nodes


@needs_dot
@on("reference")
def test_a_solve_in_a_loop_is_readable_with_its_sync_points(engine):
    A, frames, seen = gf.csr(T(8)), iter([np.ones(8)] * 2), []

    def step(u):
        u = gf.linalg.cg(A, u + gf.feed(frames, like=u))[0]
        gf.tap(seen.append, u.max())
        assert "traced state" in u.visualize().source
        return gf.on_host(np.sort, u, like=u)

    u = gf.loop(step, gf.sync_in(np.ones(8)), steps=2)
    nodes, edges, (outer, *_, inner) = laid_out(u.visualize())
    assert len(nodes) < 70 and ["on_host", "sort", "float64[8]"] in nodes
    assert {("max", "tap"), ("on_host", "sync out"), ("sync in", "state")} <= edges
    assert {"feed", "tap", "on_host"} <= set(outer) - set(inner)
    assert inner.count("matrix product") == 1 and len(inner) < 25
    assert not seen
    u.persist()
    assert len(seen) == 2


@needs_dot
@on("reference")
def test_scalars_alone_keep_their_way_to_the_sync_point(engine):
    x = gf.sync_in(2.0)
    assert laid_out((x * 3).visualize())[1] == {("sync in", "multiply"), ("multiply", "sync out")}
    _, edges, (inside,) = laid_out(gf.loop(lambda x: x * x, x, steps=3).visualize())
    assert {("state", "multiply"), ("multiply", "sync out")} <= edges and "multiply" in inside


@needs_dot
@on("reference")
@pytest.mark.parametrize("name", ['"]; <b>&amp;</i> {a|b}', r"\N \G \n \\ é\ ".strip(), "a\0\nb"])
def test_names_stay_text(engine, name):
    def function(x):
        return x

    function.__name__, x = name, gf.zeros(2)
    svg = ElementTree.fromstring(gf.on_host(function, x, like=x).visualize()._repr_svg_())
    assert name.replace("\0\n", "??") in [text.text for text in svg.findall(".//{*}text")]


@needs_dot
@on("reference")
def test_files(engine, tmp_path):
    starts = {"a.svg": b"<?xml", "a.PNG": b"\x89PNG", "a.pdf": b"%PDF", "a.dot": b"digraph"}
    for name, start in starts.items():
        gf.zeros(3).visualize(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert {file.name for file in tmp_path.iterdir()} == set(starts)


@on("reference")
def test_what_is_missing_or_wrong_is_named(engine, tmp_path, monkeypatch):
    x, old = gf.zeros(3), tmp_path / "old.svg"
    old.write_text("old")
    for message, call in {
        "must end in .svg": lambda: x.visualize(tmp_path / "a.txt"),
        "does not exist": lambda: x.visualize(tmp_path / "no" / "a.svg"),
        "filename=": lambda: visualize(x, "a.svg"),
        "such as A @ x": lambda: visualize(gf.csr(T(3))),
        "rankdir": lambda: x.visualize(rankdir="up"),
    }.items():
        with pytest.raises(gf.InputError, match=message):
            call()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(gf.Error, match="apt install graphviz"):
        x.visualize(old)
    assert old.read_text() == "old"
    assert x.visualize(tmp_path / "a.dot").source == (tmp_path / "a.dot").read_text()
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(gf.Error, match="pip install graphviz"):
        x.visualize()


@on("reference")
def test_huge_graphs_are_merged_or_refused(engine, tmp_path, monkeypatch):
    with gf.deferred():
        x = y = gf.sync_in(np.ones(3))
        for _ in range(1500):
            x, y = np.sin(x), y / y.sum()
    assert x.visualize(tmp_path / "a.dot").source.count("->") == 2
    with pytest.raises(gf.Error, match=r"3,002 nodes.*max_nodes"):
        y.visualize()
    monkeypatch.setattr(diagram, "MOST_OPERATIONS", 1000)
    with pytest.raises(gf.Error, match="1,500 operations"):
        x.visualize()
