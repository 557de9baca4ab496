"""Operations that make each element from the same element of their operands."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from ..ir import Axes, Equation, Op
from ..rules import Index, Namer, Writer
from .special import SPECIAL


@dataclass(frozen=True)
class Const(Op):
    """A whole number that the compiler needs. The user's scalars are inputs instead."""

    value: int

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return ()

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return self.value

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        return writer.constant(self.value, equation.result.dtype)

    def text(self, namer: Namer, equation: Equation) -> str:
        return str(self.value)


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on."""

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return ()

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return np.arange(equation.result.shape[0])

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        return writer.id_of(index[0])


@dataclass(frozen=True)
class Map(Op):
    """A ufunc by name, "where", or "copy", which also casts, transposes and broadcasts."""

    function: str
    axes: tuple[Axes, ...]

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return self.axes

    def faults(self, equation: Equation) -> Iterator[str]:
        yield from super().faults(equation)
        if len({arg.dtype for arg in equation.args[self.function == "where" :]}) > 1:
            yield "the operands differ in dtype"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        labels = len(equation.result.shape)
        operands = [align(*pair, labels) for pair in zip(args, self.axes, strict=True)]
        if self.function == "copy":
            return operands[0]
        library = import_module("scipy.special") if self.function in SPECIAL else np
        return getattr(library, self.function)(*operands)

    def updates(self, equation: Equation) -> bool:
        result = equation.result
        return (
            self.function == "copy"
            and self == identity(len(result.shape))
            and equation.args[0].dtype == result.dtype
        )

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        operands, dtype = writer.operands(equation, index), equation.args[0].dtype
        if self.function == "copy":
            return writer.cast(operands[0], dtype, equation.result.dtype)
        if self.function == "where":
            return "{} ? {} : {}".format(*operands)
        return writer.call(self.function, dtype, *operands)

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"{self.function}({namer.indexed(equation)})"


def identity(ndim: int) -> Map:
    return Map("copy", (tuple(range(ndim)),))


def align(array: np.ndarray, axes: Axes, labels: int) -> np.ndarray:
    """The array with one axis for each label, in order, of length 1 where it has no such axis.

    A scalar is returned as it is.
    """
    if not axes or axes == tuple(range(labels)):
        return array
    own = [label for label in axes if label is not None]
    array = array[tuple(0 if label is None else slice(None) for label in axes)]
    array = np.transpose(array, np.argsort(own))
    return np.expand_dims(array, [label for label in range(labels) if label not in own])
