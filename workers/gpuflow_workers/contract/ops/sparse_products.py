"""The values of sparse x sparse, for a pattern that is known."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.sparse import csr_array

from ..analyses import STORED_ENTRIES, ProductPatterns, exchanged
from ..csr import product_at
from ..ir import AnalysedOp, Axis, Equation, Layout, Op, StandaloneOp, Var
from ..rules import Launcher, Namer, Placer
from .transfers import received

_TYPICAL_HALO = 8192


@dataclass(frozen=True)
class SparseProduct(Op):
    """Takes `(A, its values, B, its values, C)`, and gives the values of `A @ B` on pattern C."""

    is_placed = False

    def faults(self, equation: Equation) -> Iterator[str]:
        left, a, right, b, pattern = equation.args
        if not all(var.is_pattern for var in (left, right, pattern)):
            yield "it needs three patterns"
        elif (left.shape[1], *pattern.shape) != (right.shape[0], left.shape[0], right.shape[1]):
            yield "the patterns' shapes do not fit a product"
        if not a.dtype == b.dtype == equation.result.dtype:
            yield "the values differ in dtype"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        a, b = (csr_array((v, x.indices, x.indptr), x.shape) for x, v in (args[:2], args[2:4]))
        return product_at(a, b, args[4])

    def bound(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        variables = *equation.args, equation.result
        pairs = zip(variables[::2], variables[1::2], strict=True)
        return [[(pattern, STORED_ENTRIES), (values, 0)] for pattern, values in pairs]

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        return ()

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        """Each rank computes the rows of the product that it has of A."""
        left, right, pattern = map(placer.pattern, equation.args[::2])
        via, result = ProductPatterns(left.input, right.input, pattern.input), equation.result
        args = [
            placer.coerce(values, Layout(0, factor.stored.entries))
            for values, factor in zip(equation.args[1::2], (left, right), strict=True)
        ]
        if placer.ranks > 1:
            args.append(received(placer, args[1], via, _TYPICAL_HALO))
        made = wanted = Layout(0, pattern.stored.entries)
        if pattern.stored.rows != left.stored.rows:
            made = Layout(0, exchanged(via, "made", result.shape[0]))
        (values,) = placer.keep(MultiplyRows(via), args, [result.laid_out(made)])
        return [placer.coerce(values, wanted)]

    def text(self, namer: Namer, equation: Equation) -> str:
        return "{}({}) @ {}({}) at {}".format(*map(namer.name, equation.args))


@dataclass(frozen=True)
class MultiplyRows(AnalysedOp, StandaloneOp):
    """A rank's part of a `SparseProduct`, from the factors' values and any halo of the second."""

    def faults(self, equation: Equation) -> Iterator[str]:
        if not all(var.split for var in (*equation.args, equation.result)):
            yield "the values are not split with the rows"

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.sparse_product(self.via, equation)

    def word(self, equation: Equation) -> str:
        return "sparse product"

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"sparse_product({namer.names(equation.args)})"
