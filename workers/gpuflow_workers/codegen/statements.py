"""Writes one equation as C, given where its operands live. `rules.Writer` is its interface."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from math import prod
from typing import Any

import numpy as np

from ..contract.analyses import Analysis, RowIds
from ..contract.ir import REGISTER_WIDTH, Axes, Equation, Var
from ..contract.ops.reductions import Reduce
from ..contract.rules import ROW, Index
from ..contract.sizes import first_row_in, late, rows_in
from ..contract.splits import Split
from .context import EmitContext
from .ctext import scalars
from .ctext.source import Source, c_type


def reduction_of(equation: Equation) -> Reduce:
    assert isinstance(equation.op, Reduce)
    return equation.op


class Statements:
    def __init__(self, source: Source, context: EmitContext) -> None:
        self.source = source
        self.registers: dict[int, str] = {}
        self.split = Split(())
        """The split of the sweep's rows."""
        self.products: dict[int, Callable[[], str]] = {}
        """By result, what writes a sparse product's row, and returns its value in column `c`."""
        self.sums: dict[int, str] = {}
        """By result, the array of a reduction that has been done for a whole group of rows."""
        self.held: dict[int, str] = {}
        """In a sweep by lines, each result's value at the thread's own place."""
        self.has_peers, self._context = context.has_peers, context

    def pointer(self, var: Var) -> str:
        return self.source.pointer(var.dtype, self._context.buffer(var))

    def table(self, via: Analysis, name: str) -> str:
        table = self._context.table(via, name)
        return self.source.pointer(table.dtype, table.address, key=(via, name))

    def number(self, value: Any, key: Hashable = None) -> str:
        return self.source.integer(value, key)

    def extent(self, number: int) -> str:
        return self.source.extent(number)

    def let(self, value: str, type_: str = "int64") -> str:
        self.source.write(f"{type_} {(name := self.source.name('at'))} = {value};")
        return name

    def statement(self, text: str) -> None:
        self.source.write(text)

    def call(self, function: str, dtype: np.dtype, *operands: str) -> str:
        return scalars.call(self.source, function, dtype, *operands)

    def cast(self, value: str, old: np.dtype, new: np.dtype) -> str:
        return scalars.cast(self.source, value, old, new)

    def constant(self, number: complex, dtype: np.dtype) -> str:
        return scalars.literal(self.source, number, dtype)

    def declare(self, var: Var) -> None:
        if var.id not in self.registers:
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

    def element(self, var: Var, at: Sequence[str]) -> str:
        if var.id in self.held:
            return self.held[var.id]
        if var.id not in self.registers or (var.split and at[var.axis] != ROW):
            return self.in_memory(var, at)
        return self.registers[var.id] + f"[{_in_row(var, at)}]" * (len(var.shape) > 1)

    def in_memory(self, var: Var, at: Sequence[str]) -> str:
        place = "0"
        for count, axis in enumerate(reversed(var.memory_order)):
            position = at[axis] if var.split and axis == var.axis else self.id_of(at[axis])
            slower = count and f"(int64)({place}) * (int){self.length(var, axis)}"
            place = f"{slower} + {position}" if slower else position
        return f"{self.pointer(var)}[{place}]"

    def length(self, var: Var, axis: int) -> str:
        if var.split and axis == var.axis:
            return self.source.integer(rows_in(var.split), var.split)
        return self.source.extent(var.shape[axis])

    def id_of(self, position: str) -> str:
        """The user's id for a position."""
        if position != ROW:
            return position
        if self.split.order:
            return f"{self.table(RowIds(self.split), 'ids')}[{ROW}]"
        return f"({self.source.integer(first_row_in(self.split), ('first', self.split))} + {ROW})"

    @contextmanager
    def loops(
        self, extents: tuple[int, ...], index: Index, most_unrolled: int = REGISTER_WIDTH
    ) -> Iterator[None]:
        """Opens a loop for each label that `index` lacks, and adds it there.

        Only the innermost are unrolled, or compiling would take the product of the extents.
        """
        with ExitStack() as stack:
            for label, extent in enumerate(extents):
                if label not in index:
                    turns = prod(n for own, n in enumerate(extents) if own not in index)
                    i = index[label] = self.source.name("i")
                    unroll = "UNROLL " if max(extent, turns) <= most_unrolled else ""
                    stop = self.source.extent(extent, is_literal=bool(unroll))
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
        if equation.in_registers:
            self.declare(equation.result)
        equation.op.write(self, equation)

    def fill(
        self, equation: Equation, value: Callable[[Index], str], at: Index | None = None
    ) -> None:
        result = equation.result
        index = {**({equation.rows.label: ROW} if equation.rows else {}), **(at or {})}
        each = self.loops if equation.rows or not result.shape else self.shared_loop
        with nullcontext() if at else self._unless_in_place(equation), each(result.shape, index):
            self._set(result, index, value(index))

    def product(self, equation: Equation) -> None:
        result = equation.result
        value = self.products[result.id]()
        with self.source.scope(f"UNROLL for (int c = 0; c < {result.width}; c++)"):
            at = ROW, *self.unravel("c", list(result.shape[1:]))
            self._set(result, dict(enumerate(at)), value)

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

    def operands(self, equation: Equation, index: Index) -> list[str]:
        pairs = zip(equation.args, equation.operand_axes(), strict=True)
        return [self.operand(var, axes, index) for var, axes in pairs]

    def reduced(self, equation: Equation, index: Index) -> str:
        source, result, wide = self.source, equation.result, equation.accumulator
        if result.id in self.sums:
            return self.cast(self.sum_at(result, index), wide, result.dtype)
        total, neutral = (
            source.name("total"),
            scalars.neutral(source, reduction_of(equation).combine, wide),
        )
        source.write(f"{c_type(wide)} {total} = {neutral};")
        self.accumulate(equation, dict(index), total)
        return self.cast(total, wide, result.dtype)

    def finished(self, equation: Equation, combine: str, split: Split) -> None:
        (partials,) = equation.args
        count = self.source.integer(late(self._context.device.blocks_for, rows_in(split)))
        self.finish_scalar(equation.result, combine, partials.dtype, self.pointer(partials), count)

    def finish_scalar(
        self, result: Var, combine: str, dtype: np.dtype, partials: str, count: str
    ) -> None:
        """Combines the blocks' results, and leaves that in a register of every thread."""
        source = self.source
        function = scalars.function(source, combine, dtype)
        neutral = scalars.neutral(source, combine, dtype)
        self.declare(result)
        with source.scope():
            source.write(f"""
                {c_type(dtype)} total = {neutral};
                FOLDING for (int b = THREAD; b < {count}; b += THREADS)
                  total = {function}(total, READ_FRESH({partials} + b));
                BLOCK_REDUCE({c_type(dtype)}, total, {function}, {neutral});
                {self.element(result, [])} = {self.cast("total", dtype, result.dtype)};
            """)

    def sum_at(self, result: Var, index: Index) -> str:
        cell = _in_row(result, [index[axis] for axis in range(len(result.shape))])
        return f"{self.sums[result.id]}[{cell}][member]"

    def stop(self, equation: Equation, label: int) -> str:
        """Where a label of a reduction ends."""
        op, extent = reduction_of(equation), self.source.extent(equation.extents[label])
        if label not in op.limits:
            return extent
        limit = self.element(equation.args[len(op.axes) + op.limits.index(label)], [])
        return f"(int)CLAMP({limit}, {extent})"

    def accumulate(self, equation: Equation, index: Index, total: str) -> None:
        """Folds into `total` the terms of a reduction over the labels that `index` lacks."""
        with ExitStack() as stack:
            # Not unrolled under a test: GCC takes minutes to vectorise a chain of those.
            for label in equation.op.limited:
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
        source, op, wide = self.source, reduction_of(equation), equation.accumulator
        terms = []
        for var, axes in zip(equation.args, op.axes, strict=False):
            element = self.operand(var, axes, index)
            terms.append(scalars.cast(source, loaded.get(element, element), var.dtype, wide))
        if op.function == "vdot":
            terms[0] = scalars.call(source, "conjugate", wide, terms[0])
        name = op.combine if op.function == "copy" else "fma"
        source.write(f"{total} = {scalars.call(source, name, wide, *terms, total)};")


def _in_row(var: Var, at: Sequence[str]) -> str:
    """Where an element lies among those of its row."""
    terms, stride = [], 1
    for axis, extent in enumerate(var.shape):
        if axis != var.axis:
            terms.append(at[axis] if stride == 1 else f"{at[axis]} * {stride}")
            stride *= extent
    return " + ".join(terms) or "0"
