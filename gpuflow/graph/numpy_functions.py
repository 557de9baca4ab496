"""The NumPy functions that accept a `gf.Array`. Importing this module registers them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from gpuflow_workers.dtypes import supported
from gpuflow_workers.errors import InputError

from . import build, indexing
from .array import NUMPY_FUNCTIONS, Array, as_array, as_operand, as_value
from .promotion import convert, result_type


def where(condition: Any, x: Any, y: Any) -> Array:
    x, y = as_operand(x), as_operand(y)
    dtype = result_type(x, y)
    operands = [as_value(condition, bool), convert(x, dtype), convert(y, dtype)]
    return Array(build.elementwise("where", operands, dtype))


def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Array:
    return as_array(a).clip(a_min if min is None else min, a_max if max is None else max)


def zeros_like(a: Array, dtype: DTypeLike | None = None, *, shape: Any = None) -> Array:
    shape = a.shape if shape is None else np.broadcast_shapes(shape)
    return Array(build.full(shape, 0, supported(a.dtype if dtype is None else dtype)))


def column_stack(tup: Sequence[Any]) -> Array:
    blocks = list(map(as_value, tup))
    if len({block.shape[:1] for block in blocks}) > 1 or not blocks[0].shape:
        raise InputError(f"shapes {[block.shape for block in blocks]} cannot be stacked as columns")
    columns = []
    for block in blocks:
        if len(block.shape) == 1:
            columns.append(block)
        else:
            columns += [indexing.get(block, (..., j)) for j in range(block.shape[1])]
    dtype = np.result_type(*(block.dtype for block in blocks))
    stacked = build.full((blocks[0].shape[0], len(columns)), 0, dtype)
    for j, column in enumerate(columns):
        stacked = indexing.put(stacked, (..., j), build.cast(column, dtype))
    return Array(stacked)


def vdot(a: Any, b: Any) -> Array:
    a, b = as_array(a), as_array(b)
    if a.shape != b.shape:
        raise InputError(f"np.vdot needs equal shapes, not {a.shape} and {b.shape}")
    axes = tuple(range(a.ndim))
    return Array(build.contract([(as_value(a.conj()), axes), (as_value(b), axes)], (), a.shape))


def vecdot(a: Any, b: Any, axis: int = -1) -> Array:
    a, b = as_array(a), as_array(b)
    if a.shape != b.shape:
        raise InputError(f"np.vecdot needs equal shapes, not {a.shape} and {b.shape}")
    axis = normalize_axis_index(axis, a.ndim)
    axes = tuple(a.ndim - 1 if own == axis else 0 for own in range(a.ndim))
    operands = [(as_value(a.conj()), axes), (as_value(b), axes)]
    return Array(build.contract(operands, a.shape[:axis] + a.shape[axis + 1 :], (a.shape[axis],)))


def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = x if x.dtype.kind in "fc" else x.astype(np.float64)
    of_vectors = x.ndim == 1 or (axis is not None and np.ndim(axis) == 0)
    if ord is None or ord == (2 if of_vectors else "fro"):
        if axis is None and not keepdims:
            return np.sqrt(vdot(x, x).real)
        return np.sqrt((x.conj() * x).real.sum(axis, keepdims=keepdims))
    if of_vectors and ord in (1, np.inf, -np.inf):
        fold = {1: Array.sum, np.inf: Array.max, -np.inf: Array.min}[ord]
        return fold(abs(x), axis, keepdims=keepdims)
    raise TypeError(f"gpuflow has vector norms 1, 2 and inf, and the Frobenius norm, not {ord!r}")


NUMPY_FUNCTIONS.update(
    {
        np.where: where,
        np.clip: clip,
        np.zeros_like: zeros_like,
        np.column_stack: column_stack,
        np.vdot: vdot,
        np.vecdot: vecdot,
        np.linalg.norm: norm,
        np.dot: lambda a, b: Array(as_value(a)).dot(b),
        np.astype: Array.astype,
        np.real: lambda val: val.real,
        np.imag: lambda val: val.imag,
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.sum: Array.sum,
        np.min: Array.min,
        np.amin: Array.min,
        np.max: Array.max,
        np.amax: Array.max,
        np.any: Array.any,
        np.all: Array.all,
    }
)
