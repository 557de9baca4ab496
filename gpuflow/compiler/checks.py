"""Turns checks into plain data: a status, which is 0 or the code of the first check that failed.

Loops carry the status, and end when it is not 0. The host drives no step after that.
"""

from dataclasses import replace

from gpuflow_workers.contract.ir import Equation, Var
from gpuflow_workers.contract.ops.calls import Call
from gpuflow_workers.contract.ops.elementwise import Const

from ..ir.program import Check, Loop, Program
from .builder import Builder, fresh


def thread_checks(program: Program) -> Program:
    if not any(isinstance(equation.op, Check) for equation in program.walk()):
        return program
    builder = Builder()
    passed = builder.emit(Const(0), [], (), "int32", None)
    outputs, status = _thread(builder, program, passed)
    return builder.program(program.inputs, [*outputs, status])


def _thread(builder: Builder, program: Program, status: Var) -> tuple[list[Var], Var]:
    checked: dict[Var, Var] = {}
    for equation in program.equations:
        op, results = equation.op, equation.results
        args = [checked.get(arg, arg) for arg in equation.args]
        if isinstance(op, Check):
            ok, checked[equation.result], code = args
            failed = builder.scalar("greater", [_passing(builder, status), ok], bool)
            status = builder.scalar("where", [failed, code, status], "int32")
            continue
        if isinstance(op, Call):
            op, args = replace(op, guarded=True), [*args, status]
        elif isinstance(op, Loop):
            args[0] = _go_on(builder, args[0], status)
            args.insert(op.carried, status)
            status = fresh(status)
            op, results = replace(op, body=_carry_status(op, status)), (*results, status)
        builder.keep(Equation(op, tuple(args), results))
    return [checked.get(var, var) for var in program.outputs], status


def _carry_status(loop: Loop, like: Var) -> Program:
    builder, before = Builder(), fresh(like)
    (go, *state), after = _thread(builder, loop.body, before)
    inputs = list(loop.body.inputs)
    inputs.insert(loop.carried, before)
    return builder.program(inputs, [_go_on(builder, go, after), *state, after])


def _passing(builder: Builder, status: Var) -> Var:
    return builder.scalar("logical_not", [status], bool)


def _go_on(builder: Builder, go: Var, status: Var) -> Var:
    return builder.scalar("logical_and", [go, _passing(builder, status)], bool)
