"""Functions that move axes, or the values along them."""

import operator
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.index_maps import AxisMap

from ...lines import user_line
from ...trace import build
from .. import indexing
from ..array import Array, as_array, as_value
from ..dispatch import FUNCTIONS, implements


def _shape_after(function: Callable[..., Any], a: Array, *args: Any) -> Any:
    """The shape that a NumPy function gives.

    It runs, and raises, on a stand-in that takes no memory.
    """
    return function(np.broadcast_to(False, a.shape), *args).shape


def _reshaped(function: Callable[..., Any], a: Array, axis: Any = None) -> Array:
    return a.reshape(_shape_after(function, a, axis))


def _at_least(function: Callable[..., Any], *arys: Any) -> Any:
    arrays = [a.reshape(_shape_after(function, a)) for a in map(as_array, arys)]
    return tuple(arrays) if arrays[1:] else arrays[0]


@implements(np.reshape)
def reshape(a: Array, shape: Any, order: str = "C") -> Array:
    if order not in ("C", "F"):
        raise InputError(
            f'{user_line()}: a gf.Array is reshaped in order "C" or "F", not {order!r}'
        )
    return a.reshape(shape) if order == "C" else a.T.reshape(np.atleast_1d(shape)[::-1]).T


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    moved, places = a._axes(source), a._axes(destination)
    if len(moved) != len(places):
        raise InputError(f"{user_line()}: np.moveaxis needs a destination for each source")
    chosen, others = (
        dict(zip(places, moved, strict=True)),
        (n for n in range(a.ndim) if n not in moved),
    )
    return a.transpose([chosen[at] if at in chosen else next(others) for at in range(a.ndim)])


@implements(np.broadcast_to)
def broadcast_to(array: Array, shape: Any) -> Array:
    return Array(build.broadcast(as_value(array), np.broadcast_shapes(shape)))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    arrays = list(map(as_array, args))
    shape = build.common_shape(*(array.shape for array in arrays))
    return tuple(broadcast_to(array, shape) for array in arrays)


def part(a: Array, axis: int, item: Any) -> Array:
    """Indexes `a` with `item` along one axis."""
    return a[(*[indexing.ALL] * normalize_axis_index(axis, a.ndim), item)]


@implements(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    return m[tuple(slice(None, None, -1 if own in m._axes(axis) else 1) for own in range(m.ndim))]


@implements(np.roll)
def roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    if any(isinstance(k, Array) for k in (shift if isinstance(shift, tuple | list) else [shift])):
        raise TypeError(
            f"{user_line()}: np.roll shifts by a plain number; for a traced one, write "
            "x[(gf.arange(n) - shift) % n]"
        )
    value = as_value(a)
    for k, own in np.broadcast(shift, axis):
        n = a.shape[own := normalize_axis_index(own, a.ndim)]
        if by := (operator.index(k) + n // 2) % max(n, 1) - n // 2:
            value = build.along(value, own, AxisMap(((own, 1),), -by, 1, "wrap"), n)
    return Array(value)


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Array:
    if isinstance(repeats, Array):
        raise TypeError(f"{user_line()}: shapes are static, so sync out the counts of np.repeat")
    a = as_array(a).ravel() if axis is None else as_array(a)
    n = a.shape[axis := normalize_axis_index(axis or 0, a.ndim)]
    if np.ndim(repeats) or repeats < 1:
        return part(a, axis, np.repeat(np.arange(n), repeats))
    by = AxisMap(((axis, 1),), 0, operator.index(repeats))
    return Array(build.along(as_value(a), axis, by, n * by.divisor))


@implements(np.tile)
def tile(A: Array, reps: Any) -> Array:
    counts = np.broadcast_shapes(reps)
    ndim = max(A.ndim, len(counts))
    value = as_value(A.reshape((1,) * (ndim - A.ndim) + A.shape))
    for axis, count in enumerate(counts, ndim - len(counts)):
        if count != 1:
            by = AxisMap(((axis, 1),), 0, 1, "modulo")
            value = build.along(value, axis, by, count * value.shape[axis])
    return Array(value)


@implements(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    cuts, n = indices_or_sections, ary.shape[axis]
    if not np.ndim(cuts):
        if cuts < 1:
            raise InputError(f"{user_line()}: an array cannot be split into {cuts} parts")
        cuts = [k * (n // cuts) + min(k, n % cuts) for k in range(1, cuts)]
    return [part(ary, axis, slice(*ends)) for ends in pairwise([0, *map(int, cuts), n])]


@implements(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise InputError(f"{user_line()}: {ary.shape[axis]} has no {len(parts)} equal parts")
    return parts


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    a = as_array(a)
    if n < 0:
        raise InputError(f"{user_line()}: np.diff has no order {n}")
    edge = tuple(
        1 if own == normalize_axis_index(axis, a.ndim) else k for own, k in enumerate(a.shape)
    )
    given = [Array(as_value(x)) for x in (prepend, a, append) if x is not None]
    if n and given[1:]:
        a = np.concatenate([x if x.ndim else broadcast_to(x, edge) for x in given], axis)
    for _ in range(n):
        later, earlier = part(a, axis, slice(1, None)), part(a, axis, slice(-1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@implements(np.gradient)
def gradient(f: Array, *varargs: Any, axis: Any = None) -> Any:
    axes, f = f._axes(axis), f if f.dtype.kind in "fc" else f.astype(np.float64)
    spacings = varargs * len(axes) if len(varargs) == 1 else varargs or (1,) * len(axes)
    if len(spacings) != len(axes) or any(map(np.ndim, spacings)):
        raise TypeError(f"{user_line()}: np.gradient takes one even spacing, or one for each axis")
    slopes = []
    for own, spacing in zip(axes, spacings, strict=True):
        if (n := f.shape[own]) < 2:
            raise InputError(f"{user_line()}: np.gradient needs two values along axis {own}")
        right, left = (
            build.along(as_value(f), own, AxisMap(((own, 1),), k, 1, "edge"), n) for k in (1, -1)
        )
        at = Array(build.view(build.iota(n), (own,), (*[1] * own, n, *[1] * (f.ndim - own - 1))))
        width = (np.where((at > 0) & (at < n - 1), 2, 1) * spacing).astype(f.real.dtype)
        slopes.append((Array(right) - Array(left)) / width)
    return tuple(slopes) if slopes[1:] else slopes[0]


FUNCTIONS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.ravel: lambda a, order="C": reshape(a, -1, order),
        np.transpose: lambda a, axes=None: a.transpose(axes),
        np.matrix_transpose: lambda x: x.mT,
        np.linalg.matrix_transpose: lambda x: x.mT,
        np.swapaxes: Array.swapaxes,
        np.expand_dims: partial(_reshaped, np.expand_dims),
        np.squeeze: partial(_reshaped, np.squeeze),
        np.atleast_1d: partial(_at_least, np.atleast_1d),
        np.atleast_2d: partial(_at_least, np.atleast_2d),
        np.atleast_3d: partial(_at_least, np.atleast_3d),
        np.flipud: lambda m: flip(m, 0),
        np.fliplr: lambda m: flip(m, 1),
        np.unstack: lambda x, *, axis=0: tuple(part(x, axis, k) for k in range(x.shape[axis])),
    }
)
