"""Spells out what crosses between ranks: halos, shadows and the parts of reductions."""

from dataclasses import replace
from functools import partial

from gpuflow_workers.contract.ir import (
    Equation,
    Gather,
    Halo,
    Layout,
    Op,
    Product,
    Reduce,
    Shadow,
    Shift,
    Var,
)
from gpuflow_workers.contract.splits import Split

from ..ir.program import Program
from .builder import Builder, fresh, rewrite


def insert_exchanges(program: Program, ranks: int) -> Program:
    return rewrite(program, partial(_exchange, ranks=ranks))


def _exchange(builder: Builder, equation: Equation, ranks: int) -> None:
    if isinstance(equation.op, Product):
        _product(builder, equation)
    elif (
        isinstance(equation.op, Shift)
        and ranks > 1
        and equation.args[0].split
        and not equation.args[0].axis
    ):
        _shift(builder, equation)
    elif isinstance(equation.op, Reduce) and equation.crosses_rows and ranks > 1:
        _reduction(builder, equation, ranks)
    else:
        builder.keep(equation)


def _product(builder: Builder, equation: Equation) -> None:
    """`A @ x` is `inner @ x + outer @ halo`."""
    matrix, x = equation.args
    assert matrix.partition
    packed, received = matrix.partition.packed, matrix.partition.halo
    if not received.total:
        builder.keep(replace(equation, op=Product(("inner",))))
        return
    sent = _rows(builder, Product(("pack",)), [matrix, x], packed) if packed else x
    halo = _rows(builder, Halo(), [matrix, sent], received)
    builder.keep(replace(equation, op=Product(("inner", "outer")), args=(matrix, x, halo)))


def _shift(builder: Builder, equation: Equation) -> None:
    (x,), shift = equation.args, equation.op
    assert x.split
    sizes = tuple(min(size, abs(shift.by)) for size in x.split.sizes)
    builder.keep(replace(equation, args=(x, _rows(builder, Shadow(shift), [x], Split(sizes)))))


def _rows(builder: Builder, op: Op, args: list[Var], split: Split) -> Var:
    """Emits some of the rows of the last argument."""
    return builder.emit(
        op, args, (split.total, *args[-1].shape[1:]), args[-1].dtype, Layout(0, split)
    )


def _reduction(builder: Builder, equation: Equation, ranks: int) -> None:
    """Every rank gathers all the parts and combines them in rank order, so all agree."""
    own = fresh(equation.result)
    builder.keep(replace(equation, results=(own,)))
    parts = builder.emit(Gather(), [own], (*own.shape, ranks), own.dtype)
    combine = Reduce(equation.op.combine, "copy", (tuple(range(len(parts.shape))),), (ranks,))
    builder.keep(Equation(combine, (parts,), equation.results))
