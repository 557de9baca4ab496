"""Types expressions, and breaks them into steps in Python's order of evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from . import bounds, ir, library
from .builder import constant
from .integers import as_int
from .operators import operate
from .paths import Paths, single
from .typed import (
    Clear,
    Load,
    Locate,
    Number,
    Object,
    Place,
    Reference,
    Refused,
    Value,
    describe,
    scalar,
)
from .types import DTYPES, INT, ROW, ArrayOf, MatrixOf, Record, Scalar

_MOST_LOCAL_BYTES = 1 << 14
"""A GPU sets this much aside for every thread that it can run at once."""

Variables = dict[str, Object | Refused]
"""A name that cannot be read maps to the reason."""


class Expressions(Paths, ABC):
    def __init__(self, line: ir.Line) -> None:
        super().__init__(line)
        self.variables: Variables = {}

    @abstractmethod
    def inline(self, function: ir.Function, arguments: Sequence[Object]) -> Number:
        """Writes out a call of another kernel."""

    def evaluate(self, node: ir.Node) -> Object:
        outer, self.line = self.line, node.line
        result = self._evaluate(node)
        self.line = outer
        return result

    def number(self, node: ir.Node) -> Number:
        return scalar(self.evaluate(node))

    def test(self, node: ir.Node) -> Value:
        """Its truth alone, which has one type even if the operands of `and` and `or` do not."""
        if isinstance(node, ir.Logical):
            right = partial(self.test, node.right)
            return single(self._logical(node.is_and, self.test(node.left), right))
        if isinstance(node, ir.Comparison):
            outer, self.line = self.line, node.line
            result = self._compare(self.number(node.operands[0]), node, 0, self.truth)
            self.line = outer
            return single(result)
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
            case ir.Comparison(_, operands):
                return self._compare(self.number(operands[0]), node, 0, self.settled)
            case ir.Not(operand):
                return self.negation(self.test(operand))
            case ir.Logical(is_and, left, right):
                return self._logical(is_and, self.number(left), partial(self.number, right))
            case ir.Conditional(test, then, otherwise):
                paths = partial(self.number, then), partial(self.number, otherwise)
                return self.either(self.test(test), *paths)
            case ir.Index() | ir.Attribute():
                part = self.part(node)
                return self.load(part) if isinstance(part, Place) else part
            case ir.Zeros(length, like):
                return self._zeros(self.evaluate(length), self.evaluate(like))
        assert isinstance(node, ir.Call)
        given = [self.evaluate(argument) for argument in node.arguments]
        if isinstance(node.callee, str):
            return library.FUNCTIONS[node.callee].build(self, *given)
        return self.inline(node.callee, given)

    def _zeros(self, length: Object, like: Object) -> Reference:
        is_typed = isinstance(like, Value | Reference) and not isinstance(like.type, Record)
        if not is_typed or (dtype := like.type.dtype) not in DTYPES:  # type: ignore[union-attr]
            raise Refused(f"{describe(like)} has no one dtype")
        if not (isinstance(length, Value) and length.kind in "iu" and length.constant is not None):
            raise Refused("np.zeros needs a constant length in a kernel, such as a global number")
        if not 0 < (count := length.bounds.low) * dtype.itemsize <= _MOST_LOCAL_BYTES:
            most = _MOST_LOCAL_BYTES // dtype.itemsize
            raise Refused(f"a kernel's own array has 1 to {most:,} items of {dtype}, not {count:,}")
        array = Reference(ArrayOf(dtype, 1), (-1 - next(self.numbers),), count)
        self.block.append(Clear(array))
        return array

    def _logical(self, is_and: bool, left: Number, right: Callable[[], Number]) -> Number:
        test = self.truth(left := self.settled(left))
        if isinstance(left, Value) and left.kind == "b":
            left = constant(not is_and, left.type)
        paths = (right, lambda: left) if is_and else (lambda: left, right)
        return self.either(test, *paths)

    def _compare(
        self, left: Number, node: ir.Comparison, link: int, finish: Callable[[Number], Number]
    ) -> Number:
        """A chain such as `a < b <= c`, from one of its links on."""
        right = self.settled(self.number(node.operands[link + 1]))
        result = finish(operate(self, node.operators[link], left, right))
        if link + 1 == len(node.operators):
            return result
        return self._logical(True, result, partial(self._compare, right, node, link + 1, finish))

    def load(self, place: Place) -> Value:
        is_row = place.type == ROW
        target = self.variable(INT, bounds.LENGTH) if is_row else self.variable(place.type)
        self.block.append(Load(target, place))
        return target

    def part(self, node: ir.Index | ir.Attribute) -> Place | Object:
        """A place if it can be assigned to."""
        base = self.evaluate(node.base)
        if isinstance(node, ir.Attribute):
            return self._attribute(base, node.name)
        indices = [single(self.each(self._index, self.number(index))) for index in node.indices]
        if isinstance(base, tuple) and len(indices) == 1:
            return self._item(base, indices[0])
        if not (isinstance(base, Reference) and isinstance(base.type, ArrayOf)):
            raise Refused(f"cannot index {describe(base)} like this")
        if len(indices) != base.type.ndim:
            raise Refused(f"{base.type} takes one index an axis, not {len(indices)} in all")
        positions = tuple(
            self._locate(index, library.length(self, base, axis))
            for axis, index in enumerate(indices)
        )
        return Place(base, Scalar(base.type.dtype), positions, indices[0], node.line)

    def _index(self, value: Value) -> Value:
        if value.kind not in "iu":
            raise Refused(f"an index must be an integer, not {value.type}")
        return as_int(self, value)

    def _locate(self, index: Value, length: Value) -> Value:
        if index.constant is not None and not index.bounds.within(bounds.INT64):
            raise Refused(f"index {index.constant} is out of range for any array")
        target = self.variable(INT, bounds.LENGTH)
        wraps = index.bounds.low < 0
        self.block.append(Locate(target, index, length, wraps, self.checked, self.line))
        return target

    def _item(self, items: tuple[Object, ...], index: Value) -> Object:
        if index.constant is not None and -len(items) <= index.bounds.low < len(items):
            return items[index.bounds.low]
        if not items:
            raise Refused("cannot index an empty tuple")
        return self._pick(items, self._locate(index, constant(len(items))))

    def _pick(self, items: Sequence[Object], position: Value) -> Object:
        rows = [item for item in items if isinstance(item, tuple)]
        if not rows:
            return self.choose(position, [scalar(item) for item in items])
        if len(rows) < len(items) or len(set(map(len, rows))) > 1:
            raise Refused("a tuple whose items differ in length needs a constant index")
        return tuple(self._pick(column, position) for column in zip(*rows, strict=True))

    def _attribute(self, base: Object, name: str) -> Place | Object:
        if isinstance(base, Number) and name in ("real", "imag"):
            return self.each(partial(self._component, name), base)
        match base:
            case Reference(ArrayOf(ndim=ndim)) if name == "shape":
                return tuple(library.length(self, base, axis) for axis in range(ndim))
            case Reference(MatrixOf()) if name == "shape":
                return tuple(library.extent(self, base, axis) for axis in range(2))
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

    def _component(self, name: str, value: Value) -> Value:
        if value.kind == "c":
            real = Scalar(value.type.dtype.type().real.dtype, value.type.weak)
            return self.apply(name, real, value)
        type_ = INT if value.type.weak and value.kind == "b" else value.type
        if name == "imag":
            return self.convert(constant(0), type_)
        return value if value.type == type_ else self.convert(value, type_)
