"""Functions that pick values by position."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gpuflow_workers.contract.errors import InputError

from ...lines import user_line
from ...trace import build
from .. import indexing
from ..array import Array, as_array, as_value
from ..dispatch import FUNCTIONS, implements
from .shapes import part


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None) -> Array:
    return part(as_array(a).ravel() if axis is None else as_array(a), axis or 0, indices)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    x, given = as_value(as_array(arr).ravel() if axis is None else arr), as_value(indices)
    axis = normalize_axis_index(axis or 0, len(x.shape))
    if len(given.shape) != len(x.shape):
        raise InputError(f"{user_line()}: indices of shape {given.shape} do not fit {x.shape}")
    if len(x.shape) == 1:
        return Array(indexing.get(x, (given,)))
    shape = build.common_shape(given.shape, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    x = build.broadcast(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    at, labels = indexing.positions(given, x.shape[axis]), range(len(shape))
    of_x = tuple(None if label == axis else label for label in labels)
    of_ids = tuple(label if given.shape[label] == shape[label] else None for label in labels)
    return Array(at.guarding(indexing.gather(x, of_x, [(at.ids, of_ids)], shape)))


@implements(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    axes = normalize_axis_tuple((axis1, axis2), a.ndim)
    starts = max(0, -offset), max(0, offset)
    length = max(0, min(a.shape[axis] - start for axis, start in zip(axes, starts, strict=True)))
    others = [axis for axis in range(a.ndim) if axis not in axes]
    labels: dict[int, int] = {axis: label for label, axis in enumerate(others)}
    ids = []
    for axis, start in sorted(zip(axes, starts, strict=True)):
        if a.shape[axis] == length and len(labels) == len(others):
            labels[axis] = len(others)  # so that its rows need not move
        else:
            ids.append((as_value(Array(build.iota(length)) + start), (len(others),)))
    shape = (*(a.shape[axis] for axis in others), length)
    return Array(indexing.gather(as_value(a), tuple(map(labels.get, range(a.ndim))), ids, shape))


@implements(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return diagonal(a, offset, axis1, axis2).sum(-1)


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise InputError(f"{user_line()}: np.diag takes a vector or a matrix, not shape {v.shape}")
    if v.ndim == 2:
        return diagonal(v, k)
    by_rows = np.pad(v, (max(0, -k), max(0, k)))
    return np.where(
        above_diagonal(len(by_rows), len(by_rows)) == k, by_rows[:, None], v.dtype.type(0)
    )


def above_diagonal(rows: int, columns: int) -> Any:
    """Returns the matrix whose entry (i, j) is j - i."""
    return Array(build.iota(columns)) - Array(build.iota(rows))[:, None]


def _triangle(is_kept: Callable[[Any, int], Any], m: Array, k: int = 0) -> Any:
    rows, columns = (m.shape * 2)[-2:]
    return np.where(is_kept(above_diagonal(rows, columns), k), m, m.dtype.type(0))


FUNCTIONS.update(
    {
        np.tril: partial(_triangle, operator.le),
        np.triu: partial(_triangle, operator.ge),
        np.linalg.diagonal: lambda x, *, offset=0: diagonal(x, offset, -2, -1),
        np.linalg.trace: lambda x, *, offset=0: trace(x, offset, -2, -1),
    }
)
