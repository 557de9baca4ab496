"""Passes arrays and numbers to a user's kernel as plain words.

Code depends only on an argument's *form*, so it is written once and launched with any words.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..codegen.ctext.source import Buffer, Source, c_type
from ..contract.errors import InputError
from ..support.arrays import is_cupy
from .emit import array_value
from .ir import Function
from .types import DTYPES, ArrayOf, Scalar, scalar_type

_MOST_DIMENSIONS = 3


class ArgumentForm(NamedTuple):
    type: Scalar | ArrayOf
    dense_axis: int | None = None
    """The axis along which an array's elements are neighbours."""


class Argument(NamedTuple):
    form: ArgumentForm
    words: list[int]
    """An array's address, shape and strides; a number's bits."""


class Strided(NamedTuple):
    """An array, as C expressions."""

    dtype: np.dtype
    data: str
    shape: list[str]
    strides: list[str]

    def value(self, source: Source) -> str:
        return array_value(source, ArrayOf(self.dtype, len(self.shape)), *self[1:])

    def element(self, at: list[str]) -> str:
        terms = (f"(int64){i} * {stride}" for i, stride in zip(at, self.strides, strict=True))
        return f"{self.data}[{' + '.join(terms)}]"

    def row(self, index: str) -> "Strided":
        start = f"({self.data} + {index} * {self.strides[0]})"
        return Strided(self.dtype, start, self.shape[1:], self.strides[1:])


def argument_names(function: Function, count: int) -> list[str]:
    """What messages call the arguments that follow the index or the unit."""
    expected = function.parameters[1:]
    if not function.parameters or count != len(expected):
        raise InputError(
            f"{function.name}({', '.join(function.parameters)}) is given its first argument by "
            f"gpuflow and needs {len(expected)} more, not {count}"
        )
    return [f"{name} of {function.name}" for name in expected]


def is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or is_cupy(value)) and value.ndim > 0


def supported_dtype(name: str, dtype: np.dtype) -> np.dtype:
    if dtype not in DTYPES:
        raise InputError(f"{name} has dtype {dtype}, which kernels do not support")
    return dtype


def as_argument(name: str, value: Any) -> Argument:
    if not is_array(value):
        return _number(name, value.get() if is_cupy(value) else value)
    dtype = supported_dtype(name, value.dtype)
    address = value.data.ptr if is_cupy(value) else value.ctypes.data
    if value.ndim > _MOST_DIMENSIONS:
        raise InputError(f"{name} has {value.ndim} dimensions; a kernel takes {_MOST_DIMENSIONS}")
    alignment = dtype.itemsize if is_cupy(value) else dtype.alignment  # they differ for complex
    if address % alignment or any(stride % dtype.itemsize for stride in value.strides):
        raise InputError(f"{name} is not aligned to its elements; pass a copy")
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries; fill them first")
    strides = [stride // dtype.itemsize for stride in value.strides]
    dense = max((axis for axis, stride in enumerate(strides) if stride == 1), default=None)
    return Argument(
        ArgumentForm(ArrayOf(dtype, value.ndim), dense), [address, *value.shape, *strides]
    )


def _number(name: str, value: Any) -> Argument:
    value = value[()] if isinstance(value, np.ndarray) else value
    if not (type_ := scalar_type(value)):
        raise InputError(
            f"{name} must be a number, or a NumPy or CuPy array, not a {type(value).__name__}"
        )
    if type_.weak and isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InputError(f"{name} is {value}, which does not fit 64 signed bits")
    words = np.zeros(_word_count(type_.dtype), np.int64)
    words.view(type_.dtype)[0] = value
    return Argument(ArgumentForm(type_), words.tolist())


def _word_count(dtype: np.dtype) -> int:
    return -(-dtype.itemsize // 8)


class Words:
    """Declares a kernel's parameters, which stand for one list of words, in order."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._places: Iterator[Buffer] = map(Buffer, count())

    def integer(self) -> str:
        return self._source.integer(next(self._places))

    def pointer(self, dtype: Any) -> str:
        return self._source.pointer(np.dtype(dtype), next(self._places))

    def strided(self, form: ArgumentForm) -> Strided:
        assert isinstance(form.type, ArrayOf)
        data, axes = self.pointer(form.type.dtype), range(form.type.ndim)
        shape, strides = ([self.integer() for _ in axes] for _ in range(2))
        if form.dense_axis is not None:
            strides[form.dense_axis] = "1"
        return Strided(form.type.dtype, data, shape, strides)

    def value(self, form: ArgumentForm) -> str:
        if isinstance(form.type, ArrayOf):
            return self.strided(form).value(self._source)
        type_ = c_type(form.type.dtype)
        words = [self.integer() for _ in range(_word_count(form.type.dtype))]
        from_bits = self._source.helper(
            f"{type_}_of_bits",
            f"FUNCTION {type_} {type_}_of_bits(int64 low, int64 high) {{ "
            f"const union {{ int64 bits[2]; {type_} value; }} both = {{{{low, high}}}}; "
            "return both.value; }",
        )
        return f"{from_bits}({words[0]}, {words[-1]})"
