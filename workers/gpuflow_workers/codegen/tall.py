"""Products with tall, thin arrays, such as a Krylov basis, written to read the array once.

A CPU goes down a group of rows for each column, which it can vectorise. A GPU's group is one row.

A reduction with over 16 results, or with a traced number of them, such as `V.T @ w`, has a kernel
to itself. That kernel takes the results in tiles of up to 32.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

from ..contract.ir import REGISTER_WIDTH, Equation
from ..contract.ops.reductions import Reduce
from ..contract.rules import ROW, Index
from .ctext import scalars
from .ctext.source import c_type
from .reductions import RowReduction
from .statements import Statements, reduction_of

_TILE_BYTES = 256
"""A tile's accumulators take half of a thread's registers in a `Grid.ROOMY` kernel."""


@contextmanager
def each_member(statements: Statements) -> Iterator[None]:
    source = statements.source
    with source.scope(), source.scope("EACH_MEMBER(first)"):
        source.write(f"const int {ROW} = first + member;")
        yield


def sum_along_rows(statements: Statements, sweep: Sequence[Equation]) -> None:
    """Does each `V @ c` for a group of rows. Those of one length share a loop, and so V's loads."""
    source, made = statements.source, {equation.result for equation in sweep}
    by_length = defaultdict(list)
    for equation in sweep:
        if _is_long_sum(equation) and made.isdisjoint(equation.args):
            by_length[statements.stop(equation, len(equation.result.shape))].append(equation)
    for stop, equations in by_length.items():
        for equation in equations:
            statements.sums[equation.result.id] = _started(statements, equation)
        with source.scope(f"for (int term = 0; term < {stop}; term++)"), each_member(statements):
            streamed: dict[str, str] = {}
            for equation in equations:
                assert equation.rows
                result = equation.result
                index = {equation.rows.label: ROW, len(result.shape): "term"}
                _stream(statements, equation, index, streamed)
                with statements.loops(result.shape, index):
                    total = statements.sum_at(result, index)
                    statements.add_term(equation, index, total, streamed)


def _stream(
    statements: Statements, equation: Equation, index: Index, names: dict[str, str]
) -> None:
    """Loads the tall array of a product with a vector, past the cache, which keeps the vectors."""
    if len(equation.extents) != 2:
        return
    for var, axes in zip(equation.args, reduction_of(equation).axes, strict=False):
        if var.split and var.width > REGISTER_WIDTH:
            element = statements.operand(var, axes, index)
            if element not in names:
                name = names[element] = statements.source.name("tall")
                statements.source.write(
                    f"const {c_type(var.dtype)} {name} = READ_ONCE(&{element});"
                )


def _is_long_sum(equation: Equation) -> bool:
    op = equation.op
    return (
        isinstance(op, Reduce)
        and not equation.crosses_rows
        and equation.in_registers
        and len(op.over) == 1
        and (op.over[0] * equation.result.width > REGISTER_WIDTH or bool(op.limits))
        and all(label == len(equation.result.shape) for label in op.limits)
    )


def _started(statements: Statements, equation: Equation) -> str:
    source, wide, width = statements.source, equation.accumulator, equation.result.width
    name, neutral = (
        source.name("sums"),
        scalars.neutral(source, reduction_of(equation).combine, wide),
    )
    source.write(f"""
        {c_type(wide)} {name}[{width}][GROUP];
        UNROLL for (int a = 0; a < {width}; a++)
          for (int m = 0; m < GROUP; m++) {name}[a][m] = {neutral};
    """)
    return name


class Tiles:
    """Reductions across rows, of one shape, with too many elements for one pass over the rows."""

    def __init__(self, statements: Statements, equations: Sequence[Equation]) -> None:
        self._statements = statements
        self._source = statements.source
        self._equations = equations
        first = equations[0]
        cells = _TILE_BYTES // max(8, first.accumulator.itemsize) // len(equations)
        self._widths = _tile_shape(first.result.shape, cells)
        self._stops = [statements.stop(first, label) for label in range(len(self._widths))]
        self.cells = prod(self._widths)

    @property
    def loops(self) -> str:
        return " ".join(
            f"for (int tile{axis} = 0; tile{axis} < {stop}; tile{axis} += {width})"
            for axis, (width, stop) in enumerate(zip(self._widths, self._stops, strict=True))
        )

    def add_rows(self, reductions: Sequence[RowReduction], rows: str) -> None:
        """Past the end a GPU repeats the last column, so that no branch holds its loads back.

        It starts from the last row, so that its cache serves it and then the next kernel.
        """
        source, index, cell = self._source, Index(), "0"
        with ExitStack() as stack:
            stack.enter_context(source.scope(f"EACH_GROUP_BACKWARDS(first, {rows})"))
            for axis, width in reversed(list(enumerate(self._widths))):
                stop, at = self._stops[axis], f"a{axis}"
                stack.enter_context(source.scope(f"EACH_CELL({at}, {width}, {stop} - tile{axis})"))
                index[axis] = f"LESSER(tile{axis} + {at}, {stop} - 1)"
                cell = f"({cell}) * {width} + {at}"
            stack.enter_context(each_member(self._statements))
            streamed: dict[str, str] = {}
            for equation, reduction in zip(self._equations, reductions, strict=True):
                assert equation.rows
                own = {**index, equation.rows.label: ROW}
                _stream(self._statements, equation, own, streamed)
                with self._statements.loops(equation.extents, own):
                    self._statements.add_term(equation, own, reduction.total(cell), streamed)

    def positions(self, cell: str) -> list[str]:
        """Where a cell of the current tile lies in the result."""
        within = self._statements.unravel(cell, self._widths, literal=True)
        return [f"(tile{axis} + {at})" for axis, at in enumerate(within)]


def _tile_shape(shape: tuple[int, ...], cells: int) -> list[int]:
    """Powers of two, as nearly square as they can be, which loads the fewest values."""
    widths = [1] * len(shape)
    while prod(widths) < cells and (short := [a for a, n in enumerate(shape) if widths[a] < n]):
        widths[min(short, key=widths.__getitem__)] *= 2
    return widths
