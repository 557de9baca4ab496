"""Merges equal equations, drops needless copies, and gives every variable an id of its own.

Tracing has already left out dead code, folded views into their readers, and kept whatever does
not depend on a loop's state outside the loop.
"""

from dataclasses import replace

from gpuflow_workers.contract.ir import Equation, Var
from gpuflow_workers.contract.ops.elementwise import Map

from ..ir.program import Loop, Program
from .builder import Builder, fresh


def simplify(program: Program) -> Program:
    builder = Builder()
    renamed = {var: fresh(var) for var in program.inputs}
    seen: dict[object, tuple[Var, ...]] = {}
    for equation in program.equations:
        op, args = equation.op, tuple(renamed[arg] for arg in equation.args)
        key = (op, args, tuple((var.shape, var.dtype) for var in equation.results))
        if isinstance(op, Map) and equation.is_update and args[0].shape == equation.result.shape:
            seen[key] = args
        if key not in seen:
            seen[key] = tuple(map(fresh, equation.results))
            op = replace(op, body=simplify(op.body)) if isinstance(op, Loop) else op
            builder.keep(Equation(op, args, seen[key]))
        renamed.update(zip(equation.results, seen[key], strict=True))
    inputs, outputs = ([renamed[var] for var in ends] for ends in (program.inputs, program.outputs))
    return builder.program(inputs, outputs)
