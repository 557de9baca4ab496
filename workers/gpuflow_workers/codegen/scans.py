"""The kernels of a running sum, in which a thread has a short *chunk* of a line's terms.

The chunks' totals are scanned in *groups*, and then the groups' totals. A value is its group's
start plus the sum of its chunk's start and its own terms. So a chunk ends with the very value that
the next one starts from.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isqrt, prod
from typing import Any

from ..contract.ir import Equation
from ..contract.ops.scans import before_all, running_type
from ..contract.sizes import Late, late
from .context import EmitContext
from .ctext import scalars
from .ctext.source import Buffer, Grid, Routine, Source, c_type
from .long_tasks import blocks_for, each_task, local_shape
from .statements import Statements

_CHUNK, _BATCH = 32, 16


def _runs(length: int, size: int) -> int:
    """An empty line has one too, which writes its total."""
    return max(1, -(-length // size))


class ScanKernels:
    def __init__(self, equation: Equation, combine: str, axis: int, context: EmitContext) -> None:
        (x,), self._context, self._combine = equation.args, context, combine
        self._x, self._results, self._axis = x, equation.results, axis
        shape, order = local_shape(x), x.memory_order
        self._wide, self._lines = running_type(x.dtype), prod(shape[:axis] + shape[axis + 1 :])
        self._stride = prod(shape[own] for own in order[: order.index(axis)])
        self.routines: list[Routine] = []
        length, starts = shape[axis], None
        if type(length) is Late:
            chunks = late(_runs, length, _CHUNK)
            groups = late(_runs, chunks, group := late(isqrt, chunks))
            totals, of_groups, ends = (
                context.scratch(self._lines * n * self._wide.itemsize) for n in (chunks, groups, 1)
            )
            self._total_chunks(length, totals)
            self._scan_totals(totals, chunks, group, of_groups)
            self._scan_totals(of_groups, groups, groups, ends)
            starts = totals, of_groups, group, groups
        self._write(length, starts)

    @contextmanager
    def _kernel(self, length: Any, size: Any) -> Iterator[Source]:
        """A thread has a `run` of `count` terms of a `line`, from `at` on, and their `sum`."""
        source, runs = Source(), late(_runs, length, size)
        with each_task(source, tasks := self._lines * runs):
            stride, n, each, count = map(source.integer, (self._stride, length, size, runs))
            first = scalars.literal(source, before_all(self._combine, self._wide), self._wide)
            source.write(f"""
                {c_type(self._wide)} sum = {first};
                const int64 stride = {stride}, run = task / stride % {count};
                const int64 line = task / stride / {count}, is_last = run == {count} - 1;
                const int64 count = LESSER({each}, {n} - run * {each});
                int64 at = (line * {n} + run * {each}) * stride + task % stride;
            """)
            yield source
        blocks = blocks_for(self._context.device, tasks, self._lines * length)
        self.routines.append(source.finish(blocks, Grid.UNEVEN, "scan"))

    def _each_term(self, source: Source, term: str, before: str = "", after: str = "") -> None:
        """Adds each to `sum`. Loads go in batches, which the statements' stores would prevent."""
        batch = f"IN_FLIGHT({_BATCH})"
        each = f"UNROLL for (int u = 0; u < {batch}; u++) if (i + u < count)"
        added = scalars.call(source, self._combine, self._wide, "sum", "terms[u]")
        source.write(f"""
            SELDOM_REPEATED for (int64 i = 0; i < count; i += {batch}, at += {batch} * stride) {{
              {c_type(self._wide)} terms[{batch}];
              {each} terms[u] = {term};
              {each} {{ {before} sum = {added}; {after} }}
            }}
        """)

    def _term(self, source: Source) -> str:
        given = source.pointer(self._x.dtype, self._context.buffer(self._x))
        return scalars.cast(source, f"{given}[at + u * stride]", self._x.dtype, self._wide)

    def _total_chunks(self, length: Any, totals: Buffer) -> None:
        with self._kernel(length, _CHUNK) as source:
            self._each_term(source, self._term(source))
            source.write(f"{source.pointer(self._wide, totals)}[task] = sum;")

    def _scan_totals(self, totals: Buffer, length: Any, size: Any, of_runs: Buffer) -> None:
        """Each becomes the sum of those before it in its run."""
        with self._kernel(length, size) as source:
            cell = f"{source.pointer(self._wide, totals)}[at + u * stride]"
            self._each_term(source, cell, before=f"{cell} = sum;")
            source.write(f"{source.pointer(self._wide, of_runs)}[task] = sum;")

    def _write(self, length: Any, starts: tuple[Buffer, Buffer, Any, Any] | None) -> None:
        (sums, *last), wide, value = self._results, self._wide, "sum"
        with self._kernel(length, _CHUNK) as source:
            if starts:
                of_chunks, of_groups = (source.pointer(wide, buffer) for buffer in starts[:2])
                group, groups = map(source.integer, starts[2:])
                place = f"(line * {groups} + run / {group}) * stride + task % stride"
                source.write(
                    f"const {c_type(wide)} near = {of_chunks}[task], far = {of_groups}[{place}];"
                )
                add = scalars.function(source, self._combine, wide)
                value = f"{add}(far, {add}(near, sum))"
            value, statements = (
                scalars.cast(source, value, wide, sums.dtype),
                Statements(source, self._context),
            )
            stored = f"{statements.pointer(sums)}[at + u * stride] = {value};"
            self._each_term(source, self._term(source), after=stored)
            for ends in last:
                others = [own for own in self._x.memory_order if own != self._axis]
                flat = "(line * stride + task % stride)"
                at = statements.unravel(flat, [self._x.shape[own] for own in others])
                target = statements.in_memory(ends, [at[others.index(a)] for a in sorted(others)])
                source.write(f"if (is_last) {target} = {value};")
