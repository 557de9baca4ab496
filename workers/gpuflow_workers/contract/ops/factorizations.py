"""Dense algebra on a stack of small matrices, which are the last two axes of an array."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import REPLICATED, Axis, Equation, StandaloneOp, Var
from ..rules import Launcher, Placer


class _OfEachMatrix(StandaloneOp):
    """A thread has a whole matrix, so only an axis of the stack may be split, or lie first."""

    def faults(self, equation: Equation) -> Iterator[str]:
        (x,) = equation.args
        stack = x.shape[:-2]
        if len(x.shape) < 2 or x.dtype.kind not in "fc":
            yield "the operand is not a stack of inexact matrices"
        elif any(var.shape[: len(stack)] != stack for var in equation.results):
            yield "a result is not stacked as the operand is"
        elif any(var.layout not in (None, x.layout) for var in equation.results):
            yield "a result does not lie as the operand does"
        elif equation.results[0].layout not in (None, REPLICATED) and x.axis >= len(stack):
            yield "a matrix is split"

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        (x,) = equation.args
        return [[(var, axis) for var in (x, *equation.results)] for axis in range(len(x.shape) - 2)]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        (x,) = equation.args
        choices = x.layout, placer.inferred_layout(equation.results[0])
        layout = next(
            (c for c in choices if c and c.split and c.axis < len(x.shape) - 2), REPLICATED
        )
        results = [var.laid_out(layout) for var in equation.results]
        return placer.keep(self, [placer.coerce(x, layout)], results)

    def word(self, equation: Equation) -> str:
        return type(self).__name__.lower()


@dataclass(frozen=True)
class Inverse(_OfEachMatrix):
    """The inverses, and whether each matrix has one: it does unless a pivot is exactly zero."""

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        (x,) = args
        with np.errstate(all="ignore"):
            is_regular = np.asarray(np.linalg.slogdet(x).sign != 0)
            regular = np.where(is_regular[..., None, None], x, np.eye(x.shape[-1], dtype=x.dtype))
            return [np.linalg.inv(regular), is_regular]

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.inverse(equation)


@dataclass(frozen=True)
class QR(_OfEachMatrix):
    """R of the reduced factorization, with LAPACK's signs, and Q if there is a second result."""

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        with np.errstate(all="ignore"):
            q, r = np.linalg.qr(args[0])
        return [r, q][: len(equation.results)]

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.qr(equation)
