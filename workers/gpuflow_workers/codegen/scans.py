"""The kernels of a running sum, in which a thread has a short *chunk* of a line's terms.

Where a long line is contiguous, a GPU's warp shares a longer chunk, so that its loads coalesce.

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
from .ctext.dialects import CUDA_THREADS, UNEVEN_THREADS, WARP
from .ctext.source import ENDED, Buffer, Grid, Routine, Source, c_type
from .long_tasks import local_shape
from .statements import Statements

_CHUNK, _WARPS_CHUNK, _BATCH = 32, 256, 8


def _runs(length: int, size: int) -> int:
    """The runs of `size` terms in a line. An empty line has one too, which writes its total."""
    return max(1, -(-length // size))


def _number(source: Source, value: Any) -> str:
    return str(value) if type(value) is int else source.integer(value)


class ScanKernels:
    def __init__(self, equation: Equation, combine: str, axis: int, context: EmitContext) -> None:
        (x,), self._context, self._combine = equation.args, context, combine
        self._x, self._results, self._axis = x, equation.results, axis
        shape, order = local_shape(x), x.memory_order
        self._wide, self._lines = running_type(x.dtype), prod(shape[:axis] + shape[axis + 1 :])
        self._stride = prod(shape[own] for own in order[: order.index(axis)])
        self.routines: list[Routine] = []
        length, starts = shape[axis], None
        self._is_shared = axis == order[0] and x.shape[axis] >= _WARPS_CHUNK // 2
        self._chunk = _WARPS_CHUNK if self._is_shared else _CHUNK
        if type(length) is Late:
            chunks = late(_runs, length, self._chunk)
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
    def _kernel(self, length: Any, size: Any, is_shared: bool = False) -> Iterator[Source]:
        """A thread has `count` terms of a `run` of a `line`, from `at` on, and their `sum`."""
        source, runs = Source(), late(_runs, length, size)
        tasks, lanes = self._lines * runs, f"TEAM({WARP if is_shared else 1})"
        source.write(f"if ({ENDED}) return;")
        each = f"EACH_ROW(int64, thread, {source.integer(tasks)} * {lanes})"
        with source.scope("EACH_BLOCK"), source.scope(each):
            stride, n, count = (_number(source, each) for each in (self._stride, length, runs))
            first = scalars.literal(source, before_all(self._combine, self._wide), self._wide)
            size = _number(source, size)
            source.write(f"""
                const {c_type(self._wide)} nothing = {first};
                {c_type(self._wide)} sum = nothing, before = nothing;
                const int64 task = thread / {lanes}, stride = {stride}, own = {size} / {lanes};
                const int64 run = task / stride % {count}, line = task / stride / {count};
                const int64 first = run * {size} + thread % {lanes} * own;
                const int64 count = LESSER(own, {n} - first);
                const int64 start = (line * {n} + first) * stride + task % stride;
                const int ends_run = thread % {lanes} == {lanes} - 1;
                const int is_last = ends_run && run == {count} - 1;
            """)
            yield source
        threads = tasks * (WARP if is_shared else 1)
        device = self._context.device
        most = late(device.blocks_for, self._lines * length) * (CUDA_THREADS // UNEVEN_THREADS)
        blocks = late(min, late(_runs, threads, UNEVEN_THREADS), most)
        self.routines.append(source.finish(blocks, Grid.UNEVEN, "scan"))

    def _each_term(
        self, source: Source, term: str, before: str = "", after: str = "", most: int = _BATCH
    ) -> None:
        """Adds each term to `sum`. Loads are batched here, as C cannot move them past stores."""
        batch = f"IN_FLIGHT({most})"
        each = f"UNROLL for (int u = 0; u < {batch}; u++) if (i + u < count)"
        added = scalars.call(source, self._combine, self._wide, "sum", "terms[u]")
        source.write(f"""
            SELDOM_REPEATED
            for (int64 i = 0, at = start; i < count; i += {batch}, at += {batch} * stride) {{
              {c_type(self._wide)} terms[{batch}];
              {each} terms[u] = {term};
              {each} {{ {before} sum = {added}; {after} }}
            }}
        """)

    def _term(self, source: Source) -> str:
        given = source.pointer(self._x.dtype, self._context.buffer(self._x))
        return scalars.cast(source, f"{given}[at + u * stride]", self._x.dtype, self._wide)

    def _sum_lanes(self, source: Source) -> None:
        self._each_term(source, self._term(source))
        if self._is_shared:
            source.write(f"BEFORE_LANE(before, sum, {self._add(source)});")

    def _add(self, source: Source) -> str:
        return scalars.function(source, self._combine, self._wide)

    def _total_chunks(self, length: Any, totals: Buffer) -> None:
        with self._kernel(length, self._chunk, self._is_shared) as source:
            self._sum_lanes(source)
            target = f"{source.pointer(self._wide, totals)}[task]"
            source.write(f"if (ends_run) {target} = {self._add(source)}(before, sum);")

    def _scan_totals(self, totals: Buffer, length: Any, size: Any, of_runs: Buffer) -> None:
        """Replaces each of the `totals` by the sum of those before it in its run."""
        with self._kernel(length, size) as source:
            cell = f"{source.pointer(self._wide, totals)}[at + u * stride]"
            self._each_term(source, cell, before=f"{cell} = sum;", most=4 * _BATCH)
            source.write(f"{source.pointer(self._wide, of_runs)}[task] = sum;")

    def _write(self, length: Any, starts: tuple[Buffer, Buffer, Any, Any] | None) -> None:
        (sums, *last), wide = self._results, self._wide
        with self._kernel(length, self._chunk, self._is_shared) as source:
            add = self._add(source)
            value = f"{add}(before, sum)"
            if self._is_shared:
                with source.scope("if (LANES > 1)"):
                    self._sum_lanes(source)
                    source.write("sum = nothing;")
            if starts:
                of_chunks, of_groups = (source.pointer(wide, buffer) for buffer in starts[:2])
                group, groups = map(source.integer, starts[2:])
                place = f"(line * {groups} + run / {group}) * stride + task % stride"
                source.write(
                    f"const {c_type(wide)} near = {of_chunks}[task], far = {of_groups}[{place}];"
                )
                value = f"{add}(far, {add}(near, {value}))"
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
