"""Hoists what placement derived from a loop's constants, so that they are exchanged only once.

Tracing has already kept the user's own constant work outside.
"""

from dataclasses import replace

from gpuflow_workers.contract.ir import Equation, Kind, Var
from gpuflow_workers.contract.ops.products import Refill

from ..ir.program import Loop, Program
from .builder import Builder, fresh, rewrite


def hoist(program: Program) -> Program:
    return rewrite(program, _hoist)


def _hoist(builder: Builder, equation: Equation) -> None:
    if not isinstance(loop := equation.op, Loop):
        builder.keep(equation)
        return
    body, carried = loop.body, loop.carried
    outside = dict(zip(body.inputs[carried:], equation.args[carried:], strict=True))
    kept: list[Equation] = []
    made: list[Var] = []
    for inner in body.equations:
        if _is_worth_hoisting(inner) and all(arg in outside for arg in inner.args):
            outside[inner.result] = result = fresh(inner.result)
            builder.keep(
                replace(inner, args=tuple(map(outside.__getitem__, inner.args)), results=(result,))
            )
            made.append(inner.result)
        else:
            kept.append(inner)
    used = {*body.outputs, *(arg for inner in kept for arg in inner.args)}
    made = [var for var in made if var in used]
    body = Program(
        (*body.inputs[:carried], *made, *body.inputs[carried:]), tuple(kept), body.outputs
    )
    args = *equation.args[:carried], *map(outside.__getitem__, made), *equation.args[carried:]
    builder.keep(Equation(replace(loop, body=body, hoisted=len(made)), args, equation.results))


def _is_worth_hoisting(equation: Equation) -> bool:
    """Whether to hoist an equation of constants.

    A mask or a broadcast is cheaper to recompute than to read, and users' code never moves.
    """
    op = equation.op
    if op.kind is Kind.FUSED:
        return any(arg.shape for arg in equation.args) and bool(equation.result.shape)
    return op.kind is Kind.TRANSFER or isinstance(op, Refill)
