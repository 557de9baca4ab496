"""Writes the work on replicated values that one block does at the end of a kernel.

Its threads wait for each other, and for memory, between equations. So elementwise equations of one
length form a *chain*, in which each thread keeps its own element in registers.
"""

from collections.abc import Sequence

from ..contract.ir import Equation
from ..contract.ops.elementwise import Map
from ..contract.rules import Index
from .ctext.source import c_type
from .statements import Statements


def write_tail(statements: Statements, tail: Sequence[Equation]) -> None:
    chain: list[Equation] = []
    for equation in tail:
        if equation.result.is_scalar and all(arg.is_scalar for arg in equation.args):
            statements.assign(equation)
            continue
        is_link = _is_elementwise(equation)
        if chain and not (is_link and equation.result.shape == chain[0].result.shape):
            _write_chain(statements, chain)
            chain = []
        if is_link:
            chain.append(equation)
        elif equation.in_registers:
            statements.assign(equation)
        else:
            statements.source.write("BARRIER();")
            statements.assign(equation)
            statements.source.write("BARRIER();")
    if chain:
        _write_chain(statements, chain)


def _is_elementwise(equation: Equation) -> bool:
    """Whether it maps vectors. Those that share a buffer have one type, so threads stay apart."""
    op, shape = equation.op, equation.result.shape
    if len(shape) != 1 or not isinstance(op, Map):
        return False
    operands = zip(equation.args, op.axes, strict=True)
    return all(
        x.is_scalar or (x.shape, axes, x.split) == (shape, (0,), None) for x, axes in operands
    )


def _write_chain(statements: Statements, chain: Sequence[Equation]) -> None:
    """The stores come last, so that all the loads can be in flight together."""
    source = statements.source
    index: Index = {}
    source.write("BARRIER();")
    with statements.shared_loop(chain[0].result.shape, index):
        for equation in chain:
            value = equation.op.element(statements, equation, index)
            type_ = f"const {c_type(equation.result.dtype)}"
            statements.held[equation.result.id] = statements.let(value, type_)
        for equation in chain:
            target = statements.in_memory(equation.result, [index[0]])
            source.write(f"{target} = {statements.held.pop(equation.result.id)};")
    source.write("BARRIER();")
