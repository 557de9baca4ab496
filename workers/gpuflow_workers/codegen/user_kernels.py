"""Writes the launch of a user's kernel over one rank's rows."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..contract.ir import REGISTER_WIDTH, Equation, Var
from ..contract.rules import ROW
from ..contract.sizes import Late, first_row_in, rows_in
from ..contract.splits import Split
from ..language.analysis import with_types
from ..language.arguments import Strided
from ..language.emit import define
from ..language.operations import Launch, Walk
from ..language.polls import write_watch
from ..language.proofs import ArgumentFacts, prove
from ..language.typed import Locate
from ..language.types import MatrixOf
from ..language.walks import MatrixRow
from .context import EmitContext
from .ctext.source import ENDED, Routine, Source, c_type
from .statements import Statements


def emit_launch(equation: Equation, context: EmitContext) -> Routine:
    op, source, first = equation.op, Source(), equation.results[0]
    assert isinstance(op, Launch)
    statements, typed = Statements(source, context), with_types(op.function, op.types)
    given, walk = equation.args[: len(op.by_rows)], op if isinstance(op, Walk) else None
    inputs = given[: -len(equation.results)]
    seen = *inputs, *equation.results

    def needed_checks(extent: Callable[[Any], Any]) -> tuple[frozenset[int], frozenset[int]]:
        shapes = [((k,), tuple(map(extent, shape))) for k, shape in enumerate(generic, 1)]
        proof = prove(typed, ArgumentFacts(extent(generic[-1][0]), shapes=tuple(shapes)))
        return proof.checks, proof.polls

    generic = [_whole_shape(var) for var in seen]
    if walk and walk.via:
        generic[walk.matrix] = tuple(map(_total, walk.via.rows.partition[:2]))
    # A proof takes milliseconds, so one that holds for all sizes is better than one for each.
    checks, polls = needed_checks(lambda n: n if type(n) is int else None)
    if checks or polls:
        checks, polls = context.decide(Late(needed_checks))
    with_halos = tuple(at + 1 for at in walk.by_columns) if walk else ()
    function = define(source, typed, checks, with_halos=with_halos, polls=polls)
    # An unchecked kernel must not index with what a stopped one has left unfinished.
    is_unchecked = any(isinstance(step, Locate) and not step.checked for step in typed.sites)
    heeds_faults = checks or polls or (is_unchecked and context.has_kernel_loops)
    fault = source.pointer(np.dtype(np.int64), context.faults(typed)) if heeds_faults else "0"
    count = rows_in(first.split) if first.split else first.shape[0]
    rows = source.integer(count, first.split)
    source.write(f"if ({ENDED}) return;")
    if heeds_faults:  # a replayed loop goes on after a fault, with values that mean nothing
        source.write(f"if (*{fault}) return;")
    stop = source.pointer(np.dtype(np.int64), context.stop_address()) if polls else ""
    with source.scope("EACH_BLOCK"), ExitStack() as scopes:
        watch = [write_watch(source, fault, stop)] if polls else []
        scopes.enter_context(source.scope(f"EACH_ROW(int, {ROW}, {rows})"))
        statements.split = first.split or statements.split
        source.write(
            f"const int64 id = NOT_NEGATIVE({statements.id_of(ROW) if first.split else ROW});"
        )
        arguments = [
            _own_row(statements, walk, var)
            if walk and at == walk.matrix
            else _input(statements, var)
            for at, var in enumerate(inputs)
        ]
        for start, result in zip(given[len(inputs) :], equation.results, strict=True):
            arguments.append(_start_row(statements, start, result).value(source))
        if walk:
            arguments += _near_and_far(statements, walk, equation.args[len(given) :])
        source.write(f"{function}({', '.join([fault, 'id', *arguments, *watch])});")
        for result in filter(_fits_registers, equation.results):
            _copy_row(statements, result, _whole(statements, result), _held(statements, result))
    return context.device.routine(source, count, op.function.name)


def _total(split: Split) -> Late:
    return Late(lambda sizes: sizes.split(split).total)


def _whole_shape(var: Var) -> tuple[Any, ...]:
    """The rows of a split array may be known only from an analysis."""
    return tuple(
        _total(var.split) if var.split and at == var.axis else n for at, n in enumerate(var.shape)
    )


def _input(statements: Statements, var: Var) -> str:
    if not var.shape:
        return statements.in_memory(var, [])
    return _whole(statements, var).value(statements.source)


def _own_row(statements: Statements, walk: Walk, values: Var) -> str:
    via, type_, source = walk.via, walk.types[walk.matrix + 1], statements.source
    assert via and isinstance(type_, MatrixOf)
    rows, columns, _, halo = via.rows.partition
    starts = statements.table(via, "indptr")
    return MatrixRow(
        f"{starts}[{ROW}]",
        f"{starts}[{ROW} + 1]",
        source.extent(rows.total),
        source.extent(columns.total),
        source.integer(first_row_in(columns), ("first", columns)),
        statements.table(via, "ids") if halo or columns.order else "0",
        statements.table(via, "order") if columns.order else "0",
        statements.table(via, "places"),
        statements.pointer(values),
    ).value(source, type_)


def _near_and_far(statements: Statements, walk: Walk, parts: tuple[Var, ...]) -> list[str]:
    """With no halo, every place is below a constant length, so C drops the test of that."""
    assert walk.via
    has_halo, arrays = walk.via.rows.partition.halo, []
    for var in parts:
        rows = statements.length(var, 0) if has_halo else f"{2**31}LL"
        shape = [rows, *map(statements.source.extent, var.shape[1:])]
        part = Strided(var.dtype, statements.pointer(var), shape, _strides(statements, var))
        arrays += [part.value(statements.source)] * (1 if has_halo else 2)
    return arrays


def _whole(statements: Statements, var: Var) -> Strided:
    """A split array is used only at this thread's row, so every index leads there."""
    source, data = statements.source, statements.pointer(var)
    shape = [source.extent(extent) for extent in var.shape]
    strides = _strides(statements, var)
    if var.split:
        return Strided(var.dtype, f"({data} + {ROW} * {strides[0]})", shape, ["0", *strides[1:]])
    return Strided(var.dtype, data, shape, strides)


