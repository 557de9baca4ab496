"""Reductions across rows: in each thread, then each block, then over the blocks.

The order is fixed by the number of blocks, so the result is the same on every run.

Each block leaves a partial result. If another sweep follows at once, each of its blocks adds the
partial results in its head. Otherwise the last block to finish adds them in the tail.
"""

from math import prod
from typing import Any

from ..contract.ir import Equation
from ..contract.rules import ROW
from .ctext import scalars
from .ctext.source import Buffer, c_type
from .statements import Statements, reduction_of


class RowReduction:
    """An element has `slots` partial results, of which an earlier launch may have left `taken`.

    A thread keeps `cells` totals at once: one for each element, or for each of a tile.
    """

    def __init__(
        self,
        statements: Statements,
        equation: Equation,
        cells: int,
        partials: Buffer,
        slots: Any,
        taken: Any,
    ) -> None:
        self._statements = statements
        self._source = source = statements.source
        self._equation = equation
        self._shape = list(equation.result.shape)
        self._dtype = equation.accumulator
        self._type = c_type(self._dtype)
        self._combine = scalars.function(source, reduction_of(equation).combine, self._dtype)
        self._neutral = scalars.neutral(source, reduction_of(equation).combine, self._dtype)
        self._partials = source.pointer(self._dtype, partials, "partials")
        self._slots = source.integer(slots, "slots")
        self._taken = "0" if taken is None else source.integer(taken, "taken")
        self._totals = source.name("totals")
        self._cells = cells
        self._each_cell = f"EACH_CELL(a, {cells}, {cells})"

    def total(self, cell: str, member: str = "member") -> str:
        return f"{self._totals}[{cell}][{member}]"

    def start(self) -> None:
        self._source.write(f"""
            {self._type} {self._totals}[{max(self._cells, 1)}][GROUP];
            {self._each_cell} for (int m = 0; m < GROUP; m++)
              {self._totals}[a][m] = {self._neutral};
        """)

    def add_row(self) -> None:
        equation = self._equation
        assert equation.rows
        with self._source.scope(f"UNROLL for (int a = 0; a < {self._cells}; a++)"):
            at = self._statements.unravel("a", self._shape)
            index = {**dict(enumerate(at)), equation.rows.label: ROW}
            self._statements.accumulate(equation, index, self.total("a"))

    def end_block(self, at: list[str] | None = None) -> None:
        """`at` is where cell `a` lies in the result, if that is tiled."""
        totals, element, wanted = self._totals, "a", "1"
        if at:
            wanted, element = self._within_limits(at), at[0]
            for axis in range(1, len(at)):
                stride = self._source.extent(prod(self._shape[:axis]))
                element = f"({element} + {at[axis]} * {stride})"
        if self._cells:
            self._source.write(f"""
                for (int a = 0; GROUP > 1 && a < {self._cells}; a++)
                  SCALAR for (int m = 1; m < GROUP; m++)
                    {totals}[a][0] = {self._combine}({totals}[a][0], {totals}[a][m]);
                BLOCK_TOTALS({self._type}, {totals}, {self._combine}, {self._neutral});
                SELDOM_REPEATED for (int a = THREAD; a < {self._cells}; a += THREADS) if ({wanted})
                  {self.slot(element, f"{self._taken} + block")} = BLOCK_TOTAL({totals}, a);
            """)

    def _within_limits(self, at: list[str]) -> str:
        stops = (self._statements.stop(self._equation, label) for label in range(len(at)))
        return " && ".join(f"{position} < {stop}" for position, stop in zip(at, stops, strict=True))

    def slot(self, element: str, block: str) -> str:
        return f"{self._partials}[{element} * {self._slots} + {block}]"

    def pad(self, count: Any) -> None:
        """A later launch reads `count` results, but the device may hold fewer blocks at once."""
        stop = self._source.integer(count)
        self._source.write(f"""
            for (int b = blocks + block; THREAD == 0 && b < {stop}; b += blocks)
              {self._each_cell} {self.slot("a", "b")} = {self._neutral};
        """)

    def finish(self) -> None:
        """Combines the blocks' results: a scalar by the whole block, an element by a warp."""
        source, result = self._source, self._equation.result
        combine = reduction_of(self._equation).combine
        count = f"{self._taken} + blocks"
        if not result.shape:
            self._statements.finish_scalar(result, combine, self._dtype, self._partials, count)
            return
        value, size = scalars.cast(source, "total", self._dtype, result.dtype), result.size
        target = self._statements.in_memory(result, self._statements.unravel("e", self._shape))
        each = f"for (int e = THREAD / LANES; e < {source.extent(size)}; e += THREADS / LANES)"
        with source.scope(f"SELDOM_REPEATED {each}"):
            source.write(f"""
                {self._type} total = {self._neutral};
                const {self._type} *partials = {self._partials} + e * {self._slots};
                if ({self._within_limits(self._statements.unravel("e", self._shape))})
                  SELDOM_REPEATED for (int b = THREAD % LANES; b < {count}; b += 8 * LANES) {{
                    {self._type} some[8];
                    UNROLL for (int u = 0; u < 8; u++) some[u] = b + u * LANES < {count}
                      ? READ_FRESH(partials + b + u * LANES) : {self._neutral};
                    UNROLL for (int u = 0; u < 8; u++) total = {self._combine}(total, some[u]);
                  }}
                WARP_REDUCE(total, {self._combine});
                if (THREAD % LANES == 0) {target} = {value};
            """)
        source.write("BARRIER();")
