"""The graph itself: values, the pending operations that make them, and its form as a program."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.csr import index_dtype
from gpuflow_workers.contract.errors import Error
from gpuflow_workers.contract.ir import Equation, Layout, Op, Shape, Var

from ..closures import Closure
from ..engine.data import Entries, Resident
from ..engine.engine import Engine, backend_of, current_engine
from ..ir.program import Program
from ..lines import user_line
from .tracing import Trace, current_trace, forbid_escaped

next_order = count().__next__
"""Numbers the nodes as they are made."""


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """An array in the graph.

    It has a node while pending, and data once it is a leaf. A loop's parameter has neither.
    """

    shape: Shape
    dtype: np.dtype
    engine: Engine
    node: "Node | None" = None
    index: int = 0
    """Which of the node's results it is."""
    data: Any = None
    trace: Trace | None = None
    """The innermost loop on whose state it depends."""
    depth: int = 0
    holder: "weakref.ref[Any] | None" = None
    watch: "Watched | None" = None
    goes_first: bool = False
    """Whether to compute it before the program that reads it, for the workers to analyse."""
    as_index: Any = None
    """Its checked form as an index, which is cached so that its analysis is too."""

    @property
    def layout(self) -> Layout | None:
        return self.data.layout if isinstance(self.data, (Resident, Entries)) else None

    @property
    def is_held(self) -> bool:
        """Whether the user can still ask for it."""
        return self.holder is not None and self.holder() is not None


class Watched:
    """Tells whether the program has let go of a result without ever using it.

    The graph runs only what a sync point needs, so `H += E` or a check would then do nothing.
    """

    def __init__(self, value: Value) -> None:
        self.origin = user_line()
        self.is_used = False
        self._value = weakref.ref(value)
        value.watch = self
        if trace := current_trace():
            trace.watched.append(self)

    @property
    def is_dropped(self) -> bool:
        return not self.is_used and self._value() is None


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    op: Op
    args: tuple[Value, ...]
    types: Sequence[tuple[Shape, np.dtype]]
    order: int
    results: list[weakref.ref[Value]] = field(default_factory=list)


def leaf(data: Any, shape: Shape, dtype: np.dtype) -> Value:
    return Value(shape, dtype, current_engine(), data=data)


def entries_of(pattern: Value, name: str) -> Value:
    """The stored values of a pattern's entries, their "rows" or their "indices"."""
    stored, (rows, columns) = pattern.data.stored, pattern.shape
    dtype = {"rows": index_dtype(rows), "indices": index_dtype(columns)}.get(name, stored.dtype)
    return Value((stored.entries.total,), dtype, pattern.engine, data=Entries(stored, name))


def function_leaf(function: Callable[..., Any]) -> Value:
    """A leaf for a pure function of the user's, which runs at a later sync point."""
    return leaf(Closure(function, copy_objects=True), (), np.dtype(object))


def engine_of(values: Iterable[Value]) -> Engine:
    """The current engine. Raises if the values belong to another, or to an ended trace."""
    engine = None
    for value in values:
        if value.trace:
            forbid_escaped(value.trace)
        if value.engine is not engine:
            backend_of(value.engine)
            engine = current_engine()
            if value.engine is not engine:
                raise Error(
                    "this value belongs to another engine than the latest one opened; make it "
                    "again, or sync it out there and in here"
                )
    return engine or current_engine()


def apply(
    op: Op,
    args: Sequence[Value],
    types: Sequence[tuple[Shape, np.dtype]],
    within: Trace | None = None,
) -> list[Value]:
    """Adds a node, in the innermost loop that it depends on, and no further out than `within`.

    So what a step computes from constants alone is computed once, before the loop.
    """
    engine = engine_of(args)
    trace, depth = within, 1
    for arg in args:
        if arg.trace and (not trace or arg.trace.depth > trace.depth):
            trace = arg.trace
        if arg.depth >= depth:
            depth = arg.depth + 1
    node = Node(op, tuple(args), types, next_order())
    results = []
    for index, (shape, dtype) in enumerate(types):
        results.append(value := Value(shape, dtype, engine, node, index, None, trace, depth))
        node.results.append(weakref.ref(value))
    return results


def pending_results(node: Node) -> list[Value]:
    return [value for ref in node.results if (value := ref()) and value.node]


def ancestry(
    outputs: Iterable[Value], inside: Callable[[Value], bool] | None = None
) -> dict[Value, None]:
    """The outputs and what they are made from, stopping at leaves and at what is not `inside`.

    All of these count as used from now on.
    """
    found: dict[Value, None] = {}
    opened: set[Node | None] = {None}
    stack = list(outputs)[::-1]
    while stack:
        value = stack.pop()
        found[value] = None
        if value.watch:
            value.watch.is_used = True
        if value.node not in opened and (not inside or inside(value)):
            assert value.node
            opened.add(value.node)
            stack += reversed(value.node.args)
    return found


def flatten(
    inputs: dict[Value, Var],
    nodes: Iterable[Node],
    outputs: Sequence[Value],
    aliases: dict[Value, Var] | None = None,
) -> Program:
    """Writes nodes as a program. `inputs` are numbered from 0, and `aliases` also map to them."""
    known = inputs | (aliases or {})
    ids = count(len(inputs))
    results: dict[Node, tuple[Var, ...]] = {}

    def var_of(value: Value) -> Var:
        return (
            known[value] if value in known or not value.node else results[value.node][value.index]
        )

    equations = []
    for node in sorted(set(nodes), key=lambda node: node.order):
        results[node] = tuple([Var(next(ids), shape, dtype) for shape, dtype in node.types])
        equations.append(Equation(node.op, tuple(map(var_of, node.args)), results[node]))
    return Program(tuple(inputs.values()), tuple(equations), tuple(map(var_of, outputs)))


def structure(inputs: Sequence[Value], nodes: Iterable[Node], outputs: Sequence[Value]) -> Hashable:
    """A key for the program of a sync point, which is quicker to make and compare than that.

    The inputs are leaves, and the nodes are in order.
    """
    places: dict[Value | Node | None, int] = {value: at for at, value in enumerate(inputs)}

    def named(values: Iterable[Value]) -> tuple[Any, ...]:
        return tuple([(places[v.node], v.index) if v.node else places[v] for v in values])

    equations = []
    for node in nodes:
        places[node] = len(places)
        equations.append((node.op, named(node.args), *node.types))
    types = [(value.shape, value.dtype, value.layout) for value in inputs]
    return tuple(types), tuple(equations), named(outputs)


def input_var(position: int, value: Value, layout: Layout | None = None) -> Var:
    return Var(position, value.shape, value.dtype, layout)
