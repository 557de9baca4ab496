"""Reductions and running reductions along axes."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.scans import Accumulate

from ...lines import user_line
from ...trace import build
from .. import updates
from ..array import Array, as_array, as_value
from ..dispatch import FUNCTIONS, implements, unsupported
from ..sync import known_ends
from .elementwise import inexact, where

_OF_TRUTHS = {"add": "maximum", "multiply": "minimum"}
_LOGICAL = {np.logical_or: "maximum", np.logical_and: "minimum"}


def _widened(a: Array, dtype: DTypeLike | None) -> Array:
    return a.astype(dtype if dtype is not None else np.int64 if a.dtype.kind in "bi" else a.dtype)


def _folded(
    combine: str,
    a: Array,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
) -> Array:
    terms = as_value(_widened(a, dtype))
    combine = _OF_TRUTHS[combine] if terms.dtype == bool else combine
    return Array(build.reduce(combine, terms, a._axes(axis), keepdims))


def _accumulated(
    combine: str, a: Array, axis: int | None = None, dtype: DTypeLike | None = None
) -> Array:
    terms = _widened(a.ravel() if axis is None or not a.ndim else a, dtype)
    if terms.dtype == bool:
        return _accumulated(_OF_TRUTHS.get(combine, combine), terms, axis, np.int32) > 0
    if terms.dtype.kind == "c" and combine not in _OF_TRUTHS:
        raise unsupported(f"{combine}.accumulate")
    op = Accumulate(combine, normalize_axis_index(axis or 0, terms.ndim))
    return Array(build.node(op, [as_value(terms)], terms.shape, terms.dtype))


def _cumulative(
    combine: str,
    x: Array,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Any:
    if axis is None and x.ndim > 1:
        raise InputError(f"{user_line()}: an array of shape {x.shape} needs an axis to run along")
    result = _accumulated(combine, x, axis, dtype)
    widths = [
        (int(include_initial and own == (axis or 0) % result.ndim), 0) for own in range(result.ndim)
    ]
    return np.pad(result, widths, constant_values=int(combine == "multiply"))


@implements(np.ufunc.reduce)
def reduce_(
    ufunc: np.ufunc,
    array: Array,
    axis: Any = 0,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Array:
    if ufunc in (np.add, np.multiply):
        return _folded(ufunc.__name__, array, axis, dtype, keepdims=keepdims)
    folds = {"maximum": "max", "minimum": "min", "logical_or": "any", "logical_and": "all"}
    if ufunc.__name__ not in folds:
        raise unsupported(f"{ufunc.__name__}.reduce")
    fold = getattr(Array, folds[ufunc.__name__])
    return fold(array if dtype is None else array.astype(dtype), axis, keepdims=keepdims)


@implements(np.ufunc.accumulate)
def accumulate(
    ufunc: np.ufunc, array: Array, axis: int = 0, dtype: DTypeLike | None = None
) -> Array:
    if ufunc in _LOGICAL:
        return _accumulated(_LOGICAL[ufunc], array, axis, bool)
    if ufunc in (np.maximum, np.minimum):
        dtype = dtype or array.dtype
    elif ufunc not in (np.add, np.multiply):
        raise unsupported(f"{ufunc.__name__}.accumulate")
    return _accumulated(ufunc.__name__, array, axis, dtype)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    """The length depends on the largest id, so that is fetched unless the ids are traced."""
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
    return Array(sums) + 0  # an empty bin's -0.0 becomes 0.0


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = x._axes(axis)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise InputError(f"{user_line()}: the norm {ord!r} is of one axis or two, not {len(axes)}")
    if ord == "fro":
        return vector_norm(x, axis=axis, keepdims=keepdims)
    if ord not in (1, -1, np.inf, -np.inf):
        raise TypeError(
            f"{user_line()}: gpuflow has the matrix norms 1, inf and Frobenius's, not {ord!r}; "
            "call it through gf.on_host"
        )
    sums = abs(inexact(x)).sum(axes[abs(ord) != 1], keepdims=True)
    return (sums.max if ord > 0 else sums.min)(axes, keepdims=keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = inexact(x)
    if isinstance(ord, str):
        raise InputError(f"{user_line()}: a vector has no norm {ord!r}")
    if ord == 2 and axis is None and not keepdims:
        return np.sqrt(np.vdot(x, x).real)
    if ord == 2:
        return np.sqrt((x.conj() * x).real.sum(axis, keepdims=keepdims))
    sizes = abs(x) if ord else (x != 0).astype(x.real.dtype)
    if ord in (0, 1, np.inf, -np.inf):
        fold = {np.inf: sizes.max, -np.inf: sizes.min}.get(ord, sizes.sum)
        return fold(axis, keepdims=keepdims)
    return (sizes ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


@implements(np.mean)
def mean(
    a: Array, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    terms = inexact(a if dtype is None else a.astype(dtype))
    return terms.sum(axis, keepdims=keepdims) / _count(a, axis)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    a = as_array(a)
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    weights = as_array(weights)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[own] for own in a._axes(axis)):
            raise InputError(f"{user_line()}: weights of {weights.shape} do not fit {a.shape}")
        weights = Array(build.view(as_value(weights), a._axes(axis), a.shape))
    return (inexact(a) * weights).sum(axis, keepdims=keepdims) / weights.sum(
        axis, keepdims=keepdims
    )


@implements(np.var)
def var(
    a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: Any = None
) -> Array:
    deviation = a - mean(a, axis, keepdims=True)
    squares = (deviation.conj() * deviation).real.sum(axis, keepdims=keepdims)
    return squares / max(_count(a, axis) - float(correction or ddof), 0)


@implements(np.std)
def std(
    a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: Any = None
) -> Any:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims, correction=correction))


@implements(np.nansum)
def nansum(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return where(a == a, a, a.dtype.type(0)).sum(axis, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    sums = nansum(inexact(a), axis, keepdims=keepdims)
    return sums / (a == a).sum(axis, keepdims=keepdims).astype(sums.real.dtype)


def _without_nan(
    fold: Any, worst: float, a: Array, axis: Any = None, *, keepdims: bool = False
) -> Any:
    if a.dtype.kind != "f":
        return fold(a, axis, keepdims=keepdims)
    extreme = fold(where(a == a, a, worst), axis, keepdims=keepdims)
    return where((a == a).any(axis, keepdims=keepdims), extreme, np.nan)


@implements(np.count_nonzero)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return (a != 0).sum(axis, keepdims=keepdims)


@implements(np.argmin)
def argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _first(a, a.min(axis, keepdims=True), axis, keepdims)


@implements(np.argmax)
def argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _first(a, a.max(axis, keepdims=True), axis, keepdims)


@implements(np.size)
def _count(a: Array, axis: Any = None) -> int:
    return math.prod(a.shape[own] for own in a._axes(axis))


def _first(a: Array, extreme: Array, axis: int | None, keepdims: bool) -> Array:
    """The index of the first extreme value.

    As in NumPy, a NaN counts as the extreme, and with no axis the index is into the flat array.
    """
    index: Any = np.int64(0)
    for own in a._axes(axis):
        index = index * a.shape[own] + Array(build.view(build.iota(a.shape[own]), (own,), a.shape))
    return where((a == extreme) | (a != a), index, a.size).min(axis, keepdims=keepdims)


FUNCTIONS.update(
    {
        np.sum: partial(_folded, "add"),
        np.prod: partial(_folded, "multiply"),
        np.cumsum: partial(_accumulated, "add"),
        np.cumprod: partial(_accumulated, "multiply"),
        np.cumulative_sum: partial(_cumulative, "add"),
        np.cumulative_prod: partial(_cumulative, "multiply"),
        np.nanmax: partial(_without_nan, Array.max, -np.inf),
        np.nanmin: partial(_without_nan, Array.min, np.inf),
        np.ptp: lambda a, axis=None, *, keepdims=False: (
            a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)
        ),
        np.linalg.matrix_norm: lambda x, *, keepdims=False, ord="fro": norm(
            x, ord, (-2, -1), keepdims
        ),
        np.min: Array.min,
        np.amin: Array.min,
        np.max: Array.max,
        np.amax: Array.max,
        np.any: Array.any,
        np.all: Array.all,
    }
)
