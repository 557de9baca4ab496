"""A kernel once it has met its arguments' types: one operation a step, each on one dtype.

The kernels that it calls are written out in place. A `Value` is set by one step, unless it stands
where paths merge. Then each path sets it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from .bounds import UNKNOWN, Bounds
from .ir import Function, Line, digest
from .types import NONE, Scalar, Type

Path = tuple[int] | tuple[int, str]
"""An argument's position, and then the field if it is a record."""


class Refused(Exception):
    """Code that cannot be typed. Whoever knows the user's line makes an `InputError` of it."""


@dataclass(frozen=True, eq=False)
class Value:
    type: Scalar
    number: int | None = None
    """The number of its variable in C, if it has one."""
    bounds: Bounds = UNKNOWN
    """The range of an integer or a bool. That of a Python constant may lie beyond 64 bits."""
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


NOTHING = Value(NONE)


@dataclass(frozen=True, eq=False)
class Mixed:
    """A number whose type depends on the path taken. Only the variant that `tag` names is set."""

    tag: Value
    variants: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Unchecked:
    """An int that may have outgrown 64 bits, which does not matter if it is masked next."""

    low_bits: Value
    bounds: Bounds
    """They hold if the checks pass."""
    checks: tuple[Check, ...]
    """To be made wherever its whole value is used."""


@dataclass(frozen=True, eq=False)
class Reference:
    """An array, a matrix, a record or a record's field."""

    type: Type
    path: Path
    local_length: int | None = None
    """The length of a vector that the kernel has made. Its path is negative, unlike any other."""


Number = Value | Mixed | Unchecked
Object = Number | Reference | tuple["Object", ...]


def describe(item: Object) -> str:
    if isinstance(item, Mixed):
        return " or ".join(map(describe, item.variants))
    if isinstance(item, Unchecked):
        return "int"
    return "a tuple" if isinstance(item, tuple) else "None" if item is NOTHING else str(item.type)


def scalar(item: Object) -> Number:
    if not isinstance(item, Number):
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
    """Turns an index into a position from 0. If `checked`, one out of range is a fault."""

    target: Value
    index: Value
    length: Value
    wraps: bool
    checked: bool
    line: Line


@dataclass
class Check:
    """A fault, if `fails` is true. The `reason` has a {} for the value that is `shown`."""

    fails: Value
    error: type[Exception]
    reason: str
    line: Line
    shown: Value | None = None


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
class Clear:
    """Sets all of a local vector to zero."""

    array: Reference


@dataclass
class Span:
    """Where the kernel's own row of a matrix starts and stops, among the entries."""

    start: Value
    stop: Value
    matrix: Reference


@dataclass
class Entry:
    column: Value
    value: Value
    matrix: Reference
    position: Value


@dataclass
class Inlined:
    """The body of a call, which each of its returns leaves."""

    label: int
    body: Block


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
    | Check
    | Load
    | Store
    | Clear
    | Span
    | Entry
    | Inlined
    | Branch
    | Loop
    | Jump
    | Overflow
)
Block = list[Step]


@dataclass(eq=False)
class TypedFunction:
    function: Function
    types: tuple[Type, ...]
    parameters: tuple[Value | Reference, ...]
    body: Block
    returns: frozenset[Scalar]
    truth: Value
    """The truth of what the kernel returns, which is all that a queue or a launch asks."""

    @cached_property
    def sites(self) -> list[Step]:
        """All its steps. A fault names one by its place here."""
        return list(steps(self.body))

    @cached_property
    def site_of(self) -> dict[int, int]:
        """By the id of a step."""
        return {id(step): site for site, step in enumerate(self.sites)}

    @cached_property
    def columns(self) -> frozenset[int | None]:
        """The numbers of the variables that hold the column of an entry."""
        return frozenset(step.column.number for step in self.sites if isinstance(step, Entry))

    @cached_property
    def mark(self) -> int:
        """Tells it from other kernels in a fault. It is never 0."""
        return int(digest(self.function.digest, self.types)[:15], 16) | 1


def blocks_in(step: Step) -> tuple[Block, ...]:
    match step:
        case Branch():
            return step.then, step.otherwise
        case Loop():
            return step.body, step.exhausted
        case Inlined():
            return (step.body,)
        case Jump():
            return (step.moves,)
    return ()


def steps(block: Block) -> Iterator[Step]:
    for step in block:
        yield step
        for inner in blocks_in(step):
            yield from steps(inner)
