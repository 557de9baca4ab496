"""Gives each part of a loop's state memory of its own, which only kernels write.

The copies cost nothing where they fuse with the kernel that makes the value. A transfer or a
library's call must not write state, because those still run after a replayed loop has ended.
"""

from dataclasses import replace

from gpuflow_workers.contract.ir import Equation

from ..ir.program import Loop, Program
from .builder import Builder, rewrite


def isolate_state(program: Program) -> Program:
    return rewrite(program, _isolate)


def _isolate(builder: Builder, equation: Equation) -> None:
    if isinstance(equation.op, Loop):
        carried = equation.op.carried
        state = [builder.copy(var, var.layout) for var in equation.args[:carried]]
        loop = replace(equation.op, body=_with_own_outputs(equation.op.body))
        equation = replace(equation, op=loop, args=(*state, *equation.args[carried:]))
    builder.keep(equation)


def _with_own_outputs(body: Program) -> Program:
    builder = Builder()
    builder.equations += body.equations
    unclaimed = {v for e in body.equations if not e.op.runs_after_end for v in e.results}
    outputs = []
    for old, new in zip(body.inputs, body.outputs, strict=False):
        outputs.append(new if new == old or new in unclaimed else builder.copy(new, new.layout))
        unclaimed.discard(new)
    return builder.program(body.inputs, outputs)
