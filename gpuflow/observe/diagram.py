"""The pending graph as boxes and arrows. It reads no value and prepares no matrix."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from dask.utils import format_bytes, funcname

from gpuflow_workers.contract.errors import Error
from gpuflow_workers.contract.ir import Equation, Var
from gpuflow_workers.contract.ops.calls import Feed, Host, MapBlocks, Tap
from gpuflow_workers.contract.ops.elementwise import Iota, Map
from gpuflow_workers.contract.ops.gathers import Put, SegmentReduce, Take
from gpuflow_workers.contract.ops.index_maps import Reindex
from gpuflow_workers.contract.ops.products import Product, RowReduce
from gpuflow_workers.contract.ops.reductions import Reduce
from gpuflow_workers.language.operations import Consume, Launch

from ..closures import Closure
from ..engine.data import Chunked, Entries, OfStored, Resident, Stored
from ..ir.program import Check, Loop, Program
from ..trace.values import Value, ancestry, flatten

MOST_OPERATIONS = 50_000
_REDUCTIONS = {"add": "sum", "minimum": "min", "maximum": "max"}


_NAMES = {
    Iota: "arange",
    Take: "index",
    Put: "set",
    Reindex: "slice",
    SegmentReduce: "scatter",
    RowReduce: "row sums",
}


@dataclass(eq=False)
class Box:
    kind: str
    names: list[str]
    """Its title; or, for arithmetic, its operations."""
    details: list[str]
    loops: tuple[int, ...] = ()
    """The number of each loop around it, outermost first."""
    sources: list["Box"] = field(default_factory=list)
    next_from: list["Box"] = field(default_factory=list)
    """For a loop's state, what makes its next value."""
    loops_begun: int = 0
    """How many loops began before it, which tells work before a loop from work after it."""


def boxes_of(wanted: Sequence[Value]) -> list[Box]:
    """The boxes of everything that these values need, each after its sources."""
    ancestors = ancestry(wanted, lambda _: True)
    leaves = [value for value in ancestors if not value.node]
    nodes = {value.node for value in ancestors if value.node}
    bodies = (node.op.body for node in nodes if isinstance(node.op, Loop))
    if (size := len(nodes) + sum(1 for body in bodies for _ in body.walk())) > MOST_OPERATIONS:
        raise Error(f"a graph of {size:,} operations is too large to draw; draw an earlier array")
    inputs = {value: Var(i, value.shape, value.dtype) for i, value in enumerate(leaves)}
    walk = _Walk()
    results = walk.program(flatten(inputs, nodes, wanted), list(map(walk.leaf, leaves)), ())
    for value, result in zip(wanted, results, strict=True):
        walk.add(Box("sync", ["sync out"], [_sized(value)], (), [result]))
    return walk.boxes


