"""Writes one launch of a plan's kernel for one rank, over some or all of its rows.

A kernel with wide rows or a tiled reduction gets half as many threads, with twice the registers. A
light one, such as a vector update or a constant stencil, gets more threads with fewer registers. On
a GPU, a tail that needs nothing from the sweep has a block of its own, and runs beside the sweep.

Kernels are compiled with floating-point contraction off, so products call `fma` explicitly.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..contract.ir import Equation, Var
from ..contract.plan import Kernel
from ..contract.rules import ROW
from ..sparse.formats.base import DenseOperand, Kernels
from ..sparse.formats.wide import WideProduct
from .context import EmitContext
from .costs import label
from .ctext.source import ENDED, ROOMY_ROW_BYTES, Buffer, Grid, Routine, Source
from .lines import LineSweep
from .reductions import RowReduction
from .statements import Statements
from .tails import write_tail
from .tall import Tiles, each_member, sum_along_rows

_LIGHT_BYTES = 48
"""A kernel is light if a row's results take at most this, which leaves registers to spare."""


Factors = list[tuple[Kernels, DenseOperand]]


class Sweep(NamedTuple):
    """The rank's first `rows` rows, not counting those `skipped`. The numbers are late."""

    rows: Any
    skipped: tuple[Any, Any] | None
    """The first of the skipped rows, and their number."""
    blocks: Any
    factors: Mapping[int, Factors]
    """By the id of each product, the parts that these rows need."""
    partials: Mapping[int, Buffer]
    """The partial results, by the id of each reduction. `RowReduction` explains the next two."""
    slots: Any
    taken: Any = None
    is_last: bool = True
    wide: Mapping[int, WideProduct] = {}
    """By id, the products of a sweep by lines."""
    grid: Grid | None = None
    resident: int = 0


def emit(kernel: Kernel, sweep: Sweep | None, context: EmitContext) -> Routine:
    return _Emitter(kernel, context).routine(sweep)


def _grid(kernel: Kernel, sweep: Sweep | None) -> Grid:
    if sweep and sweep.grid:
        return sweep.grid
    if _needs_registers(kernel):
        return Grid.ROOMY
    factors = [factor for parts in sweep.factors.values() for factor in parts] if sweep else []
    row_bytes = sum(e.result.width * e.result.dtype.itemsize for e in kernel.sweep)
    is_light = 0 < row_bytes <= _LIGHT_BYTES and all(f.is_light(x) for f, x in factors)
    return Grid.CROWDED if is_light and len(factors) < 2 else Grid.WAVE


def _needs_registers(kernel: Kernel) -> bool:
    row_bytes = (e.result.width * e.result.dtype.itemsize for e in kernel.sweep if e.in_registers)
    return any(e.is_tiled for e in kernel.sweep) or any(n >= ROOMY_ROW_BYTES for n in row_bytes)


