"""The operations that run users' kernels: over each row, or as the step of a queue."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import numpy as np

from ..contract.ir import Equation, Layout, StandaloneOp, Var
from ..contract.ops.calls import Call, RowWise
from ..contract.rules import Launcher, Namer, Placer
from .ir import Function
from .types import ArrayOf, Scalar
from .units import Recipe, never_ends


@dataclass(frozen=True)
class Oracle:
    """A kernel's Python function, for the interpreter. Workers get the IR, and not this."""

    function: Any = field(default=None, compare=False)
    unit: Any = field(default=None, compare=False)
    """Makes what a step is given."""

    def __reduce__(self) -> Any:
        return Oracle, ()


@dataclass(frozen=True)
class Launch(RowWise, StandaloneOp):
    """Calls a kernel on each row's id and the arguments. Copies of the last become the results."""

    function: Function
    types: tuple[Scalar | ArrayOf, ...]
    oracle: Oracle
    is_one_kernel = True

    @np.errstate(all="ignore")
    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        outs = len(equation.results)
        results = [x.copy() for x in args[-outs:]]
        seen = list(map(as_seen, args[:-outs], self.types[1:]))
        for row in range(len(results[0])):
            self.oracle.function(row, *seen, *results)
        return results

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        """Every rank runs all of a short launch, which needs no exchange."""
        wished, given = self.splits(placer, equation)
        layout = Layout(0, wished or given)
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
        wished, given = self.splits(placer, equation)
        return self.place_in(placer, equation, given or wished)


def as_seen(value: Any, type_: Scalar | ArrayOf) -> Any:
    """An engine's array or scalar, as what a kernel's Python function would be given."""
    value = value.astype(type_.dtype, copy=False)
    return value if isinstance(type_, ArrayOf) else value.item() if type_.weak else value[()]
