import dask.config
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import gpuflow as gf
from tests.conftest import on
from tests.data import DATA, REFERENCE, needs_data

GRAPHS = [
    pytest.param(graph, weight, graph[key], id=f"{graph['file'][7:]}-{weight}")
    for graph in REFERENCE["graphs"]
    for key, weight in (("pagerank_top5", None), ("pagerank_top5_weighted", "count"))
    if key in graph
]


def edges(n, *pairs):
    return sparse.csr_array((np.ones(len(pairs)), np.transpose(pairs)), shape=(n, n))


@needs_data
@on("cpu", "cpu-1", "cpu-2", "cpu-3", "cuda", "cuda-nccl")
@pytest.mark.parametrize(("graph", "weight", "top"), GRAPHS)
def test_public_graphs(engine, graph, weight, top):
    read = gf.read_edges(
        DATA / graph["file"], weight=weight, directed=graph["read_as"] == "directed"
    )
    scores = gf.pagerank(read.matrix).compute()
    by_id = dict(zip(read.nodes.tolist(), scores, strict=True))
    expected = [node["score"] for node in top]
    np.testing.assert_allclose([by_id[node["id"]] for node in top], expected, rtol=0, atol=1e-8)
    np.testing.assert_allclose(np.sort(scores)[:-6:-1], expected, rtol=0, atol=1e-8)
    assert scores.sum() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        (edges(2000, (0, 1), (1, 2)), [0.00049940, 0.00092388, 0.00128469]),
        (edges(4, (1, 3), (3, 1)), [0.06521739, 0.43478261, 0.06521739, 0.43478261]),
        (edges(4, (0, 1), (0, 2), (1, 3), (2, 3)), [0.1375043, 0.19594362, 0.19594362, 0.47060846]),
    ],
)
def test_small_cases(engine, matrix, expected):
    scores = gf.pagerank(matrix)
    assert isinstance(scores, np.ndarray)
    np.testing.assert_allclose(scores[: len(expected)], expected, rtol=0, atol=1e-8)


def test_a_power_law_graph_with_personalization_against_a_direct_solve(engine):
    A, seeds = gf.gallery.rmat(10), np.arange(1024) % 3
    host = A.to_scipy()
    walk = host.T * (1 / np.maximum(host.sum(axis=1), 1))
    expected = spsolve(sparse.csc_array(sparse.eye_array(1024) - 0.7 * walk), seeds)
    scores = gf.pagerank(A, alpha=0.7, personalization=seeds).compute()
    np.testing.assert_allclose(scores, expected / expected.sum(), rtol=0, atol=1e-10)


@on("cpu")
def test_running_out_of_steps_raises_with_the_last_scores(engine):
    with pytest.raises(gf.NotConverged, match="after 2 iterations") as caught:
        gf.pagerank(edges(4, (1, 3), (3, 1)), maxiter=2)
    assert caught.value.x.sum() == pytest.approx(1) and caught.value.info == 2
    with pytest.raises(gf.NotConverged):
        gf.loop(lambda x: gf.pagerank(edges(4, (1, 3)), maxiter=1), np.ones(4), steps=1).compute()


@on("cpu")
@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("square", {"A": np.ones((2, 3))}),
        ("row 1 has -2", {"A": [[0, 1], [-2, 0]]}),
        ("alpha", {"alpha": 1.5}),
        ("each of the 2 nodes", {"personalization": [1]}),
        ("not all zero", {"personalization": [0, 0]}),
    ],
)
def test_bad_input_names_the_cause(engine, message, changes):
    with pytest.raises(gf.InputError, match=message):
        gf.pagerank(**{"A": np.ones((2, 2))} | changes)


@on("cpu", "cpu-3", "cuda-nccl")
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_workers_read_a_folder_of_edges(engine, tmp_path, kind):
    random = np.random.default_rng(0)
    table = pd.DataFrame({role: 10**12 + 7 * random.integers(60, size=600) for role in "ab"})
    table["w"] = random.integers(1, 9, 600) / 4
    for part in range(3):
        getattr(table[part::3], f"to_{kind}")(tmp_path / f"{part}.{kind}", index=False)
    with dask.config.set({"gpuflow.block-size": "4 kB"}):
        edges = gf.read_edges(tmp_path, source="a", target="b", weight="w")
    nodes, ends = np.unique(table[["a", "b"]], return_inverse=True)
    expected = sparse.csr_array((table.w, tuple(ends.reshape(-1, 2).T)))
    assert np.array_equal(edges.nodes, nodes) and (edges.matrix.to_scipy() != expected).nnz == 0
    np.testing.assert_allclose(gf.pagerank(edges.matrix), gf.pagerank(expected), rtol=1e-9)


@on("cpu")
def test_weights_that_overflow_when_summed_are_refused(engine, tmp_path):
    (tmp_path / "edges.txt").write_text("1 2 1e308\n1 2 1e308\n")
    with pytest.raises(gf.InputError, match="inf at row 0, column 1"):
        gf.read_edges(tmp_path / "edges.txt", weight=2)
