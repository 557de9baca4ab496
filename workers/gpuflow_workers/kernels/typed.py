"""A kernel once it has met its arguments' types: one operation a step, each on one dtype.

A `Value` is set by one step, unless it stands where paths merge. Then each path sets it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .bounds import UNKNOWN, Bounds
from .ir import Function, Line
from .types import Scalar, Type

Path = tuple[int] | tuple[int, str]
"""An argument's position, and then the field if it is a record."""
Signature = tuple[tuple[Type, Bounds | None], ...]


class Refused(Exception):
    """Code that cannot be typed. Whoever knows the user's line makes an `InputError` of it."""


@dataclass(frozen=True, eq=False)
class Value:
    type: Scalar
    number: int | None = None
    """Of its variable in C, if it has one."""
    bounds: Bounds = UNKNOWN
    """Of an integer or a bool. Those of a Python constant may lie beyond 64 bits."""
    inexact: complex | None = None
    """The value of a real or complex constant."""

    @property
    def kind(self) -> str:
        return self.type.dtype.kind

    @property
    def constant(self) -> complex | None:
        if self.bounds.low != self.bounds.high:
            return self.inexact
        return bool(self.bounds.low) if self.kind == "b" else self.bounds.low


@dataclass(frozen=True, eq=False)
class Reference:
    """An array, a record or a record's field."""

    type: Type
    path: Path


Object = Value | Reference | tuple["Object", ...]


def describe(item: Object) -> str:
    return "a tuple" if isinstance(item, tuple) else str(item.type)


def scalar(item: Object) -> Value:
    if not isinstance(item, Value):
        raise Refused(f"expected a number, not {describe(item)}")
    return item


@dataclass
class Apply:
    target: Value
    ufunc: str
    operands: tuple[Value, ...]


@dataclass
class Move:
    """Casts to the target's dtype."""

    target: Value
    value: Value


@dataclass
class Choose:
    target: Value
    position: Value
    options: tuple[Value, ...]


@dataclass
class Length:
    target: Value
    array: Reference
    axis: int


@dataclass
class Locate:
    """Turns an index into a position from 0, or a fault."""

    target: Value
    index: Value
    length: Value
    wraps: bool
    site: int


@dataclass
class Place:
    """An element of an array, or with no positions a record's scalar field."""

    reference: Reference
    type: Scalar
    positions: tuple[Value, ...]
    first_index: Value | None
    line: Line


@dataclass
class Load:
    target: Value
    place: Place


@dataclass
class Store:
    place: Place
    value: Value


@dataclass
class Invoke:
    target: Value | None
    callee: TypedFunction
    arguments: tuple[Value | Reference, ...]


@dataclass
class Branch:
    test: Value
    then: Block
    otherwise: Block


@dataclass
class Range:
    counter: Value
    start: Value
    stop: Value
    step: Value
    trips: int | None


@dataclass
class Loop:
    label: int
    range: Range | None
    body: Block
    exhausted: Block
    """Runs when the range ends, but not after a break."""


@dataclass
class Jump:
    moves: Block
    to: str
    """One of "continue", "break" and "return"."""


@dataclass
class Overflow:
    """A constant that does not fit. It is an error only if it is still there once types settle."""

    reason: str
    line: Line


Step = (
    Apply
    | Move
    | Choose
    | Length
    | Locate
    | Load
    | Store
    | Invoke
    | Branch
    | Loop
    | Jump
    | Overflow
)
Block = list[Step]


@dataclass(eq=False)
class TypedFunction:
    function: Function
    signature: Signature
    parameters: tuple[Value | Reference, ...]
    body: Block
    result: Value | None


def blocks_in(step: Step) -> tuple[Block, ...]:
    match step:
        case Branch():
            return step.then, step.otherwise
        case Loop():
            return step.body, step.exhausted
        case Jump():
            return (step.moves,)
    return ()


def steps(block: Block) -> Iterator[Step]:
    for step in block:
        yield step
        for inner in blocks_in(step):
            yield from steps(inner)
