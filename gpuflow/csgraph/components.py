"""The weak and the strong components of a graph."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.creation import arange, ones, zeros
from ..array.loops import loop
from ..array.sync import sync_in
from ..linalg.arguments import delivered
from ..linalg.trace_cache import traced_once
from ..sparse.frontiers import Frontier
from ..sparse.matrix import Matrix
from ..trace.tracing import current_trace, deferred
from .graphs import MOST_NODES, Graph, as_matrix, directed_graph, kept, spread

_FLOODED_LEVELS = 12
_GOLDEN = 0x4F1BBCDD
"""An odd multiplier, which shuffles the numbers below 2**31."""


def connected_components(
    csgraph: Any, directed: bool = True, connection: str = "weak", return_labels: bool = True
) -> Any:
    """The number of components and each node's label, as in SciPy, in the graph's kind of array.

    The nodes of a "strong" component all reach each other along the edges' directions. Components
    are numbered in the order of their first nodes. An explicit zero is an edge.

    >>> gf.csgraph.connected_components(np.array([[0, 0, 1], [0, 0, 0], [0, 0, 0]]))
    (2, array([0, 1, 0], dtype=int32))
    """
    if not isinstance(connection, str) or connection.lower() not in ("weak", "strong"):
        raise InputError(f'connection must be "weak" or "strong", not {connection!r}')
    A = as_matrix(csgraph)
    with deferred():
        if not A.nnz:
            count, labels = _numbered(arange(A.shape[0], dtype=np.int32))
        elif directed and connection.lower() == "strong":
            count, labels = _strong(directed_graph(A).matrix)
        else:
            count, labels = _weak(directed_graph(A), sync_in(_hub(A)))
    results, (count,) = delivered("components", [labels] * bool(return_labels), [count], csgraph)
    count = count if current_trace() else int(count)
    return (count, *results) if return_labels else count


@kept
def _hub(A: Matrix) -> int:
    return int(A.count_nonzero(axis=1).argmax())


@traced_once
def _weak(graph: Graph, hub: Any) -> tuple[Any, Any]:
    """The number of weak components, and their labels (Shiloach and Vishkin, 1982).

    In each round, every tree hooks on to its least neighbour and is flattened, so the rounds are
    few however deep the graph is. Before that, a flood from the `hub`, the node with most edges,
    joins nearly all of a shallow graph. That tree's root is -1, so its nodes read no more edges.
    """
    A, n = graph.matrix, graph.nodes
    ids = arange(n, dtype=np.int32)
    flood = spread(Frontier(-(ids == hub).astype(np.int32), ids == hub), A, _FLOODED_LEVELS, None)

    def jump(state: tuple[Any, Any]) -> tuple[Any, Any]:
        parents = state[0]
        above = np.where(parents < 0, parents, parents[np.maximum(parents, 0)])
        return above, (above == parents).all()

    def hook(state: tuple[Any, Any]) -> tuple[Any, Any]:
        roots, changed = state[0], Frontier(*state)
        ahead, behind = (changed.advance(way, multiply=None).values for way in (A, A.T))
        least = np.minimum(ahead, behind)
        is_lower = least < roots
        parents = roots.at[np.where(is_lower, roots, ids)].min(least)
        new = loop(jump, (parents, ~is_lower.any()), steps=n, until=lambda state: state[1])[0]
        return new, new != roots

    start = np.where(flood.values < 0, -1, ids), ones(n, bool)
    roots = loop(hook, start, steps=n, until=lambda state: ~state[1].any())[0]
    return _numbered(np.where(roots < 0, np.where(roots < 0, ids, n).min(), roots))


def _strong(A: Matrix) -> tuple[Any, Any]:
    """The number of strong components, and their labels.

    Each node finds the least key that reaches it, and the least that it reaches. If those are
    equal, it lies in that key's component. An edge between nodes that found different keys is in no
    component, so the next round cuts it. Shuffled keys make the rounds few.
    """
    (sources, targets), n = A.coords, A.shape[0]
    keys = (arange(n) * _GOLDEN & MOST_NODES).astype(np.int32)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        found, is_open, is_cut = state
        start = Frontier(np.where(is_open, keys, found), is_open)
        left = A.with_values(is_cut * np.int32(MOST_NODES))
        ahead, behind = (spread(start, way, n, np.maximum).values for way in (left, left.T))
        is_cut = is_cut | (ahead[sources] != ahead[targets]) | (behind[sources] != behind[targets])
        return ahead, ahead != behind, is_cut

    start = keys, ones(n, bool), zeros(A.nnz, bool)
    found = loop(step, start, steps=n, until=lambda state: ~state[1].any())[0]
    ids, roots = arange(n, dtype=np.int32), found * np.int64(pow(_GOLDEN, -1, 2**31)) & MOST_NODES
    return _numbered(ids.at[roots].min(ids)[roots])


def _numbered(firsts: Any) -> tuple[Any, Any]:
    """Counts and labels the components, given the first node of each node's component."""
    is_first = firsts == arange(len(firsts))
    return is_first.sum(), (np.cumsum(is_first, dtype=np.int32) - 1)[firsts]
