"""Writes the equations of a pass's result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
from numpy.typing import DTypeLike

from gpuflow_workers.contract.ir import REPLICATED, Equation, Kind, Layout, Op, Shape, Var, rows_of
from gpuflow_workers.contract.ops.elementwise import Map, identity

from ..ir.program import Loop, Program

_ids = count()


def fresh(var: Var) -> Var:
    """A new variable of the same type. From `simplify` on, no two variables share an id."""
    return Var(next(_ids), var.shape, var.dtype, var.layout)


class Builder:
    def __init__(self) -> None:
        self.equations: list[Equation] = []

    def keep(self, equation: Equation) -> None:
        self.equations.append(equation)

    def emit(
        self,
        op: Op,
        args: Sequence[Var],
        shape: Shape,
        dtype: DTypeLike,
        layout: Layout | None = REPLICATED,
    ) -> Var:
        result = Var(next(_ids), shape, np.dtype(dtype), layout)
        rows = rows_of(layout) if op.kind is Kind.FUSED else None
        self.keep(Equation(op, tuple(args), (result,), rows))
        return result

    def copy(self, var: Var, layout: Layout | None) -> Var:
        return self.emit(identity(len(var.shape)), [var], var.shape, var.dtype, layout)

    def scalar(self, function: str, args: Sequence[Var], dtype: DTypeLike) -> Var:
        """Emits a scalar operation with no layout, for the passes that come before placement."""
        return self.emit(Map(function, ((),) * len(args)), args, (), dtype, None)

    def program(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Program:
        return Program(tuple(inputs), tuple(self.equations), tuple(outputs))


def rewrite(program: Program, rule: Callable[[Builder, Equation], None]) -> Program:
    """Replaces each equation, in loops too, by what `rule` writes. It must define the results."""
    builder = Builder()
    for equation in program.equations:
        if isinstance(equation.op, Loop):
            body = rewrite(equation.op.body, rule)
            equation = replace(equation, op=replace(equation.op, body=body))
        rule(builder, equation)
    return builder.program(program.inputs, program.outputs)
