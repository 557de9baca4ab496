"""Groups a graph's nodes around roots that are three edges apart (Bell, Dalton and Olson, 2012)."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.csr import index_dtype

from ....array.creation import random, zeros
from ....array.loops import loop
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix

_STRENGTH = 0.25
"""The least of a strong edge, against the heaviest at one of its ends."""
_ROOT = 1 << 30
_OUT = 0
"""A node that is neither yet has its priority, which lies between."""
_MOST_ROUNDS = 1 << 62


def aggregates(graph: Matrix) -> tuple[Any, Any]:
    """Each node's aggregate, which is -1 if it has no edge; and their number."""
    nodes = graph.shape[0]
    limit = launch(_limits, graph, out=zeros(nodes))
    is_root = _roots(graph, limit)
    group = np.where(is_root, np.cumsum(is_root).astype(index_dtype(nodes)) - 1, -1)
    for least in (1.0, 0.0):
        group = launch(_join, graph, limit, least, group, out=zeros(nodes, group.dtype))
    return group, is_root.sum()


def _roots(graph: Matrix, limit: Any) -> Any:
    """A maximal set of nodes, no two of which are within two strong edges."""
    nodes = graph.shape[0]

    def is_open(state: Any) -> Any:
        return (state != _OUT) & (state != _ROOT)

    def decide(state: Any) -> Any:
        highest = state
        for is_wanted in (limit > 0, is_open(state)):
            out = zeros(nodes, np.int32)
            highest = launch(_highest_near, graph, limit, is_wanted, highest, out=out)
        lost = np.where(highest == _ROOT, _OUT, state)
        return np.where(is_open(state), np.where(highest == state, _ROOT, lost), state)

    first = np.where(limit > 0, 1 + (random(nodes, 0) * (_ROOT - 1)).astype(np.int32), _OUT)
    return loop(decide, first, steps=_MOST_ROUNDS, until=lambda x: ~is_open(x).any()) == _ROOT


@kernel(checked=False)
def _limits(i: int, graph: Any, limit: Any) -> None:
    heaviest = 0.0
    for j, a in graph.row(i):
        if j != i:
            heaviest = max(heaviest, float(abs(a)))
    limit[i] = _STRENGTH * heaviest


@kernel(checked=False)
def _highest_near(i: int, graph: Any, limit: Any, is_wanted: Any, state: Any, out: Any) -> None:
    highest = state[i]
    if is_wanted[i] and highest != _ROOT:
        for j, a in graph.row(i):
            if state[j] > highest and abs(a) >= min(limit[i], limit[j]):
                highest = state[j]
    out[i] = highest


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
