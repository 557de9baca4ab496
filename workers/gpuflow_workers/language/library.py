"""The functions that a kernel can call besides other kernels."""

import builtins
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..contract.ops.ufuncs import ARITY, PREDICATES, UFUNCS
from . import bounds
from .builder import constant
from .integers import as_int
from .operators import TOO_LARGE_FOR_A_FLOAT, call_ufunc, operate, where_not_finite
from .paths import Paths, is_fixed, variants
from .typed import Length, Mixed, Number, Object, Reference, Refused, Value, describe, scalar
from .types import BOOL, COMPLEX, DTYPES, FLOAT, INT, ArrayOf, Scalar

_SAME_NAME = (
    "cbrt copysign cos cosh degrees exp exp2 expm1 fabs fmod hypot isfinite isinf isnan log10 "
    "log1p log2 nextafter radians sin sinh sqrt tan tanh"
)
_MATH = {
    **{name: name for name in _SAME_NAME.split()},
    **{f"a{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{name: name for name in ("erf", "erfc", "gamma")},
    "lgamma": "gammaln",
    "pow": "power",
}
_NEVER_RAISE = {
    "asinh", "atan", "atan2", "cbrt", "copysign", "degrees", "erf", "erfc", "fabs", "hypot",
    "isfinite", "isinf", "isnan", "nextafter", "radians", "tanh",
}  # fmt: skip
_MAY_OVERFLOW = {"cosh", "exp", "exp2", "expm1", "gamma", "lgamma", "pow", "sinh"}


class LibraryEntry(NamedTuple):
    original: object
    counts: range
    """How many arguments it takes."""
    build: Callable[..., Number]


def length(builder: Paths, item: Object, axis: int = 0) -> Value:
    if isinstance(item, tuple):
        return constant(len(item))
    if not (isinstance(item, Reference) and isinstance(item.type, ArrayOf)):
        raise Refused(f"{describe(item)} has no length")
    return extent(builder, item, axis) if item.local_length is None else constant(item.local_length)


def extent(builder: Paths, item: Reference, axis: int) -> Value:
    target = builder.variable(INT, bounds.LENGTH)
    builder.block.append(Length(target, item, axis))
    return target


def _of_values(build: Callable[..., Number], builder: Paths, *items: Object) -> Number:
    return builder.each(partial(build, builder), *map(scalar, items))


def _cast(type_: Scalar, builder: Paths, value: Value) -> Value:
    return builder.cast(value, type_)


def _bool(builder: Paths, item: Object) -> Value:
    return builder.truth(scalar(item))


def _int(builder: Paths, value: Value) -> Value:
    if value.kind == "f" and value.constant is not None and math.isfinite(value.constant.real):
        return constant(int(value.constant.real))
    return as_int(builder, value) if value.kind in "biu" else builder.cast(value, INT)


def _absolute(builder: Paths, item: Object) -> Number:
    return operate(builder, "absolute", scalar(item))


def _complex(builder: Paths, first: Value, second: Value | None = None) -> Value:
    if second is None:
        return builder.cast(first, COMPLEX)
    parts = [builder.cast(builder.cast(part, FLOAT), COMPLEX) for part in (first, second)]
    return builder.apply("complex", COMPLEX, *parts)


def _extreme(name: str, builder: Paths, *items: Object) -> Number:
    """Keeps the earlier of two unless the later beats it, which is what Python does with NaN."""

    def better(best: Number, other: Number) -> Number:
        pair = [builder.settled(best), builder.settled(other)]
        beats = operate(builder, "less" if name == "minimum" else "greater", *pair[::-1])
        result = builder.choose(builder.truth(beats), pair)
        each = [variants(item).values() for item in pair]
        if any(value.kind not in "iu" for values in each for value in values):
            return result
        ranges = [bounds.union(value.bounds for value in values) for values in each]
        return _narrowed(result, bounds.of_result(name, *ranges) or bounds.UNKNOWN)

    candidates = items if len(items) > 1 else items[0]
    if not isinstance(candidates, tuple) or not candidates:
        raise Refused("min and max take two or more numbers, or a tuple of them")
    return reduce(better, map(scalar, candidates))


def _narrowed(item: Number, known: bounds.Bounds) -> Number:
    each = tuple(
        value
        if is_fixed(value)
        else replace(value, bounds=value.bounds.overlap(known) or value.bounds)
        for value in variants(item).values()
    )
    return Mixed(item.tag, each) if isinstance(item, Mixed) else each[0]


def _whole(original: Callable[..., int], ufunc: str, builder: Paths, value: Value) -> Value:
    if value.kind == "c":
        raise Refused(f"{original.__name__} is not defined for {value.type}")
    try:
        original(value.type.python() if value.type.weak else value.type.dtype.type())
    except TypeError:
        raise Refused(f"{original.__name__} is not defined for {value.type}; use int()") from None
    if original is not round and not value.type.weak and value.kind in "iu":
        # NumPy's integers have no methods for these, so Python takes them as floats.
        value = (
            value if value.bounds.within(bounds.EXACT_IN_A_DOUBLE) else _cast(FLOAT, builder, value)
        )
    if value.kind == "f":
        value = builder.apply(ufunc, value.type, value)
    return _int(builder, value)


def _math(name: str, builder: Paths, *values: Value) -> Value:
    operands, ufunc = [builder.cast(value, FLOAT) for value in values], _MATH.get(name, name)
    if all(map(is_fixed, operands)):
        with suppress(ArithmeticError, ValueError):
            return constant(getattr(math, name)(*(value.constant for value in operands)))
    result = builder.apply(ufunc, BOOL if ufunc in PREDICATES else FLOAT, *operands)
    if name not in _NEVER_RAISE:
        _check_math(builder, name, result, operands)
    return result


def _check_math(builder: Paths, name: str, result: Value, operands: list[Value]) -> None:
    """`math` raises where C makes a NaN of numbers, or an infinity of finite ones."""
    outside, x = f"math.{name} is not defined for this value", operands[0]
    with builder.when(builder.apply("isnan", BOOL, result)):
        defined = [builder.apply("equal", BOOL, value, value) for value in operands]
        fails = builder.apply("logical_and", BOOL, defined[0], defined[-1])
        builder.check(fails, ValueError, outside)
    if name in ("acos", "asin", "cos", "fmod", "sin", "sqrt", "tan"):
        return
    with where_not_finite(builder, result, operands):
        if name == "lgamma":
            builder.check(builder.apply("less", BOOL, x, constant(0.0)), ValueError, outside)
        at_a_pole = builder.is_zero(x) if name in _MAY_OVERFLOW else constant(True)
        builder.check(at_a_pole, ValueError, outside)
        builder.check(constant(name in _MAY_OVERFLOW), OverflowError, TOO_LARGE_FOR_A_FLOAT)


def _log(builder: Paths, *values: Value) -> Number:
    logarithms = [_math("log", builder, value) for value in values]
    return operate(builder, "divide", *logarithms) if len(values) == 2 else logarithms[0]


def _ufunc(name: str, builder: Paths, *values: Value) -> Value:
    return call_ufunc(builder, name, values)


def _entries() -> dict[str, LibraryEntry]:
    entries = {}

    def add(
        module: ModuleType, name: str, build: Callable[..., Number], least: int, most: int
    ) -> None:
        key = f"{module.__name__}.{name}".removeprefix("builtins.")
        entries[key] = LibraryEntry(getattr(module, name), range(least, most + 1), build)

    def add_typed(
        module: ModuleType, name: str, build: Callable[..., Number], least: int = 1, most: int = 0
    ) -> None:
        """`build` takes values of one type each."""
        add(module, name, partial(_of_values, build), least, most or least)

    add(builtins, "bool", _bool, 1, 1)
    add(builtins, "abs", _absolute, 1, 1)
    add(builtins, "len", length, 1, 1)
    add(builtins, "min", partial(_extreme, "minimum"), 1, 255)
    add(builtins, "max", partial(_extreme, "maximum"), 1, 255)
    add_typed(builtins, "int", _int)
    add_typed(builtins, "float", partial(_cast, FLOAT))
    add_typed(builtins, "complex", _complex, 1, 2)
    add_typed(builtins, "round", partial(_whole, round, "rint"))
    add_typed(math, "log", _log, 1, 2)
    for name in ("floor", "ceil", "trunc"):
        add_typed(math, name, partial(_whole, getattr(math, name), name))
    for name, ufunc in _MATH.items():
        add_typed(math, name, partial(_math, name), ARITY.get(ufunc) or getattr(np, ufunc).nin)
    for dtype in DTYPES:
        add_typed(np, dtype.name, partial(_cast, Scalar(dtype)))
    for name in sorted({name for name, _ in UFUNCS} - set(ARITY)):
        add_typed(np, name, partial(_ufunc, name), getattr(np, name).nin)
    return entries


FUNCTIONS = _entries()


def name_of(function: object) -> str | None:
    return next((name for name, entry in FUNCTIONS.items() if entry.original is function), None)
