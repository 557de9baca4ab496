"""Writes a kernel's sweep over the lines of row-major arrays.

A line of up to 512 values stays in its team's registers. If no equation needs a team, as in a
stencil, a GPU's thread takes four values down the first axis instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from math import prod

from ..contract.ir import Equation, Var
from ..contract.ops.products import RowProduct
from ..contract.ops.reductions import FEW_TERMS, Reduce
from ..contract.plan import Kernel
from ..contract.rules import ROW, Index
from ..contract.sizes import rows_in
from ..sparse.formats.wide import WideProduct
from .context import EmitContext
from .ctext import scalars
from .ctext.dialects import WARP
from .ctext.source import Source, c_type
from .ctext.teams import Columns, Teams
from .reductions import RowReduction
from .statements import Statements, reduction_of


def teams_of(source: Source, sweep: Sequence[Equation], context: EmitContext) -> Teams:
    first = sweep[0]
    assert first.rows and first.lines
    shape = list(first.lines.shape)
    most = shape[-1] if first.has_short_lines else None
    shape[first.lines.labels.index(first.rows.label)] = rows_in(first.rows.split)
    if context.device.slice_height == WARP and not any(map(_needs_a_team, sweep)):
        return Columns(source, shape)
    sizes = [var.dtype.itemsize for e in sweep for var in (*e.args, e.result) if var.row_major]
    return Teams(source, shape, most, max(sizes, default=8), context.decide)


def _needs_a_team(equation: Equation) -> bool:
    is_of_columns = equation.crosses_rows and bool(equation.result.shape)
    return is_of_columns or equation.is_for_each_line or isinstance(equation.op, RowProduct)


class LineSweep:
    """All values are in registers until the end of a tile, so that stores can be in place."""

    def __init__(
        self,
        statements: Statements,
        kernel: Kernel,
        context: EmitContext,
        products: Mapping[int, WideProduct],
        reductions: Mapping[int, RowReduction],
    ) -> None:
        self._statements, self._source, self._kernel = statements, statements.source, kernel
        self._products, self._reductions = products, reductions
        self._teams = teams_of(self._source, kernel.sweep, context)
        first = kernel.sweep[0]
        assert first.rows and first.lines
        self._split_axis = first.lines.labels.index(first.rows.label)
        self._position: list[str] = []
        """A value's position along each axis of the sweep."""
        self._row = ""
        self._totals: dict[Var, str] = {}

    def write(self) -> None:
        source, teams, sweep = self._source, self._teams, self._kernel.sweep
        crossing = [e for e in sweep if e.crosses_rows]
        folds = [e for e in sweep if e.is_for_each_line and isinstance(e.op, Reduce)]
        self._start(crossing)
        with source.scope(), teams.each_line(walks=bool(folds)) as position:
            self._row, position[self._split_axis] = position[self._split_axis], ROW
            self._position = position
            if self._row not in teams.OF_A_VALUE:
                source.write(f"const int {ROW} = {self._row};")
            self._start(folds)
            with source.scope(teams.walk if folds and not teams.is_whole else ""):
                self._tile()
                self._store([e for e in sweep if teams.is_whole or not e.is_for_each_line])
            for equation in () if teams.is_whole else folds:
                self._finish_line(equation)
                self._store([equation])
        for equation in crossing:
            self._finish_block(equation)

    def _index(self, equation: Equation) -> Index:
        assert equation.lines
        pairs = zip(equation.lines.labels, self._position, strict=True)
        index = {label: "0" for label, extent in enumerate(equation.extents) if extent == 1}
        return index | {label: at for label, at in pairs if label is not None}

    @contextmanager
    def _each_value(self) -> Iterator[None]:
        with self._teams.each_value():
            if self._row in self._teams.OF_A_VALUE:
                self._source.write(f"const int {ROW} = {self._row};")
            yield

    def _start(self, reductions: Sequence[Equation]) -> None:
        for equation in reductions:
            wide = equation.accumulator
            neutral = scalars.neutral(self._source, reduction_of(equation).combine, wide)
            self._totals[equation.result] = self._teams.filled(c_type(wide), neutral)

    def _tile(self) -> None:
        """Neighbouring equations share one loop over the values, which a CPU needs to be quick."""
        statements, sweep = self._statements, self._kernel.sweep
        for equation in sweep:
            if product := self._products.get(equation.result.id):
                statements.held[equation.result.id] = f"{self._product(product)}[v]"
            elif not (equation.crosses_rows or equation.is_for_each_line):
                self._declare(equation.result, f"[{self._teams.each}]")
        others = (e for e in sweep if e.result.id not in self._products)
        for is_simple, equations in groupby(others, _is_simple):
            with ExitStack() as loop:
                if is_simple:
                    loop.enter_context(self._each_value())
                for equation in equations:
                    (self._element if is_simple else self._with_own_loops)(equation)

    def _product(self, product: WideProduct) -> str:
        column = "0"
        for at, extent in zip(self._position[1:], self._teams.extents[1:], strict=True):
            column = f"({column}) * {extent} + {at}"
        return product.write_row(self._source, self._teams, ROW, column)

    def _declare(self, var: Var, length: str = "") -> None:
        name = self._source.name("v")
        self._source.write(f"{c_type(var.dtype)} {name}{length};")
        self._statements.held[var.id] = name + "[v]" * bool(length)

    def _element(self, equation: Equation) -> None:
        statements, index = self._statements, self._index(equation)
        if total := self._totals.get(equation.result):
            with self._source.scope():
                self._source.write(f"{c_type(equation.accumulator)} total = {total}[v];")
                statements.add_term(equation, index, "total")
                self._source.write(f"{total}[v] = is_line && is_value ? total : {total}[v];")
        else:
            value = equation.op.element(statements, equation, index)
            self._source.write(f"{statements.held[equation.result.id]} = {value};")

    def _with_own_loops(self, equation: Equation) -> None:
        if not equation.is_for_each_line:
            self._sum_for_each_value(equation)
        elif equation.result not in self._totals:
            self._declare(equation.result)
            self._element(equation)
        else:
            with self._each_value():
                self._element(equation)
            if self._teams.is_whole:
                self._finish_line(equation)

    def _sum_for_each_value(self, equation: Equation) -> None:
        """The loops over the terms are outside, so that the values stay side by side."""
        statements, index, result = self._statements, self._index(equation), equation.result
        self._start([equation])
        total = f"{self._totals[result]}[v]"
        with statements.loops(equation.extents, index, most_unrolled=4), self._each_value():
            statements.add_term(equation, index, total)
        with self._each_value():
            value = statements.cast(total, equation.accumulator, result.dtype)
            self._source.write(f"{statements.held[result.id]} = {value};")

    def _fold_values(self, equation: Equation, total: str) -> str:
        """Folds a thread's values into `total`, and returns the C function that combines two."""
        source, teams = self._source, self._teams
        combine = scalars.function(source, reduction_of(equation).combine, equation.accumulator)
        cell = f"{self._totals[equation.result]}[v]"
        source.write(f"{teams.each_cell} {total} = {combine}({total}, {cell});")
        return combine

    def _finish_line(self, equation: Equation) -> None:
        source, result, wide = self._source, equation.result, equation.accumulator
        self._declare(result)
        with source.scope():
            neutral = scalars.neutral(source, reduction_of(equation).combine, wide)
            source.write(f"{c_type(wide)} total = {neutral};")
            combine = self._fold_values(equation, "total")
            value = self._statements.cast("total", wide, result.dtype)
            source.write(f"""
                TEAM_REDUCE(total, {combine}, {self._teams.lanes});
                {self._statements.held[result.id]} = {value};
            """)

    def _finish_block(self, equation: Equation) -> None:
        source, teams, reduction = self._source, self._teams, self._reductions[equation.result.id]
        if not equation.result.shape:
            reduction.start()
            self._fold_values(equation, reduction.total("0", "0"))
            reduction.end_block()
            return
        wide, total = equation.accumulator, f"{self._totals[equation.result]}[v]"
        combine = scalars.function(source, reduction_of(equation).combine, wide)
        with teams.each_value(tile="0"):
            source.write(f"""
                ACROSS_TEAMS({c_type(wide)}, {total}, {combine}, {teams.lanes});
                if (THREAD < {teams.lanes} && is_value)
                  {reduction.slot("column", "block")} = {total};
            """)

    def _store(self, equations: Sequence[Equation]) -> None:
        statements, source, stored = self._statements, self._source, set(self._kernel.stored)
        for equation in (e for e in equations if e.result in stored and not e.crosses_rows):
            result, index = equation.result, self._index(equation)
            target = statements.in_memory(result, [index[a] for a in range(len(result.shape))])
            assignment = f"{target} = {statements.held[result.id]};"
            if equation.is_for_each_line:
                source.write(f"if (is_line && !lane) {assignment}")
            else:
                with self._each_value():
                    source.write(f"if (is_line && is_value) {assignment}")


def _is_simple(equation: Equation) -> bool:
    """Whether the equation takes one statement for each value, with no loop of its own."""
    op = equation.op
    has_terms = isinstance(op, Reduce) and not op.limits and prod(op.over) > FEW_TERMS
    return equation.crosses_rows or not (equation.is_for_each_line or has_terms)
