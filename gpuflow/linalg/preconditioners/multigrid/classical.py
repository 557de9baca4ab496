"""Classical coarsening: aggressive PMIS, with multipass interpolation (Stüben, 2001; Yang, 2010).

Every sum follows the columns, and every draw hashes a row's number, so workers change no bit.
"""

from typing import Any

import numpy as np

from ....array.creation import zeros
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix, passing_transpose
from ....sparse.slots import Slots
from ...trace_cache import traced_for_any_size
from .roots import numbered_roots, priority

_STRENGTH = 0.4
"""The least of a strong coupling against the largest in its row.

With a lower one, P would also draw from downwind, and the coarse levels of a flow would lose the
dominant diagonal that their smoother needs.
"""
_KEPT = 4
"""Entries in a row of P."""
_NEGLIGIBLE = 0.1
"""A weight that is dropped, against the largest in its row."""
_CONSIDERED = 16
_LEAST_DIAGONAL = 0.01
"""What must be left of it once the weak couplings have been added to it."""
_BALANCING_SWEEPS, _MOST_WEIGHT = 8, 1e6
_OWN_SHARE = 0.5
"""What a row's earlier weights count for in a pass, against those of its neighbours."""


def interpolation(A: Matrix, is_symmetric: bool, weighs_rows: bool) -> tuple[Slots, Slots, Any]:
    """P, the transpose of R, and their number of columns."""
    transpose = A if is_symmetric else passing_transpose(A)
    columns, *values, count = _interpolation(A, transpose, weighs_rows)
    slots = [Slots(A.shape[0], columns, each) for each in values]
    return slots[0], slots[-1], count


@traced_for_any_size
def _interpolation(A: Matrix, transpose: Matrix, weighs_rows: bool) -> tuple[Any, ...]:
    rows = A.shape[0]
    gain = launch(_gains, A, out=zeros(rows))
    priorities = launch(_priorities, transpose, gain, out=zeros(rows, np.int32))
    number = numbered_roots(A, gain, False, priorities)
    slots = zeros((rows, _KEPT), number.dtype), zeros((rows, _KEPT), np.float32)
    columns, values = launch(_nearest, A, gain, number, out=slots)
    for _ in range(2):  # the first reaches two couplings from a root, and the second smooths
        columns, values = launch(_averaged, A, gain, number, columns, values, out=slots)
    weighted = [_row_weights(A, transpose)[:, None] * values] if weighs_rows else []
    return *(x.reshape(-1) for x in (columns, values, *weighted)), number.max() + 1


def _row_weights(A: Matrix, transpose: Matrix) -> Any:
    """They undo any scaling of the rows, since they nearly balance each row with its column.

    Without them, the restriction would take a row with a large scale for its whole neighbourhood.
    """
    weights: Any = zeros(A.shape[0]) + 1
    outflow = launch(_flow, A, weights, out=zeros(len(weights)))
    for _ in range(_BALANCING_SWEEPS):
        inflow = launch(_flow, transpose, weights, out=zeros(len(weights)))
        weights = np.where(outflow > 0, (weights + inflow / outflow) / 2, 1)
    return np.clip(weights, 1 / _MOST_WEIGHT, _MOST_WEIGHT).astype(np.float32)


@kernel(checked=False)
def _flow(i: int, A: Any, x: Any, out: Any) -> None:
    total = np.float64(0)
    for j, a in A.row(i):
        if j != i:
            total += abs(a) * x[j]
    out[i] = total


@kernel(checked=False)
def _gains(i: int, A: Any, gain: Any) -> None:
    """A coupling `a` of row i is strong if `a * gain[i] >= 1`. Its sign is not the diagonal's."""
    least, most, is_positive = 0.0, 0.0, True
    for j, a in A.row(i):
        least, most = min(least, float(a)), max(most, float(a))
        if j == i:
            is_positive = bool(a > 0)
    limit = _STRENGTH * (least if is_positive else most)
    gain[i] = 1 / limit if abs(limit) > 1e-300 else 0.0


@kernel(checked=False)
def _priorities(i: int, transpose: Any, gain: Any, out: Any) -> None:
    dependents = 0
    for j, a in transpose.row(i):
        dependents += int(a * gain[j] >= 1)
    out[i] = priority(i, dependents)


@kernel(checked=False)
def _nearest(i: int, A: Any, gain: Any, number: Any, columns: Any, values: Any) -> None:
    """A coarse point takes its own value, and a fine one that of its strongest coarse neighbour."""
    found, strongest = number[i], np.float64(1)
    if found < 0:
        for j, a in A.row(i):
            if (number[j] >= 0) & (a * gain[i] >= strongest):
                found, strongest = number[j], a * gain[i]
    columns[i, 0], values[i, 0] = max(found, 0), found >= 0


@kernel(checked=False)
def _add(columns: Any, weights: Any, column: Any, weight: Any) -> None:
    """To a short list of positive weights, from which the least drops out once it is full."""
    least = 0
    for k in range(len(weights)):
        if weights[k] == 0 or columns[k] == column:
            columns[k] = column
            weights[k] += weight
            return
        if weights[k] < weights[least]:
            least = k
    if weight > weights[least]:
        columns[least], weights[least] = column, weight


@kernel(checked=False)
def _averaged(
    i: int, A: Any, gain: Any, number: Any, earlier: Any, shares: Any, columns: Any, values: Any
) -> None:
    """A damped step of Jacobi's method on a fine point's row of P.

    Weak neighbours, and those whose rows are still empty, are taken to have the point's own value.
    """
    if number[i] >= 0:
        columns[i, 0], values[i, 0] = number[i], 1
        return
    ids, weights = np.zeros(_CONSIDERED, number.dtype), np.zeros(_CONSIDERED, np.float32)
    own = lumped = strong = passed = np.float64(0)
    for j, entry in A.row(i):
        a = np.float64(entry)
        if j == i:
            own = a
        if a * gain[i] >= 1 and shares[j, 0] != 0:
            strong += a
            for k in range(_KEPT):
                if shares[j, k] == 0:
                    break
                _add(ids, weights, earlier[j, k], a * gain[i] * shares[j, k])
                passed += a * shares[j, k]
        else:
            lumped += a
    if passed != 0:
        for k in range(_KEPT):
            if shares[i, k] == 0:
                break
            _add(ids, weights, earlier[i, k], _OWN_SHARE * strong * gain[i] * shares[i, k])
        row_sum = -passed / lumped if lumped / own > _LEAST_DIAGONAL else np.float64(1)
        _store_largest(i, ids, weights, row_sum, columns, values)


@kernel(checked=False)
def _store_largest(i: int, ids: Any, weights: Any, row_sum: Any, columns: Any, values: Any) -> None:
    """By rising column, and scaled to the sum that all would have had."""
    count, kept, largest = 0, np.float64(0), np.float64(0)
    for at in range(_KEPT):
        best = at
        for k in range(at + 1, _CONSIDERED):
            if weights[k] == 0:
                break
            if weights[k] > weights[best]:
                best = k
        column, weight = ids[best], weights[best]
        largest = max(largest, np.float64(weight))
        if weight == 0 or weight < _NEGLIGIBLE * largest:
            break
        ids[best], weights[best], ids[at], weights[at] = ids[at], weights[at], column, weight
        count, kept = at + 1, kept + weight
    for k in range(_KEPT):
        place = 0
        for other in range(_KEPT):
            place = min(place + int(other < count and ids[other] < ids[k]), _KEPT - 1)
        if k < count:
            columns[i, place], values[i, place] = ids[k], weights[k] * (row_sum / kept)
