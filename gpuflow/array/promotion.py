"""Calls a ufunc with the dtypes that NumPy 2 would use, in which Python's scalars are weak."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.ufuncs import PREDICATES, UFUNCS

from ..lines import user_line
from ..trace import build
from ..trace.values import Value
from .dispatch import unsupported

PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}
_LOGICAL = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)


class Operand(NamedTuple):
    source: Any
    """A `Value`, or a Python scalar, which has no dtype until its use gives it one."""
    type: Any
    """A dtype, or a Python type if it is weak."""

    @property
    def is_weak(self) -> bool:
        return not isinstance(self.type, np.dtype)

    @property
    def is_literal(self) -> bool:
        return not isinstance(self.source, Value)


def result_type(*operands: Operand) -> np.dtype:
    return supported(np.result_type(*(x.type() if x.is_weak else x.type for x in operands)))


def convert(operand: Operand, dtype: np.dtype) -> Value:
    """Casts an operand. As in NumPy, a Python integer that does not fit raises `OverflowError`."""
    if operand.is_literal:
        return build.scalar(operand.source, dtype)
    value = build.cast(operand.source, dtype)
    if operand.type is int and dtype == np.int32:
        fits = build.elementwise("equal", [build.cast(value, np.int64), operand.source], bool)
        return build.check(fits, value, OverflowError(f"{user_line()}: too large for int32"))
    return value


def as_python_would(ufunc: np.ufunc, operands: Sequence[Operand]) -> list[Operand]:
    """Retypes operands that are all Python scalars, so that True + True is 2 and 2 ** -1 is 0.5."""
    if ufunc is np.power and operands[1].is_literal and operands[1].source.real < 0:
        return [x._replace(type=float) if x.type in (bool, int) else x for x in operands]
    return [
        x._replace(type=int) if x.type is bool and ufunc not in _LOGICAL else x for x in operands
    ]


def call(ufunc: np.ufunc, operands: Sequence[Operand]) -> Value:
    name = ufunc.__name__
    library = "np" if getattr(np, name, None) is ufunc else "scipy.special"
    is_known = library == "np" or getattr(sys.modules.get(library), name, None) is ufunc
    if ufunc.nout != 1 or not is_known:
        raise unsupported(name, library if is_known else getattr(ufunc, "__module__", "ufunc"))
    dtype, result = _resolve(ufunc, operands)
    if (name, dtype.kind) not in UFUNCS:
        raise unsupported(name, library)
    values = [convert(operand, dtype) for operand in operands]
    if ufunc is np.power:
        return _power(values[0], values[1], operands[1], dtype)
    return build.elementwise(name, values, result)


def _resolve(ufunc: np.ufunc, operands: Sequence[Operand]) -> tuple[np.dtype, np.dtype]:
    """The dtype of the operands, and that of the result."""
    dtype, result = _loop_of(ufunc, *[(x.type, x.is_weak) for x in operands])
    if ufunc.__name__ in PREDICATES and dtype.kind == "i" and any(x.type is int for x in operands):
        huge = any(x.is_literal and not -(2**63) <= x.source < 2**63 for x in operands)
        dtype = np.dtype(np.float64 if huge else np.int64)  # any Python integer can be compared
    return dtype, result


@cache
def _loop_of(ufunc: np.ufunc, *kinds: tuple[Any, bool]) -> tuple[np.dtype, np.dtype]:
    """The dtypes of NumPy's inner loop.

    Each type is paired with whether it is weak, since the cache would confuse a dtype with the
    Python type that it equals.
    """
    types = [np.dtype(bool) if type_ is bool else type_ for type_, _ in kinds]
    if all(is_weak for _, is_weak in kinds):
        types[0] = result_type(*(Operand(None, type_) for type_, _ in kinds))
    dtype, *_, result = map(supported, ufunc.resolve_dtypes((*types, None)))
    return dtype, result


def _power(base: Value, exponent: Value, given: Operand, dtype: np.dtype) -> Value:
    if given.is_literal and given.source in (2, 0.5):  # as NumPy does: it is faster, and exact
        return build.elementwise("square" if given.source == 2 else "sqrt", [base], dtype)
    if dtype.kind == "i":
        error = InputError(f"{user_line()}: an integer has no negative integer power; use a float")
        ok = build.elementwise("greater_equal", [exponent, build.scalar(0, dtype)], bool)
        exponent = build.check(ok, exponent, error)
    return build.elementwise("power", [base, exponent], dtype)
