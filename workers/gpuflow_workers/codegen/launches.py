"""Divides a plan's kernel into launches, so that most of it can run while its halo travels.

A format's own stages come first. Then the whole fused kernel runs over the interior rows, which
need no halo, and once more over the rest. No value is stored or read twice for it.
"""

from typing import NamedTuple

from ..contract.ir import Equation, Product, Var
from ..contract.plan import Kernel, Transfer
from ..sparse.formats.base import Format, Operand
from .ctext.source import Buffer, LibraryCall, Routine
from .emitter import EmitContext, Sweep, emit

_MOST_PARTIALS = 1 << 22
_SMALLEST_INTERIOR = 1024
"""Fewer rows take less time than one more launch."""


class Launches(NamedTuple):
    early: list[Routine | LibraryCall]
    """These need nothing from the transfer that the kernel runs beside."""
    late: list[Routine | LibraryCall]


def launches(kernel: Kernel, beside: Transfer | None, around: EmitContext) -> Launches:
    if not kernel.split:
        return Launches([], [emit(kernel, None, around)])
    early: list[Routine | LibraryCall] = []
    late: list[Routine | LibraryCall] = []
    products = [equation for equation in kernel.sweep if isinstance(equation.op, Product)]
    factors: dict[int, list[tuple[Format, Operand]]] = {e.result.id: [] for e in products}
    for equation in products:
        matrix, *operands = equation.args
        for part, x in zip(equation.op.parts, operands, strict=True):
            format_ = around.format_of(matrix, part)
            stages, operand = format_.stages(_operand(x, around), around.scratch)
            (early if beside and x not in beside.writes else late).extend(stages)
            factors[equation.result.id].append((format_, operand))

    rows = kernel.split.sizes[around.rank]
    interior = _interior(kernel, products, beside, around) if beside else range(0)
    crossing = [equation for equation in kernel.sweep if equation.crosses_rows]
    most_blocks = max(1, _MOST_PARTIALS // max([1, *(e.result.size for e in crossing)]))
    taken = min(around.device.blocks_for(len(interior)), most_blocks) if interior else 0
    blocks = min(around.device.blocks_for(rows - len(interior)), most_blocks)
    partials = {e.result.id: _partials(e, taken + blocks, around) for e in crossing}

    rest = Sweep(rows - len(interior), interior, blocks, factors, partials, taken + blocks, taken)
    if interior:
        assert not any(equation.result.per_block for equation in crossing)
        inner = {product: parts[:1] for product, parts in factors.items()}
        first = Sweep(len(interior), range(interior.start), taken, inner, partials, rest.slots)
        early.append(emit(kernel, first._replace(is_last=False), around))
    late.append(emit(kernel, rest, around))
    return Launches(early, late)


def _operand(x: Var, around: EmitContext) -> Operand:
    assert x.split
    return Operand(Buffer(around.buffer_of[x.id]), x.dtype, x.split.sizes[around.rank], x.width)


def _interior(
    kernel: Kernel, products: list[Equation], beside: Transfer, around: EmitContext
) -> range:
    """Empty if the kernel needs more of the transfer than halos."""
    with_halo = [equation for equation in products if equation.needs_halo]
    arriving = set(kernel.reads) & set(beside.writes)
    if not arriving <= {equation.args[2] for equation in with_halo}:
        return range(0)
    runs = [around.interior_of(equation.args[0]) for equation in with_halo]
    common = range(max(run.start for run in runs), min(run.stop for run in runs))
    return common if len(common) >= _SMALLEST_INTERIOR else range(0)


def _partials(equation: Equation, slots: int, around: EmitContext) -> Buffer:
    result = equation.result
    if result.per_block:
        return Buffer(around.buffer_of[result.id])
    return around.scratch(slots * result.size * equation.accumulator.itemsize)
