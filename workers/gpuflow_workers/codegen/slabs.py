"""Kernels of their own for wide arrays: a fold over the rows, and the update of one slice."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..contract.ir import Equation, Var, is_short_line
from ..contract.ops.gathers import own_position
from ..contract.rules import ROW
from ..contract.sizes import late, rows_in
from .context import EmitContext
from .ctext import scalars
from .ctext.source import ENDED, Buffer, Routine, Source, c_type
from .ctext.teams import Teams
from .statements import Statements, reduction_of

_FEWEST_ROWS, _MOST_CHUNKS, _PARTIALS_WANTED = 16, 512, 1 << 19


class _Sweep:
    """One kernel, over a shape that may be late."""

    def __init__(self, context: EmitContext, shape: Sequence[Any], dtype: np.dtype) -> None:
        self._device, self.source = context.device, Source()
        self.statements = Statements(self.source, context)
        is_short = isinstance(shape[-1], int) and is_short_line((0, shape[-1]), 0)
        most = shape[-1] if is_short else None
        self.teams = Teams(self.source, shape, most, dtype.itemsize, context.decide)
        self.source.write(f"if ({ENDED}) return;")

    @contextmanager
    def each_line(self) -> Iterator[list[str]]:
        with self.source.scope("EACH_BLOCK"), self.teams.each_line() as position:
            yield position

    def store(self, target: str, value: str) -> None:
        with self.teams.each_value():
            self.source.write(f"if (is_line && is_value) {target} = {value};")

    def finish(self, name: str) -> Routine:
        return self._device.routine(self.source, self.teams.work, name)


def _chunks(rows: int, results: int) -> int:
    return min(-(-rows // _FEWEST_ROWS), max(1, _PARTIALS_WANTED // max(1, results)), _MOST_CHUNKS)


def fold_rows(equation: Equation, context: EmitContext) -> list[Routine]:
    """The first kernel folds chunks of the rows, and the second their results."""
    assert equation.rows
    result, wide, (label, split) = equation.result, equation.accumulator, equation.rows
    chunks = late(_chunks, rows_in(split), result.size)
    partials = context.scratch(chunks * result.size * wide.itemsize)
    sweep = _Sweep(context, [chunks, *result.shape], wide)
    source, statements, teams = sweep.source, sweep.statements, sweep.teams
    statements.split, combine = split, reduction_of(equation).combine
    with sweep.each_line() as (chunk, *at):
        totals = teams.filled(c_type(wide), scalars.neutral(source, combine, wide))
        rows = source.integer(rows_in(split), split)
        first, stop = (f"{rows} * ({chunk} + {k}) / {teams.extents[0]}" for k in (0, 1))
        index = dict(enumerate(at)) | {label: ROW}
        with (
            source.scope(f"for (int {ROW} = {first}, stop = {stop}; {ROW} < stop; {ROW}++)"),
            statements.loops(equation.extents, index, most_unrolled=4),
            teams.each_value(),
        ):
            statements.add_term(equation, index, f"{totals}[v]")
        sweep.store(
            f"{source.pointer(wide, partials)}[line * {teams.length} + column]", f"{totals}[v]"
        )
    order = range(len(result.shape))
    return [sweep.finish("reduce"), fold_partials(equation, partials, wide, chunks, order, context)]


def fold_partials(
    equation: Equation,
    partials: Buffer,
    dtype: np.dtype,
    count: Any,
    order: Sequence[int],
    context: EmitContext,
) -> Routine:
    """Folds `count` partial results, each with the result's axes in `order`, slowest first."""
    result, wide, combine = equation.result, equation.accumulator, reduction_of(equation).combine
    source = Source()
    statements, size = Statements(source, context), source.extent(result.size)
    fold, neutral = scalars.function(source, combine, wide), scalars.neutral(source, combine, wide)
    at = statements.unravel("e", [result.shape[axis] for axis in reversed(order)])[::-1]
    target = statements.in_memory(result, [at[order.index(axis)] for axis in range(len(order))])
    term = scalars.cast(source, f"{source.pointer(dtype, partials)}[p * {size} + e]", dtype, wide)
    # A few lanes share each result, since there may be few results and many partial ones.
    source.write(f"""
        if ({ENDED}) return;
        EACH_BLOCK {{ EACH_ITEM(item, ({size} * TEAM(8) + THREADS - 1) / THREADS) {{
          const int64 wanted = (item * THREADS + THREAD) / TEAM(8), e = WITHIN(wanted, {size});
          {c_type(wide)} total = {neutral};
          for (int64 p = THREAD % TEAM(8); p < {source.integer(count)}; p += TEAM(8))
            total = {fold}(total, {term});
          TEAM_REDUCE(total, {fold}, TEAM(8));
          if (wanted == e && THREAD % TEAM(8) == 0)
            {target} = {scalars.cast(source, "total", wide, result.dtype)};
        }} }}
    """)
    return context.device.routine(source, late(int, result.size) * 8, "reduce")


def overwrite(equation: Equation, axis: int, context: EmitContext) -> list[Routine]:
    """The first kernel does nothing if the result has taken the old array's place."""
    (x, index, value), result = equation.args, equation.result
    copy = _Sweep(context, _swept_shape(x, None), x.dtype)
    old, new = copy.statements.pointer(x), copy.statements.pointer(result)
    copy.source.write(f"if ({old} == {new}) return;")
    with copy.each_line() as at:
        copy.store(copy.statements.in_memory(result, at), copy.statements.in_memory(x, at))

    put = _Sweep(context, _swept_shape(x, axis), x.dtype)
    statements = put.statements
    position, is_own = own_position(statements, x, axis, statements.in_memory(index, []))
    put.source.write(f"if (!({is_own})) return;")
    with put.each_line() as at:
        target = statements.in_memory(result, [*at[:axis], position, *at[axis:]])
        put.store(target, statements.in_memory(value, at))
    return [copy.finish("copy"), put.finish("put")]


def _swept_shape(var: Var, without: int | None) -> list[Any]:
    assert var.split
    shape = [rows_in(var.split) if axis == var.axis else n for axis, n in enumerate(var.shape)]
    return [extent for axis, extent in enumerate(shape) if axis != without]