class _Emitter:
    def __init__(self, kernel: Kernel, context: EmitContext) -> None:
        self._kernel = kernel
        self._context = context
        self._source = Source()
        self._statements = Statements(self._source, context)
        self._reductions: dict[int, RowReduction] = {}

    def routine(self, sweep: Sweep | None) -> Routine:
        kernel, source = self._kernel, self._source
        self._load_scalars(kernel.head + kernel.sweep)
        # The head writes nothing, so the guard's load can be in flight with the head's own.
        source.write(f"const int ended = {ENDED};")
        for equation in kernel.head:
            self._statements.assign(equation)
        source.write("if (ended) return;")
        if sweep:
            self._sweep(sweep)
        if not sweep or sweep.is_last:
            self._choose_one_block()
            self._tail()
        resident = sweep.resident if sweep else 0
        return source.finish(self._blocks(sweep), _grid(kernel, sweep), label(kernel), resident)

    def _blocks(self, sweep: Sweep | None) -> Any:
        """A GPU with room for one more, which has no rows, runs the tail beside the sweep."""
        if not sweep:
            return 1
        is_apart = bool(self._kernel.tail) and not self._reductions
        return sweep.blocks + int(is_apart and not self._context.device.is_host)

    def _choose_one_block(self) -> None:
        source = self._source
        if self._kernel.tail_waits:
            ticket = source.pointer(np.dtype("uint32"), self._context.scratch(4), "ticket")
            source.write(f"if (!LAST_BLOCK({ticket})) return;")
        else:
            source.write("if (!ONE_BLOCK) return;")

    def _read_by(self, equations: Iterable[Equation]) -> list[Var]:
        outside = {var.id for var in self._kernel.reads}
        return [arg for equation in equations for arg in equation.args if arg.id in outside]

    def _load_scalars(self, equations: Iterable[Equation]) -> None:
        for var in self._read_by(equations):
            if var.is_scalar:
                self._statements.load(var)

    def _sweep(self, sweep: Sweep) -> None:
        kernel, source, statements = self._kernel, self._source, self._statements
        assert kernel.split
        statements.split = kernel.split
        tiles = Tiles(statements, kernel.sweep) if kernel.sweep[0].is_tiled else None
        for e in (equation for equation in kernel.sweep if equation.crosses_rows):
            cells, partials = (
                tiles.cells if tiles else 1 if e.lines else e.result.size,
                sweep.partials[e.result.id],
            )
            reduction = RowReduction(statements, e, cells, partials, sweep.slots, sweep.taken)
            self._reductions[e.result.id] = reduction
        reductions = list(self._reductions.values())
        if kernel.sweep[0].lines:
            with source.scope("EACH_BLOCK"):
                LineSweep(statements, kernel, self._context, sweep.wide, self._reductions).write()
            return
        with source.scope(f"EACH_BLOCK {tiles.loops}" if tiles else "EACH_BLOCK"):
            for reduction in reductions:
                reduction.start()
            if tiles:
                tiles.add_rows(reductions, source.integer(sweep.rows, kernel.split))
            else:
                self._groups(sweep)
            for reduction in reductions:
                reduction.end_block(tiles.positions("a") if tiles else None)
                if not (sweep.is_last and kernel.tail_waits):
                    reduction.pad(sweep.blocks)

    def _groups(self, sweep: Sweep) -> None:
        source, whole = self._source, sweep.skipped is None
        count = source.integer(sweep.rows, self._kernel.split if whole else None)
        with source.scope(f"EACH_GROUP({'first' if whole else 'counted'}, {count})"):
            if sweep.skipped:
                start, length = map(source.integer, sweep.skipped)
                source.write(f"MOVE_GROUP(first, counted, counted < {start} ? 0 : {length})")
            for product, factors in sweep.factors.items():
                self._statements.products[product] = self._start_product(factors)
            sum_along_rows(self._statements, self._kernel.sweep)
            with each_member(self._statements):
                self._row()

    def _row(self) -> None:
        """Loads come first, to be in flight together, and stores last, so they can be in place."""
        kernel, statements = self._kernel, self._statements
        for var in self._read_by(e for e in kernel.sweep if not e.gathers):
            if var.split and len(var.shape) == 1:
                statements.load(var, var in kernel.uncached)
        for equation in kernel.sweep:
            if equation.crosses_rows:
                self._reductions[equation.result.id].add_row()
            else:
                statements.assign(equation)
        for var in kernel.stored:
            if var.split and var.id in statements.registers:
                statements.store(var, var in kernel.uncached)

    def _start_product(self, factors: Factors) -> Callable[[], str]:
        """Does what a group of rows shares, and returns what writes one row."""
        source = self._source
        groups = [f.write_group(source, x, "first", "GROUP_STOP(first)") for f, x in factors]

        def write_row() -> str:
            terms = [
                f"{group}[member]" if group else f"{f.write_row(source, x, ROW)}[c]"
                for group, (f, x) in zip(groups, factors, strict=True)
            ]
            return f"{factors[0][1].adder(source)}({', '.join(terms)})" if terms[1:] else terms[0]

        return write_row

    def _tail(self) -> None:
        kernel, source, statements = self._kernel, self._source, self._statements
        self._load_scalars(kernel.tail)
        for reduction in self._reductions.values() if kernel.tail_waits else ():
            reduction.finish()
        write_tail(statements, kernel.tail)
        with source.scope("if (THREAD == 0)"):
            for var in kernel.stored:
                if var.is_scalar:
                    statements.store(var)
            if kernel.halt:
                go = statements.element(kernel.halt, [])
                source.write(f"if (limit && !{go}) *limit = position + 1;")
