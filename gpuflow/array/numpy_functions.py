"""The NumPy functions that accept a `gf.Array`. Importing this module registers them."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.scans import CumSum

from ..lines import user_line
from ..trace import build
from . import factorizations, indexing, joins, shifts, updates
from .array import NUMPY_FUNCTIONS, Array, as_array, as_operand, as_value
from .promotion import convert, result_type
from .sync import known_ends


def where(condition: Any, x: Any = None, y: Any = None) -> Array:
    if x is None or y is None:
        raise TypeError(
            "shapes are static, so np.where needs its two choices; "
            "for indices, call it on the result of gf.sync_out"
        )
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


def ones_like(a: Array, dtype: DTypeLike | None = None, *, shape: Any = None) -> Array:
    return full_like(a, 1, dtype, shape=shape)


def full_like(
    a: Array, fill_value: Any, dtype: DTypeLike | None = None, *, shape: Any = None
) -> Array:
    shape = a.shape if shape is None else np.broadcast_shapes(shape)
    value = as_value(fill_value, supported(a.dtype if dtype is None else dtype))
    return Array(build.broadcast(value, shape))


def roll(a: Array, shift: int, axis: int | None = None) -> Array:
    if a.ndim > 1 and (axis is None or normalize_axis_index(axis, a.ndim)):
        raise TypeError("gpuflow rolls only rows; give axis=0, or pick columns with X[:, order]")
    normalize_axis_index(axis or 0, a.ndim)
    return shifts.shift(a, shift, periodic=True)


def column_stack(tup: Sequence[Any]) -> Array:
    blocks = list(map(as_value, tup))
    if len({block.shape[:1] for block in blocks}) > 1 or not blocks[0].shape:
        raise InputError(f"shapes {[block.shape for block in blocks]} cannot be stacked as columns")
    if any(len(block.shape) > 2 for block in blocks):
        return joins.concatenate(list(map(Array, blocks)), axis=1)
    columns = []
    for block in blocks:
        if len(block.shape) == 1:
            columns.append(block)
        else:
            columns += [indexing.get(block, (..., j)) for j in range(block.shape[1])]
    dtype = np.result_type(*(block.dtype for block in blocks))
    stacked = build.full((blocks[0].shape[0], len(columns)), 0, dtype)
    for j, column in enumerate(columns):
        stacked = updates.update(stacked, (..., j), build.cast(column, dtype))
    return Array(stacked)


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    """Its length depends on the largest id, so it syncs that out, unless the ids are traced."""
    x, length = as_array(x), operator.index(minlength)
    if x.ndim != 1 or x.dtype.kind not in "bi" or length < 0:
        raise InputError(f"{user_line()}: np.bincount counts a vector of whole numbers, not {x!r}")
    x = x.astype(np.int32) if x.dtype == bool else x
    items: Any = np.ones_like(x, np.int64) if weights is None else as_array(weights)
    if items.shape != x.shape or items.dtype.kind == "c":
        raise InputError(f"{user_line()}: np.bincount needs a real weight for each of {len(x)} ids")
    items = items if weights is None else items.astype(np.float64)
    if not len(x):
        return Array(build.full((length,), 0, items.dtype))
    if ends := known_ends(x):
        if ends[0] < 0:
            raise InputError(f"{user_line()}: np.bincount has the negative id {ends[0]}")
        return _counts(x, items, max(length, int(ends[1]) + 1))
    limit = f"{user_line()}: ids that change in a loop must be from 0 and below minlength={length}"
    if not length:
        raise InputError(f"{limit}, since shapes are static")
    counts = as_value(_counts(x, items, length))
    return Array(build.check(as_value((x >= 0) & (x < length)), counts, InputError(limit)))


def _counts(ids: Array, items: Array, length: int) -> Array:
    sums = updates.segment_reduce(as_value(items), as_value(ids), length, "add")
    return Array(sums) + 0  # which makes 0.0 of an empty bin's -0.0


def cumsum(a: Array, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    if dtype is None:
        dtype = np.int64 if a.dtype.kind in "bi" else a.dtype
    terms = (a.ravel() if axis is None or not a.ndim else a).astype(dtype)
    if terms.dtype == bool:
        return cumsum(terms, axis) > 0
    op = CumSum(normalize_axis_index(axis or 0, terms.ndim))
    return Array(build.node(op, [as_value(terms)], terms.shape, terms.dtype))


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
    axes = tuple(a.ndim - 1 if own == axis else own - (own > axis) for own in range(a.ndim))
    operands = [(as_value(a.conj()), axes), (as_value(b), axes)]
    return Array(build.contract(operands, a.shape[:axis] + a.shape[axis + 1 :], (a.shape[axis],)))


def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = _inexact(x)
    of_vectors = x.ndim == 1 or (axis is not None and np.ndim(axis) == 0)
    if ord is None or ord == (2 if of_vectors else "fro"):
        if axis is None and not keepdims:
            return np.sqrt(vdot(x, x).real)
        return np.sqrt((x.conj() * x).real.sum(axis, keepdims=keepdims))
    if of_vectors and ord in (1, np.inf, -np.inf):
        fold = {1: Array.sum, np.inf: Array.max, -np.inf: Array.min}[ord]
        return fold(abs(x), axis, keepdims=keepdims)
    raise TypeError(f"gpuflow has vector norms 1, 2 and inf, and the Frobenius norm, not {ord!r}")


def mean(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _inexact(a).sum(axis, keepdims=keepdims) / _count(a, axis)


def var(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    deviation = a - mean(a, axis, keepdims=True)
    squares = (deviation.conj() * deviation).real.sum(axis, keepdims=keepdims)
    return squares / max(_count(a, axis) - float(ddof), 0)


def std(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return (a != 0).sum(axis, keepdims=keepdims)


def argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _first(a, a.min(axis, keepdims=True), axis, keepdims)


def argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _first(a, a.max(axis, keepdims=True), axis, keepdims)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    a, b = as_array(a), _inexact(as_array(b))
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (a != a) & (b != b) if equal_nan else close


def _inexact(a: Array) -> Array:
    return a if a.dtype.kind in "fc" else a.astype(np.float64)


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[own] for own in a._axes(axis))


def _first(a: Array, extreme: Array, axis: int | None, keepdims: bool) -> Array:
    """As in NumPy, a NaN is the extreme, and with no axis the index is into the flat array."""
    index: Any = np.int64(0)
    for own in a._axes(axis):
        index = index * a.shape[own] + Array(build.view(build.iota(a.shape[own]), (own,), a.shape))
    return where((a == extreme) | (a != a), index, a.size).min(axis, keepdims=keepdims)


NUMPY_FUNCTIONS.update(
    {
        np.where: where,
        np.clip: clip,
        np.zeros_like: zeros_like,
        np.ones_like: ones_like,
        np.full_like: full_like,
        np.copy: Array.copy,
        np.roll: roll,
        np.column_stack: column_stack,
        np.concatenate: joins.concatenate,
        np.hstack: joins.hstack,
        np.vstack: joins.vstack,
        np.bincount: bincount,
        np.reshape: lambda a, shape: a.reshape(shape),
        np.transpose: lambda a, axes=None: a.transpose(axes),
        np.swapaxes: Array.swapaxes,
        np.cumsum: cumsum,
        np.linalg.inv: factorizations.inv,
        np.linalg.qr: factorizations.qr,
        np.vdot: vdot,
        np.vecdot: vecdot,
        np.linalg.norm: norm,
        np.dot: lambda a, b: Array(as_value(a)).dot(b),
        np.astype: Array.astype,
        np.real: lambda val: val.real,
        np.imag: lambda val: val.imag,
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: lambda a, axis=None: _count(a, axis),
        np.iscomplexobj: lambda x: x.dtype.kind == "c",
        np.isclose: isclose,
        np.allclose: lambda *args, **options: isclose(*args, **options).all(),
        np.mean: mean,
        np.var: var,
        np.std: std,
        np.count_nonzero: count_nonzero,
        np.argmin: argmin,
        np.argmax: argmax,
        np.sum: Array.sum,
        np.min: Array.min,
        np.amin: Array.min,
        np.max: Array.max,
        np.amax: Array.max,
        np.any: Array.any,
        np.all: Array.all,
    }
)
