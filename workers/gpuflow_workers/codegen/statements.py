"""Writes one equation as C, given where its operands live."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import prod

import numpy as np

from ..contract.ir import (
    REGISTER_WIDTH,
    Axes,
    Const,
    Equation,
    Iota,
    Map,
    Pick,
    Product,
    Put,
    Reduce,
    Shift,
    Take,
    Var,
)
from ..contract.splits import Split
from .ctext import scalars
from .ctext.source import Buffer, Source, c_type
from .ctext.tiles import each_column, each_tile

ROW = "row"
Index = dict[int, str]
"""The C expression of each label. The split label's is `ROW`, counted from the rank's first."""


class Statements:
    def __init__(
        self,
        source: Source,
        rank: int,
        buffer_of: Mapping[int, int],
        table: Callable[[Split, Pick | None], Buffer],
    ) -> None:
        self.source = source
        self.rank = rank
        self.registers: dict[int, str] = {}
        self.split = Split(())
        """That of the sweep."""
        self.products: dict[int, Callable[[], str]] = {}
        """By result, what writes a sparse product's row, and returns its value in `tile + c`."""
        self.sums: dict[int, str] = {}
        """By result, the array of a reduction that has been done for a whole group of rows."""
        self._table = table
        self._buffer_of = buffer_of

    def pointer(self, var: Var) -> str:
        return self.source.pointer(var.dtype, Buffer(self._buffer_of[var.id]))

    def declare(self, var: Var) -> None:
        name = self.registers[var.id] = self.source.name("v")
        width = f"[{var.width}]" if len(var.shape) > 1 else ""
        self.source.write(f"{c_type(var.dtype)} {name}{width};")

    def load(self, var: Var, once: bool = False) -> None:
        """Reads a scalar, or this row of a vector, into a register."""
        if var.id not in self.registers:
            value = self.in_memory(var, [ROW] * len(var.shape))
            value = f"READ_ONCE(&{value})" if once else value
            name = self.registers[var.id] = self.source.name("v")
            self.source.write(f"const {c_type(var.dtype)} {name} = {value};")

    def store(self, var: Var, once: bool = False) -> None:
        index = {var.axis: ROW} if var.shape else {}
        with self.loops(var.shape, index):
            at = [index[axis] for axis in range(len(var.shape))]
            target, value = self.in_memory(var, at), self.element(var, at)
            self.source.write(
                f"WRITE_ONCE(&{target}, {value});" if once else f"{target} = {value};"
            )

    def element(self, var: Var, at: list[str]) -> str:
        if var.id not in self.registers:
            return self.in_memory(var, at)
        column = f"[{at[1 - var.axis]}]" if len(var.shape) > 1 else ""
        return self.registers[var.id] + column

    def in_memory(self, var: Var, at: list[str]) -> str:
        terms: list[str] = []
        strides: list[str] = []
        for axis in sorted(range(len(at)), key=lambda axis: axis != var.axis):
            position = self.id_of(at[axis]) if var.split is None else at[axis]
            terms.append(" * ".join([position, *strides]))
            if len(terms) < len(at):
                strides.append(self.length(var, axis))
        return f"{self.pointer(var)}[{' + '.join(terms) or 0}]"

    def length(self, var: Var, axis: int) -> str:
        if var.split and axis == var.axis:
            return self.source.integer(var.split.sizes[self.rank], var.split)
        return self.source.extent(var.shape[axis])

    def id_of(self, position: str) -> str:
        """The user's id for a position."""
        if position != ROW:
            return position
        if self.split.order:
            return (
                f"{self.source.pointer(np.dtype(np.int64), self._table(self.split, None))}[{ROW}]"
            )
        return f"({self.source.integer(self.split.bounds[self.rank], 'first row')} + {ROW})"

    @contextmanager
    def loops(self, extents: tuple[int, ...], index: Index) -> Iterator[None]:
        """Opens a loop for each label that `index` lacks, and adds it there."""
        with ExitStack() as stack:
            for label, extent in enumerate(extents):
                if label not in index:
                    i = index[label] = self.source.name("i")
                    unroll = "UNROLL " if extent <= REGISTER_WIDTH else ""
                    stop = self.source.extent(extent)
                    opening = f"{unroll}for (int {i} = 0; {i} < {stop}; {i}++)"
                    stack.enter_context(self.source.scope(opening))
            yield

    @contextmanager
    def shared_loop(self, shape: tuple[int, ...], index: Index) -> Iterator[None]:
        """As `loops`, with the work spread over the threads of one block."""
        free = [label for label in range(len(shape)) if label not in index]
        size = self.source.extent(prod(shape[label] for label in free))
        with self.source.scope(f"SELDOM_REPEATED for (int64 e = THREAD; e < {size}; e += THREADS)"):
            index.update(zip(free, self.unravel("e", [shape[a] for a in free]), strict=True))
            yield

    def unravel(self, flat: str, shape: list[int], literal: bool = False) -> list[str]:
        positions = []
        for extent in shape[:-1]:
            length = extent if literal else self.source.extent(max(extent, 1))
            positions.append(f"({flat} % {length})")
            flat = f"({flat} / {length})"
        return [*positions, flat] if shape else []

    def assign(self, equation: Equation) -> None:
        """Computes a scalar in every thread, a thread's own row, or a block's replicated array."""
        result = equation.result
        if equation.in_registers:
            self.declare(result)
        if isinstance(equation.op, Product):
            self._product(result)
            return
        bound = {equation.rows.label: ROW} if equation.rows else {}
        each = self.loops if equation.rows or not result.shape else self.shared_loop
        index = dict(bound)
        with self._unless_in_place(equation), each(result.shape, index):
            self._set(result, index, self._value(equation, index))
        if isinstance(equation.op, Put):
            if not equation.rows:
                self.source.write("BARRIER();")
            index = {**bound, equation.op.axis: self._position(equation, {})}
            with each(result.shape, index):
                self._set(result, index, self._operands(equation, index)[2])

    def _product(self, result: Var) -> None:
        with each_tile(self.source, result.width):
            value = self.products[result.id]()
            with self.source.scope(each_column(self.source, result.width)):
                self._set(result, {0: ROW, 1: "(tile + c)"}, value)

    @contextmanager
    def _unless_in_place(self, equation: Equation) -> Iterator[None]:
        in_memory = equation.is_update and not equation.in_registers
        if in_memory and equation.args[0].id not in self.registers:
            old, new = self.pointer(equation.args[0]), self.pointer(equation.result)
            with self.source.scope(f"if ({old} != {new})"):
                yield
        else:
            yield

    def _set(self, var: Var, index: Index, value: str) -> None:
        at = [index[axis] for axis in range(len(var.shape))]
        self.source.write(f"{self.element(var, at)} = {value};")

    def operand(self, var: Var, axes: Axes, index: Index, unlabelled: str = "0") -> str:
        return self.element(var, [unlabelled if a is None else index[a] for a in axes])

    def _operands(self, equation: Equation, index: Index) -> list[str]:
        pairs = zip(equation.args, equation.operand_axes(), strict=True)
        return [self.operand(var, axes, index) for var, axes in pairs]

    def _position(self, equation: Equation, index: Index) -> str:
        """The index of a `Take` or `Put`. A bad one is reported by a check, but must not crash."""
        position = self.operand(equation.args[1], equation.operand_axes()[1], index)
        return f"CLAMP({position}, {self.length(equation.args[0], equation.op.axis)} - 1)"

    def _value(self, equation: Equation, index: Index) -> str:
        source, args, dtype = self.source, equation.args, equation.result.dtype
        match equation.op:
            case Const(number):
                return scalars.constant(source, str(number), dtype)
            case Iota():
                return self.id_of(index[0])
            case Map("copy") | Put():
                value = self.operand(args[0], equation.operand_axes()[0], index)
                return scalars.cast(source, value, args[0].dtype, dtype)
            case Map("where"):
                return "{} ? {} : {}".format(*self._operands(equation, index))
            case Map(name):
                return scalars.call(source, name, args[0].dtype, *self._operands(equation, index))
            case Take():
                axes = equation.operand_axes()[0]
                return self.operand(args[0], axes, index, self._position(equation, index))
            case Shift(by):
                return self._shifted(equation, by, [index[a] for a in range(len(args[0].shape))])
            case Pick(split) as pick:
                table = source.pointer(np.dtype(np.int32), self._table(split, pick))
                at = {**index, args[0].axis: f"{table}[{ROW}]"}
                return self.in_memory(args[0], [at[axis] for axis in range(len(at))])
            case Reduce() if equation.result.id in self.sums:
                total = self.sum_at(equation.result, index)
                return scalars.cast(source, total, equation.accumulator, dtype)
            case Reduce(combine):
                total, wide = source.name("total"), equation.accumulator
                source.write(f"{c_type(wide)} {total} = {scalars.neutral(source, combine, wide)};")
                self.accumulate(equation, dict(index), total)
                return scalars.cast(source, total, wide, dtype)
        raise AssertionError(f"a kernel cannot run {equation.op}")

    def _shifted(self, equation: Equation, by: int, at: list[str]) -> str:
        source, (x, *shadow), (row, *rest) = self.source, equation.args, at
        length, old = self.length(x, 0), source.name("old")
        first = row if x.split else self.id_of(row)
        source.write(f"const int64 {old} = {first} - {source.integer(by)};")
        outside = f"{old} < 0" if by > 0 else f"{old} >= {length}"
        if not shadow:
            wrapped = f"({outside} ? {old} {'+' if by > 0 else '-'} {length} : {old})"
            return self.in_memory(x, [wrapped, *rest])
        in_shadow = row if by > 0 else f"({row} - {length} + {self.length(shadow[0], 0)})"
        beyond, own = self.in_memory(shadow[0], [in_shadow, *rest]), self.in_memory(x, [old, *rest])
        return f"{outside} ? {beyond} : {own}"

    def sum_at(self, result: Var, index: Index) -> str:
        column = index[1 - result.axis] if len(result.shape) > 1 else 0
        return f"{self.sums[result.id]}[{column}][member]"

    def stop(self, equation: Equation, label: int) -> str:
        """Where a label of a reduction ends."""
        op, extent = equation.op, self.source.extent(equation.extents[label])
        if label not in op.limits:
            return extent
        limit = self.element(equation.args[len(op.axes) + op.limits.index(label)], [])
        return f"(int)CLAMP({limit}, {extent})"

    def accumulate(self, equation: Equation, index: Index, total: str) -> None:
        """Folds into `total` the terms of a reduction over the labels that `index` lacks."""
        with ExitStack() as stack:
            # Not unrolled under a test: GCC takes minutes to vectorise a chain of those.
            for label in equation.op.limits:
                stop, i = self.stop(equation, label), index.get(label)
                opening = f"if ({i} < {stop})"
                if i is None:
                    i = index[label] = self.source.name("i")
                    opening = f"for (int {i} = 0; {i} < {stop}; {i}++)"
                stack.enter_context(self.source.scope(opening))
            with self.loops(equation.extents, index):
                self.add_term(equation, index, total)

    def add_term(
        self, equation: Equation, index: Index, total: str, loaded: Mapping[str, str] = {}
    ) -> None:
        """`loaded` has the names of elements that are in registers already."""
        source, op, wide = self.source, equation.op, equation.accumulator
        terms = []
        for var, axes in zip(equation.args, op.axes, strict=False):
            element = self.operand(var, axes, index)
            terms.append(scalars.cast(source, loaded.get(element, element), var.dtype, wide))
        if op.function == "vdot":
            terms[0] = scalars.call(source, "conjugate", wide, terms[0])
        name = op.combine if op.function == "copy" else "fma"
        source.write(f"{total} = {scalars.call(source, name, wide, *terms, total)};")
