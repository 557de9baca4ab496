"""Verifies a program. A failure is a fault in gpuflow, never in what the user wrote."""

from collections.abc import Iterator

from gpuflow_workers.contract.ir import Equation, Map, Product, Put, Reduce, Take, Var

from .printer import Printer
from .program import Loop, Program


class InvalidProgram(AssertionError):
    pass


def check(program: Program, stage: str) -> None:
    defined = set(program.inputs)
    for position, equation in enumerate(program.equations):
        undefined = ("an argument is not defined" for arg in equation.args if arg not in defined)
        for fault in (*undefined, *_faults(equation)):
            printer = Printer()
            nearby = program.equations[max(0, position - 3) : position + 1]
            text = "\n".join(map(printer.equation, nearby))
            raise InvalidProgram(f"after {stage}, {fault}, in the last of:\n{text}")
        if isinstance(equation.op, Loop):
            check(equation.op.body, stage)
        defined.update(equation.results)
    if not defined.issuperset(program.outputs):
        raise InvalidProgram(f"after {stage}, an output is not defined")


def _faults(equation: Equation) -> Iterator[str]:
    op, args = equation.op, equation.args
    if isinstance(op, Loop):
        yield from _loop_faults(equation)
    elif isinstance(op, Product):
        if op == Product() and (equation.result.shape[0], args[1].shape[0]) != args[0].shape:
            yield "the shapes do not match the matrix"
    elif isinstance(op, Map | Reduce | Take | Put):
        yield from _operand_faults(equation)
    if isinstance(op, Map) and len({arg.dtype for arg in args[op.function == "where" :]}) > 1:
        yield "the operands differ in dtype"


def _operand_faults(equation: Equation) -> Iterator[str]:
    extents, rows = equation.extents, equation.rows
    for var, axes in zip(equation.args, equation.operand_axes(), strict=True):
        if len(axes) != len(var.shape):
            yield "an operand has the wrong number of axes"
        elif any(a is not None and extents[a] != n for a, n in zip(axes, var.shape, strict=True)):
            yield "an operand's extent is not its label's"
        elif (
            _is_placed(equation)
            and var.split
            and not (rows and (axes[var.axis], var.split) == (rows.label, rows.split))
        ):
            yield "an operand is not split as the equation is"


def _loop_faults(equation: Equation) -> Iterator[str]:
    def types(variables: tuple[Var, ...]) -> list[object]:
        return [(var.shape, var.dtype, _is_placed(equation) and var.layout) for var in variables]

    body, state = equation.op.body, types(equation.args[: equation.op.carried])
    if types(equation.args) != types(body.inputs):
        yield "the arguments are not of the body's types"
    if not state == types(body.outputs) == types(equation.results):
        yield "the state changes its type"


def _is_placed(equation: Equation) -> bool:
    return all(var.layout for var in equation.results)
