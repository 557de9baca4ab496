"""A program is a list of equations. Its loops and checks are operations that no worker runs.

Programs hold no values and compare by structure, so a program is the key of its plan.

A loop's condition is the first item of its state, and is computed at the end of a step. Feeds and
taps are effects: their loop keeps them in order, and has a gang to itself.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gpuflow_workers.contract.generic import Resize
from gpuflow_workers.contract.ir import Axes, Axis, Equation, Kind, Op, Var


@dataclass(frozen=True)
class Program:
    inputs: tuple[Var, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Var, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        shapes = [var.shape for var in (*self.inputs, *self.outputs)]
        return hash((*shapes, len(self.equations), *[e.op for e in self.equations[-4:]]))

    @cached_property
    def patterns(self) -> tuple[int, ...]:
        """The positions of the inputs that are patterns."""
        return tuple([at for at, var in enumerate(self.inputs) if var.shape and var.is_pattern])

    @cached_property
    def multiplied_patterns(self) -> tuple[int, ...]:
        """The positions of the patterns that are multiplied, and so need a partition and a halo."""
        used: list[Var] = []
        for equation in self.equations if self.patterns else ():
            if isinstance(equation.op, Loop):
                used += [equation.args[at] for at in equation.op.body.multiplied_patterns]
            else:
                used += equation.op.multiplied(equation)
        ids = {var.id for var in used}
        return tuple([at for at in self.patterns if self.inputs[at].id in ids])

    @cached_property
    def has_loops(self) -> bool:
        return any(equation.op.has_loops for equation in self.equations)

    def resized(self, resize: Resize) -> "Program":
        def sized(variables: tuple[Var, ...]) -> tuple[Var, ...]:
            return tuple([var.resized(resize) for var in variables])

        equations = [
            Equation(e.op.resized(resize), sized(e.args), sized(e.results)) for e in self.equations
        ]
        return Program(sized(self.inputs), tuple(equations), sized(self.outputs))

    def walk(self) -> Iterator[Equation]:
        """Every equation, those of a loop's body before the loop."""
        for equation in self.equations:
            if isinstance(equation.op, Loop):
                yield from equation.op.body.walk()
            yield equation


@dataclass(frozen=True)
class Loop(Op):
    """`while state[0]: state = body(*state, *captured)`. The arguments are the body's inputs."""

    body: Program
    gauges: tuple[str, ...] = ()
    """Names for the scalars that follow the condition in the state, and report progress."""
    path: tuple[int, ...] = ()
    """In a resumable program, the position of each loop around it, and then its own."""
    hoisted: int = 0
    """How many of the first captures the compiler has derived from the others."""
    kind = Kind.LOOP
    has_loops = True

    @property
    def carried(self) -> int:
        return len(self.body.outputs)

    @cached_property
    def has_effect(self) -> bool:  # type: ignore[override]
        return any(equation.op.has_effect for equation in self.body.equations)

    def resized(self, resize: Resize) -> "Loop":
        return replace(self, body=self.body.resized(resize))

    def faults(self, equation: Equation) -> Iterator[str]:
        is_placed = all(var.layout for var in equation.results)

        def types(variables: tuple[Var, ...]) -> list[object]:
            return [(var.shape, var.dtype, is_placed and var.layout) for var in variables]

        state = types(equation.args[: self.carried])
        if types(equation.args) != types(self.body.inputs):
            yield "the arguments are not of the body's types"
        if not state == types(self.body.outputs) == types(equation.results):
            yield "the state changes its type"

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        for outer in (self.body.outputs, equation.results, equation.args):
            for inside, outside in zip(self.body.inputs, outer, strict=False):
                for axis in range(len(inside.shape) if inside.is_array else 0):
                    yield [(inside, axis), (outside, axis)]


class CheckFailed(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


@dataclass(frozen=True)
class Check(Op):
    """Takes `(ok, value, code)` and gives `value`, or fails the run with `code` unless `ok`."""

    is_placed = False

    def operand_axes(self, equation: Equation) -> tuple[Axes, ...]:
        return (), tuple(range(len(equation.result.shape))), ()

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        if not args[0]:
            raise CheckFailed(int(args[2]))
        return args[1]


def origins(program: Program) -> dict[int, int]:
    """Maps the id of each input, and of each loop's capture of one, to the input's position.

    Ids must be unique.
    """
    found = {var.id: position for position, var in enumerate(program.inputs)}

    def follow(level: Program) -> None:
        for equation in level.equations:
            if isinstance(op := equation.op, Loop):
                pairs = list(zip(op.body.inputs, equation.args, strict=True))[op.carried :]
                found.update({own.id: found[arg.id] for own, arg in pairs if arg.id in found})
                follow(op.body)

    follow(program)
    return found
