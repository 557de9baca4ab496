"""Kernels that fold items into rows by ids that nobody has sorted, with the same bits on every run.

Threads meet only in atomic operations on integers, whose order does not matter. A float is compared
by a key that rises as it does. It is added in fixed point: three limbs of 31 bits, counted from the
exponent of the row's largest term.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..contract.ir import Equation
from ..contract.ops.products import Semiring
from ..contract.sizes import first_row_in, rows_in
from .context import EmitContext
from .ctext import scalars
from .ctext.source import ENDED, Routine, Source

_WORD = np.dtype(np.int64)
_EMPTY = "(-0x7fffffffffffffffLL - 1)"
_HELPERS = """
typedef union { float64 value; int64 bits; } Bits;
FUNCTION int64 bits_of(float64 value) { Bits both; both.value = value; return both.bits; }
FUNCTION float64 value_of(int64 bits) { Bits both; both.bits = bits; return both.value; }
FUNCTION int64 ordered(int64 bits) { return bits < 0 ? bits ^ 0x7fffffffffffffffLL : bits; }
FUNCTION float64 scaled(float64 value, int64 power) {
  return value * value_of((1023 + power / 2) << 52) * value_of((1023 + power - power / 2) << 52);
}
// A cell is its largest exponent and its limbs. Beside an infinity, two limbs count the signs.
FUNCTION void add_fixed(int64 *cell, float64 value) {
  if (cell[0] == 2047) {
    if (!(value < INF)) ATOMIC_ADD(cell + 1, 1);
    if (!(value > -INF)) ATOMIC_ADD(cell + 2, 1);
  } else if (value != 0) {
    value = scaled(value, 1053 - cell[0]);
    for (int limb = 1; limb < 4; limb++) {
      const int64 whole = (int64)value;
      if (whole) ATOMIC_ADD(cell + limb, whole);
      value = (value - whole) * 2147483648.0;
    }
  }
}
FUNCTION float64 fixed_sum(const int64 *cell) {
  if (cell[0] == 2047) return (cell[1] ? INF : 0) - (cell[2] ? INF : 0);
  const int64 middle = cell[2] + (cell[3] >> 31);
  int64 whole = cell[1] + (middle >> 31);
  int64 rest = (middle & 0x7fffffff) << 31 | (cell[3] & 0x7fffffff);
  if (whole < 0) whole += 1, rest -= 1LL << 62;
  return scaled(whole + scaled(rest, -62), cell[0] - 1053);
}"""


class ScatterKernels:
    def __init__(self, equation: Equation, combine: str, context: EmitContext) -> None:
        (self._values, self._ids), self._result = equation.args, equation.result
        result, dtype = self._result, equation.result.dtype
        self._context, self._real = context, scalars.real_type(dtype)
        self._combine = "maximum" if (combine, dtype.kind) == ("add", "b") else combine
        self._parts = dtype.itemsize // self._real.itemsize
        self._is_fixed = self._combine == "add" and self._real.kind == "f"
        self._words = 4 if self._is_fixed else 1
        self._rows = rows_in(result.split) if result.split else result.shape[0]
        self._count = self._rows * result.width * self._parts
        self._cells = context.scratch(self._count * self._words * _WORD.itemsize)
        self.routines: list[Routine] = []
        self._clear()
        self._fold()
        self._finish()

    @contextmanager
    def _kernel(self, count: Any) -> Iterator[Source]:
        """Opens a kernel over `count` items, whose text may use the item `at` and the `cells`."""
        source = Source()
        source.helper("scatter", _HELPERS)
        source.write(f"if ({ENDED}) return;\nint64 *cells = {source.pointer(_WORD, self._cells)};")
        each = f"EACH_ROW(int64, at, {source.integer(count)})"
        with source.scope("EACH_BLOCK"), source.scope(each):
            yield source
        self.routines.append(self._context.device.routine(source, count, "scatter"))

    def _clear(self) -> None:
        start = f"at % {self._words} ? 0 : {_EMPTY}"
        with self._kernel(self._count * self._words) as source:
            source.write(f"cells[at] = {start if self._is_fixed or self._combine != 'add' else 0};")

    def _each_term(self, statement: str) -> None:
        """Runs a statement for each term. It may use the term's `value`, and its target `cell`."""
        context, ids, result, parts = self._context, self._ids, self._result, self._parts
        items = rows_in(ids.split) if ids.split else ids.shape[0]
        with self._kernel(items * result.width) as source:
            count, rows, total = map(source.integer, (items, self._rows, result.shape[0]))
            first = source.integer(first_row_in(result.split) if result.split else 0)
            given = source.pointer(ids.dtype, context.buffer(ids))
            values = source.pointer(self._real, context.buffer(self._values))
            item, column, place = "at", "0", "row"
            if result.width != 1:
                item, column, place = self._places(source, count, rows)
            source.write(f"""
                const int64 item = {item}, column = {column};
                const int64 row = CLAMP({given}[item], {total} - 1) - {first};
                if (row >= 0 && row < {rows}) for (int part = 0; part < {parts}; part++) {{
                  int64 *cell = cells + (({place}) * {parts} + part) * {self._words};
                  const {"float64" if self._real.kind == "f" else "int64"} value =
                    {values}[at * {parts} + part];
                  {statement}
                }}
            """)

    def _places(self, source: Source, items: str, rows: str) -> tuple[str, str, str]:
        """The item and the column of the value `at`, and where that column's cell of a `row` is."""
        width, trailing = source.extent(self._result.width), self._result.shape[1:]
        item, column = f"at % {items}", f"at / {items}"
        if self._values.row_major:
            item, column = f"at / {width}", f"at % {width}"
        if self._values.row_major != self._result.row_major:  # the other axes are then reversed
            rest, column = column, "0"
            for extent in map(
                source.extent, trailing[::-1] if self._values.row_major else trailing
            ):
                column, rest = f"({column}) * {extent} + {rest} % {extent}", f"{rest} / {extent}"
        return (
            item,
            column,
            f"row * {width} + column" if self._result.row_major else f"column * {rows} + row",
        )

    def _fold(self) -> None:
        flip = "~" * (self._combine == "minimum")
        if self._is_fixed:  # -0.0 counts as no term at all
            exponent = "bits_of(value) >> 52 & 2047"
            self._each_term(f"if (bits_of(value) != {_EMPTY}) ATOMIC_MAX(cell, {exponent});")
            self._each_term("add_fixed(cell, value);")
        elif self._combine == "add":
            self._each_term("ATOMIC_ADD(cell, value);")
        elif self._real.kind == "f":
            key = f"value != value ? ~{_EMPTY} : {flip}ordered(bits_of(value))"
            self._each_term(f"ATOMIC_MAX(cell, {key});")
        else:
            self._each_term(f"ATOMIC_MAX(cell, {flip}value);")

    def _finish(self) -> None:
        real, value = self._real, f"{'~' * (self._combine == 'minimum')}cell[0]"
        if real.kind == "f":
            value = "fixed_sum(cell)" if self._is_fixed else f"value_of(ordered({value}))"
        with self._kernel(self._count) as source:
            if self._is_fixed or self._combine != "add":
                identity = Semiring(self._combine, "second").identity(real).item()
                value = f"cell[0] == {_EMPTY} ? {scalars.literal(source, identity, real)} : {value}"
            source.write(f"""
                const int64 *cell = cells + at * {self._words};
                {source.pointer(real, self._context.buffer(self._result))}[at] = {value};
            """)
