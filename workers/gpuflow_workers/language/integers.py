"""Python's ints, which have no limit, in 64 bits: the result is Python's, or there is a fault.

The low 64 bits of a sum or a product are right even if it overflows. So its check is put off until
its whole value is used, and a hash that masks it first never needs one.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from . import bounds
from .bounds import INT64, UINT64, limits
from .builder import constant, room_of
from .paths import Paths, single
from .typed import Check, Unchecked, Value
from .types import BOOL, FLOAT, INT, UNSIGNED, Scalar

COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": operator.eq, "not_equal": operator.ne, "less": operator.lt,
    "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
}  # fmt: skip
BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor"}
_MODULAR = {"add", "subtract", "multiply", "negative", "positive", "invert", *BITWISE}
"""The operations whose low 64 bits depend only on the operands' low 64 bits."""
_SHRINKING = {"floor_divide", "remainder", "right_shift", "absolute", "positive", *BITWISE}
"""The operations that work as well on unsigned words."""
_GROWING = {
    "add", "subtract", "multiply", "negative", "absolute", "floor_divide", "left_shift", "power",
}  # fmt: skip
_TOO_LARGE = f"the result does not fit {room_of(INT)}; mask it, or use np.uint64 or float"

Int = Value | Unchecked


def as_int(builder: Paths, value: Value) -> Value:
    """An integer of any dtype as Python's."""
    if value.constant is not None:
        return constant(value.bounds.low)
    return builder.convert(value, INT if value.bounds.within(INT64) else UNSIGNED)


def arithmetic(builder: Paths, name: str, *operands: Int) -> Int:
    """Divisors, shifts and exponents are already known to be valid."""
    last = operands[-1]
    if name == "remainder" and isinstance(last, Value) and is_power_of_two(last):
        name, operands = "bitwise_and", (operands[0], constant(last.bounds.low - 1))
    masks = [x for x in operands if isinstance(x, Value) and x.bounds.within(UINT64)]
    if name == "bitwise_and" and masks:
        type_ = INT if any(mask.bounds.within(INT64) for mask in masks) else UNSIGNED
        words = (builder.convert(_low_bits(operand), type_) for operand in operands)
        return as_int(builder, builder.apply(name, type_, *words))
    is_large = any(not operand.bounds.within(INT64) for operand in operands)
    if is_large and name in _SHRINKING and len(masks) == len(operands):
        words = (builder.convert(mask, UNSIGNED) for mask in masks)
        return as_int(builder, builder.apply(name, UNSIGNED, *words))
    modular = len(operands) if name in _MODULAR else int(name == "left_shift")
    exact = [builder.cast_each(operand, INT) for operand in operands[modular:]]
    return _signed(builder, name, [_in_a_word(builder, x) for x in (*operands[:modular], *exact)])


def is_power_of_two(value: Value) -> bool:
    low, high = value.bounds
    return value.kind in "iu" and low == high > 0 and low.bit_count() == 1


def _low_bits(operand: Int) -> Value:
    return operand.low_bits if isinstance(operand, Unchecked) else operand


def _in_a_word(builder: Paths, operand: Int) -> Unchecked:
    if isinstance(operand, Unchecked):
        return operand
    word = builder.convert(operand, INT)
    if operand.bounds.within(INT64):
        return Unchecked(word, word.bounds, ())
    fails = constant(True) if word.constant is not None else builder.is_below(word, 0)
    return Unchecked(word, word.bounds, (Check(fails, OverflowError, _TOO_LARGE, builder.line),))


def _signed(builder: Paths, name: str, operands: list[Unchecked]) -> Int:
    words = [operand.low_bits for operand in operands]
    checks = [check for operand in operands for check in operand.checks]
    known = bounds.of_result(name, *(operand.bounds for operand in operands))
    if name in _GROWING and not (known and known.within(INT64)):
        fails = builder.apply(f"{name}_overflows", BOOL, *words)
        checks.append(Check(fails, OverflowError, _TOO_LARGE, builder.line))
    name, words = cheaper(name, words)
    result = builder.apply(name, INT, *words)
    if not checks or not builder.checked:
        return result
    distinct = {id(check): check for check in checks}.values()
    return Unchecked(result, (known and known.overlap(INT64)) or INT64, tuple(distinct))


def cheaper(name: str, operands: list[Value]) -> tuple[str, list[Value]]:
    a, b = operands[0], operands[-1]
    if name == "power" and b.constant == 2:
        return "multiply", [a, a]
    if name == "floor_divide" and is_power_of_two(b):
        return "right_shift", [a, constant(b.bounds.low.bit_length() - 1, b.type)]
    if name == "remainder" and is_power_of_two(b):
        return "bitwise_and", [a, constant(b.bounds.low - 1, b.type)]
    return name, operands


def quotient(builder: Paths, a: Value, b: Value) -> Value:
    """Python rounds `a / b` once, even if a float cannot hold the operands."""
    if all(value.bounds.within(bounds.EXACT_IN_A_DOUBLE) for value in (a, b)):
        return builder.apply("divide", FLOAT, builder.convert(a, FLOAT), builder.convert(b, FLOAT))
    sizes = [_magnitude(builder, value) for value in (a, b)]
    size = builder.apply("rounded_quotient", FLOAT, *sizes)
    differ = builder.apply("not_equal", BOOL, builder.is_below(a, 0), builder.is_below(b, 0))
    return single(builder.choose(differ, [size, builder.apply("negative", FLOAT, size)]))


def _magnitude(builder: Paths, value: Value) -> Value:
    if value.constant is not None:
        return builder.cast(constant(abs(value.bounds.low)), UNSIGNED)
    if value.bounds.low < 0:
        value = builder.apply("absolute", INT, value)
    return builder.convert(value, UNSIGNED)


def compare(builder: Paths, name: str, result: Scalar, a: Value, b: Value) -> Value:
    """Compares integers exactly, whatever their dtypes, as NumPy does."""
    holds = COMPARISONS[name]
    if not a.bounds.overlap(b.bounds) or (a.constant is not None and b.constant is not None):
        return constant(holds(a.bounds.low, b.bounds.low), result)
    for type_ in (Scalar(np.dtype(np.int32)), INT, UNSIGNED):
        if a.bounds.within(limits(type_.dtype)) and b.bounds.within(limits(type_.dtype)):
            return builder.apply(name, result, builder.convert(a, type_), builder.convert(b, type_))
    signed, if_negative = (a, holds(-1, 0)) if a.bounds.low < 0 else (b, holds(0, -1))
    words = (builder.convert(value, UNSIGNED) for value in (a, b))
    options = [builder.apply(name, result, *words), constant(if_negative, result)]
    return single(builder.choose(builder.is_below(signed, 0), options))


def rounding_error(builder: Paths, value: Value) -> Value:
    """An int with the sign of `value - float(value)`."""
    rounded = builder.convert(value, FLOAT)
    if rounded.constant is not None:
        return constant(value.bounds.low - int(rounded.constant.real))
    return builder.apply(f"rounding_of_{value.type.dtype}", INT, value)
