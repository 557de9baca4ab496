"""Writes the launch of a user's kernel over one rank's rows."""

from collections.abc import Callable

import numpy as np

from ..contract.ir import REGISTER_WIDTH, Equation, Shape, Var
from ..language.analysis import with_types
from ..language.arguments import Strided
from ..language.emit import define
from ..language.proofs import Given, prove
from ..language.typed import Path, TypedFunction
from .ctext.source import ENDED, Buffer, Routine, Source, c_type
from .emitter import EmitContext
from .statements import ROW, Statements


def emit_launch(
    equation: Equation, around: EmitContext, faults: Callable[[TypedFunction], Buffer]
) -> Routine:
    """`faults` is called if the kernel may fail, and gives the place where it says so."""
    op, source, first = equation.op, Source(), equation.results[0]
    statements = Statements(source, around.rank, around.buffer_of, around.table)
    typed = with_types(op.function, op.types)
    shapes: dict[Path, Shape] = {(k,): var.shape for k, var in enumerate(equation.args, 1)}
    checks = prove(typed, Given(first.shape[0], shapes=tuple(shapes.items()))).checks
    function = define(source, typed, checks)
    fault = source.pointer(np.dtype(np.int64), faults(typed)) if checks else "0"
    own = first.rows(around.rank)
    rows = source.integer(own.stop - own.start, first.split)
    source.write(f"if ({ENDED}) return;")
    if checks:  # a replayed loop goes on for a while after a fault, with values that mean nothing
        source.write(f"if (*{fault}) return;")
    with source.scope("EACH_BLOCK"), source.scope(f"EACH_ROW(int, {ROW}, {rows})"):
        statements.split = first.split or statements.split
        source.write(
            f"const int64 id = NOT_NEGATIVE({statements.id_of(ROW) if first.split else ROW});"
        )
        inputs = equation.args[: -len(equation.results)]
        arguments = [
            _whole(statements, var).value(source) if var.shape else statements.in_memory(var, [])
            for var in inputs
        ]
        for start, result in zip(equation.args[len(inputs) :], equation.results, strict=True):
            arguments.append(_start_row(statements, start, result).value(source))
        source.write(f"{function}({', '.join([fault, 'id', *arguments])});")
        for result in filter(_fits_registers, equation.results):
            _copy_row(statements, result, _whole(statements, result), _held(statements, result))
    return source.finish(around.device.blocks_for(own.stop - own.start), name=op.function.name)


def _whole(statements: Statements, var: Var) -> Strided:
    """A split array is used only at this thread's row, so every index leads there."""
    source, data = statements.source, statements.pointer(var)
    shape = [source.extent(extent) for extent in var.shape]
    across = [] if len(shape) == 1 else [statements.length(var, var.axis)]
    if var.split:
        return Strided(var.dtype, f"({data} + {ROW})", shape, ["0", *across])
    return Strided(var.dtype, data, shape, [*across, "1"] if var.axis else ["1", *across])


def _fits_registers(result: Var) -> bool:
    return 0 < result.width <= REGISTER_WIDTH


def _held(statements: Statements, result: Var) -> Strided:
    whole = _whole(statements, result)
    return whole._replace(
        data=statements.registers[result.id], strides=["0", "1"][: len(whole.shape)]
    )


def _start_row(statements: Statements, start: Var, result: Var) -> Strided:
    """In registers, a start that the kernel overwrites is never loaded."""
    target = _whole(statements, result)
    if _fits_registers(result):
        name = statements.registers[result.id] = statements.source.name("cells")
        statements.source.write(f"{c_type(result.dtype)} {name}[{result.width}];")
        target = _held(statements, result)
    _copy_row(statements, result, target, _whole(statements, start))
    return target


def _copy_row(statements: Statements, like: Var, target: Strided, origin: Strided) -> None:
    index = {0: "id"}
    with statements.loops(like.shape, index):
        at = list(index.values())
        statements.source.write(f"{target.element(at)} = {origin.element(at)};")
