"""The weak and the strong components of a graph."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.creation import arange, ones, zeros
from ..array.loops import loop
from ..linalg.arguments import delivered
from ..linalg.trace_cache import traced_once
from ..sparse.frontiers import Frontier
from ..sparse.matrix import Matrix
from ..trace.tracing import current_trace, deferred
from .graphs import MOST_NODES, Graph, as_matrix, directed_graph, undirected_pattern

_FLOODED_LEVELS = 12
_GOLDEN = 0x4F1BBCDD
"""An odd multiplier, which shuffles the numbers below 2**31."""


def connected_components(
    csgraph: Any, directed: bool = True, connection: str = "weak", return_labels: bool = True
) -> Any:
    """The number of components, and each node's label, in the graph's kind, as in SciPy.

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
            count, labels = _weak(undirected_pattern(A))
    results, (count,) = delivered("components", [labels] * bool(return_labels), [count], csgraph)
    count = count if current_trace() else int(count)
    return (count, *results) if return_labels else count


@traced_once
def _weak(graph: Graph) -> tuple[Any, Any]:
    """By FastSV (Zhang, Azad and Hu, 2020), which takes few rounds however deep the graph is.

    A flood from the node with most edges comes first, since that often settles nearly all.
    """
    A, n = graph.matrix, graph.nodes
    ids = arange(n, dtype=np.int32)
    is_hub = ids == A.sum(axis=1, dtype=np.int32).argmax()
    flood = _spread(Frontier((~is_hub).astype(np.int32), is_hub), A, _FLOODED_LEVELS, None)
    is_dry = flood.values != 0
    parents = np.where(is_dry, ids, np.where(is_dry, n, ids).min())

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        parents, grandparents, has_changed = state
        least = Frontier(grandparents, has_changed).advance(A, multiply=None).values
        parents = np.minimum(parents.at[parents].min(least), least)
        return parents, (new := parents[parents]), new != grandparents

    start = parents, parents, is_dry | flood.mask
    return _numbered(loop(step, start, steps=n, until=lambda state: ~state[2].any())[1])


def _strong(A: Matrix) -> tuple[Any, Any]:
    """Each node finds the least key that reaches it, and the least that it reaches.

    If those are one, it lies in that key's component. No component has an edge between nodes that
    found different keys, so the next round does without. Shuffled keys make the rounds few.
    """
    (sources, targets), n = A.coords, A.shape[0]
    keys = (arange(n) * _GOLDEN & MOST_NODES).astype(np.int32)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        found, is_open, is_cut = state
        start = Frontier(np.where(is_open, keys, found), is_open)
        left = A.with_values(is_cut * np.int32(MOST_NODES))
        ahead, behind = (_spread(start, way, n, np.maximum).values for way in (left, left.T))
        is_cut = is_cut | (ahead[sources] != ahead[targets]) | (behind[sources] != behind[targets])
        return ahead, ahead != behind, is_cut

    start = keys, ones(n, bool), zeros(A.nnz, bool)
    found = loop(step, start, steps=n, until=lambda state: ~state[1].any())[0]
    ids, roots = arange(n, dtype=np.int32), found * np.int64(pow(_GOLDEN, -1, 2**31)) & MOST_NODES
    return _numbered(ids.at[roots].min(ids)[roots])


def _spread(start: Frontier, A: Matrix, steps: int, multiply: Any) -> Frontier:
    return loop(
        lambda old: old.advance(A, multiply=multiply),
        start,
        steps=steps,
        until=lambda f: f.size == 0,
    )


def _numbered(firsts: Any) -> tuple[Any, Any]:
    """From the first node of each node's component."""
    is_first = firsts == arange(len(firsts))
    return is_first.sum(), (np.cumsum(is_first, dtype=np.int32) - 1)[firsts]
