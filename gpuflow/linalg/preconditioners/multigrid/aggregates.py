"""Groups a graph's nodes around roots that are three edges apart (Bell, Dalton and Olson, 2012)."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.csr import index_dtype

from ....array.creation import zeros
from ....array.loops import MOST_STEPS, loop
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix
from .structure import draw

_STRENGTH = 0.25
"""The least of a strong edge, against the heaviest at one of its ends."""
_RANDOM_BITS, _ROOT = 29, 1 << 30
_OUT = 0
"""A node that is neither yet has its priority, which lies between."""


def aggregates(graph: Matrix) -> tuple[Any, Any]:
    """Each node's aggregate, which is -1 if it has no edge; and their number."""
    nodes = graph.shape[0]
    limit, priority = launch(_start, graph, out=(zeros(nodes), zeros(nodes, np.int32)))
    is_root = _roots(graph, limit, priority)
    group = np.where(is_root, np.cumsum(is_root).astype(index_dtype(nodes)) - 1, -1)
    for least in (1.0, 0.0):
        group = launch(_join, graph, limit, least, group, out=zeros(nodes, group.dtype))
    return group, is_root.sum()


def _roots(graph: Matrix, limit: Any, priority: Any) -> Any:
    """A maximal set of nodes, no two of which are within two strong edges."""

    def decide(state: Any) -> Any:
        near = launch(_spread, graph, limit, state, out=zeros(len(state), np.int32))
        return launch(_decide, graph, limit, near, state, out=zeros(len(state), np.int32))

    def is_done(state: Any) -> Any:
        return ~(state % _ROOT).any()

    return loop(decide, priority, steps=MOST_STEPS, until=is_done) == _ROOT


@kernel(checked=False)
def _start(i: int, graph: Any, limit: Any, priority: Any) -> None:
    heaviest = 0.0
    for j, a in graph.row(i):
        if j != i:
            heaviest = max(heaviest, float(abs(a)))
    limit[i] = _STRENGTH * heaviest
    priority[i] = 1 + draw(i, _RANDOM_BITS) if heaviest else _OUT


@kernel(checked=False)
def _highest_near(i: int, graph: Any, limit: Any, state: Any) -> Any:
    highest = state[i]
    if highest != _ROOT:
        for j, a in graph.row(i):
            if state[j] > highest and abs(a) >= min(limit[i], limit[j]):
                highest = state[j]
    return highest


@kernel(checked=False)
def _spread(i: int, graph: Any, limit: Any, state: Any, near: Any) -> None:
    near[i] = _highest_near(i, graph, limit, state)


@kernel(checked=False)
def _decide(i: int, graph: Any, limit: Any, near: Any, state: Any, new: Any) -> None:
    own = new[i] = state[i]
    if _OUT < own < _ROOT:
        highest = _highest_near(i, graph, limit, near)
        if highest == own:
            new[i] = _ROOT
        elif highest == _ROOT:
            new[i] = _OUT


@kernel(checked=False)
def _join(i: int, graph: Any, limit: Any, least: float, group: Any, new: Any) -> None:
    """A node with no aggregate takes that of its heaviest edge, if that is `least` strong."""
    found, heaviest = group[i], 0.0
    if found < 0:
        for j, a in graph.row(i):
            weight = float(abs(a))
            if group[j] >= 0 and weight > heaviest and weight >= least * min(limit[i], limit[j]):
                found, heaviest = group[j], weight
    new[i] = found
