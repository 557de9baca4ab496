"""Types expressions, and breaks them into steps in Python's order of evaluation."""

from collections.abc import Callable, Sequence
from functools import partial

from . import ir, library
from .bounds import Bounds, limits
from .builder import Builder, constant
from .operators import operate
from .typed import (
    Block,
    Branch,
    Invoke,
    Load,
    Locate,
    Object,
    Place,
    Reference,
    Refused,
    Signature,
    TypedFunction,
    Value,
    describe,
    scalar,
)
from .types import INT, ArrayOf, Record, Scalar

Variables = dict[str, Object | Refused]
"""A name that cannot be read maps to the reason."""


class Expressions(Builder):
    def __init__(
        self, line: ir.Line, infer: Callable[[ir.Function, Signature], TypedFunction]
    ) -> None:
        super().__init__(line)
        self.variables: Variables = {}
        self._infer = infer

    def evaluate(self, node: ir.Node) -> Object:
        outer, self.line = self.line, node.line
        result = self._evaluate(node)
        self.line = outer
        return result

    def number(self, node: ir.Node) -> Value:
        return scalar(self.evaluate(node))

    def test(self, node: ir.Node) -> Value:
        """Its truth alone, so that the operands of `and` and `or` need no common type."""
        if isinstance(node, ir.Logical):
            return self._logical(node.is_and, self.test(node.left), partial(self.test, node.right))
        return self.truth(self.number(node))

    def _evaluate(self, node: ir.Node) -> Object:
        match node:
            case ir.Constant(value, type_):
                return constant(value, type_)
            case ir.Name(name):
                found = self.variables.get(name, Refused("has no value yet"))
                if isinstance(found, Refused):
                    raise Refused(f"{name!r} {found}")
                return found
            case ir.Tuple(items):
                return tuple(map(self.evaluate, items))
            case ir.Operation(operator, operands):
                return operate(self, operator, *map(self.number, operands))
            case ir.Comparison(operators, operands):
                return self._compare(self.number(operands[0]), operators, operands[1:])
            case ir.Not(operand):
                return operate(self, "equal", self.test(operand), constant(False))
            case ir.Logical(is_and, left, right):
                return self._logical(is_and, self.number(left), partial(self.number, right))
            case ir.Conditional(test, then, otherwise):
                paths = partial(self.number, then), partial(self.number, otherwise)
                return self._either(self.test(test), *paths)
            case ir.Index() | ir.Attribute():
                part = self.part(node)
                return self.load(part) if isinstance(part, Place) else part
        assert isinstance(node, ir.Call)
        result = self.call(node)
        if result is None:
            raise Refused("this uses the result of a kernel that returns nothing")
        return result

    def _either(
        self, test: Value, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        if test.constant is not None:
            return then() if test.constant else otherwise()
        paths: tuple[Block, Block] = [], []
        self.block.append(Branch(test, *paths))
        values = []
        for path, compute in zip(paths, (then, otherwise), strict=True):
            with self.into(path):
                values.append(compute())
        return self.merge(values, paths)

    def _logical(self, is_and: bool, left: Value, right: Callable[[], Value]) -> Value:
        paths = (right, lambda: left) if is_and else (lambda: left, right)
        return self._either(self.truth(left), *paths)

    def _compare(self, left: Value, operators: Sequence[str], rest: Sequence[ir.Node]) -> Value:
        right = self.number(rest[0])
        result = operate(self, operators[0], left, right)
        if len(rest) == 1:
            return result
        return self._logical(True, result, partial(self._compare, right, operators[1:], rest[1:]))

    def call(self, node: ir.Call) -> Value | None:
        items = [self.evaluate(argument) for argument in node.arguments]
        if isinstance(node.callee, str):
            return library.FUNCTIONS[node.callee].build(self, *items)
        arguments = tuple(item if isinstance(item, Reference) else scalar(item) for item in items)
        signature = tuple((a.type, a.bounds if isinstance(a, Value) else None) for a in arguments)
        callee = self._infer(node.callee, signature)
        target = callee.result and self.variable(callee.result.type, callee.result.bounds)
        self.block.append(Invoke(target, callee, arguments))
        return target

    def load(self, place: Place) -> Value:
        target = self.variable(place.type)
        self.block.append(Load(target, place))
        return target

    def part(self, node: ir.Index | ir.Attribute) -> Place | Object:
        """A place if it can be assigned to."""
        base = self.evaluate(node.base)
        if isinstance(node, ir.Attribute):
            return self._attribute(base, node.name)
        indices = [self.number(index) for index in node.indices]
        for index in indices:
            if index.kind not in "iu":
                raise Refused(f"an index must be an integer, not {index.type}")
        if isinstance(base, tuple) and len(indices) == 1:
            return self._item(base, indices[0], node.site)
        if not (isinstance(base, Reference) and isinstance(base.type, ArrayOf)):
            raise Refused(f"cannot index {describe(base)} like this")
        if len(indices) != base.type.ndim:
            raise Refused(f"{base.type} takes one index an axis, not {len(indices)} in all")
        positions = tuple(
            self._locate(index, library.length(self, base, axis), node.site)
            for axis, index in enumerate(indices)
        )
        return Place(base, Scalar(base.type.dtype), positions, indices[0], node.line)

    def _locate(self, index: Value, length: Value, site: int) -> Value:
        if index.type.weak and not index.bounds.within(limits(INT.dtype)):
            raise Refused(f"index {index.constant} is out of range for any array")
        target = self.variable(INT, Bounds(0, 2**62))
        self.block.append(Locate(target, self.cast(index, INT), length, index.bounds.low < 0, site))
        return target

    def _item(self, items: tuple[Object, ...], index: Value, site: int) -> Object:
        if index.constant is not None and -len(items) <= index.bounds.low < len(items):
            return items[index.bounds.low]
        if not items:
            raise Refused("cannot index an empty tuple")
        return self._pick(items, self._locate(index, constant(len(items)), site))

    def _pick(self, items: Sequence[Object], position: Value) -> Object:
        rows = [item for item in items if isinstance(item, tuple)]
        if not rows:
            return self.choose(position, [scalar(item) for item in items])
        if len(rows) < len(items) or len(set(map(len, rows))) > 1:
            raise Refused("a tuple whose items differ in length needs a constant index")
        return tuple(self._pick(column, position) for column in zip(*rows, strict=True))

    def _attribute(self, base: Object, name: str) -> Place | Object:
        match base:
            case Value() if name in ("real", "imag"):
                return self._component(base, name)
            case Reference(ArrayOf(ndim=ndim)) if name == "shape":
                return tuple(library.length(self, base, axis) for axis in range(ndim))
            case Reference(Record(fields)):
                type_ = dict(fields).get(name)
                if type_ is None:
                    known = ", ".join(field for field, _ in fields if not field.startswith("_"))
                    raise Refused(f"the unit has no field {name!r}, only {known}")
                field = Reference(type_, (base.path[0], name))
                if isinstance(type_, ArrayOf):
                    return field
                return Place(field, type_, (), None, self.line)
        raise Refused(f"{describe(base)} has no attribute {name!r} in a kernel")

    def _component(self, value: Value, name: str) -> Value:
        if value.kind == "c":
            real = Scalar(value.type.dtype.type().real.dtype, value.type.weak)
            return self.apply(name, real, value)
        type_ = INT if value.type.weak and value.kind == "b" else value.type
        return self.cast(value if name == "real" else constant(0), type_)
