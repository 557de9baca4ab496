"""Groups a graph's nodes around its roots."""

from typing import Any

import numpy as np

from ....array.creation import zeros
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix
from .roots import numbered_roots, priority

_STRENGTH = 0.25
"""The least of a strong edge, against the heaviest at one of its ends."""


def aggregates(graph: Matrix) -> tuple[Any, Any]:
    """Each node's aggregate, or -1 if it has no edge; and their number. Weights are positive."""
    nodes = graph.shape[0]
    gain, priorities = launch(_start, graph, out=(zeros(nodes), zeros(nodes, np.int32)))
    group = roots = numbered_roots(graph, gain, True, priorities)
    for least in (1.0, 0.0):
        group = launch(_join, graph, gain, least, group, out=zeros(nodes, group.dtype))
    return group, roots.max() + 1


@kernel(checked=False)
def _start(i: int, graph: Any, gain: Any, priorities: Any) -> None:
    heaviest = 0.0
    for j, a in graph.row(i):
        if j != i:
            heaviest = max(heaviest, float(a))
    is_joined = heaviest > 1e-300
    gain[i] = 1 / (_STRENGTH * heaviest) if is_joined else 0.0
    priorities[i] = priority(i, int(is_joined))


@kernel(checked=False)
def _join(i: int, graph: Any, gain: Any, least: float, group: Any, new: Any) -> None:
    """A node with no aggregate takes that of its heaviest edge, if that is `least` strong."""
    found, heaviest = group[i], 0.0
    if found < 0:
        for j, a in graph.row(i):
            if group[j] >= 0 and a > heaviest and a * max(gain[i], gain[j]) >= least:
                found, heaviest = group[j], float(a)
    new[i] = found
