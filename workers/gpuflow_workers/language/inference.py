"""Types a function by following its statements.

A name stands for the value last assigned to it, so it can change type. Where paths merge, a name
whose values differ gets variables that hold any of them. A loop's body is typed again until the
variables at its head have settled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from ..contract.errors import InputError
from . import bounds, ir
from .bounds import Bounds
from .builder import constant
from .expressions import Expressions, Variables
from .operators import operate
from .paths import is_fixed, single, variants
from .typed import (
    NOTHING,
    Block,
    Branch,
    Entry,
    Inlined,
    Jump,
    Loop,
    Mixed,
    Number,
    Object,
    Place,
    Range,
    Reference,
    Refused,
    Span,
    Store,
    TypedFunction,
    Value,
    describe,
    scalar,
)
from .types import INT, ROW, MatrixOf, Scalar, Type

_MAYBE_UNBOUND = Refused("may have no value here; give it one before the branch or loop")


def infer(function: ir.Function, types: tuple[Type, ...]) -> TypedFunction:
    return _infer(function, function.origin, types)


@lru_cache(maxsize=1024)
def _infer(function: ir.Function, origin: str, types: tuple[Type, ...]) -> TypedFunction:
    statements = _Statements(function.line)
    parameters = tuple(map(statements.parameter, range(len(types)), types))
    result = statements.body_of(function, parameters)
    returns = frozenset(value.type for value in variants(result).values())
    truth = statements.truth(result)
    return TypedFunction(function, types, parameters, statements.block, returns, truth)


@dataclass
class _Edge:
    """The end of a path that merges with others."""

    block: Block
    variables: Variables


@dataclass
class _Jumps:
    repeats: list[_Edge] = field(default_factory=list)
    exits: list[_Edge] = field(default_factory=list)


class _Statements(Expressions):
    def __init__(self, line: ir.Line) -> None:
        super().__init__(line)
        self._jumps = _Jumps()
        self._returns: list[tuple[Number, Block]] = []
        self._row: Value | None = None

    def parameter(self, position: int, type_: Type) -> Value | Reference:
        if not isinstance(type_, Scalar):
            return Reference(type_, (position,))
        if type_ != ROW:
            return self.variable(type_)
        self._row = self.variable(INT, bounds.LENGTH)
        return self._row

    def inline(self, function: ir.Function, arguments: Sequence[Object]) -> Number:
        outer = self.line, self.variables, self._returns, self.checked
        try:
            result = self.body_of(function, arguments)
        except InputError as error:
            raise InputError(f"{error}\n  called from {outer[0]}") from None
        self.line, self.variables, self._returns, self.checked = outer
        return result

    def body_of(self, function: ir.Function, arguments: Sequence[Object]) -> Number:
        names = function.parameters
        if len(arguments) != len(names):
            expected = f"{len(names)} argument{'s' * (len(names) != 1)} ({', '.join(names)})"
            raise function.line.error(f"{function.name} takes {expected}, not {len(arguments)}")
        self.variables, self._returns = dict(zip(names, arguments, strict=True)), []
        self.checked = self.checked and function.checked
        call = Inlined(next(self.numbers), [])
        self.block.append(call)
        try:
            with self.into(call.body):
                self._run([*function.body, ir.Return(None, line=function.line)])
        except Refused as refusal:
            raise self.line.error(refusal) from None
        items = [item for item, _ in self._returns] or [NOTHING]
        return items[0] if len(items) == 1 else self.merge(items, [p for _, p in self._returns])

    def _run(self, body: Sequence[ir.Node]) -> bool:
        """Returns whether its end can be reached."""
        return all(map(self._statement, body))

    def _statement(self, node: ir.Node) -> bool:
        self.line = node.line
        match node:
            case ir.Assign(targets, value):
                item = self.evaluate(value)
                for target in targets:
                    self._assign(target, item)
            case ir.Update(ir.Name(name) as target, operator, value):
                operands = self.number(target), self.number(value)
                self.variables[name] = operate(self, operator, *operands)
            case ir.Update(target, operator, value):
                place = self._place(target)
                self._store(place, operate(self, operator, self.load(place), self.number(value)))
            case ir.If():
                return self._if(node)
            case ir.Forever() | ir.For() | ir.ForEntries():
                return self._loop(node)
            case ir.Break():
                self._jumps.exits.append(_Edge(self._jump("break"), self.variables))
            case ir.Continue():
                self._jumps.repeats.append(_Edge(self._jump("continue"), self.variables))
            case ir.Return(result):
                returned = self.number(result) if result else NOTHING
                self._returns.append((returned, self._jump("return")))
        return not isinstance(node, ir.Break | ir.Continue | ir.Return)

    def _jump(self, to: str) -> Block:
        moves: Block = []
        self.block.append(Jump(moves, to))
        return moves

    def _assign(self, target: ir.Node, item: Object) -> None:
        if isinstance(target, ir.Name):
            self.variables[target.name] = item
        elif isinstance(target, ir.Tuple):
            if not isinstance(item, tuple) or len(item) != len(target.items):
                raise Refused(f"cannot unpack {describe(item)} into {len(target.items)} targets")
            for inner, part in zip(target.items, item, strict=True):
                self._assign(inner, part)
        else:
            self._store(self._place(target), scalar(item))

    def _place(self, target: ir.Node) -> Place:
        assert isinstance(target, ir.Index | ir.Attribute)
        place = self.part(target)
        if not isinstance(place, Place):
            raise Refused("only a variable, an array's element or a unit's number can be assigned")
        if place.reference.path[1:] == ("id",):
            raise Refused("a unit's id is read-only")
        return place

    def _store(self, place: Place, item: Number) -> None:
        """NumPy lets its own integers wrap on their way into an unsigned array, but no other."""
        dtype = place.type.dtype
        self.block.append(Store(place, self.cast_each(item, Scalar(dtype), dtype.kind == "i")))

    def _if(self, node: ir.If) -> bool:
        test = self.test(node.test)
        if test.constant is not None:
            return self._run(node.then if test.constant else node.otherwise)
        branch, before, edges = Branch(test, [], []), self.variables, []
        self.block.append(branch)
        for block, body in ((branch.then, node.then), (branch.otherwise, node.otherwise)):
            self.variables = dict(before)
            with self.into(block):
                if self._run(body):
                    edges.append(_Edge(block, self.variables))
        self.variables = self._merged(edges)
        return bool(edges)

    def _merged(self, edges: list[_Edge], lasting: Variables | None = None) -> Variables:
        """If `lasting` is given, other values are copied even where the edges agree on them."""
        merged: Variables = {}
        for name in dict.fromkeys(name for edge in edges for name in edge.variables):
            items = [edge.variables.get(name, _MAYBE_UNBOUND) for edge in edges]
            kept = items[0] if lasting is None else lasting.get(name)
            if all(item is kept for item in items):
                merged[name] = items[0]
                continue
            try:
                merged[name] = self.merge(_numbers(items), [edge.block for edge in edges])
            except Refused as refusal:
                merged[name] = refusal.with_traceback(None)  # it would keep the callers' arrays
        return merged

    def _loop(self, node: ir.For | ir.ForEntries | ir.Forever) -> bool:
        range_ = self._range(node) if isinstance(node, ir.For) else None
        if isinstance(node, ir.ForEntries):
            range_, each = self._entries(node)
        outer, entry, returns = self._jumps, self.variables, len(self._returns)
        head: Variables = {}
        while True:
            body: Block = []
            jumps = self._jumps = _Jumps()
            del self._returns[returns:]
            self.variables = entry | head
            if range_ and isinstance(node, ir.For):
                self.variables[node.name] = range_.counter
            elif isinstance(node, ir.ForEntries):
                body.append(each)
                self.variables |= {node.column: each.column, node.value: each.value}
            with self.into(body):
                self._run([*node.body, ir.Continue(line=node.line)])
            grown = self._grown(entry, head, jumps.repeats)
            if not grown:
                break
            head |= grown
        self._jumps = outer

        loop = Loop(next(self.numbers), range_, body, [])
        if range_ and not _never_empty(range_):
            jumps.exits.append(_Edge(loop.exhausted, entry | head))
        elif range_ and jumps.repeats:
            jumps.exits.append(_Edge(loop.exhausted, self._merged(jumps.repeats, lasting=entry)))
        for edge in (_Edge(self.block, entry), *jumps.repeats):
            self._enter(head, edge)
        self.block.append(loop)
        self.variables = self._merged(jumps.exits)
        return bool(jumps.exits)

    def _grown(self, entry: Variables, head: Variables, repeats: list[_Edge]) -> Variables:
        """New variables for the names that come round with more than the head allows for."""
        grown: Variables = {}
        for name in dict.fromkeys(name for edge in repeats for name in edge.variables):
            old = head.get(name, entry.get(name))
            items = [edge.variables.get(name, _MAYBE_UNBOUND) for edge in repeats]
            if isinstance(old, Refused) or all(item is old for item in items):
                continue
            try:
                values = _numbers([_MAYBE_UNBOUND if old is None else old, *items])
                old, new = values[0], self.common(values)
            except Refused as refusal:
                grown[name] = refusal.with_traceback(None)
                continue
            if name not in head or _shape(new) != _shape(old):
                grown[name] = _widened(old, new)
        return grown

    def _enter(self, head: Variables, edge: _Edge) -> None:
        """Sets the variables at a loop's head, through copies because they may swap values."""
        copies = []
        with self.into(edge.block):
            for name, target in head.items():
                if isinstance(target, Value | Mixed):
                    (item,) = _numbers([edge.variables[name]])
                    copies.append((target, self.merge([item], [edge.block])))
            for target, copy in copies:
                self.assign(target, copy)

    def _entries(self, node: ir.ForEntries) -> tuple[Range, Entry]:
        matrix, row = self.evaluate(node.matrix), self.evaluate(node.row)
        if not (isinstance(matrix, Reference) and isinstance(matrix.type, MatrixOf)):
            raise Refused(f"only a matrix given to gf.launch has .row(i), not {describe(matrix)}")
        if not (isinstance(row, Value) and self._row and row.number == self._row.number):
            raise Refused(
                "a kernel can walk only its own row of a matrix, named by its first parameter, "
                "since other workers have the rest; launch another kernel for those rows, and "
                "read its result at the column"
            )
        start, stop, position, column = (self.variable(INT, bounds.LENGTH) for _ in range(4))
        self.block.append(Span(start, stop, matrix))
        entry = Entry(column, self.variable(Scalar(matrix.type.dtype)), matrix, position)
        return Range(position, start, stop, constant(1), None), entry

    def _range_argument(self, value: Value) -> Value:
        if value.kind not in "iu" and not (value.kind == "b" and value.type.weak):
            raise Refused(f"range takes integers, not {value.type}")
        return self.cast(value, INT)

    def _range(self, node: ir.For) -> Range:
        arguments = [self.number(argument) for argument in node.range]
        start, stop, step = (single(self.each(self._range_argument, item)) for item in arguments)
        if step.constant == 0 and isinstance(node.range[2], ir.Constant):
            raise Refused("the step of a range cannot be 0")
        self.check(self.is_zero(step), ValueError, "the step of a range cannot be 0")
        known = bounds.union([start.bounds, stop.bounds])
        if step.bounds.low > 0:
            known = Bounds(start.bounds.low, max(start.bounds.low, stop.bounds.high - 1))
        elif step.bounds.high < 0:
            known = Bounds(min(start.bounds.high, stop.bounds.low + 1), start.bounds.high)
        trips = None
        if step.constant and start.constant is not None and stop.constant is not None:
            trips = max(0, -((start.bounds.low - stop.bounds.low) // step.bounds.low))
        return Range(self.variable(INT, known), start, stop, step, trips)


def _numbers(items: Sequence[Object | Refused]) -> list[Number]:
    for item in items:
        if isinstance(item, Refused):
            raise Refused(*item.args)
    values = [item for item in items if isinstance(item, Number)]
    if len(values) < len(items):
        raise Refused("depends on the path taken, which only a number may")
    return values


def _shape(item: Number) -> list[object]:
    """All that the code which uses it depends on. Equal constants may differ in their type."""
    return [
        (tag, repr(value.constant) if is_fixed(value) else (value.type, value.bounds))
        for tag, value in variants(item).items()
    ]


def _widened(old: Number, new: Value | Mixed) -> Value | Mixed:
    earlier = variants(old)
    each = tuple(
        replace(value, bounds=bounds.widened(earlier[tag].bounds, value.bounds, value.type.dtype))
        if tag in earlier and not is_fixed(value)
        else value
        for tag, value in variants(new).items()
    )
    return Mixed(new.tag, each) if isinstance(new, Mixed) else each[0]


def _never_empty(range_: Range) -> bool:
    start, stop, step = range_.start.bounds, range_.stop.bounds, range_.step.bounds
    return (step.low > 0 and start.high < stop.low) or (step.high < 0 and start.low > stop.high)
