"""Dense algebra on a stack of small matrices, which are the last two axes of an array."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import REPLICATED, Axis, Equation, StandaloneOp, Var
from ..rules import Launcher, Placer


class _OfEachMatrix(StandaloneOp):
    """An operation on each matrix of a stack. Only an axis of the stack may be split.

    A second operand is stacked as the first is, or is one matrix for all.
    """

    def _stacked(self, equation: Equation) -> list[Var]:
        ndim = len(equation.args[0].shape)
        return [*(var for var in equation.args if len(var.shape) == ndim), *equation.results]

    def faults(self, equation: Equation) -> Iterator[str]:
        x, stacked = equation.args[0], self._stacked(equation)
        stack = x.shape[:-2]
        if len(x.shape) < 2 or x.dtype.kind not in "fc":
            yield "the operand is not a stack of inexact matrices"
        elif any(var.shape[: len(stack)] != stack for var in stacked):
            yield "an array is not stacked as the operand is"
        elif stacked[-1].layout and len({(var.axis, var.split) for var in stacked}) > 1:
            yield "an array does not lie as the operand does"
        elif stacked[-1].layout and x.split and x.axis >= len(stack):
            yield "a matrix is split"

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        stacked = self._stacked(equation)
        return [[(var, axis) for var in stacked] for axis in range(len(stacked[0].shape) - 2)]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        x, stacked = equation.args[0], self._stacked(equation)
        choices = x.layout, placer.inferred_layout(equation.results[0])
        layout = next(
            (c for c in choices if c and c.split and c.axis < len(x.shape) - 2), REPLICATED
        )
        args = [
            placer.coerce(var, layout) if var in stacked else placer.replicated(var)
            for var in equation.args
        ]
        return placer.keep(self, args, [var.laid_out(layout) for var in equation.results])

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.factorize(equation)

    def word(self, equation: Equation) -> str:
        return type(self).__name__.lower()


@dataclass(frozen=True)
class Solve(_OfEachMatrix):
    """Takes `(a, b)`, and gives the solutions and whether each matrix had no zero pivot."""

    @np.errstate(all="ignore")
    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        a, b = args
        is_regular = np.asarray(np.linalg.slogdet(a).sign != 0)
        regular = np.where(is_regular[..., None, None], a, np.eye(a.shape[-1], dtype=a.dtype))
        return [np.linalg.solve(regular, b), is_regular]


@dataclass(frozen=True)
class Determinant(_OfEachMatrix):
    """The determinants, or with two results their signs and the logarithms of their magnitudes."""

    @np.errstate(all="ignore")
    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        found = np.linalg.slogdet(*args) if equation.results[1:] else [np.linalg.det(*args)]
        return list(map(np.asarray, found))


@dataclass(frozen=True)
class Cholesky(_OfEachMatrix):
    """The lower factors, from the lower triangles, and whether each matrix is positive definite."""

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        (x,) = args
        factors, is_definite = np.zeros(x.shape, x.dtype), np.zeros(x.shape[:-2], bool)
        for at in np.ndindex(is_definite.shape):
            with suppress(np.linalg.LinAlgError):
                factors[at], is_definite[at] = np.linalg.cholesky(x[at]), True
        return [factors, is_definite]


@dataclass(frozen=True)
class QR(_OfEachMatrix):
    """R of the reduced factorization, with LAPACK's signs, and Q if there is a second result."""

    @np.errstate(all="ignore")
    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        q, r = np.linalg.qr(args[0])
        return [r, q][: len(equation.results)]
