"""Appends steps to a block: constants, casts, and the values that stand where paths merge."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

import numpy as np

from . import bounds
from .bounds import Bounds
from .ir import Line
from .typed import Apply, Block, Choose, Move, Overflow, Refused, Value
from .types import BOOL, FLOAT, INT, WEAK, Scalar

_EXACT_IN_A_DOUBLE = Bounds(-(2**53), 2**53)


def constant(number: complex, type_: Scalar | None = None) -> Value:
    type_ = type_ or WEAK[type(number)]
    if type_.dtype.kind in "biu":
        return Value(type_, bounds=Bounds(int(number.real), int(number.real)))
    return Value(type_, inexact=number)


def common_type(values: Sequence[Value]) -> Scalar:
    """Of a value that is one of these, depending on the path taken."""
    if all(value.type.weak for value in values):
        return Scalar(np.result_type(*(value.type.dtype for value in values)), weak=True)
    dtype = np.result_type(*(v.type.python() if v.type.weak else v.type.dtype for v in values))
    if dtype.kind in "iu" and any(v.type.weak and _may_outgrow(v.bounds, dtype) for v in values):
        if dtype.itemsize == 8:
            raise Refused(f"mixes np.{dtype} on one path with an int that does not fit it")
        return Scalar(INT.dtype)
    return Scalar(dtype)


def _may_outgrow(known: Bounds, dtype: np.dtype) -> bool:
    """An int of which nothing is known, such as a hash's seed, is trusted to fit 32 bits."""
    whole = bounds.limits(dtype)
    outside = [end for end in known if not whole.low <= end <= whole.high]
    if dtype.itemsize < 4 or known.low == known.high:
        return bool(outside)
    return any(abs(end) < bounds.LENGTH.high // 2 for end in outside)


class Builder:
    def __init__(self, line: Line) -> None:
        self.line = line
        self.block: Block = []
        self.numbers = count()

    @contextmanager
    def into(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    def variable(self, type_: Scalar, known: Bounds | None = None) -> Value:
        return Value(type_, next(self.numbers), bounds.wrapped(known, type_.dtype))

    def apply(self, ufunc: str, result: Scalar, *operands: Value) -> Value:
        """The operands have one dtype."""
        whole = operands[0].kind in "iu" and result.dtype.kind in "iu"
        known = bounds.of_result(ufunc, *(value.bounds for value in operands)) if whole else None
        target = self.variable(result, known)
        self.block.append(Apply(target, ufunc, operands))
        return target

    def truth(self, value: Value) -> Value:
        return self.cast(value, BOOL)

    def cast(self, value: Value, type_: Scalar) -> Value:
        if value.kind == "c" and type_.dtype.kind not in "bc":
            raise Refused(f"cannot make {type_} of {value.type}; take its .real or abs()")
        if value.constant is not None:
            with suppress(OverflowError, ValueError), np.errstate(all="ignore"):
                return self._cast_constant(value, value.constant, type_)
        if value.type.dtype == type_.dtype:
            return value if value.type == type_ else replace(value, type=type_)
        single = type_.dtype in (np.float32, np.complex64)
        if single and value.type == INT and not value.bounds.within(_EXACT_IN_A_DOUBLE):
            value = self.cast(value, FLOAT)  # NumPy rounds twice too.
        target = self.variable(type_, value.bounds)
        self.block.append(Move(target, value))
        return target

    def _cast_constant(self, value: Value, number: complex, type_: Scalar) -> Value:
        if type_.dtype.kind not in "iu":
            return constant(type_.dtype.type(number).item(), type_)
        whole, (low, high) = int(number.real), bounds.limits(type_.dtype)
        if value.type == INT and not type_.weak and not low <= whole <= high:
            self.block.append(Overflow(f"{whole} does not fit {type_}", self.line))
        return constant((whole - low) % (high - low + 1) + low, type_)

    def common(self, values: Sequence[Value]) -> Value:
        """A variable that can hold any of them."""
        return self.variable(common_type(values), bounds.union(value.bounds for value in values))

    def merge(self, values: Sequence[Value], paths: Sequence[Block]) -> Value:
        """Each path, at its end, sets the result to its own value."""
        target = self.common(values)
        for value, path in zip(values, paths, strict=True):
            with self.into(path):
                path.append(Move(target, self.cast(value, target.type)))
        return target

    def choose(self, position: Value, options: Sequence[Value]) -> Value:
        if position.constant is not None:
            return options[position.bounds.low]
        target = self.common(options)
        cast = tuple(self.cast(option, target.type) for option in options)
        self.block.append(Choose(target, position, cast))
        return target
