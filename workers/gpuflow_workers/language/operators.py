"""Python's operators: by Python's rules among Python numbers, and otherwise by NumPy's."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from ..contract.ops.ufuncs import UFUNCS
from . import integers
from .bounds import EXACT_IN_A_DOUBLE
from .builder import constant
from .integers import BITWISE, COMPARISONS
from .paths import Paths, single
from .typed import Number, Refused, Unchecked, Value
from .types import BOOL, COMPLEX, DTYPES, FLOAT, Scalar

_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod,
    "power": operator.pow, "left_shift": operator.lshift, "right_shift": operator.rshift,
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "negative": operator.neg, "positive": operator.pos, "invert": operator.invert,
    "absolute": operator.abs, **COMPARISONS,
}  # fmt: skip
_ORDERINGS = {"less", "less_equal", "greater", "greater_equal"}
_DIVISIONS = {"divide", "floor_divide", "remainder"}
_LARGEST_FOLDED_EXPONENT = 1024
TOO_LARGE_FOR_A_FLOAT = "the result is too large for a float"


def operate(builder: Paths, name: str, *operands: Number) -> Number:
    return builder.each(partial(_operate, builder, name), *operands, lazy=True)


def _operate(builder: Paths, name: str, *given: Value | Unchecked) -> Number:
    values = [x for x in given if isinstance(x, Value)]
    weak = all(value.type.weak for value in values)
    if weak and len(values) == len(given) and (folded := _folded(name, values)):
        return folded
    if weak and name not in COMPARISONS and all(value.kind in "biu" for value in values):
        return _of_ints(builder, name, *given)
    operands = [single(builder.settled(x)) for x in given]
    # An np.float64 is a float, so a Python complex on its left does the operation itself.
    if [value.type for value in operands] == [COMPLEX, Scalar(FLOAT.dtype)]:
        weak = name not in _ORDERINGS
    if weak and any(value.kind in "fc" for value in operands):
        return _of_floats(builder, name, operands)
    return call_ufunc(builder, name, operands, weak)


def call_ufunc(builder: Paths, name: str, operands: Sequence[Value], weak: bool = False) -> Value:
    if name in COMPARISONS and all(value.kind in "biu" for value in operands):
        return integers.compare(builder, name, Scalar(BOOL.dtype, weak), *operands)
    dtype, result = _resolve(name, operands)
    cast = [builder.cast(value, Scalar(dtype, weak)) for value in operands]
    if name == "power" and dtype.kind == "i":
        reason = "a NumPy integer cannot be raised to the power {}; make it a float first"
        builder.check(builder.is_below(cast[1], 0), ValueError, reason, cast[1])
    name, cast = integers.cheaper(name, cast)
    return builder.apply(name, Scalar(result, weak), *cast)


def _resolve(name: str, operands: Sequence[Value]) -> tuple[np.dtype, np.dtype]:
    """The dtypes that NumPy computes in and returns."""
    given = [v.type.python if v.type.weak and v.kind != "b" else v.type.dtype for v in operands]
    with suppress(TypeError):
        *inputs, result = getattr(np, name).resolve_dtypes((*given, None))
        if len(set(inputs)) == 1 and inputs[0] in DTYPES and (name, inputs[0].kind) in UFUNCS:
            return inputs[0], result
    raise _undefined(name, operands)


def _undefined(name: str, operands: Sequence[Value]) -> Refused:
    types = " and ".join(str(value.type) for value in operands)
    return Refused(f"{name} is not defined for {types}")


def _folded(name: str, operands: Sequence[Value]) -> Value | None:
    numbers = [value.constant for value in operands]
    grows = name in ("power", "left_shift") and operands[1].kind in "iu"
    if None in numbers or (grows and operands[1].bounds.low > _LARGEST_FOLDED_EXPONENT):
        return None
    with suppress(ArithmeticError, TypeError, ValueError):
        return constant(_IN_PYTHON[name](*numbers))
    return None


def _of_ints(builder: Paths, name: str, *given: Value | Unchecked) -> Number:
    bools = [x for x in given if isinstance(x, Value) and x.kind == "b"]
    if name in BITWISE and len(bools) == len(given):
        return builder.apply(name, BOOL, *bools)
    a, *rest = (integers.as_int(builder, x) if isinstance(x, Value) else x for x in given)
    if name not in (*_DIVISIONS, "left_shift", "right_shift", "power"):
        return integers.arithmetic(builder, name, a, *rest)
    b = single(builder.settled(rest[0]))
    if name == "power":
        base = single(builder.settled(a))
        return builder.either(
            builder.is_below(b, 0),
            lambda: _of_floats(builder, name, [builder.convert(base, FLOAT), b]),
            lambda: integers.arithmetic(builder, name, base, b),
        )
    if name in _DIVISIONS:
        _require_divisor(builder, b)
    else:
        builder.check(builder.is_below(b, 0), ValueError, "cannot shift by {} bits", b)
    if name == "divide":
        return integers.quotient(builder, single(builder.settled(a)), b)
    return integers.arithmetic(builder, name, a, b)


def _require_divisor(builder: Paths, value: Value) -> None:
    builder.check(builder.is_zero(value), ZeroDivisionError, "division by zero")


def _of_floats(builder: Paths, name: str, given: list[Value]) -> Value:
    """An operation on Python numbers, at least one of which is a float or a complex."""
    type_ = COMPLEX if any(value.kind == "c" for value in given) else FLOAT
    if type_ == COMPLEX and name in _ORDERINGS:
        raise _undefined(name, given)
    _resolve(name, given)
    if name in _DIVISIONS:
        _require_divisor(builder, given[1])
    operands = [builder.convert(value, type_) for value in given]
    result = call_ufunc(builder, name, operands, weak=True)
    if name in COMPARISONS:
        return _with_ties_broken(builder, name, result, given, operands)
    if name == "power":
        _check_power(builder, result, *operands)
    elif name == "absolute" and type_ == COMPLEX:
        with where_not_finite(builder, result, operands):
            builder.check(constant(True), OverflowError, TOO_LARGE_FOR_A_FLOAT)
    return result


def _with_ties_broken(
    builder: Paths, name: str, result: Value, given: list[Value], rounded: list[Value]
) -> Value:
    """Python compares an int with a float exactly, which matters only if it rounds to that."""
    large = [v.kind in "iu" and not v.bounds.within(EXACT_IN_A_DOUBLE) for v in given]
    if not any(large):
        return result
    errors = [
        integers.rounding_error(builder, value) if is_large else constant(0)
        for value, is_large in zip(given, large, strict=True)
    ]
    options = [result, integers.compare(builder, name, BOOL, *errors)]
    return single(builder.choose(builder.apply("equal", BOOL, *rounded), options))


def _check_power(builder: Paths, result: Value, base: Value, exponent: Value) -> None:
    of_zero = "0 cannot be raised to a negative or complex power"
    if result.kind == "c":
        with builder.when(builder.is_zero(base)):
            imaginary = builder.apply("imag", FLOAT, exponent)
            builder.check(builder.convert(imaginary, BOOL), ZeroDivisionError, of_zero)
    with where_not_finite(builder, result, [base, exponent]):
        builder.check(builder.is_zero(base), ZeroDivisionError, of_zero)
        if result.kind == "f":
            reason = "a negative float to a fractional power is complex; write complex(x) ** y"
            builder.check(builder.apply("isnan", BOOL, result), ValueError, reason)
        builder.check(constant(True), OverflowError, TOO_LARGE_FOR_A_FLOAT)


@contextmanager
def where_not_finite(builder: Paths, result: Value, operands: Sequence[Value]) -> Iterator[None]:
    """A branch for a result that is not finite although the operands are."""
    with builder.when(builder.negation(builder.apply("isfinite", BOOL, result))):
        finite = [builder.apply("isfinite", BOOL, value) for value in operands]
        with builder.when(builder.apply("logical_and", BOOL, finite[0], finite[-1])):
            yield
