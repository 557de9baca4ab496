"""Verifies a program. A failure is a fault in gpuflow, never in what the user wrote."""

from collections.abc import Iterator, Sequence
from typing import NoReturn

from gpuflow_workers.contract.ir import Equation, Op

from .printer import Printer
from .program import Loop, Program


class InvalidProgram(AssertionError):
    pass


def check(program: Program, stage: str, is_placed: bool = False) -> None:
    defined = {var.id: var for var in program.inputs}
    for position, equation in enumerate(program.equations):
        undefined = ("an argument is not defined" for v in equation.args if defined.get(v.id) != v)
        if fault := next(undefined, None) or next(faults(equation, is_placed), None):
            refuse(stage, fault, program.equations[max(0, position - 3) : position + 1])
        if isinstance(equation.op, Loop):
            check(equation.op.body, stage, is_placed)
        defined.update({var.id: var for var in equation.results})
    if any(defined.get(var.id) != var for var in program.outputs):
        raise InvalidProgram(f"after {stage}, an output is not defined")


def faults(equation: Equation, is_placed: bool) -> Iterator[str]:
    op = equation.op
    if not isinstance(op, Op):
        yield "the operation is unknown"
    elif not (op.is_placed if is_placed else op.is_traced):
        yield f"the operation is unknown {'after' if is_placed else 'before'} placement"
    elif is_placed and not all(var.layout for var in equation.results):
        yield "a result has no layout"
    else:
        try:
            yield from op.faults(equation)
        except NotImplementedError:
            yield "the operation is unknown: it has no rule for its shapes"


def refuse(stage: str, fault: str, nearby: Sequence[Equation]) -> NoReturn:
    printer, lines = Printer(), []
    for equation in nearby:
        try:
            lines.append(printer.equation(equation))
        except Exception:  # a faulty equation may not print
            lines.append(repr(equation))
    raise InvalidProgram("\n".join([f"after {stage}, {fault}, in the last of:", *lines]))
