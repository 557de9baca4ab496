"""A kernel as it travels: Python's syntax tree, cut down, with its global names resolved.

It has no types until it meets its arguments. Operators go by the names of NumPy's ufuncs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property

from ..contract.errors import InputError
from .types import Scalar


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.text}"

    def error(self, reason: object) -> InputError:
        return InputError(f"{reason}\n  {self}")


@dataclass(frozen=True)
class Node:
    line: Line = field(kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Constant(Node):
    value: complex
    type: Scalar


@dataclass(frozen=True)
class Name(Node):
    name: str


@dataclass(frozen=True)
class Tuple(Node):
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Operation(Node):
    operator: str
    operands: tuple[Node, ...]


@dataclass(frozen=True)
class Comparison(Node):
    operators: tuple[str, ...]
    operands: tuple[Node, ...]


@dataclass(frozen=True)
class Not(Node):
    operand: Node


@dataclass(frozen=True)
class Logical(Node):
    is_and: bool
    left: Node
    right: Node


@dataclass(frozen=True)
class Conditional(Node):
    test: Node
    then: Node
    otherwise: Node


@dataclass(frozen=True)
class Index(Node):
    base: Node
    indices: tuple[Node, ...]


@dataclass(frozen=True)
class Attribute(Node):
    base: Node
    name: str


@dataclass(frozen=True)
class Call(Node):
    callee: Function | str
    """Another kernel, or a key of `library.FUNCTIONS`."""
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class Zeros(Node):
    """A vector that belongs to one call."""

    length: Node
    like: Node
    """A number or an array, whose dtype it takes."""


@dataclass(frozen=True)
class Assign(Node):
    targets: tuple[Node, ...]
    """None, if the value is wanted only for its effects."""
    value: Node


@dataclass(frozen=True)
class Update(Node):
    target: Node
    operator: str
    value: Node


@dataclass(frozen=True)
class If(Node):
    test: Node
    then: tuple[Node, ...]
    otherwise: tuple[Node, ...]


@dataclass(frozen=True)
class Forever(Node):
    """A `while`, whose test is an `If` that breaks."""

    body: tuple[Node, ...]


@dataclass(frozen=True)
class For(Node):
    name: str
    range: tuple[Node, ...]
    """Start, stop and step."""
    body: tuple[Node, ...]


@dataclass(frozen=True)
class ForEntries(Node):
    """`for column, value in matrix.row(row)`."""

    column: str
    value: str
    matrix: Node
    row: Node
    body: tuple[Node, ...]


@dataclass(frozen=True)
class Break(Node):
    pass


@dataclass(frozen=True)
class Continue(Node):
    pass


@dataclass(frozen=True)
class Return(Node):
    value: Node | None


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """Equal to another of the same code, wherever that was written."""

    name: str
    parameters: tuple[str, ...]
    body: tuple[Node, ...]
    line: Line
    checked: bool
    """Whether it, and the kernels that it calls, check what cannot be proved as they run."""

    @cached_property
    def digest(self) -> str:
        return digest(self.name, self.parameters, self.body, self.checked)

    @cached_property
    def origin(self) -> str:
        """Tells apart equal functions whose messages would show different lines."""
        lines = {node.line: None for node in walk(self.body)}
        return digest(self.line, lines, [callee.origin for callee in self.callees])

    @property
    def callees(self) -> list[Function]:
        calls = (node for node in walk(self.body) if isinstance(node, Call))
        return [call.callee for call in calls if isinstance(call.callee, Function)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<kernel {self.name} {self.digest}>"


def walk(tree: object) -> Iterator[Node]:
    """Every node, but not those of callees."""
    if isinstance(tree, Node):
        yield tree
        tree = tuple(getattr(tree, part.name) for part in fields(tree))
    if isinstance(tree, tuple):
        for child in tree:
            yield from walk(child)
