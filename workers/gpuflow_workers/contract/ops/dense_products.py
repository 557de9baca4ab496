"""The reductions that are products of dense matrices, as BLAS sees them."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from ..ir import Axes, Equation, Rows, Var
from ..rules import Launcher
from .reductions import Reduce, Unfused

Group = tuple[int, ...]
"""Labels that are adjacent in memory, from the longest stride on, and so count as one."""


class Matrices(NamedTuple):
    """`result[stack, m, n]` is the sum over k of `first[stack, m, k] * second[stack, k, n]`."""

    stack: Group
    m: Group
    n: Group
    k: Group
    contiguous: tuple[Group, ...]
    """The group that is contiguous in each of the two operands and the result."""

    @staticmethod
    def extent(equation: Equation, group: Group) -> int:
        return prod(equation.extents[label] for label in group)


def as_matrices(equation: Equation, op: Reduce, rows: Rows) -> Matrices | None:
    """Reads a reduction as a product of matrices. Returns None if BLAS cannot run it in place."""
    variables, kept = (*equation.args, equation.result), len(equation.result.shape)
    a, b, c = orders = list(map(_from_the_slowest, variables, (*op.axes, tuple(range(kept)))))
    stack = tuple(label for label in c if label in a and label in b)
    m, n = (tuple(label for label in c if label in own and label not in stack) for own in (a, b))
    k = tuple(label for label in a if label >= kept)
    if not (m and n and k) or len(stack + m + n + k) != len(equation.extents):
        return None
    if rows.label in k and (stack or len(k) > 1):
        return None
    contiguous = []
    for var, order, (one, other) in zip(variables, orders, ((m, k), (k, n), (m, n)), strict=True):
        if order not in (stack + one + other, stack + other + one):
            return None
        if rows.label in order and not var.split:
            return None
        contiguous.append(other if order[-1] in other else one)
    return Matrices(stack, m, n, k, tuple(contiguous))


def _from_the_slowest(var: Var, axes: Axes) -> Group:
    return tuple(label for axis in var.memory_order[::-1] if (label := axes[axis]) is not None)


@dataclass(frozen=True)
class MatMul(Unfused):
    """A product by BLAS. The operands have the result's dtype, and are already conjugated."""

    runs_after_end = True

    def faults(self, equation: Equation) -> Iterator[str]:
        yield from super().faults(equation)
        if not as_matrices(self.fused(equation), self.reduce, self.rows):
            yield "its arrays do not lie as matrices"

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.matmul(self.fused(equation))

    def word(self, equation: Equation) -> str:
        return "matmul"
