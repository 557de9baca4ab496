"""A program as one operation of another, so that the graph need not hold or hash its equations."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from gpuflow_workers.contract.ir import Equation, Op, Var

from .program import Program


@dataclass(frozen=True, eq=False)
class Subprogram(Op):
    """The body's inputs are the arguments, and then the `constants`. No pass ever sees one."""

    body: Program
    constants: tuple[Any, ...]


def inlined(program: Program) -> tuple[Program, tuple[Any, ...]]:
    """With the values of the inputs that this adds."""
    if not any(isinstance(equation.op, Subprogram) for equation in program.equations):
        return program, ()
    ids = count(len(program.inputs))
    inputs, equations = list(program.inputs), []
    constants: list[Any] = []

    def renumbered(var: Var) -> Var:
        return Var(next(ids), var.shape, var.dtype)

    def write(level: Program, given: list[Var]) -> list[Var]:
        known = dict(zip(level.inputs, given, strict=True))
        for equation in level.equations:
            op, args = equation.op, [known[var] for var in equation.args]
            if isinstance(op, Subprogram):
                own = list(map(renumbered, op.body.inputs[len(args) :]))
                inputs.extend(own)
                constants.extend(op.constants)
                results = write(op.body, args + own)
            else:
                results = list(map(renumbered, equation.results))
                equations.append(Equation(op, tuple(args), tuple(results)))
            known.update(zip(equation.results, results, strict=True))
        return [known[var] for var in level.outputs]

    outputs = write(program, list(program.inputs))
    return Program(tuple(inputs), tuple(equations), tuple(outputs)), tuple(constants)
