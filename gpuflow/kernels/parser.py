"""Translates Python's syntax tree into the kernel IR, and refuses what the language lacks."""

import ast
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.language import ir, library
from gpuflow_workers.language.types import DTYPES, INT, WEAK, scalar_type

from .definition import MISSING, Definition

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide",
    ast.FloorDiv: "floor_divide", ast.Mod: "remainder", ast.Pow: "power",
    ast.LShift: "left_shift", ast.RShift: "right_shift", ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.USub: "negative",
    ast.UAdd: "positive", ast.Invert: "invert", ast.Eq: "equal", ast.NotEq: "not_equal",
    ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
}  # fmt: skip
_SPELLINGS: dict[type, str] = {
    ast.MatMult: "@", ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip


class Names(Protocol):
    def value(self, dotted: tuple[str, ...]) -> object:
        """The value of a global or closure name. A kernel is returned as its IR."""

    def random(self) -> ir.Function:
        """What `unit.random()` calls."""


def parse(definition: Definition, names: Names | None, checked: bool) -> ir.Function:
    """Translates a kernel to IR. Without `names` it only checks the syntax."""
    return _Parser(definition, names).function(checked)


class _Parser:
    def __init__(self, definition: Definition, names: Names | None) -> None:
        self._definition = definition
        self._names = names

    def function(self, checked: bool) -> ir.Function:
        tree = self._definition.tree
        given = tree.args
        if given.vararg or given.kwarg or given.kwonlyargs or given.defaults:
            raise self._error(tree, "a kernel's parameters are positional and have no defaults")
        parameters = tuple(parameter.arg for parameter in given.posonlyargs + given.args)
        return ir.Function(tree.name, parameters, self._body(tree.body), self._line(tree), checked)

    def _line(self, node: ast.stmt | ast.expr) -> ir.Line:
        return self._definition.lines[node.lineno]

    def _error(self, node: ast.stmt | ast.expr, reason: str) -> InputError:
        return self._line(node).error(reason)

    def _unsupported(self, node: ast.stmt | ast.expr) -> InputError:
        text = ast.unparse(node).splitlines()[0]
        return self._error(node, f"a kernel cannot contain `{text}`")

    def _body(self, statements: list[ast.stmt]) -> tuple[ir.Node, ...]:
        return tuple(node for statement in statements for node in self._statement(statement))

    def _statement(self, node: ast.stmt) -> Iterator[ir.Node]:
        line = self._line(node)
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(ast.Name(), value=None):
                pass
            case ast.Expr(value):
                yield ir.Assign((), self._expression(value), line=line)
            case ast.Assign(targets, value):
                yield ir.Assign(
                    tuple(map(self._target, targets)), self._expression(value), line=line
                )
            case ast.AnnAssign(target, value=ast.expr() as value):
                yield ir.Assign((self._target(target),), self._expression(value), line=line)
            case ast.AugAssign(target, op, value):
                operator = self._operator(node, op)
                yield ir.Update(self._target(target), operator, self._expression(value), line=line)
            case ast.If(test, body, orelse):
                yield ir.If(self._expression(test), self._body(body), self._body(orelse), line=line)
            case ast.While(orelse=[_, *_]) | ast.For(orelse=[_, *_]):
                raise self._error(node, "a loop in a kernel cannot have an else")
            case ast.While(test, body):
                leave = ir.If(self._expression(test), (), (ir.Break(line=line),), line=line)
                yield ir.Forever((leave, *self._body(body)), line=line)
            case ast.For():
                yield self._for(node)
            case ast.Break():
                yield ir.Break(line=line)
            case ast.Continue():
                yield ir.Continue(line=line)
            case ast.Return(None | ast.Constant(None)):
                yield ir.Return(None, line=line)
            case ast.Return(ast.expr() as value):
                yield ir.Return(self._expression(value), line=line)
            case _:
                raise self._unsupported(node)

    def _for(self, node: ast.For) -> ir.For | ir.ForEntries:
        line = self._line(node)
        match node.target, node.iter:
            case ast.Name(name), ast.Call(callee, arguments, []) if 1 <= len(arguments) <= 3:
                dotted = self._outer_name(callee)
                if dotted and (self._names is None or self._value(callee, dotted) is range):
                    given = self._expressions(arguments)
                    zero, one = (ir.Constant(k, INT, line=line) for k in (0, 1))
                    full = (zero, *given, one) if len(given) == 1 else (*given, one)[:3]
                    return ir.For(name, full, self._body(node.body), line=line)
            case (
                ast.Tuple([ast.Name(column), ast.Name(value)]),
                ast.Call(ast.Attribute(matrix, "row"), [row], []),
            ):
                of, number = self._expressions([matrix, row])
                return ir.ForEntries(column, value, of, number, self._body(node.body), line=line)
        raise line.error(
            "a for loop in a kernel takes one variable over a range(...), or two over a matrix's "
            "row, as in `for j, a in A.row(i)`"
        )

    def _target(self, node: ast.expr) -> ir.Node:
        if isinstance(node, ast.Tuple | ast.List):
            return ir.Tuple(tuple(map(self._target, node.elts)), line=self._line(node))
        if self._outer_name(node):
            raise self._error(node, f"a kernel cannot assign to {ast.unparse(node)}")
        return self._expression(node)

    def _operator(self, node: ast.stmt | ast.expr, operator: ast.AST) -> str:
        if type(operator) not in _OPERATORS:
            raise self._error(node, f"a kernel cannot use `{_SPELLINGS[type(operator)]}`")
        return _OPERATORS[type(operator)]

    def _expressions(self, nodes: Iterable[ast.expr]) -> tuple[ir.Node, ...]:
        return tuple(map(self._expression, nodes))

    def _expression(self, node: ast.expr) -> ir.Node:
        line = self._line(node)
        if dotted := self._outer_name(node):
            return self._constant(node, self._value(node, dotted))
        match node:
            case ast.Constant(value) if scalar_type(value):
                return self._constant(node, value)
            case ast.Name(name):
                return ir.Name(name, line=line)
            case ast.Tuple(items):
                return ir.Tuple(self._expressions(items), line=line)
            case ast.UnaryOp(ast.Not(), operand):
                return ir.Not(self._expression(operand), line=line)
            case ast.UnaryOp(op, operand):
                return ir.Operation(
                    self._operator(node, op), self._expressions([operand]), line=line
                )
            case ast.BinOp(left, op, right):
                operands = self._expressions([left, right])
                return ir.Operation(self._operator(node, op), operands, line=line)
            case ast.Compare(left, ops, rest):
                operators = tuple(self._operator(node, op) for op in ops)
                return ir.Comparison(operators, self._expressions([left, *rest]), line=line)
            case ast.BoolOp(op, values):
                *earlier, result = self._expressions(values)
                for part in reversed(earlier):
                    result = ir.Logical(isinstance(op, ast.And), part, result, line=line)
                return result
            case ast.IfExp(test, body, orelse):
                return ir.Conditional(*self._expressions([test, body, orelse]), line=line)
            case ast.Subscript(base, index):
                indices = self._expressions(index.elts if isinstance(index, ast.Tuple) else [index])
                return ir.Index(self._expression(base), indices, line=line)
            case ast.Attribute(base, name):
                return ir.Attribute(self._expression(base), name, line=line)
            case ast.Call():
                return self._call(node)
        raise self._unsupported(node)

    def _call(self, node: ast.Call) -> ir.Node:
        line, text = self._line(node), ast.unparse(node.func)
        if node.keywords:
            raise line.error("a call in a kernel takes no keyword arguments")
        dotted = self._outer_name(node.func)
        if dotted and self._value(node, dotted) is np.zeros:
            return self._zeros(node)
        arguments = self._expressions(node.args)
        if not dotted:
            if not isinstance(node.func, ast.Attribute) or node.func.attr != "random" or arguments:
                raise line.error(f"a kernel cannot call {text}")
            unit = self._expression(node.func.value)
            return ir.Call(self._names.random(), (unit,), line=line) if self._names else unit
        if self._names is None:
            return ir.Tuple(arguments, line=line)
        callee = self._value(node, dotted)
        if isinstance(callee, ir.Function):
            return ir.Call(callee, arguments, line=line)
        name = library.name_of(callee)
        if name is None:
            raise line.error(f"a kernel cannot call {text}; a function of yours needs @gf.kernel")
        if len(arguments) not in library.FUNCTIONS[name].counts:
            raise line.error(f"in a kernel, {text} does not take {len(arguments)} arguments")
        return ir.Call(name, arguments, line=line)

    def _zeros(self, node: ast.Call) -> ir.Node:
        like: ir.Node | None = None
        match node.args[1:]:
            case []:
                like = self._constant(node, 0.0)
            case [ast.Attribute(array, "dtype") as given] if not self._outer_name(given):
                like = self._expression(array)
            case [given] if dotted := self._outer_name(given):
                kind = self._value(given, dotted)
                if isinstance(kind, type) and kind in (*WEAK, *(dtype.type for dtype in DTYPES)):
                    like = self._constant(node, kind(0))
        if not (like and node.args):
            raise self._error(
                node,
                "in a kernel, np.zeros takes a length, and a dtype such as np.int32 or a.dtype",
            )
        return ir.Zeros(self._expression(node.args[0]), like, line=self._line(node))

    def _outer_name(self, node: ast.expr) -> tuple[str, ...] | None:
        """The parts of a name such as `math.pi`, unless it starts with a local variable."""
        if isinstance(node, ast.Attribute):
            base = self._outer_name(node.value)
            return base and (*base, node.attr)
        if isinstance(node, ast.Name) and node.id not in self._definition.local_names:
            return (node.id,)
        return None

    def _value(self, node: ast.expr, dotted: tuple[str, ...]) -> object:
        try:
            value = self._names.value(dotted) if self._names else 0
        except RecursionError:
            raise self._error(node, "a kernel cannot call itself, even through others") from None
        if value is MISSING:
            raise self._error(node, f"{'.'.join(dotted)!r} is not defined")
        return value

    def _constant(self, node: ast.expr, value: object) -> ir.Node:
        line = self._line(node)
        if isinstance(value, tuple):
            return ir.Tuple(tuple(self._constant(node, item) for item in value), line=line)
        type_ = scalar_type(value)
        if type_ is None:
            advice = "; pass it as an argument" if isinstance(value, np.ndarray) else ""
            raise line.error(f"{ast.unparse(node)} is not a number or a tuple of numbers{advice}")
        return ir.Constant(type_.python(value), type_, line=line)
