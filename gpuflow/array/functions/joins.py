"""Functions that put arrays side by side."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import REGISTER_WIDTH
from gpuflow_workers.contract.ops.index_maps import AxisMap

from ...lines import user_line
from ...trace import build
from ...trace.values import Value
from .. import indexing, updates
from ..array import Array, as_operand, as_value
from ..dispatch import FUNCTIONS, implements
from ..promotion import PYTHON_TYPES, convert, result_type
from .shapes import part

_MODES = "constant", "edge", "wrap", "reflect", "symmetric"


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Array:
    return _concatenated(_promoted(arrays, dtype), axis)


@implements(np.hstack)
def hstack(tup: Sequence[Any], *, dtype: DTypeLike | None = None) -> Array:
    parts = [_at_least(1, part) for part in _promoted(map(_strong, tup), dtype)]
    return _concatenated(parts, int(len(parts[0].shape) > 1))


@implements(np.vstack)
def vstack(tup: Sequence[Any], *, dtype: DTypeLike | None = None) -> Array:
    return _concatenated([_at_least(2, part) for part in _promoted(map(_strong, tup), dtype)], 0)


def _strong(given: Any) -> Any:
    """Gives a Python scalar a full dtype, as NumPy does when it stacks one."""
    is_weak = given._weak if isinstance(given, Array) else type(given) in PYTHON_TYPES.values()
    return Array(as_value(given)) if is_weak else given


def _promoted(arrays: Any, dtype: DTypeLike | None) -> list[Value]:
    operands = list(map(as_operand, arrays))
    common = result_type(*operands)
    if dtype is not None and not np.can_cast(common, dtype, "same_kind"):
        raise TypeError(f"{user_line()}: {common} cannot be joined as {np.dtype(dtype)}; cast it")
    return [convert(operand, common if dtype is None else supported(dtype)) for operand in operands]


def _at_least(ndim: int, value: Value) -> Value:
    return build.broadcast(value, (1,) * (ndim - len(value.shape)) + value.shape)


def _concatenated(parts: list[Value], axis: int | None) -> Array:
    if axis is None:
        parts, axis = [build.reshape(part, (math.prod(part.shape),)) for part in parts], 0
    shapes = [part.shape for part in parts]
    if shapes[0]:
        axis = normalize_axis_index(axis, len(shapes[0]))
    if not shapes[0] or len({(len(s), s[:axis], s[axis + 1 :]) for s in shapes}) > 1:
        raise InputError(f"{user_line()}: shapes {shapes} cannot be joined along axis {axis}")
    return Array(_joined([part for part in parts if part.shape[axis]] or parts[:1], axis))


def _joined(parts: list[Value], axis: int) -> Value:
    """Joins the parts by halves, so that each item of k parts is copied at most log k times."""
    if len(parts) == 1:
        return parts[0]
    first, second = _joined(parts[: len(parts) // 2], axis), _joined(parts[len(parts) // 2 :], axis)
    seam = first.shape[axis]
    shape = (*first.shape[:axis], length := seam + second.shape[axis], *first.shape[axis + 1 :])
    is_first = build.elementwise("less", [build.iota(length), build.scalar(seam, np.int64)], bool)
    choices = (build.stretched(x, axis, start, length) for x, start in ((first, 0), (second, seam)))
    return build.elementwise("where", [build.view(is_first, (axis,), shape), *choices], first.dtype)


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: DTypeLike | None = None) -> Array:
    parts = _promoted(map(_strong, arrays), dtype)
    if len(shapes := {each.shape for each in parts}) > 1:
        raise InputError(f"{user_line()}: shapes {sorted(shapes)} cannot be stacked")
    shape = parts[0].shape
    axis = normalize_axis_index(axis, len(shape) + 1)
    return _concatenated([build.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)


@implements(np.column_stack)
def column_stack(tup: Sequence[Any]) -> Array:
    blocks = list(map(as_value, tup))
    if len({block.shape[:1] for block in blocks}) > 1 or not blocks[0].shape:
        raise InputError(f"shapes {[block.shape for block in blocks]} cannot be stacked as columns")
    if (
        sum(math.prod(block.shape[1:]) for block in blocks) > REGISTER_WIDTH
        or len(blocks[0].shape) > 2
    ):
        return concatenate([Array(x) if x.shape[1:] else Array(x)[:, None] for x in blocks], axis=1)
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


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Array:
    if mode not in _MODES:
        raise TypeError(f"{user_line()}: np.pad has the modes {', '.join(_MODES)}, not {mode!r}")
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise InputError(f"{user_line()}: np.pad needs whole widths of 0 or more, not {pad_width}")
    is_traced = isinstance(constant_values, Array)
    fills = np.broadcast_to(0 if is_traced else constant_values, widths.shape).astype(array.dtype)
    for axis, ((before, after), ends) in enumerate(zip(widths.tolist(), fills, strict=True)):
        if before or after:
            own = (constant_values.astype(array.dtype),) * 2 if is_traced else ends
            array = _padded(array, axis, before, after, mode, own)
    return array


def _padded(a: Array, axis: int, before: int, after: int, mode: Any, fills: Any) -> Any:
    n, length = a.shape[axis], before + a.shape[axis] + after
    if mode == "constant":
        shape = (*[1] * axis, length, *[1] * (a.ndim - axis - 1))
        at: Any = Array(build.view(build.iota(length), (axis,), shape))
        inside = (
            Array(build.stretched(as_value(a), axis, before, length))
            if n
            else a.sum(axis, a.dtype, keepdims=True)
        )
        return np.where((at >= before) & (at < before + n), inside, np.where(at < before, *fills))
    if n and (mode == "edge" or (mode == "wrap" and max(before, after) <= n)):
        return Array(
            build.along(as_value(a), axis, AxisMap(((axis, 1),), -before, 1, mode), length)
        )
    return part(a, axis, np.pad(np.arange(n), (before, after), mode))


FUNCTIONS.update(
    {
        np.append: lambda arr, values, axis=None: concatenate(
            [_strong(arr), _strong(values)], axis
        ),
        np.dstack: lambda tup: concatenate([np.atleast_3d(_strong(x)) for x in tup], 2),
    }
)
