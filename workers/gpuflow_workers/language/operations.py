"""The operations that run users' kernels: over each row, or as the step of a queue."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

import numpy as np

from ..contract.analyses import COLUMNS, ENTRIES, ROWS, PlacedRows, WalkedRows
from ..contract.ir import Axis, Equation, Layout, StandaloneOp, Var
from ..contract.ops.calls import Call, RowWise
from ..contract.ops.products import halo_of
from ..contract.rules import Launcher, Namer, Placer
from .ir import Function
from .matrix_rows import MatrixRows
from .types import ArrayOf, MatrixOf, Scalar
from .units import Recipe, never_ends


@dataclass(frozen=True)
class Oracle:
    """A kernel's Python function, for the interpreter. Workers get the IR, and not this."""

    function: Any = field(default=None, compare=False)
    unit: Any = None
    """Makes what a step is given. It is compared, since engines share their cache of programs."""

    def __reduce__(self) -> Any:
        return Oracle, ()


@dataclass(frozen=True)
class Launch(RowWise, StandaloneOp):
    """Calls a kernel on each row's id and the arguments. Copies of the last become the results."""

    function: Function
    types: tuple[Scalar | ArrayOf | MatrixOf, ...]
    oracle: Oracle
    is_one_kernel = True

    @np.errstate(all="ignore")
    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        outs = len(equation.results)
        starts = zip(args[-outs:], equation.results, strict=True)
        results = [np.broadcast_to(x, var.shape).copy() for x, var in starts]
        seen = list(map(as_seen, args[:-outs], self.types[1:]))
        for row in range(len(results[0])):
            self.oracle.function(row, *seen, *results)
        return results

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        """Every rank runs all of a short launch, which needs no exchange."""
        inferred, given = self.splits(placer, equation)
        layout = Layout(0, inferred or given)
        args = [
            placer.coerce(var, layout) if own and var.split else placer.replicated(var)
            for var, own in zip(equation.args, chain(self.by_rows, repeat(False)), strict=False)
        ]
        return placer.keep(self, args, [var.laid_out(layout) for var in equation.results])

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.user_kernel(equation)

    def word(self, equation: Equation) -> str:
        return self.function.name

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"launch {self.function.name}({namer.names(equation.args)})"


@dataclass(frozen=True)
class Walk(Launch):
    """A `Launch` of a kernel that walks its row of a matrix, whose values are that argument.

    A result may start from a scalar, which fills it.

    The pattern follows the kernel's arguments. After placement there follow instead, for each of
    `by_columns`, the rank's own part and then its halo, if the pattern has one.
    """

    matrix: int
    by_columns: tuple[int, ...]
    """The operands that are read at the row's columns, and nowhere else but at the row itself."""
    via: WalkedRows | None = None

    @property
    def analysis(self) -> WalkedRows | None:
        return self.via

    def faults(self, equation: Equation) -> Iterator[str]:
        yield from super().faults(equation)
        pattern, rows = equation.args[-1], equation.results[0].shape[0]
        if self.via:
            if not all(var.split for var in (equation.args[self.matrix], *equation.results)):
                yield "it is not split by rows"
        elif not pattern.is_pattern or pattern.shape[0] != rows:
            yield "its last operand is not a pattern with the results' rows"
        elif any(equation.args[at].shape[0] != pattern.shape[1] for at in self.by_columns):
            yield "an operand does not have the matrix's columns"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        *args, pattern = args
        values = args[self.matrix]
        args[self.matrix] = MatrixRows(pattern.shape, pattern.indptr, pattern.indices, values)
        return super().interpret(equation, args)

    def multiplied(self, equation: Equation) -> Iterable[Var]:
        return equation.args[-1:]

    def bound(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        *args, pattern = equation.args
        return [
            [(pattern, ROWS), *((var, 0) for var in equation.results)],
            [(pattern, COLUMNS), *((args[at], 0) for at in self.by_columns)],
            [(pattern, ENTRIES), (args[self.matrix], 0)],
        ]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        """An array that every rank has whole needs no halo."""
        *given, pattern = equation.args
        number, _, partition = placer.pattern(pattern)
        assert partition
        via, rows = WalkedRows(PlacedRows(number, partition)), Layout(0, partition.rows)
        columns = Layout(0, partition.columns)
        near = {at: placer.coerce(given[at], columns) for at in self.by_columns if given[at].split}

        def argument(at: int, var: Var) -> Var:
            if at == self.matrix:
                return placer.coerce(var, Layout(0, partition.entries))
            if self.by_rows[at] and var.split:
                return placer.coerce(var, rows)
            return near.get(at) or placer.replicated(var)

        args = [argument(at, var) for at, var in enumerate(given)]
        for var in near.values():
            args += [var, halo_of(placer, var, via, partition)] if partition.halo else [var]
        op = replace(self, by_columns=tuple(near), via=via)
        return placer.keep(op, args, [var.laid_out(rows) for var in equation.results])

    def text(self, namer: Namer, equation: Equation) -> str:
        if not self.via:
            return super().text(namer, equation)
        names = list(map(namer.name, equation.args))
        names[self.matrix] = f"{namer.input(self.via.rows.pattern)}({names[self.matrix]})"
        own, rest = names[: len(self.by_rows)], names[len(self.by_rows) :]
        if self.via.rows.partition.halo:
            for at, halo in zip(self.by_columns, rest[1::2], strict=True):
                own[at] += f" and {halo}"
        return f"launch {self.function.name}({', '.join(own)})"


@dataclass(frozen=True)
class Consume(Call, RowWise):
    """Runs units to their ends. The arguments are the seed, the ids, the fields and those shared.

    The results are the fields that the step writes. The step sees the types that the user gave,
    which may be narrower than the arguments'.
    """

    recipe: Recipe
    fields: tuple[tuple[str, ArrayOf], ...]
    written: tuple[str, ...]
    shared: tuple[Scalar | ArrayOf, ...]
    oracle: Oracle
    name, spends = "queue", "compute"

    def operands(self, values: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
        """As the step sees them: the fields, copied if it writes them, and what is shared."""
        pairs = zip(self.fields, values, strict=False)
        fields = {name: x.astype(t.dtype, copy=name in self.written) for (name, t), x in pairs}
        return fields, list(map(as_seen, values[len(fields) :], self.shared))

    @np.errstate(all="ignore")
    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        recipe, (fields, shared) = self.recipe, self.operands(args[2:])
        scratch = {name: (length, dtype) for name, length, dtype in recipe.scratch}
        for number in range(len(args[1])):
            unit = self.oracle.unit(fields, number, scratch=scratch, seed=int(args[0]))
            if all(self.oracle.function(unit, *shared) for _ in range(recipe.max_steps)):
                raise never_ends(number, recipe.max_steps)
        pairs = zip(self.written, equation.results, strict=True)
        return [fields[name].astype(var.dtype) for name, var in pairs]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        inferred, given = self.splits(placer, equation)
        return self.place_in(placer, equation, given or inferred)


def as_seen(value: Any, type_: Scalar | ArrayOf | MatrixOf) -> Any:
    """An engine's array or scalar, as what a kernel's Python function would be given."""
    if isinstance(type_, MatrixOf):
        return value
    value = value.astype(type_.dtype, copy=False)
    return value if isinstance(type_, ArrayOf) else value.item() if type_.weak else value[()]
