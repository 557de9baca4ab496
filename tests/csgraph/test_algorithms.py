"""Paths, components and Laplacians are SciPy's, and LDBC's."""

from itertools import product

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph

import gpuflow as gf
from gpuflow.csgraph import connected_components, dijkstra, laplacian
from tests.conftest import on
from tests.csgraph.graphs import by_first_nodes, path, random_graph
from tests.data import DATA, needs_data
from tests.helpers import assert_same

ONE_TO_THREE = on("reference", "cpu", "cpu-2", "cpu-3", "cuda", "cuda-nccl", long=["cpu-2"])


def assert_components(S, A=None):
    for connection in ("weak", "strong"):
        count, labels = connected_components(S if A is None else A, connection=connection)
        expected = csgraph.connected_components(S, connection=connection)
        assert count == expected[0]
        labels, expected = np.asarray(labels), by_first_nodes(expected[1]).astype(np.int32)
        np.testing.assert_array_equal(labels, expected, strict=True)


def assert_paths(S, A, sources, **options):
    """Ties may go another way, so each path is followed back to its source."""
    options |= {"indices": sources, "return_predecessors": True, "min_only": True}
    distances, before, roots = gf.sync_out(*dijkstra(A, **options))
    expected = csgraph.dijkstra(S, **options)
    np.testing.assert_array_equal(distances, expected[0], strict=True)
    np.testing.assert_array_equal(before == -9999, expected[1] == -9999)
    assert before.dtype == roots.dtype == np.int32
    inner, own = np.flatnonzero(before >= 0), np.arange(len(before))
    edges = {pair: 1 if options.get("unweighted") else w for pair, w in S.todok().items()}
    for i, j in zip(before[inner], inner, strict=True):
        ways = [(i, j)] if options.get("directed", True) else [(i, j), (j, i)]
        assert distances[i] + min(edges.get(way, np.inf) for way in ways) == distances[j]
    up = np.where(before >= 0, before, own)
    for _ in range(20):
        up = up[up]
    np.testing.assert_array_equal(roots, np.where(distances < np.inf, up, -9999))
    assert np.isin(roots[distances < np.inf], own[sources]).all()


@ONE_TO_THREE
@pytest.mark.parametrize(("seed", "n", "degree"), [(1, 2500, 1.5), (2, 5000, 5)])
def test_random_graphs(engine, seed, n, degree):
    A, hub = (
        gf.csr(S := random_graph(seed, n, degree)),
        int(np.diff(random_graph(seed, n, degree).indptr).argmax()),
    )
    assert (S.data == 0).any() and S.diagonal().any()
    assert_components(S, A)
    assert_paths(S, A, [hub])
    assert_paths(S, A, [hub, -1, 7], directed=False, limit=4)
    assert_paths(S, A, [3, hub], unweighted=True, directed=bool(seed % 2), limit=3)


@on("reference")
def test_many_small_graphs(engine):
    for seed in range(30):
        S = random_graph(seed, n := 1 + seed, 0.5 + seed % 3, ["float32", "int64"][seed % 2])
        assert_components(S)
        assert_paths(S.astype(float), gf.csr(S), [seed % n], directed=bool(seed % 4))


@on("cpu", "cpu-3", "cuda", long=["cpu-3"])
def test_a_path_of_100_000(engine):
    n = 100_000
    A = gf.csr(S := path(n, seed=None if engine.workers > 1 else 0))
    first = int(np.flatnonzero(S.sum(axis=0) == 0)[0])
    expected = csgraph.dijkstra(S, indices=first)
    for unweighted in (False, True):
        assert_same(dijkstra(A, indices=first, unweighted=unweighted), expected)
    assert connected_components(A, return_labels=False) == 1
    assert connected_components(A, connection="strong")[0] == n


@on("reference", "cpu", "cpu-3", "cuda")
def test_a_row_for_each_source(engine):
    S = random_graph(2, 60, 3)
    S.data += 0.1 * np.random.default_rng(0).random(S.nnz)  # so that no paths tie
    for indices in (None, 5, [5], [[1, 2], [-1, 1]]):
        options = {"indices": indices, "return_predecessors": True}
        for ours, scipys in zip(
            dijkstra(S, **options), csgraph.dijkstra(S, **options), strict=True
        ):
            np.testing.assert_array_equal(ours, scipys, strict=True)
    assert dijkstra(S, indices=[]).shape == (0, 60)
    assert np.isinf(dijkstra(S, indices=[], min_only=True)).all()


