"""Points that are three strong couplings apart: PMIS at distance two (Bell, Dalton, Olson, 2012).

A coupling `a` in row i is strong if `a * gain[i] >= 1`, or `by_column` if `a * gain[j] >= 1`.
"""

from typing import Any

import numpy as np

from gpuflow_workers.contract.csr import index_dtype

from ....array.creation import zeros
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix
from .structure import draw

_ROUNDS = 12
"""They leave under one point in a thousand undecided. A test of the end would cost a sync."""
_RANDOM_BITS, _MOST_COUNTED = 20, 1023
_OUT, _ROOT = 1, (1 << 31) - 1
"""An undecided point has its priority, which lies between."""


def numbered_roots(A: Matrix, gain: Any, by_column: bool, priorities: Any) -> Any:
    """Each root's number, and -1 for the other points. Points that stay undecided are roots."""
    state, near = priorities, zeros(len(gain), np.int32)
    for _ in range(_ROUNDS):
        near = launch(_spread, A, gain, by_column, state, near, out=zeros(len(gain), np.int32))
        state = launch(_decide, A, gain, by_column, near, state, out=zeros(len(gain), np.int32))
    is_root = state > _OUT
    return np.where(is_root, np.cumsum(is_root) - 1, -1).astype(index_dtype(len(gain)))


@kernel(checked=False)
def priority(i: int, dependents: int) -> int:
    """Those on which more points depend go first. One on which none depends is no root."""
    if not dependents:
        return _OUT
    return min(dependents, _MOST_COUNTED) << _RANDOM_BITS | draw(i, _RANDOM_BITS)


@kernel(checked=False)
def _highest_near(i: int, A: Any, gain: Any, by_column: bool, state: Any) -> Any:
    highest = state[i]
    for j, a in A.row(i):
        is_strong = (a * gain[i] >= 1) | (by_column and a * gain[j] >= 1)
        highest = max(highest, state[j] * np.int32(is_strong))
    return highest


@kernel(checked=False)
def _spread(i: int, A: Any, gain: Any, by_column: bool, state: Any, near: Any, new: Any) -> None:
    """What is near a point is settled once that is a root, or nothing undecided."""
    new[i] = near[i]
    if (near[i] != _OUT) & (near[i] != _ROOT):
        new[i] = _highest_near(i, A, gain, by_column, state)


@kernel(checked=False)
def _decide(i: int, A: Any, gain: Any, by_column: bool, near: Any, state: Any, new: Any) -> None:
    own = new[i] = state[i]
    if _OUT < own < _ROOT:
        highest = _highest_near(i, A, gain, by_column, near)
        new[i] = _ROOT if highest == own else _OUT if highest == _ROOT else own
