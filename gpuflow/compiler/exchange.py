"""Spells out what crosses between ranks: the halos of products and the parts of reductions."""

from dataclasses import replace
from functools import partial

from gpuflow_workers.ir import Equation, Gather, Halo, Layout, Map, Product, Reduce

from ..ir.program import Program
from .builder import Builder, fresh, rewrite


def insert_exchanges(program: Program, ranks: int) -> Program:
    return rewrite(program, partial(_exchange, ranks=ranks))


def _exchange(builder: Builder, equation: Equation, ranks: int) -> None:
    if isinstance(equation.op, Product):
        _product(builder, equation)
    elif isinstance(equation.op, Reduce) and equation.crosses_rows and ranks > 1:
        _reduction(builder, equation, ranks)
    else:
        builder.keep(equation)


def _product(builder: Builder, equation: Equation) -> None:
    """`A @ x` is `inner @ x + outer @ halo`."""
    (matrix, x), y = equation.args, equation.result
    assert matrix.partition
    sent, received = matrix.partition.sent, matrix.partition.halo
    if not received.total:
        builder.keep(replace(equation, op=Product("inner")))
        return
    shape = (sent.total, *x.shape[1:])
    packed = builder.emit(Product("pack"), [matrix, x], shape, x.dtype, Layout(0, sent))
    halo = builder.emit(Halo(), [matrix, packed], shape, x.dtype, Layout(0, received))
    inner = builder.emit(Product("inner"), [matrix, x], y.shape, y.dtype, y.layout)
    outer = builder.emit(Product("outer"), [matrix, halo], y.shape, y.dtype, y.layout)
    axes = tuple(range(len(y.shape)))
    builder.keep(replace(equation, op=Map("add", (axes, axes)), args=(inner, outer)))


def _reduction(builder: Builder, equation: Equation, ranks: int) -> None:
    """Every rank gathers all the parts and combines them in rank order, so all agree."""
    own = fresh(equation.result)
    builder.keep(replace(equation, results=(own,)))
    parts = builder.emit(Gather(), [own], (*own.shape, ranks), own.dtype)
    combine = Reduce(equation.op.combine, "copy", (tuple(range(len(parts.shape))),), (ranks,))
    builder.keep(Equation(combine, (parts,), equation.results))
