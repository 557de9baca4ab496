"""Writes a plan's kernel for one rank, with the formats that the rank chose for its matrices."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ..devices.base import Device
from ..formats.base import Format, Operand
from ..ir import Equation, Finish, Product, Split, Var
from ..plan import Kernel
from .reductions import RowReduction, finish_scalar
from .source import ENDED, Buffer, Routine, Source
from .statements import ROW, Statements

_MOST_PARTIALS = 1 << 22


@dataclass(frozen=True)
class Surroundings:
    """What the emitter must know of the rank."""

    device: Device
    rank: int
    buffer_of: Mapping[int, int]
    format_of: Callable[[Var, str], Format]
    scratch: Callable[[int], Buffer]
    """Adds a buffer of so many bytes. One of a scalar's size starts as zero."""


def emit(kernel: Kernel, surroundings: Surroundings) -> list[Routine]:
    """The kernel's routine, after any that its matrices' formats need first."""
    return _Emitter(kernel, surroundings).routines()


class _Emitter:
    def __init__(self, kernel: Kernel, surroundings: Surroundings) -> None:
        self._kernel = kernel
        self._around = surroundings
        self._source = Source()
        self._statements = Statements(self._source, surroundings.rank, surroundings.buffer_of)
        self._earlier: list[Routine] = []
        self._blocks = 1
        self._reductions: dict[int, RowReduction] = {}

    def routines(self) -> list[Routine]:
        kernel, source = self._kernel, self._source
        self._load_scalars(kernel.head + kernel.sweep)
        # The head writes nothing, so the guard's load can be in flight with the head's own.
        source.write(f"const int ended = {ENDED};")
        for equation in kernel.head:
            self._assign(equation)
        source.write("if (ended) return;")
        if kernel.sweep:
            self._sweep()
        if kernel.tail_waits:
            ticket = source.pointer(np.dtype("uint32"), self._around.scratch(4), "ticket")
            source.write(f"if (!LAST_BLOCK({ticket})) return;")
        else:
            source.write("if (!ONE_BLOCK) return;")
        self._tail()
        return [*self._earlier, source.finish(self._blocks)]

    def _assign(self, equation: Equation) -> None:
        statements, op = self._statements, equation.op
        if not isinstance(op, Finish):
            statements.assign(equation)
            return
        (partials,) = equation.args
        count = self._source.integer(self._blocks_for(op.split))
        pointer = statements.pointer(partials)
        finish_scalar(statements, equation.result, op.combine, partials.dtype, pointer, count)

    def _blocks_for(self, split: Split) -> int:
        return self._around.device.blocks_for(split.sizes[self._around.rank])

    def _read_by(self, equations: Iterable[Equation]) -> list[Var]:
        outside = {var.id for var in self._kernel.reads}
        return [arg for equation in equations for arg in equation.args if arg.id in outside]

    def _load_scalars(self, equations: Iterable[Equation]) -> None:
        for var in self._read_by(equations):
            if var.is_scalar:
                self._statements.load(var)

    def _sweep(self) -> None:
        kernel, source, rank = self._kernel, self._source, self._around.rank
        assert kernel.split
        rows = kernel.split.sizes[rank]
        self._statements.first_row = kernel.split.bounds[rank]
        crossing = [equation for equation in kernel.sweep if equation.crosses_rows]
        widest = max([1, *(equation.result.size for equation in crossing)])
        self._blocks = max(1, min(self._blocks_for(kernel.split), _MOST_PARTIALS // widest))
        for equation in crossing:
            reduction = RowReduction(self._statements, equation, self._partials(equation))
            self._reductions[equation.result.id] = reduction

        reductions = list(self._reductions.values())
        tiles = reductions[0].tiles if kernel.sweep[0].is_tiled else ""
        with source.scope(f"EACH_BLOCK {tiles}".rstrip()):
            for reduction in reductions:
                reduction.start()
            with source.scope(f"EACH_GROUP(first, {source.integer(rows, kernel.split)})"):
                for equation in kernel.sweep:
                    if isinstance(equation.op, Product):
                        self._statements.products[equation.result.id] = self._start_product(
                            equation
                        )
                with source.scope("EACH_MEMBER(first)"):
                    source.write(f"const int {ROW} = first + member;")
                    self._row()
            for reduction in reductions:
                reduction.end_block()
                if not kernel.tail_waits:
                    reduction.pad(self._blocks)

    def _partials(self, equation: Equation) -> Buffer:
        result = equation.result
        if result.per_block:
            return Buffer(self._around.buffer_of[result.id])
        return self._around.scratch(self._blocks * result.size * equation.accumulator.itemsize)

    def _row(self) -> None:
        """Loads come first, to be in flight together, and stores last, so they can be in place."""
        kernel, statements = self._kernel, self._statements
        for var in self._read_by(e for e in kernel.sweep if not isinstance(e.op, Product)):
            if var.split and len(var.shape) == 1:
                statements.load(var)
        for equation in kernel.sweep:
            if equation.crosses_rows:
                self._reductions[equation.result.id].add_row()
            else:
                statements.assign(equation)
        for var in kernel.stored:
            if var.split and var.id in statements.registers:
                statements.store(var)

    def _start_product(self, equation: Equation) -> Callable[[str], str]:
        """Does what comes before the rows, and returns what writes one row, given the column."""
        around, source = self._around, self._source
        matrix, x = equation.args
        assert x.split
        buffer, rows = Buffer(around.buffer_of[x.id]), x.split.sizes[around.rank]
        format_ = around.format_of(matrix, equation.op.part)
        earlier, operand = format_.stages(Operand(buffer, x.dtype, rows, x.width), around.scratch)
        self._earlier += earlier
        if sums := format_.write_group(source, operand, "first", "GROUP_STOP(first)"):
            return lambda column: f"{sums}[member]"
        return lambda column: format_.write_row(source, operand, ROW, column)

    def _tail(self) -> None:
        kernel, source, statements = self._kernel, self._source, self._statements
        self._load_scalars(kernel.tail)
        for reduction in self._reductions.values() if kernel.tail_waits else ():
            reduction.finish()
        for equation in kernel.tail:
            if equation.in_registers:
                self._assign(equation)
            else:
                source.write("BARRIER();")
                statements.assign(equation)
                source.write("BARRIER();")
        with source.scope("if (THREAD == 0)"):
            for var in kernel.stored:
                if var.is_scalar:
                    statements.store(var)
            if kernel.halt:
                go = statements.element(kernel.halt, [])
                source.write(f"if (limit && !{go}) *limit = position + 1;")
