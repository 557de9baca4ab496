"""Estimates the sizes of an operator's rows by products with random vectors, and scales them."""

from typing import Any

import numpy as np

from ..array.creation import random, zeros
from ..array.loops import loop
from ..array.sync import sync_in
from ..sparse.matrix import diags
from .arguments import unit_scale
from .operators import Operator, as_operator, inexact
from .preconditioners.jacobi import scaled_rows
from .system import norm

EVEN = 128
"""Rows whose sizes are within this factor of each other are well scaled."""
PROBES = 4
_SEED = 3


def row_sizes(A: Operator, weights: Any = None, probes: Any = PROBES) -> Any:
    """An estimate of the 2-norms of the rows of `A diag(weights)`, for each column of `weights`.

    The probes are always the same, so scaling a row scales its estimate by exactly as much.
    """
    real = np.finfo(inexact(A.dtype) if weights is None else weights.dtype).dtype

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        draw, sizes = state
        probe = 2 * random(A.shape[1], _SEED, real, draw=draw) - 1
        if weights is not None:
            probe = (probe[:, None] if weights.ndim == 2 else probe) * weights
        return draw + 1, np.hypot(sizes, abs(A @ probe))

    shape = A.shape[:1] + np.shape(weights)[1:]
    count, sizes = loop(step, (np.int64(0), zeros(shape, real)), steps=probes)
    return sizes * np.sqrt(3 / np.maximum(count, 1)).astype(real)


def spread(sizes: Any) -> Any:
    """The ratio of the largest to the smallest that is not zero."""
    if not len(sizes):
        return sync_in(1.0)
    largest, smallest = sizes.max(), np.where(sizes > 0, sizes, np.inf).min()
    return np.maximum(largest.astype(float) / smallest, 1)


def unless_even(ratio: Any, rows: int) -> Any:
    """Returns a ratio of row sizes, or 1 if it is small or may be only the probes' noise."""
    return np.where(ratio > EVEN * max(1, rows ** (1 / PROBES) / 4), ratio, 1)


def inverse(sizes: Any) -> Any:
    """The reciprocals of the sizes, with 1 for an empty row."""
    return np.where(sizes > 0, 1 / sizes, 1)


def length(x: Any) -> Any:
    """The norm of each column, in double precision, even where its square is out of range."""
    scale = unit_scale(x)
    return norm(x / scale).astype(float) * scale


def scaled(A: Operator, rows: Any, columns: Any) -> Operator:
    """`diag(rows) A diag(columns)`, which stores nothing. None stands for ones."""
    if rows is None and columns is None:
        return A
    if (matrix := A._matrix) is not None:
        matrix = matrix if rows is None else diags(rows) @ matrix
        return as_operator(matrix if columns is None else matrix @ diags(columns), A.name)
    result = Operator(
        A.shape,
        lambda x: times(rows, A @ times(columns, x)),
        lambda y: times(columns, A.H @ times(rows, y)),
        blocks=True,
        dtype=A._dtype,
        name=A.name,
    )
    result._made_of = scaled, A, rows, columns
    return result


def times(factors: Any, x: Any) -> Any:
    """Multiplies each row of x by its factor. None stands for ones."""
    return x if factors is None else scaled_rows(factors, x).astype(inexact(x.dtype))