def _strides(statements: Statements, var: Var) -> list[str]:
    strides, product = {}, "1"
    for axis in var.memory_order:
        strides[axis] = product
        if len(strides) < len(var.shape):
            product = f"{product} * (int64){statements.length(var, axis)}"
    return [strides[axis] for axis in range(len(var.shape))]


def _fits_registers(result: Var) -> bool:
    return 0 < result.width <= REGISTER_WIDTH


def _held(statements: Statements, result: Var) -> Strided:
    whole = _whole(statements, result)
    return whole._replace(
        data=statements.registers[result.id], strides=["0", "1"][: len(whole.shape)]
    )


def _start_row(statements: Statements, start: Var, result: Var) -> Strided:
    """Copies a result's start to its row. In registers, C drops that if the row is overwritten."""
    target = _whole(statements, result)
    if _fits_registers(result):
        name = statements.registers[result.id] = statements.source.name("cells")
        statements.source.write(f"{c_type(result.dtype)} {name}[{result.width}];")
        target = _held(statements, result)
    _copy_row(
        statements,
        result,
        target,
        _whole(statements, start) if start.shape else _input(statements, start),
    )
    return target


def _copy_row(statements: Statements, like: Var, target: Strided, origin: Strided | str) -> None:
    """Fills this thread's row of `target` from an array, or from a scalar."""
    index = {0: "id"}
    with statements.loops(like.shape, index):
        at = list(index.values())
        value = origin if isinstance(origin, str) else origin.element(at)
        statements.source.write(f"{target.element(at)} = {value};")
