"""Reductions across rows: in each thread, then each block, then over the blocks.

The order is fixed by the number of blocks, so the result is the same on every run.
"""

import numpy as np

from ..ir import REGISTER_WIDTH, Equation, Var
from . import scalars
from .source import Buffer, c_type
from .statements import ROW, Statements


class RowReduction:
    """An element has `slots` partial results, of which an earlier launch may have left `taken`."""

    def __init__(
        self, statements: Statements, equation: Equation, partials: Buffer, slots: int, taken: int
    ) -> None:
        self._statements = statements
        self._source = source = statements.source
        self._equation = equation
        self._dtype = equation.accumulator
        self._type = c_type(self._dtype)
        self._combine = scalars.function(source, equation.op.combine, self._dtype)
        self._neutral = scalars.neutral(source, equation.op.combine, self._dtype)
        self._partials = source.pointer(self._dtype, partials, "partials")
        self._slots = source.integer(slots, "slots")
        self._taken = source.integer(taken, "taken") if taken else "0"
        self._totals = source.name("totals")
        self._count = min(equation.result.size, REGISTER_WIDTH)
        self._size = source.extent(equation.result.size)
        self._element = "(tile + a)" if equation.is_tiled else "a"

    @property
    def tiles(self) -> str:
        """The loop that a tiled reduction wraps around the sweep."""
        return f"for (int tile = 0; tile < {self._size}; tile += {REGISTER_WIDTH})"

    def _each_total(self) -> str:
        return f"UNROLL for (int a = 0; a < {self._count}; a++) if ({self._element} < {self._size})"

    def start(self) -> None:
        self._source.write(f"""
            {self._type} {self._totals}[{max(self._count, 1)}][GROUP];
            UNROLL for (int a = 0; a < {self._count}; a++)
              for (int m = 0; m < GROUP; m++) {self._totals}[a][m] = {self._neutral};
        """)

    def add_row(self) -> None:
        equation = self._equation
        assert equation.rows
        with self._source.scope(self._each_total()):
            at = self._statements.unravel(self._element, list(equation.result.shape))
            index = {**dict(enumerate(at)), equation.rows.label: ROW}
            self._statements.accumulate(equation, index, f"{self._totals}[a][member]")

    def end_block(self) -> None:
        total = f"{self._totals}[a][0]"
        with self._source.scope(self._each_total()):
            if self._count > 1:
                self._source.write("BARRIER();")  # the totals take turns in shared memory
            self._source.write(f"""
                for (int m = 1; m < GROUP; m++)
                  {total} = {self._combine}({total}, {self._totals}[a][m]);
                BLOCK_REDUCE({self._type}, {total}, {self._combine}, {self._neutral});
                if (THREAD == 0) {self._slot(f"{self._taken} + block")} = {total};
            """)

    def _slot(self, block: str) -> str:
        return f"{self._partials}[{self._element} * {self._slots} + {block}]"

    def pad(self, count: int) -> None:
        """A later launch reads `count` results, but the device may hold fewer blocks at once."""
        stop = self._source.integer(count)
        self._source.write(f"""
            for (int b = blocks + block; THREAD == 0 && b < {stop}; b += blocks)
              {self._each_total()} {self._slot("b")} = {self._neutral};
        """)

    def finish(self) -> None:
        """Combines the blocks' results: a scalar by the whole block, an element by a warp."""
        source, result, combine = self._source, self._equation.result, self._equation.op.combine
        count = f"{self._taken} + blocks"
        if not result.shape:
            finish_scalar(self._statements, result, combine, self._dtype, self._partials, count)
            return
        value = scalars.cast(source, "total", self._dtype, result.dtype)
        with source.scope(f"for (int e = THREAD / LANES; e < {self._size}; e += THREADS / LANES)"):
            source.write(f"""
                {self._type} total = {self._neutral};
                const {self._type} *partials = {self._partials} + e * {self._slots};
                for (int b = THREAD % LANES; b < {count}; b += LANES)
                  total = {self._combine}(total, READ_FRESH(partials + b));
                WARP_REDUCE(total, {self._combine});
                if (THREAD % LANES == 0) {self._statements.pointer(result)}[e] = {value};
            """)
        source.write("BARRIER();")


def finish_scalar(
    statements: Statements, result: Var, combine: str, dtype: np.dtype, partials: str, count: str
) -> None:
    """Leaves the result in a register of every thread of the block."""
    source = statements.source
    function, neutral = (
        scalars.function(source, combine, dtype),
        scalars.neutral(source, combine, dtype),
    )
    statements.declare(result)
    with source.scope():
        source.write(f"""
            {c_type(dtype)} total = {neutral};
            _Pragma("unroll 2") for (int b = THREAD; b < {count}; b += THREADS)
              total = {function}(total, READ_FRESH({partials} + b));
            BLOCK_REDUCE({c_type(dtype)}, total, {function}, {neutral});
            {statements.element(result, [])} = {scalars.cast(source, "total", dtype, result.dtype)};
        """)
