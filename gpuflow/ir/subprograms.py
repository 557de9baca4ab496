"""A program as one operation of another, so that the graph need not hold or hash its equations.

Its template may serve any sizes. It is then traced with stand-in sizes, which are primes, so
every number in it shows which sizes it is the product of.

A call of a solver that has been traced before is one such operation. It is inlined only if the
program around it has no plan yet.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.generic import Resize
from gpuflow_workers.contract.ir import REGISTER_WIDTH, Equation, Op, Var
from gpuflow_workers.contract.splits import Split

from .program import Program

_FIRST_STAND_IN = 1 << 22


@cache
def stand_in_size(position: int) -> int:
    last = stand_in_size(position - 1) if position else _FIRST_STAND_IN
    return next(n for n in count(last + 1) if all(n % k for k in range(2, isqrt(n) + 1)))


class _Product(NamedTuple):
    coefficient: int
    sizes: tuple[int, ...]
    """The positions of the sizes that the coefficient multiplies."""

    def of(self, sizes: Sequence[int]) -> int:
        return self.coefficient * prod([sizes[at] for at in self.sizes])


class _Renumbering(dict[int, int]):
    """Maps sizes to other sizes. A size that it lacks is added, and maps to itself."""

    def extent(self, number: int) -> int:
        if abs(number) <= REGISTER_WIDTH:
            return number
        return self.setdefault(abs(number), abs(number)) * (1 if number > 0 else -1)

    def split(self, split: Split) -> Split:
        raise AssertionError("a template has no splits")


class Template:
    """A traced body for any values of its `sizes`. Its inputs are arguments, then `constants`."""

    def __init__(self, body: Program, constants: Sequence[Any], sizes: int) -> None:
        self.body, self._constants = body, constants
        self._sizes = list(map(stand_in_size, range(sizes)))
        body.resized(found := _Renumbering({size: size for size in self._sizes}))
        self.numbers = tuple(found)
        """The numbers in the body's shapes and operations, with the stand-in sizes first."""
        self._derived = list(map(self._factored, self.numbers[sizes:]))
        scalars = ((at, x) for at, x in enumerate(constants) if _is_whole(x))
        self._scalars = {at: of for at, x in scalars if (of := self._factored(int(x.real))).sizes}

    def _factored(self, number: int) -> _Product:
        factors = []
        for at, size in enumerate(self._sizes):
            while number and not number % size:
                factors.append(at)
                number //= size
        return _Product(number, tuple(factors))

    def at(self, sizes: Sequence[int]) -> "Subprogram":
        return Subprogram(self, (*sizes, *[number.of(sizes) for number in self._derived]))

    def constants(self, sizes: Sequence[int]) -> list[Any]:
        constants = list(self._constants)
        for at, number in self._scalars.items():
            constants[at] = np.asarray(number.of(sizes), constants[at].dtype)
        return constants


def _is_whole(x: Any) -> bool:
    is_number = isinstance(x, np.ndarray) and not x.shape and not x.imag
    return is_number and float(x.real).is_integer()


@dataclass(frozen=True)
class Subprogram(Op):
    """A call of a template at given sizes. It is inlined before any pass runs."""

    template: Template
    numbers: tuple[int, ...]
    """The values that replace the template's `numbers`."""

    @cached_property
    def body(self) -> Program:
        template = self.template
        if self.numbers == template.numbers:
            return template.body
        return template.body.resized(_Renumbering(zip(template.numbers, self.numbers, strict=True)))

    @property
    def has_loops(self) -> bool:  # type: ignore[override]
        return self.template.body.has_loops

    def resized(self, resize: Resize) -> "Subprogram":
        return Subprogram(self.template, tuple(map(resize.extent, self.numbers)))

    def multiplied(self, equation: Equation) -> Iterable[Var]:
        return [equation.args[at] for at in self.template.body.multiplied_patterns]


def with_constants(program: Program) -> tuple[Program, list[Any]]:
    """Makes the subprograms' constants the program's last inputs. Also returns their values."""
    inputs, equations, constants = list(program.inputs), [], []
    ids = count(len(inputs) + sum(len(equation.results) for equation in program.equations))
    for equation in program.equations:
        if isinstance(op := equation.op, Subprogram):
            types = op.template.body.inputs[len(equation.args) :]
            inputs += (own := [Var(next(ids), var.shape, var.dtype) for var in types])
            constants += op.template.constants(op.numbers)
            equation = Equation(op, (*equation.args, *own), equation.results)
        equations.append(equation)
    return Program(tuple(inputs), tuple(equations), program.outputs), constants


def inlined(program: Program) -> Program:
    """Replaces each subprogram by its body. The program must come from `with_constants`."""
    if not any(isinstance(equation.op, Subprogram) for equation in program.equations):
        return program
    inputs = [Var(at, v.shape, v.dtype, v.layout) for at, v in enumerate(program.inputs)]
    ids, equations = count(len(inputs)), []

    def write(level: Program, given: list[Var]) -> list[Var]:
        known = dict(zip(level.inputs, given, strict=True))
        for equation in level.equations:
            op, args = equation.op, [known[var] for var in equation.args]
            if isinstance(op, Subprogram):
                results = write(op.body, args)
            else:
                results = [Var(next(ids), var.shape, var.dtype) for var in equation.results]
                equations.append(Equation(op, tuple(args), tuple(results)))
            known.update(zip(equation.results, results, strict=True))
        return [known[var] for var in level.outputs]

    outputs = write(program, inputs)
    return Program(tuple(inputs), tuple(equations), tuple(outputs))
