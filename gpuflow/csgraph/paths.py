"""Shortest paths."""

from numbers import Real
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.array import Array
from ..array.creation import arange, zeros
from ..array.loops import loop, scan
from ..array.sync import fetch, sync_in
from ..linalg.arguments import delivered
from ..linalg.trace_cache import traced_once
from ..sparse.frontiers import Frontier
from ..sparse.matrix import Matrix
from ..sparse.semirings import product
from ..trace.tracing import deferred
from .graphs import (
    MOST_NODES,
    Graph,
    as_matrix,
    directed_graph,
    kept,
    spread,
    undirected_graph,
    undirected_pattern,
)

NO_NODE = -9999
_WINDOW = 11
"""The width of a search's window, in typical weights divided by the mean degree.

A wider window takes fewer steps, but visits more nodes twice.
"""
_NEGLIGIBLE = 1e-4


def dijkstra(
    csgraph: Any,
    directed: bool = True,
    indices: Any = None,
    return_predecessors: bool = False,
    unweighted: bool = False,
    limit: float = np.inf,
    min_only: bool = False,
) -> Any:
    """The distances from each node in `indices` to all nodes, in the graph's kind of array.

    As in SciPy, they have a row for each source, or with `min_only` are those from the nearest.
    Where there is no path within `limit`, the distance is infinite. An explicit zero is an edge of
    no length.

    `return_predecessors` adds the node before each on its path, or -9999, and with `min_only` the
    path's source too. A negative weight raises `gf.InputError`, unless the search is `unweighted`.

    >>> gf.csgraph.dijkstra(np.array([[0, 4, 1], [0, 0, 0], [0, 2, 0]]), indices=0)
    array([0., 3., 1.])
    """
    if not (isinstance(limit, Real | np.ndarray | Array) and float(limit) >= 0):
        raise InputError(f"limit must be a number of 0 or more, not {limit!r}")
    A = as_matrix(csgraph, is_weighted=not unweighted)
    n, window = A.shape[0], None if unweighted else sync_in(_window(A))
    sources = _checked_sources(indices, n)
    undirected = undirected_pattern if unweighted else undirected_graph
    graph = directed_graph(A) if directed or not A.nnz else undirected(A)

    def search(is_source: Any) -> list[Any]:
        found = [_distances(graph, window, sync_in(float(limit)), is_source=is_source)]
        if return_predecessors:
            found.append(_predecessors(graph.matrix.T, found[0], is_source, unweighted))
        return found

    with deferred():
        if min_only:
            results = search(zeros(n, bool).at[sources.ravel()].set(True))
            results += [_roots(*results)] if return_predecessors else []
        elif not sources.ndim:
            results = search(arange(n) == sources)
        else:
            results = scan(
                lambda _, source: (None, search(arange(n) == source)), None, sources.ravel()
            )[1]
            results = [stack.reshape(*sources.shape, n) for stack in results]
    results, _ = delivered("dijkstra", results, [], csgraph)
    return tuple(results) if return_predecessors else results[0]


def _checked_sources(indices: Any, nodes: int) -> Any:
    if isinstance(indices, Array) and indices.dtype.kind == "i":
        return arange(nodes)[indices]  # indexing checks their range
    sources = np.arange(nodes) if indices is None else np.asarray(indices)
    if sources.size and sources.dtype.kind not in "iu":
        raise InputError(
            f"indices are rows, not {sources.dtype}; edges.rows(ids) finds those of ids"
        )
    for outside in sources[(sources < -nodes) | (sources >= nodes)][:1]:
        raise InputError(f"the source {outside} is outside a graph of {nodes} nodes")
    return sources.astype(np.int64) % max(nodes, 1)


@kept
def _window(A: Matrix) -> float:
    """Checks the weights, and returns the width of a search's window.

    It uses their geometric mean, which a few huge weights hardly move.
    """
    if A.dtype.kind == "c":
        raise InputError("edge weights must be real")
    if not A.nnz:
        return 0.0
    least, mean = fetch([A.data.min(), (A.data.astype(float) / A.nnz).sum()])
    if least < 0:
        source, target = fetch([end[A.data.argmin()] for end in A.coords])
        raise InputError(f"the edge from {source} to {target} has the negative weight {least}")
    logarithms = np.log(np.maximum(A.data.astype(float), mean * _NEGLIGIBLE))
    return float(np.exp(logarithms.mean())) * _WINDOW * A.shape[0] / A.nnz


@traced_once
def _distances(graph: Graph, window: Any, limit: Any, *, is_source: Any) -> Any:
    """The distances from the nearest source. With no `window`, every edge has length 1."""
    far, weight = (np.int32(MOST_NODES), 1) if window is None else (np.float64(np.inf), None)
    end = loop(
        lambda old: old.advance(graph.matrix, weight=weight, window=window),
        Frontier(np.where(is_source, 0, far), is_source),
        steps=np.iinfo(np.int64).max,
        until=lambda frontier: (frontier.size == 0) | (frontier.best > limit),
    )
    return np.where((end.values < far) & (end.values <= limit), end.values, np.inf)


def _predecessors(incoming: Matrix, distances: Any, is_source: Any, unweighted: bool) -> Any:
    """Each node's predecessor: the lowest-numbered node from which a shortest path arrives.

    Edges that add no distance could close a cycle, so a path takes as few of those as it can.
    """
    (targets, sources), n = incoming.coords, len(distances)
    before, after = distances[sources], distances[targets]
    is_tight = (before + (1 if unweighted else incoming.data) == after) & (after < np.inf)

    def first_along(is_chosen: Any) -> Any:
        ends = incoming.with_values(np.where(is_chosen, sources, MOST_NODES).astype(np.int32))
        return product(ends, zeros(n, np.int32), add=np.minimum, multiply=np.add)

    first = first_along(is_tight & (before < after))
    if not unweighted:
        is_level, is_entered = is_tight & (before == after), is_source | (first < n)
        level = incoming.with_values(np.where(is_level, 1.0, n)).T
        start = Frontier(np.where(is_entered, 0.0, n), is_entered)
        hops = spread(start, level, n, np.add).values
        first = np.minimum(first, first_along(is_level & (hops[sources] < hops[targets])))
    return np.where(is_source | (first >= n), NO_NODE, first)


def _roots(distances: Any, predecessors: Any) -> Any:
    """The source of each node's path, found by pointer jumping."""
    n = len(distances)
    parents = np.where(predecessors < 0, arange(n, dtype=np.int32), predecessors)
    roots = loop(lambda up: up[up], parents, steps=n.bit_length())
    return np.where(distances < np.inf, roots, NO_NODE)
