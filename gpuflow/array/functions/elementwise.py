"""Functions of each element that are not ufuncs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...lines import user_line
from ...trace import build
from ..array import Array, as_array, as_operand, as_value
from ..dispatch import FUNCTIONS, implements
from ..promotion import convert, result_type


@implements(np.where)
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


@implements(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Array:
    return as_array(a).clip(a_min if min is None else min, a_max if max is None else max)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    a, b = as_array(a), inexact(as_array(b))
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (a != a) & (b != b) if equal_nan else close


def inexact(a: Array) -> Array:
    return a if a.dtype.kind in "fc" else a.astype(np.float64)


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise InputError(f"{user_line()}: np.select needs a choice for each condition")
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = where(condition, choice, default)
    return default


@implements(np.round, np.around)
def round_(a: Array, decimals: int = 0) -> Any:
    if a.dtype.kind == "c":
        return _complex(round_(a.real, decimals), round_(a.imag, decimals), a.dtype)
    if a.dtype.kind != "f" and decimals >= 0:
        return a
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale
    return rounded.astype(a.dtype)


@implements(np.nan_to_num)
def nan_to_num(
    x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    if not copy:
        raise TypeError(f"{user_line()}: arrays are immutable; write x = np.nan_to_num(x)")
    if x.dtype.kind == "c":
        real, imag = (nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag))
        return _complex(real, imag, x.dtype)
    if x.dtype.kind != "f":
        return x
    most = np.finfo(x.dtype).max
    choices = nan, most if posinf is None else posinf, -most if neginf is None else neginf
    return select([x != x, x == np.inf, x == -np.inf], choices, x).astype(x.dtype)


def _complex(real: Array, imag: Array, dtype: np.dtype) -> Array:
    return Array(
        build.elementwise("complex", [as_value(real, dtype), as_value(imag, dtype)], dtype)
    )


@implements(np.angle)
def angle(z: Array, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag, z.real)
    return radians * (180 / np.pi) if deg else radians


@implements(np.sinc)
def sinc(x: Array) -> Array:
    turned: Any = np.pi * x
    return where(x == 0, 1, np.sin(turned) / turned)


@implements(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = Array(as_value(a)), Array(as_value(b))
    return ufunc(a[(..., *[None] * b.ndim)], b)


FUNCTIONS.update(
    {
        np.astype: Array.astype,
        np.copy: Array.copy,
        np.real: lambda val: val.real,
        np.imag: lambda val: val.imag,
        np.divmod: lambda x1, x2: divmod(as_array(x1), x2),
        np.isposinf: lambda x: x == np.inf,
        np.isneginf: lambda x: x == -np.inf,
        np.iscomplexobj: lambda x: x.dtype.kind == "c",
        np.isrealobj: lambda x: x.dtype.kind != "c",
        np.result_type: lambda *given: np.result_type(
            *(x.dtype if isinstance(x, Array) else x for x in given)
        ),
        np.allclose: lambda *args, **options: isclose(*args, **options).all(),
    }
)
