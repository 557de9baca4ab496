"""The kernels of a running sum, in which a thread has a chunk of about sqrt(n) of a line's terms.

The first sums each chunk. In the second a thread adds up the chunks before its own, and writes that
plus its running sum. A chunk so ends with the very value that the next starts from.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isqrt, prod

from ..contract.ir import Equation
from ..contract.ops.scans import running_type
from ..contract.sizes import Late, late
from .context import EmitContext
from .ctext import scalars
from .ctext.source import Grid, Routine, Source, c_type
from .long_tasks import blocks_for, each_task, local_shape

_SHORTEST_CHUNK = 64


def _chunk_length(length: int) -> int:
    return max(_SHORTEST_CHUNK, isqrt(length))


def _chunk_count(length: int) -> int:
    """An empty line has one too, which writes its total."""
    return max(1, -(-length // _chunk_length(length)))


class ScanKernels:
    def __init__(self, equation: Equation, axis: int, context: EmitContext) -> None:
        (self._x,), self._results, self._context = equation.args, equation.results, context
        shape, first = local_shape(self._x), self._x.axis
        in_memory = sorted(range(len(shape)), key=lambda own: own != first)
        self._length, self._wide = shape[axis], running_type(self._x.dtype)
        self._stride = prod(shape[own] for own in in_memory[: in_memory.index(axis)])
        self._chunks = late(_chunk_count, self._length)
        self._tasks = prod(shape[:axis] + shape[axis + 1 :]) * self._chunks
        self._blocks = blocks_for(context.device, self._tasks, prod(shape))
        self._totals = context.scratch(self._tasks * self._wide.itemsize)
        self.routines: list[Routine] = []
        if type(self._chunks) is Late:
            self._sum_chunks()
        self._write_sums()

    @contextmanager
    def _kernel(self) -> Iterator[tuple[Source, str]]:
        """With the text that opens a loop over a chunk, and adds the term `at` to `sum`."""
        source, x, wide = Source(), self._x, self._wide
        with each_task(source, self._tasks):
            stride, length, chunks, size = map(
                source.integer,
                (self._stride, self._length, self._chunks, late(_chunk_length, self._length)),
            )
            zero = scalars.call(source, "negative", wide, scalars.constant(source, "0", wide))
            source.write(f"""
                {c_type(wide)} *totals = {source.pointer(wide, self._totals)};
                {c_type(wide)} sum = {zero}, carry = sum;
                const int64 stride = {stride}, chunk = task / stride % {chunks};
                const int64 line = task / stride / {chunks}, is_last = chunk == {chunks} - 1;
                const int64 count = LESSER({size}, {length} - chunk * {size});
                int64 at = (line * {length} + chunk * {size}) * stride + task % stride;
            """)
            term = f"{source.pointer(x.dtype, self._context.buffer(x))}[at]"
            added = scalars.call(
                source, "add", wide, "sum", scalars.cast(source, term, x.dtype, wide)
            )
            yield source, f"for (int64 i = 0; i < count; i++, at += stride) {{ sum = {added};"
        self.routines.append(source.finish(self._blocks, Grid.UNEVEN, "cumsum"))

    def _sum_chunks(self) -> None:
        with self._kernel() as (source, each_term):
            source.write(f"if (!is_last) {each_term} }}\ntotals[task] = sum;")

    def _write_sums(self) -> None:
        dtype, wide = self._x.dtype, self._wide
        with self._kernel() as (source, each_term):
            sums, *last = (source.pointer(dtype, self._context.buffer(v)) for v in self._results)
            add = scalars.function(source, "add", wide)
            value = scalars.cast(source, f"{add}(carry, sum)", wide, dtype)
            source.write(f"""
                for (int64 back = chunk; back > 0; back--)
                  carry = {add}(carry, totals[task - back * stride]);
                {each_term} {sums}[at] = {value}; }}
            """)
            if last:
                source.write(f"if (is_last) {last[0]}[line] = {value};")
