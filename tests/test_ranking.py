import dask.array as da
import dask.config
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import gpuflow as gf
from gpuflow.ranking import rank_nodes
from tests.conftest import EVERY, on, threaded_cluster
from tests.data import DATA, REFERENCE, needs_data
from tests.engine.test_memory import budget
from tests.helpers import on_host, random_matrix, total

GRAPHS = [
    pytest.param(graph, weight, graph[key], id=f"{graph['file'][7:]}-{weight}")
    for graph in REFERENCE["graphs"]
    for key, weight in (("pagerank_top5", None), ("pagerank_top5_weighted", "count"))
    if key in graph
]


def edges(n, *pairs):
    return sparse.csr_array((np.ones(len(pairs)), np.transpose(pairs)), shape=(n, n))


def solved_directly(A, seeds, alpha=0.85):
    out_weights = A.sum(axis=1)
    walk = A.T * (1 / np.where(out_weights > 0, out_weights, 1))
    scores = spsolve(sparse.csc_array(sparse.eye_array(A.shape[0]) - alpha * walk), seeds)
    return scores / scores.sum(axis=0)


def weighted_graph_and_seeds(columns=3):
    """A quarter of the nodes have no edges. The first seed is one, and converges at once."""
    random = np.random.default_rng(0)
    A = abs(random_matrix(random, 200, 200))
    seeds = random.integers(1, 9, (200, columns)) * (random.random((200, columns)) < 0.05)
    seeds[:, 0] = np.arange(200) == A.sum(axis=1).argmin()
    return A, seeds


@needs_data
@on("cpu", "cpu-1", "cpu-2", "cpu-3", "cuda", "cuda-nccl", long=["cpu-1", "cpu-3"])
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


@on(*EVERY)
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


@on("cpu-1", "cpu-2", "cpu-3")
def test_too_small_a_budget_is_an_early_error_with_the_bytes_needed(engine):
    A = abs(random_matrix(np.random.default_rng(0), 5000, 5000))
    half = A.data.nbytes // 2 // engine.workers**2
    with budget(engine, half), pytest.raises(gf.OutOfMemory, match=r"needs [\d,]+ bytes"):
        gf.pagerank(A)


def test_more_partitions_than_edges():
    with threaded_cluster(8) as client, gf.Engine(client, device="cpu"):
        scores = gf.pagerank(edges(4, (0, 1), (0, 2), (1, 3), (2, 3)))
    expected = [0.1375043, 0.19594362, 0.19594362, 0.47060846]
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-8)


def test_a_power_law_graph_with_personalization_against_a_direct_solve(engine):
    A, seeds = gf.gallery.rmat(10), np.arange(1024) % 3
    scores = gf.pagerank(A, alpha=0.7, personalization=seeds).compute()
    np.testing.assert_allclose(scores, solved_directly(A.to_scipy(), seeds, 0.7), atol=1e-10)


def test_many_seeds_on_a_weighted_graph_against_a_direct_solve(engine):
    A, seeds = weighted_graph_and_seeds()
    scores = gf.pagerank(A, personalization=seeds)
    assert scores.shape == (200, 3)
    np.testing.assert_allclose(scores.sum(axis=0), 1, rtol=1e-13)
    assert abs(scores - solved_directly(A, seeds)).sum(axis=0).max() <= 1e-10 * 0.85 / 0.15


@on("reference", "cuda")
@pytest.mark.parametrize("columns", [1, 3])
def test_each_column_ends_as_it_would_alone(engine, columns):
    A, seeds = weighted_graph_and_seeds(columns)
    scores, info = rank_nodes(A, 0.85, 1e-4, 100, seeds)
    assert scores.shape == seeds.shape and info.columns[0].iterations == 1
    for column, seed, ending in zip(scores.T, seeds.T, info.columns, strict=True):
        alone, its_ending = rank_nodes(A, 0.85, 1e-4, 100, seed)
        np.testing.assert_allclose(column, alone, rtol=1e-12)
        assert ending.converged and ending.iterations == its_ending.iterations
        assert ending.residual == pytest.approx(its_ending.residual, abs=1e-14)


