"""`np.concatenate`, `np.hstack` and `np.vstack`."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.index_maps import AxisMap

from ..lines import user_line
from ..trace import build
from ..trace.values import Value
from .array import Array, as_operand, as_value
from .promotion import PYTHON_TYPES, convert, result_type


def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Array:
    return _concatenated(_promoted(arrays, dtype), axis)


def hstack(tup: Sequence[Any], *, dtype: DTypeLike | None = None) -> Array:
    parts = [_at_least(1, part) for part in _promoted(map(_strong, tup), dtype)]
    return _concatenated(parts, int(len(parts[0].shape) > 1))


def vstack(tup: Sequence[Any], *, dtype: DTypeLike | None = None) -> Array:
    return _concatenated([_at_least(2, part) for part in _promoted(map(_strong, tup), dtype)], 0)


def _strong(given: Any) -> Any:
    """NumPy stacks a Python scalar as an array, whose dtype counts in full."""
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
        parts, axis = [build.reshape(part, (prod(part.shape),)) for part in parts], 0
    shapes = [part.shape for part in parts]
    if shapes[0]:
        axis = normalize_axis_index(axis, len(shapes[0]))
    if not shapes[0] or len({(len(s), s[:axis], s[axis + 1 :]) for s in shapes}) > 1:
        raise InputError(f"{user_line()}: shapes {shapes} cannot be joined along axis {axis}")
    return Array(_joined([part for part in parts if part.shape[axis]] or parts[:1], axis))


def _joined(parts: list[Value], axis: int) -> Value:
    """By halves, so that each item of k parts is copied log k times."""
    if len(parts) == 1:
        return parts[0]
    first, second = _joined(parts[: len(parts) // 2], axis), _joined(parts[len(parts) // 2 :], axis)
    seam = first.shape[axis]
    shape = (*first.shape[:axis], seam + second.shape[axis], *first.shape[axis + 1 :])

    def padded(part: Value, start: int) -> Value:
        maps = list(map(AxisMap.plain, range(len(shape))))
        maps[axis] = AxisMap(((axis, 1),), -start, 1, "edge")
        return build.reindex(part, maps, shape) if part.shape[axis] > 1 else part

    index = build.iota(shape[axis])
    is_first = build.elementwise("less", [index, build.scalar(seam, np.int64)], bool)
    choices = build.view(is_first, (axis,), shape), padded(first, 0), padded(second, seam)
    return build.elementwise("where", choices, first.dtype)
