"""Chooses each array's order in memory.

A narrow array lies column by column, which suits a thread for each row. A wide one is row-major,
unless it is read or written a column at a time, as a Krylov basis is, or by a user's kernel on a
GPU. Kernels read either order, so only what is copied as bytes must agree.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpuflow_workers.contract.ir import Equation, Kind, Var
from gpuflow_workers.contract.ops.elementwise import Map
from gpuflow_workers.contract.ops.gathers import Put, Take
from gpuflow_workers.contract.ops.scans import Scan
from gpuflow_workers.contract.ops.transfers import AllGather
from gpuflow_workers.language.operations import Launch

from ..ir.program import Loop, Program
from .infer_splits import FEW_ELEMENTS

NARROW_ON_A_CPU = 3
"""A CPU vectorises along a longer row, and could not keep up with a memory stream per column."""


def choose_orders(program: Program, given: Sequence[Var], narrow: int) -> Program:
    """Marks the arrays that are row-major. Inputs that were `given` with a layout keep theirs."""
    equations = list(program.walk())
    inner = (var for e in equations if isinstance(e.op, Loop) for var in e.op.body.inputs)
    made = (var for e in equations for var in e.results)
    arrays = (var for var in (*program.inputs, *inner, *made) if var.is_array)
    wide = {var.id: var for var in arrays if var.width > narrow}
    if not wide:
        return program
    copies = [pair for equation in equations for pair in _same(equation)]
    same = _classes(wide, copies)
    alike = _classes(wide, [*copies, *(pair for e in equations for pair in _alike(e))])
    by_columns = {alike[v.id] for e in equations for v in _by_columns(e, narrow) if v.id in wide}
    is_row_major = {
        same[var.id]: alike[var.id] not in by_columns
        for var in wide.values()
        if var.split or var.size > FEW_ELEMENTS
    }
    stacked = (v for e in equations if isinstance(e.op, AllGather) for v in (*e.args, e.result))
    is_row_major |= {same[var.id]: False for var in stacked if var.id in wide}
    for var, original in zip(program.inputs, given, strict=True):
        if original.layout and var.id in wide:
            is_row_major[same[var.id]] = original.row_major
    return _with_orders(program, {id_ for id_ in wide if is_row_major.get(same[id_])})


def _classes(ids: Iterable[int], pairs: Iterable[tuple[Var, Var]]) -> dict[int, int]:
    """Maps each id to a representative of the class that the pairs join it to."""
    members = {id_: [id_] for id_ in ids}
    for first, second in pairs:
        if first.id in members and second.id in members:
            few, many = sorted((members[first.id], members[second.id]), key=len)
            if few is not many:
                many += few
                members.update(dict.fromkeys(few, many))
    return {id_: others[0] for id_, others in members.items()}


def _same(equation: Equation) -> Iterator[tuple[Var, Var]]:
    op = equation.op
    if isinstance(op, Loop):
        for outer in (op.body.outputs, equation.results, equation.args):
            yield from zip(op.body.inputs, outer, strict=False)
    elif isinstance(op, Scan) or (op.kind is Kind.TRANSFER and not isinstance(op, AllGather)):
        yield equation.args[0], equation.results[0]


def _alike(equation: Equation) -> Iterator[tuple[Var, Var]]:
    if equation.op.is_in_place:
        yield equation.args[0], equation.result
    elif isinstance(equation.op, Map):
        own = tuple(range(len(equation.result.shape)))
        pairs = zip(equation.args, equation.op.axes, strict=True)
        yield from ((var, equation.result) for var, axes in pairs if axes == own)


def _by_columns(equation: Equation, narrow: int) -> Sequence[Var]:
    op, args = equation.op, equation.args
    is_of_a_column = isinstance(op, Take) and not (args[1].shape or args[0].is_wide)
    has_a_thread_a_row = isinstance(op, Launch) and narrow > NARROW_ON_A_CPU
    if isinstance(op, Put) or has_a_thread_a_row or op.limited or is_of_a_column:
        return *args, *equation.results
    return ()


def _with_orders(program: Program, row_major: set[int]) -> Program:
    def ordered(variables: tuple[Var, ...]) -> tuple[Var, ...]:
        return tuple(
            var.laid_out(var.layout and var.layout._replace(row_major=True))
            if var.id in row_major
            else var
            for var in variables
        )

    def rewritten(old: Equation) -> Equation:
        op = old.op
        op = replace(op, body=_with_orders(op.body, row_major)) if isinstance(op, Loop) else op
        return Equation(op, ordered(old.args), ordered(old.results), old.rows)

    equations = tuple(map(rewritten, program.equations))
    return Program(ordered(program.inputs), equations, ordered(program.outputs))
