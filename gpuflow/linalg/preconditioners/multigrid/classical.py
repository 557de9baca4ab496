"""Classical coarsening: PMIS (De Sterck, Yang and Heys, 2006) with extended+i interpolation.

The interpolation is that of Li, Sjogreen and Yang (2021), in two walks and no sparse product.
Every sum follows the columns, and every draw hashes a row's number, so workers change no bit.
"""

from typing import Any

import numpy as np

from gpuflow_workers.contract.csr import index_dtype

from ....array.creation import zeros
from ....array.loops import MOST_STEPS, loop
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix, passing_transpose
from ....sparse.slots import Slots
from ...trace_cache import traced_for_any_size
from .structure import draw

_STRENGTH = {True: 0.25, False: 0.1}
"""The least of a strong coupling against the largest in its row, by whether A is symmetric.

Where upwind couplings dominate, a high threshold coarsens only along the flow, and fills in.
"""
_KEPT = 4
"""Entries in a row of P."""
_NEGLIGIBLE = 0.15
"""A weight that is dropped, against the largest in its row."""
_CONSIDERED = 16
_LEAST_DIAGONAL = 0.01
"""What must be left of it once the weak couplings have been added to it."""
_BALANCING_SWEEPS, _MOST_WEIGHT = 8, 1e6
_RANDOM_BITS, _MOST_COUNTED = 20, 1023
_FINE, _COARSE = 0, -1
"""A point that is neither yet has its priority, which is positive."""


def interpolation(A: Matrix, is_symmetric: bool, weighs_rows: bool) -> tuple[Slots, Slots, Any]:
    """P, the transpose of R, and their number of columns."""
    transpose = A if is_symmetric else passing_transpose(A)
    columns, *values, count = _interpolation(A, transpose, weighs_rows)
    slots = [Slots(A.shape[0], columns, each) for each in values]
    return slots[0], slots[-1], count


@traced_for_any_size
def _interpolation(A: Matrix, transpose: Matrix, weighs_rows: bool) -> tuple[Any, ...]:
    rows, is_symmetric = A.shape[0], transpose is A
    gain = launch(_gains, A, _STRENGTH[is_symmetric], out=zeros(rows))
    state = _split(A, transpose, gain)
    number = np.where(state, ~np.cumsum(state), -1).astype(index_dtype(rows))

    def slots() -> tuple[Any, Any]:
        return zeros((rows, _KEPT), number.dtype), zeros((rows, _KEPT), np.float32)

    nearest = launch(_direct, A, gain, number, out=(*slots(), zeros(rows)))
    columns, values = launch(_extended, A, gain, number, *nearest, is_symmetric, out=slots())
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


def _split(A: Matrix, transpose: Matrix, gain: Any) -> Any:
    def pass_over(kernel: Any, *args: Any) -> Any:
        return launch(kernel, *args, out=zeros(len(gain), np.int32))

    def decide(state: Any) -> Any:
        new = pass_over(_choose_coarse, A, gain, True, transpose is A, state)
        if transpose is not A:
            new = np.maximum(new, pass_over(_choose_coarse, transpose, gain, False, True, state))
        return pass_over(_choose_fine, A, gain, new)

    first = pass_over(_priorities, transpose, gain)
    # Two rounds to a step halve the tests of the end, which cost the host as much as a round.
    return loop(
        lambda state: decide(decide(state)),
        first,
        steps=MOST_STEPS,
        until=lambda state: state.max() <= _FINE,
    )


@kernel(checked=False)
def _flow(i: int, A: Any, x: Any, out: Any) -> None:
    total = np.float64(0)
    for j, a in A.row(i):
        if j != i:
            total += abs(a) * x[j]
    out[i] = total


@kernel(checked=False)
def _gains(i: int, A: Any, strength: float, gain: Any) -> None:
    """A coupling `a` of row i is strong if `a * gain[i] >= 1`. Its sign is not the diagonal's."""
    least, most, is_positive = 0.0, 0.0, True
    for j, a in A.row(i):
        least, most = min(least, float(a)), max(most, float(a))
        if j == i:
            is_positive = bool(a > 0)
    limit = strength * (least if is_positive else most)
    gain[i] = 1 / limit if abs(limit) > 1e-300 else 0.0


@kernel(checked=False)
def _priorities(i: int, transpose: Any, gain: Any, state: Any) -> None:
    """Those on which more points depend go first. One on which none depends is fine."""
    count = 0
    for j, a in transpose.row(i):
        if a * gain[j] >= 1:
            count += 1
    state[i] = min(count, _MOST_COUNTED) << _RANDOM_BITS | draw(i, _RANDOM_BITS) if count else _FINE


@kernel(checked=False)
def _choose_coarse(
    i: int, A: Any, gain: Any, by_row: bool, by_column: bool, state: Any, new: Any
) -> None:
    """A point is coarse if none that it depends on `by_row`, or the reverse, goes before it."""
    own = new[i] = state[i]
    if own > _FINE:
        for j, a in A.row(i):
            if state[j] > own and (
                (by_row and a * gain[i] >= 1) or (by_column and a * gain[j] >= 1)
            ):
                return
        new[i] = _COARSE


@kernel(checked=False)
def _choose_fine(i: int, A: Any, gain: Any, state: Any, new: Any) -> None:
    new[i] = state[i]
    if state[i] > _FINE:
        for j, a in A.row(i):
            if a * gain[i] >= 1 and state[j] == _COARSE:
                new[i] = _FINE
                return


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
def _direct(i: int, A: Any, gain: Any, number: Any, columns: Any, shares: Any, total: Any) -> None:
    """A fine point's strongest coarse neighbours, with shares of its `total` coupling to all."""
    if number[i] >= 0:
        return
    ids, weights = np.zeros(_KEPT, number.dtype), np.zeros(_KEPT)
    to_coarse, kept = 0.0, 0.0
    for j, a in A.row(i):
        if a * gain[i] >= 1 and number[j] >= 0:
            to_coarse += float(a)
            _add(ids, weights, number[j], a * gain[i])
    total[i] = to_coarse
    for k in range(_KEPT):
        kept += float(weights[k])
    for k in range(_KEPT):
        columns[i, k], shares[i, k] = ids[k], weights[k] / max(kept, 0.5)


@kernel(checked=False)
def _extended(
    i: int,
    A: Any,
    gain: Any,
    number: Any,
    nearest: Any,
    shares: Any,
    total: Any,
    is_symmetric: bool,
    columns: Any,
    values: Any,
) -> None:
    """A strong fine neighbour passes its coupling on to its own coarse ones, and back to i.

    The coupling back is known only if A is symmetric.
    """
    if number[i] >= 0:
        columns[i, 0], values[i, 0] = number[i], 1
        return
    ids, weights = np.zeros(_CONSIDERED, number.dtype), np.zeros(_CONSIDERED, np.float32)
    own = lumped = passed = np.float64(0)
    for j, entry in A.row(i):
        a = np.float64(entry)
        if j == i:
            own = a
        if a * gain[i] >= 1 and number[j] >= 0:
            _add(ids, weights, number[j], a * gain[i])
            passed += a
        elif a * gain[i] >= 1 and total[j] != 0:
            back = a if is_symmetric and a * gain[j] >= 1 else np.float64(0)
            on = a * (total[j] / (total[j] + back))
            passed, lumped = passed + on, lumped + (a - on)
            for k in range(_KEPT):
                if shares[j, k] == 0:
                    break
                _add(ids, weights, nearest[j, k], on * gain[i] * shares[j, k])
        else:
            lumped += a
    if passed != 0:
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
