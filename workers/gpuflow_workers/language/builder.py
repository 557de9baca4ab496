"""Appends steps to a block: constants, operations, checks and casts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np

from . import bounds
from .bounds import Bounds, limits
from .ir import Line
from .typed import Apply, Block, Branch, Check, Move, Overflow, Refused, Value
from .types import BOOL, FLOAT, WEAK, Scalar


def constant(number: complex, type_: Scalar | None = None) -> Value:
    type_ = type_ or WEAK[type(number)]
    if type_.dtype.kind in "biu":
        return Value(type_, bounds=Bounds(int(number.real), int(number.real)))
    return Value(type_, inexact=number)


def room_of(type_: Scalar) -> str:
    """What a number did not fit, for a message."""
    return "the 64 bits of a kernel's int" if type_.weak else str(type_)


class TypedBuilder:
    def __init__(self, line: Line) -> None:
        self.line = line
        self.block: Block = []
        self.numbers = count()
        self.checked = True
        self.types_are_certain = True
        """False while writing code for one of several types that a value may have."""

    @contextmanager
    def into(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    @contextmanager
    def when(self, test: Value) -> Iterator[None]:
        branch = Branch(test, [], [])
        self.block.append(branch)
        with self.into(branch.then):
            yield

    def variable(self, type_: Scalar, known: Bounds | None = None) -> Value:
        return Value(type_, next(self.numbers), bounds.wrapped(known, type_.dtype))

    def apply(self, ufunc: str, result: Scalar, *operands: Value) -> Value:
        """The operands have one dtype."""
        whole = operands[0].kind in "iu" and result.dtype.kind in "iu"
        known = bounds.of_result(ufunc, *(value.bounds for value in operands)) if whole else None
        target = self.variable(result, known)
        self.block.append(Apply(target, ufunc, operands))
        return target

    def negation(self, test: Value) -> Value:
        if test.constant is not None:
            return constant(not test.constant)
        return self.apply("logical_not", BOOL, test)

    def is_zero(self, value: Value) -> Value:
        return self.negation(self.convert(value, BOOL))

    def is_below(self, value: Value, limit: int) -> Value:
        """Whether an integer is below the limit."""
        if not value.bounds.low < limit <= value.bounds.high:
            return constant(value.bounds.high < limit)
        return self.apply("less", BOOL, value, constant(limit, value.type))

    def check(
        self, fails: Value, error: type[Exception], reason: str, shown: Value | None = None
    ) -> None:
        self.add_check(Check(fails, error, reason, self.line, shown))

    def add_check(self, check: Check) -> None:
        if self.checked and check.fails.constant is not False:
            self.block.append(replace(check))

    def cast(self, value: Value, type_: Scalar, strict: bool = False) -> Value:
        """As NumPy casts: its own integers wrap, unless `strict`, and Python's must fit."""
        if value.kind == "c" and type_.dtype.kind not in "bc":
            raise Refused(f"cannot make {type_} of {value.type}; take its .real or abs()")
        if type_.dtype.kind in "iu":
            strict = strict or value.type.weak or type_.weak
            if value.kind == "f":
                self._require_float_fits(value, type_, strict)
            elif strict:
                self._require_integer_fits(value, type_)
                known = value.bounds.overlap(limits(type_.dtype)) if self.checked else None
                value = replace(value, bounds=known or value.bounds)
        return self.convert(value, type_)

    def _require_integer_fits(self, value: Value, type_: Scalar) -> None:
        low, high = whole = limits(type_.dtype)
        if value.constant is None:
            reason = f"{{}} does not fit {room_of(type_)}"
            self.check(self.is_below(value, low), OverflowError, reason, value)
            self.check(self.negation(self.is_below(value, high + 1)), OverflowError, reason, value)
        elif not value.bounds.within(whole):
            self._overflow(f"{value.constant} does not fit {room_of(type_)}")

    def _overflow(self, reason: str) -> None:
        if self.types_are_certain:
            self.block.append(Overflow(reason, self.line))
        else:
            self.check(constant(True), OverflowError, reason)

    def _require_float_fits(self, value: Value, type_: Scalar, strict: bool) -> None:
        """NumPy wraps a float of its own that fits an int32. Beyond that it has no one answer."""
        low, high = limits(type_.dtype)
        if not strict:
            low, high = bounds.union([limits(type_.dtype), limits(np.dtype(np.int32))])
        if value.constant is not None and low - 1 < value.constant.real < high + 1:
            return
        real = value.type.dtype.type
        below = min(real(low - 1), np.nextafter(real(low), real(-math.inf)))
        tests = [
            self.apply(name, BOOL, value, constant(float(limit), value.type))
            for name, limit in (("greater", below), ("less", high + 1))
        ]
        with self.when(self.negation(self.apply("logical_and", BOOL, *tests))):
            self.check(self.apply("isnan", BOOL, value), ValueError, "NaN cannot be an integer")
            self.check(constant(True), OverflowError, f"a float does not fit {room_of(type_)}")

    def convert(self, value: Value, type_: Scalar) -> Value:
        """A cast with no check."""
        if value.constant is not None:
            return self._convert_constant(value.constant, value.type, type_)
        if value.type.dtype == type_.dtype:
            return value if value.type == type_ else replace(value, type=type_)
        single = type_.dtype in (np.float32, np.complex64)
        is_int = value.type.weak and value.kind in "iu"
        if single and is_int and not value.bounds.within(bounds.EXACT_IN_A_DOUBLE):
            value = self.convert(value, FLOAT)  # NumPy rounds twice too.
        target = self.variable(type_, value.bounds)
        self.block.append(Move(target, value))
        return target

    def _convert_constant(self, number: complex, old: Scalar, new: Scalar) -> Value:
        if new.dtype.kind in "iu":
            low, high = limits(new.dtype)
            whole = 0 if old.dtype.kind == "f" and not math.isfinite(number.real) else number.real
            return constant((int(whole) - low) % (high - low + 1) + low, new)
        try:
            with np.errstate(all="ignore"):
                given: object = number if old.weak else old.dtype.type(number)
                return constant(new.dtype.type(given).item(), new)
        except OverflowError:
            self._overflow("this int is too large for a float")
            return constant(0.0, new)
