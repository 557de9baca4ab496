"""Divides a plan's kernel into launches, so that most of it can run while its halo travels.

A format's own stages come first. Then the whole fused kernel runs over the interior rows, which
need no halo, and once more over the rest. No value is stored or read twice for it.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..contract.ir import Equation, Var
from ..contract.ops.products import RowProduct
from ..contract.plan import Kernel, Transfer
from ..contract.sizes import Late, Sizes, late, rows_in
from ..sparse.formats.base import DenseOperand
from ..sparse.formats.wide import WideProduct, resident_blocks, uneven_blocks
from .context import EmitContext
from .ctext.source import Buffer, Grid, LibraryCall, Routine, Source
from .ctext.stand_ins import LateArray
from .emitter import Factors, Sweep, emit
from .lines import teams_of

_MOST_PARTIALS = 1 << 22
_MOST_IN_A_WAVE = 4
"""A thread that holds more values of each array than this needs more than the usual registers."""
_UNREAD = Buffer(-1), 0
_SMALLEST_INTERIOR = 1024
"""Fewer rows take less time than one more launch."""


class Launches(NamedTuple):
    early: list[Routine | LibraryCall]
    """The launches that need nothing from the transfer that the kernel runs beside."""
    late: list[Routine | LibraryCall]


class _Product(NamedTuple):
    op: RowProduct
    factors: Factors
    inner: Factors | None
    """The factors for the interior rows, or None if all rows must wait for the halo."""
    halo: Var | None


def launches(kernel: Kernel, beside: Transfer | None, context: EmitContext) -> Launches:
    if not kernel.split:
        return Launches([], [emit(kernel, None, context)])
    if kernel.sweep[0].lines:
        return Launches([], _by_lines(kernel, context))
    stages = Launches([], [])
    products = {
        equation.result.id: _product(equation.op, equation, beside, stages, context)
        for equation in kernel.sweep
        if isinstance(equation.op, RowProduct)
    }
    crossing = [equation for equation in kernel.sweep if equation.crosses_rows]

    def blocks_for(rows: int, *results: int) -> int:
        return min(context.device.blocks_for(rows), max(1, _MOST_PARTIALS // max([1, *results])))

    def sweep(rows: Any, skipped: Any, factors: dict[int, Any]) -> Sweep:
        blocks = late(blocks_for, rows, *(equation.result.size for equation in crossing))
        return Sweep(rows, skipped, blocks, factors, {}, blocks)

    rows, factors = rows_in(kernel.split), {at: p.factors for at, p in products.items()}
    sweeps = [sweep(rows, None, factors)]
    if beside and (interior := _interior(kernel, list(products.values()), beside, context)):
        assert not any(equation.result.per_block for equation in crossing)
        start, length = interior
        first = sweep(length, (0, start), {at: p.inner for at, p in products.items()})
        rest = sweep(rows - length, interior, factors)._replace(taken=first.blocks)
        sweeps = [s._replace(slots=first.blocks + rest.blocks) for s in (first, rest)]
    partials = {e.result.id: _partials(e, sweeps[0].slots, context) for e in crossing}
    for each in sweeps:
        is_last = each is sweeps[-1]
        routine = emit(kernel, each._replace(partials=partials, is_last=is_last), context)
        stages[is_last].append(routine)
    return stages


def _by_lines(kernel: Kernel, context: EmitContext) -> list[Routine | LibraryCall]:
    """The launches of a sweep over wide arrays, which all wait for the halos."""
    device, teams, wide = context.device, teams_of(Source(), kernel.sweep, context), {}
    for equation in kernel.sweep:
        if isinstance(op := equation.op, RowProduct):
            rows = context.parts(op.via)["rows"]
            operand = _as_it_lies(op, equation, context)
            product = WideProduct(rows, operand, device, context.scratch, context.decide)
            wide[equation.result.id] = product
    stages = [stage for product in wide.values() for stage in product.stages]
    crossing = [equation for equation in kernel.sweep if equation.crosses_rows]
    blocks, grid, resident = late(device.blocks_for, teams.work), Grid.WAVE, 0
    if stages and not any(equation.result.shape for equation in crossing):
        blocks, grid = uneven_blocks(device, teams), Grid.UNEVEN
        resident = min(resident_blocks(e.result.dtype) for e in kernel.sweep if e.result.id in wide)
    elif teams.most_each > _MOST_IN_A_WAVE:
        grid = Grid.ROOMY
    partials = {e.result.id: _partials(e, blocks, context) for e in crossing}
    sweep = Sweep(None, None, blocks, {}, partials, blocks, wide=wide, grid=grid, resident=resident)
    return [*stages, emit(kernel, sweep, context)]


def _operand(op: RowProduct, result: Var, var: Var | None, context: EmitContext) -> DenseOperand:
    buffer, rows = (context.buffer(var), rows_in(var.split)) if var and var.split else _UNREAD
    return DenseOperand(buffer, result.dtype, rows, result.width, op.semiring)


def _as_it_lies(op: RowProduct, equation: Equation, context: EmitContext) -> DenseOperand:
    """The operand of CSR arrays, with their values and its halo."""
    values, x, halo = op.operands(equation)
    return replace(
        _operand(op, equation.result, x, context),
        values=LateArray(values.dtype, context.buffer(values)) if values else None,
        halo=_operand(op, equation.result, halo, context) if halo else None,
    )


def _product(
    op: RowProduct,
    equation: Equation,
    beside: Transfer | None,
    stages: Launches,
    context: EmitContext,
) -> _Product:
    """Finds a product's factors, and adds the formats' own kernels to `stages`."""
    (values, x, halo), parts = op.operands(equation), context.parts(op.via)
    operand = partial(_operand, op, equation.result, context=context)

    def factor(part: str, operand: DenseOperand, *reads: Var | None) -> Any:
        own, operand = parts[part].stages(operand, context.scratch)
        stages[not beside or not set(reads).isdisjoint(beside.writes)].extend(own)
        return parts[part], operand

    if "rows" not in parts:
        inner = [factor("inner", operand(x), x)]
        return _Product(
            op, inner + ([factor("outer", operand(halo), halo)] if halo else []), inner, halo
        )
    own = _as_it_lies(op, equation, context)
    whole = [factor("rows", own, values, x, halo)]
    if not parts["rows"].is_staged:
        return _Product(op, whole, [(parts["rows"], replace(own, halo=None))], halo)
    return _Product(op, whole, None if halo else whole, halo)


def _interior(
    kernel: Kernel, products: list[_Product], beside: Transfer, context: EmitContext
) -> tuple[Any, Any] | None:
    """The interior's start and length, or None if the kernel needs more of `beside` than halos."""
    vias = [product.op.via for product in products if product.halo]
    arriving = set(kernel.reads) & set(beside.writes)
    if not arriving <= {p.halo for p in products} or not all(p.inner for p in products):
        return None

    def common(sizes: Sizes) -> range:
        runs = [sizes.analysed[via].interior for via in vias]
        return range(max(run.start for run in runs), min(run.stop for run in runs))

    if not context.decide(Late(lambda sizes: len(common(sizes)) >= _SMALLEST_INTERIOR)):
        return None
    return Late(lambda sizes: common(sizes).start), Late(lambda sizes: len(common(sizes)))


def _partials(equation: Equation, slots: Any, context: EmitContext) -> Buffer:
    result = equation.result
    if result.per_block:
        return context.buffer(result)
    return context.scratch(slots * result.size * equation.accumulator.itemsize)