@on("reference", "cpu")
def test_dense_and_empty_graphs_and_a_search_in_a_loop(engine):
    dense = np.array([[0, 2, np.inf], [np.nan, 0, 1e-12], [0, 0, 0]])
    assert dijkstra(dense, indices=0).tolist() == [0, 2, 2 + 1e-12]
    assert dijkstra(np.ma.masked_equal([[9, 0], [9, 9]], 9)).tolist() == [[0, 0], [np.inf, 0]]
    closed = sparse.csr_array([[0, np.inf], [0, 0]])
    assert dijkstra(closed, indices=0, limit=np.array(5.0)).tolist() == [0, np.inf]
    assert dijkstra(closed, indices=0, unweighted=True).tolist() == [0, 1]
    for n in (0, 1, 3):
        assert_components(none := sparse.csr_array((n, n)))
        distances, before = dijkstra(none, False, return_predecessors=True)
        assert np.array_equal(distances == 0, np.eye(n)) and (before == -9999).all()
    A = gf.csr(path(9))

    def furthest(node):
        return dijkstra(A, directed=False, indices=node).argmax()

    assert int(gf.loop(furthest, 3, steps=2)) == 0


@on("reference", "cpu-3")
def test_what_is_refused(engine):
    S = sparse.csr_array(([1.0, -2, 3], ([0, 1, 2], [1, 2, 0])))
    with pytest.raises(gf.InputError, match="from 1 to 2 has the negative weight -2"):
        dijkstra(S)
    assert dijkstra(S, indices=0, unweighted=True).tolist() == [0, 1, 2]
    for options, cause in (
        ({"indices": 3}, "3 is outside"),
        ({"indices": ["a"]}, "edges.rows"),
        ({"limit": -1}, "limit"),
    ):
        with pytest.raises(gf.InputError, match=cause):
            dijkstra(abs(S), **options)
    with pytest.raises(gf.InputError, match="weak"):
        connected_components(S, connection="both")
    for function in (connected_components, dijkstra, laplacian):
        with pytest.raises(gf.InputError, match="square"):
            function(S[:2])


@needs_data
@on("cpu", "cpu-3", "cuda")
@pytest.mark.parametrize(("name", "source"), [("directed", 1), ("undirected", 2)])
def test_ldbcs_results(engine, name, source):
    stem = f"{DATA}/graphs/ldbc/example-{name}"
    edges = gf.read_edges(f"{stem}.e", weight=2, directed=name == "directed")
    bfs, sssp, wcc = (np.loadtxt(f"{stem}-{kind}")[:, 1] for kind in ("BFS", "SSSP", "WCC"))
    A, row = edges.matrix, edges.rows(source)
    assert_same(np.minimum(dijkstra(A, indices=row, unweighted=True), 2.0**63), bfs)
    np.testing.assert_allclose(dijkstra(A, indices=row).compute(), sssp, rtol=1e-12)
    assert_same(connected_components(A)[1], by_first_nodes(wcc).astype(np.int32))


@needs_data
@on("cpu", "cpu-3", "cuda", long=["cpu-3"])
def test_the_public_graphs(engine):
    for file in sorted((DATA / "graphs").glob("*.*")):
        A = gf.read_edges(file, weight="count" if "flights" in file.name else None).matrix
        assert_components(S := A.to_scipy(), A)
        assert_paths(S, A, [int(np.diff(S.indptr).argmax())])


@on("reference", "cpu-3", "cuda")
def test_laplacians(engine):
    x, cases = np.cos(np.arange(80)).reshape(40, 2), [*product([False, True], repeat=3)]
    for dtype in ("int64", "float32")[: 1 + (engine.device == "reference")]:
        S = random_graph(1, 40, 2, dtype)
        for case in cases if engine.device == "reference" else cases[::7]:
            options = dict(zip(("normed", "use_out_degree", "symmetrized"), case, strict=True))
            expected, degrees = csgraph.laplacian(S.copy(), return_diag=True, **options)
            L, own = laplacian(S, return_diag=True, **options)
            assert (type(L), L.dtype, own.dtype) == (type(expected), expected.dtype, degrees.dtype)
            np.testing.assert_allclose(L.toarray(), expected.toarray(), rtol=1e-6)
            np.testing.assert_allclose(own, degrees, rtol=1e-6)
    assert isinstance(laplacian(gf.csr(S)), gf.Matrix)
    assert_same(laplacian(S.toarray(), dtype=float), csgraph.laplacian(S.toarray(), dtype=float))
    assert_same(laplacian(S, form="function")(x), csgraph.laplacian(S) @ x)