class _Walk:
    """Makes a program's boxes. A variable maps to its box, or to a function, a port or an error."""

    def __init__(self) -> None:
        self.boxes: list[Box] = []
        self._loops = 0
        self._matrices: dict[Stored, Box] = {}

    def add(self, box: Box) -> Box:
        box.loops_begun = self._loops
        self.boxes.append(box)
        return box

    def leaf(self, value: Value) -> Any:
        match data := value.data:
            case OfStored():
                return self._matrix(data)
            case Resident():
                return self.add(Box("resident", ["resident"], [_sized(value)]))
            case Chunked():
                return self.add(Box("sync", ["sync in from Dask"], [_sized(value)]))
            case np.ndarray() if data.shape:
                return self.add(Box("sync", ["sync in"], [_sized(value)]))
            case np.ndarray():
                return self.add(Box("constant", ["sync in"], [str(data[()])]))
            case Closure():
                return data.function
            case None:
                return self.add(Box("state", ["traced state"], [_typed(value)]))
        return data

    def _matrix(self, data: OfStored) -> Box:
        """The one box for a stored matrix's pattern and arrays.

        It shows a dtype if values are used.
        """
        stored = data.stored
        if stored not in self._matrices:
            details = [str(list(stored.shape)), f"{stored.entries.total:,} entries"]
            self._matrices[stored] = self.add(Box("resident", ["matrix"], details))
        box = self._matrices[stored]
        if isinstance(data, Entries) and data.name == "data":
            box.details[0] = _typed(stored)
        return box

    def program(self, program: Program, inputs: list[Any], loops: tuple[int, ...]) -> list[Box]:
        made = dict(zip((var.id for var in program.inputs), inputs, strict=True))
        for equation in program.equations:
            args = [made[var.id] for var in equation.args]
            if isinstance(equation.op, Loop):
                results = self._loop(equation.op, args, loops)
            else:
                sources = [arg for arg in args if isinstance(arg, Box)]
                kind, name, *details = _described(equation, args)
                box = self.add(Box(kind, [name], details, loops, sources))
                results = [box] * len(equation.results)
            made.update(zip((var.id for var in equation.results), results, strict=True))
        return [made[var.id] for var in program.outputs]

    def _loop(self, op: Loop, args: list[Any], outer: tuple[int, ...]) -> list[Box]:
        self._loops += 1
        loops = (*outer, self._loops)
        state = [
            self.add(
                Box(
                    "state" if var.shape else "scalar state", ["state"], [_typed(var)], loops, [arg]
                )
            )
            for var, arg in zip(op.body.inputs[: op.carried], args, strict=False)
        ]
        ends = self.program(op.body, [*state, *args[op.carried :]], loops)
        for box, end in zip(state, ends, strict=True):
            box.next_from = [end]
        # What the step takes from outside still leaves through the loop.
        pairs = zip(state, ends, strict=True)
        return [end if end.loops[: len(loops)] == loops else box for box, end in pairs]


def _described(equation: Equation, args: list[Any]) -> list[str]:
    """An equation's kind of box, its name and its details."""
    results = [_typed(var) for var in equation.results]
    match op := equation.op:
        case Feed():
            return ["sync", "feed", _place(args[0].origin), *results]
        case Tap():
            return ["sync", "tap", _place(args[0].origin)]
        case Host():
            return ["sync", "on_host", funcname(args[0]), *results]
        case MapBlocks():
            return ["call", "map_blocks", funcname(args[0]), *results]
        case Launch():
            return ["call", "launch", op.function.name, *results]
        case Consume():
            return ["call", "run_units", op.recipe.step.name, *results]
        case Product():
            return ["product", "matrix product", *results]
        case Reduce() if op.over:
            return ["reduction", _name(equation), *results]
    is_scalar = not any(var.shape for var in (*equation.args, *equation.results))
    is_local = isinstance(op, Map | Reduce | Iota | Check)
    return ["scalar" if is_scalar else "map" if is_local else "move", _name(equation), *results]


def _name(equation: Equation) -> str:
    match op := equation.op:
        case Map("copy") if equation.args[0].dtype != equation.result.dtype:
            return "astype"
        case Map("copy") if equation.result.shape and not equation.args[0].shape:
            return "fill"
        case Map(function):
            return function
        case Reduce(combine, "copy") if equation.result.dtype.kind == "b":
            return "all" if combine == "minimum" else "any"
        case Reduce(combine, function):
            return _REDUCTIONS.get(combine, combine) if function == "copy" else "dot"
        case Reindex((rows, *_)) if (
            rows.beyond != "never" and equation.args[0].shape == equation.result.shape
        ):
            return f"shift by {-rows.start}"
    return _NAMES.get(type(op), type(op).__name__.lower())


def _place(origin: str) -> str:
    return os.path.basename(origin)


def _typed(x: Value | Var | Stored) -> str:
    return f"{x.dtype}{list(x.shape) or ''}"


def _sized(x: Value) -> str:
    return f"{_typed(x)}, {format_bytes(prod(x.shape) * x.dtype.itemsize)}"
