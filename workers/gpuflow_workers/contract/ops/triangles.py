"""Operations on a sparse matrix in which each row needs the results of earlier ones.

The matrix is block-diagonal, with `parts` blocks of equal size. Its operands are `stops` and
`columns`: where each row's entries end, and their rising columns, both counted within the part.
Every part has room for the same number of entries. A row has its diagonal entry, or else is empty
and stands for a row of the identity.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import REPLICATED, Axis, Equation, Layout, StandaloneOp, Var
from ..rules import Launcher, Placer
from ..sizes import even


@dataclass(frozen=True)
class InTurn(StandaloneOp):
    """Works through each part's rows in order, with a part on each rank.

    If the parts and the ranks differ in number, as after a loss, every rank has all the parts.
    """

    parts: int

    def faults(self, equation: Equation) -> Iterator[str]:
        if any(len(var.shape) != 1 for var in (*equation.args, equation.result)):
            yield "an array is not a vector"

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        return ()

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        def layout(var: Var) -> Layout:
            return Layout(0, even(var.shape[0])) if self.parts == placer.ranks else REPLICATED

        args = [placer.coerce(var, layout(var)) for var in equation.args]
        return placer.keep(self, args, [equation.result.laid_out(layout(equation.result))])

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.in_turn(equation)

    def _rows(self, stops: Any, columns: Any) -> Iterator[tuple[int, slice, Any]]:
        """Yields each row's number, its entries and their columns, counted in the whole matrix."""
        rows, room = len(stops) // self.parts, len(columns) // self.parts
        for row, stop in enumerate(stops):
            part, start = row // rows, stops[row - 1] if row % rows else 0
            entries = slice(part * room + start, part * room + stop)
            yield row, entries, part * rows + columns[entries]


@dataclass(frozen=True)
class Depths(InTurn):
    """For each row, the length of the longest chain of earlier rows that it needs."""

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        depths = np.zeros_like(args[0])
        for row, _, columns in self._rows(*args):
            depths[row] = depths[columns[columns < row]].max(initial=-1) + 1
        return [depths]

    def word(self, equation: Equation) -> str:
        return "depths"


@dataclass(frozen=True)
class IncompleteLU(InTurn):
    """Takes `(stops, columns, values)`, and gives L below the diagonal and U, with no fill.

    A pivot that has lost half of its digits, or is rounding beside its row, becomes the largest
    magnitude in the row.
    """

    @np.errstate(all="ignore")
    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        factors, eps = args[2].copy(), np.finfo(args[2].dtype).eps
        upper: dict[int, tuple[Any, Any]] = {}
        for row, entries, columns in self._rows(*args[:2]):
            if not len(own := factors[entries]):
                continue
            middle, largest = np.searchsorted(columns, row), abs(own).max()
            least = max(np.sqrt(eps) * abs(own[middle]), eps * largest)
            for at in range(middle):
                others, values = upper[columns[at]]
                own[at] /= values[0]
                _, here, there = np.intersect1d(columns, others[1:], True, True)
                own[here] -= own[at] * values[1:][there]
            if abs(own[middle]) <= least:
                own[middle] = largest
            upper[row] = columns[middle:], own[middle:]
        return [factors]

    def word(self, equation: Equation) -> str:
        return "ilu"


@dataclass(frozen=True)
class Substitute(InTurn):
    """Takes `(stops, columns, factors, b)`, and solves `L U x = b`. L has a unit diagonal."""

    @np.errstate(all="ignore")
    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        factors, x, rows = args[2], args[3].copy(), list(self._rows(*args[:2]))
        for row, entries, columns in rows:
            x[row] -= factors[entries][columns < row] @ x[columns[columns < row]]
        for row, entries, columns in reversed(rows):
            x[row] -= factors[entries][columns > row] @ x[columns[columns > row]]
            x[row] /= factors[entries][columns == row].prod()
        return [x]

    def word(self, equation: Equation) -> str:
        return "substitute"