@on("reference", "cuda")
def test_seeds_of_every_kind(engine):
    A, seeds = weighted_graph_and_seeds()
    expected = solved_directly(A, seeds)
    kinds = [sparse.csc_matrix, sparse.coo_array, gf.sync_in, lambda P: da.from_array(P, (70, 2))]
    if engine.device == "cuda":
        kinds.append(pytest.importorskip("cupy").asarray)
    for kind in kinds:
        scores = gf.pagerank(A, personalization=kind(seeds))
        np.testing.assert_allclose(on_host(scores), expected, atol=1e-9)
    by_row = {row: seeds[row, 1] for row in np.flatnonzero(seeds[:, 1])}
    np.testing.assert_allclose(gf.pagerank(A, personalization=by_row), expected[:, 1], atol=1e-9)


@on("cpu", "cuda")
def test_seeds_are_one_gang_also_inside_a_loop(engine):
    host, seeds = weighted_graph_and_seeds()
    A = gf.csr(host)
    once = gf.pagerank(A, personalization=seeds)
    before = total(engine, "gangs")
    gf.pagerank(A, personalization=seeds)
    assert total(engine, "gangs") <= before + 4  # three only fetch the parts of `Info`
    twice = gf.loop(lambda P: gf.pagerank(A, personalization=P), once, steps=1).compute()
    np.testing.assert_allclose(twice, solved_directly(host, once.compute()), atol=1e-9)


@on("reference", "cpu", "cpu-3", "cuda")
@pytest.mark.parametrize("weight", [0, -1, np.nan, np.inf])
def test_a_bad_column_is_named(engine, weight):
    A, seeds = weighted_graph_and_seeds()
    seeds = seeds * [1, 1.0, weight != 0]
    seeds[150, 2] = weight
    with pytest.raises(gf.InputError, match="column 2 of personalization"):
        gf.pagerank(A, personalization=seeds)


@on("cpu")
def test_a_column_that_runs_out_of_steps_is_named(engine):
    A, seeds = weighted_graph_and_seeds()
    with pytest.raises(gf.NotConverged, match="column 1: 2 of 3 columns") as caught:
        gf.pagerank(A, personalization=seeds, maxiter=5)
    assert caught.value.info.columns == (0, 5, 5) and caught.value.x.shape == (200, 3)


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
        (r"shape \(3, 2\)", {"personalization": sparse.eye_array(3, 2)}),
        ("one or more columns", {"personalization": np.ones((2, 0))}),
        ("complex128", {"personalization": [[1j], [1]]}),
        ("not all zero", {"personalization": {}}),
        ("has -1, but the rows are 0 to 1", {"personalization": {-1: 1}}),
        ("has 'a'", {"personalization": {"a": 1}}),
        ("node 1 the weight -2", {"personalization": {0: 3, 1: -2}}),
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


@on("reference", "cpu-3", "cuda")
def test_the_default_limit_follows_from_alpha_and_tol(engine):
    trap = edges(4, (0, 1), (1, 2), (2, 3), (3, 2))
    expected = solved_directly(trap, np.ones(4), alpha=0.99)
    np.testing.assert_allclose(gf.pagerank(trap, alpha=0.99), expected, atol=1e-8)


@on("reference")
def test_a_series_in_another_order_than_the_nodes_is_refused(engine):
    graph, seeds = edges(3, (0, 1), (1, 2)), pd.Series({"c": 1.0, "a": 0, "b": 0})
    with pytest.raises(gf.InputError, match="reindex"):
        gf.pagerank(graph, personalization=seeds)
    assert gf.pagerank(graph, personalization=seeds.sort_index()).tolist() == [0, 0, 1]
