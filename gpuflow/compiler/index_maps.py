"""Pushes slices and shifts through elementwise work, so that a stencil is one kernel.

In `u.at[1:-1].set(u[2:] + u[:-2])`, the sum is then made where it is used, and is never stored.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuflow_workers.contract.generic import Extent
from gpuflow_workers.contract.ir import REGISTER_WIDTH, Axes, Equation, Op, Shape, Var
from gpuflow_workers.contract.ops.elementwise import Map
from gpuflow_workers.contract.ops.index_maps import AxisMap, Reindex

from ..ir.program import Loop, Program
from .builder import Builder, fresh

_CHEAP = {"copy", "add", "subtract", "multiply", "negative", "square", "where"}
_MOST_REPEATS = 2
"""How many views may each recompute a cheap operation. Two fuse a flux with its difference."""


class _View(NamedTuple):
    """A view of another array, with an index map for each axis. It does not permute the axes."""

    maps: tuple[AxisMap, ...]
    shape: Shape


def push_index_maps(program: Program) -> Program:
    if not any(isinstance(equation.op, Reindex) for equation in program.walk()):
        return program
    pusher = _Pusher(program.outputs)
    kept = [equation for equation in reversed(program.equations) if pusher.keeps(equation)]
    for var in program.inputs:
        pusher.read_as_stored(var)
    for equation in reversed(kept):
        op = equation.op
        op = replace(op, body=push_index_maps(op.body)) if isinstance(op, Loop) else op
        pusher.builder.keep(Equation(op, pusher.made(equation.args), equation.results))
    outputs = pusher.made(program.outputs)
    return pusher.builder.program(program.inputs, outputs)


class _Pusher:
    """Visits a program's equations backwards, so that it knows every view of a result in time."""

    def __init__(self, outputs: Iterable[Var]) -> None:
        self.builder = Builder()
        self._stored = set(outputs)
        self._views: dict[Var, dict[_View, Var]] = defaultdict(dict)
        self._aliases: dict[Var, Var] = {}
        self._unwritten: dict[Var, tuple[Op, Sequence[Var]]] = {}

    def keeps(self, equation: Equation) -> bool:
        op = equation.op
        if isinstance(op, Reindex) and all(map(_is_of_axis, op.maps, range(len(op.maps)))):
            if len(op.maps) == len(equation.result.shape):
                self._compose(equation, _View(op.maps, equation.result.shape))
                return False
        elif isinstance(op, Map) and self._is_only_viewed(equation.result, op):
            for view, target in self._views.pop(equation.result).items():
                pairs = zip(equation.args, op.axes, strict=True)
                args = [self._wanted(var, _of_operand(view, var, axes)) for var, axes in pairs]
                self._unwritten[target] = op, args
            return False
        for var in equation.results:
            self.read_as_stored(var)
        self._stored.update(equation.args)
        return True

    def _is_only_viewed(self, var: Var, op: Map) -> bool:
        """Whether to compute a variable's views in place of the variable.

        A view that repeats an edge rules that out, since it may be far larger than the array.
        """
        views = self._views[var]
        return (
            var not in self._stored
            and 0 < len(views) <= (_MOST_REPEATS if op.function in _CHEAP else 1)
            and not any(by.beyond == "edge" for view in views for by in view.maps)
        )

    def _compose(self, equation: Equation, own: _View) -> None:
        (x,), result = equation.args, equation.result
        for view in list(views := self._views[result]):
            if both := _composed(view, own, x.shape):
                self._aliases[views.pop(view)] = self._wanted(x, both)
        self.read_as_stored(result)
        if result in self._stored:
            self._aliases[result] = self._wanted(x, own)

    def read_as_stored(self, var: Var) -> None:
        for view, target in self._views.pop(var, {}).items():
            self._unwritten[target] = Reindex(view.maps), [var]
            self._stored.add(var)

    def _wanted(self, var: Var, view: _View) -> Var:
        if view.shape == var.shape and all(by == AxisMap.plain(by.label) for by in view.maps):
            self._stored.add(var)
            return var
        return self._views[var].setdefault(view, replace(fresh(var), shape=view.shape, layout=None))

    def made(self, variables: Sequence[Var]) -> tuple[Var, ...]:
        """Emits the views that these variables need, and returns their replacements.

        Each view is emitted just before its first use, where it is likeliest to fuse.
        """
        waiting = list(map(self._resolved, reversed(variables)))
        while waiting:
            if recipe := self._unwritten.get(var := waiting[-1]):
                args = tuple(map(self._resolved, recipe[1]))
                if earlier := [arg for arg in args if arg in self._unwritten]:
                    waiting += reversed(earlier)
                    continue
                self.builder.keep(Equation(self._unwritten.pop(var)[0], args, (var,)))
            waiting.pop()
        return tuple(map(self._resolved, variables))

    def _resolved(self, var: Var) -> Var:
        while var in self._aliases:
            var = self._aliases[var]
        return var


def _is_of_axis(by: AxisMap, axis: int) -> bool:
    return len(by.steps) == 1 and by.label == axis and by.beyond != "modulo"


def _of_operand(view: _View, var: Var, axes: Axes) -> _View:
    maps = [
        AxisMap.plain(axis)
        if a is None
        else view.maps[a]._replace(steps=((axis, view.maps[a].step),))
        for axis, a in enumerate(axes)
    ]
    shape = [n if a is None else view.shape[a] for a, n in zip(axes, var.shape, strict=True)]
    return _View(tuple(maps), tuple(shape))


def _composed(outer: _View, inner: _View, source: Shape) -> _View | None:
    maps = []
    for axis, (first, then) in enumerate(zip(outer.maps, inner.maps, strict=True)):
        plain, between = AxisMap.plain(axis), inner.shape[axis]
        if first == plain and outer.shape[axis] == between:
            by: AxisMap | None = then
        elif then == plain and between == source[axis]:
            by = first
        else:
            by = _one_after_another(first, then)
        if not by:
            return None
        is_plain = by._replace(beyond="never") == plain and outer.shape[axis] == source[axis]
        maps.append(plain if is_plain else by)
    return _View(tuple(maps), outer.shape)


def _one_after_another(first: AxisMap, then: AxisMap) -> AxisMap | None:
    """Composes two shifts into one map, or returns None. Named sizes cannot be added here."""
    if (first.step, first.divisor, then.step, then.divisor) != (1, 1, 1, 1):
        return None
    start = first.start + then.start if first.start and then.start else first.start or then.start
    has_name = Extent in (type(first.start), type(then.start))
    if first.start and then.start and (has_name or abs(start) > REGISTER_WIDTH):
        return None
    if first.beyond == "never" or (first.beyond, then.beyond) == ("unused", "edge"):
        return then._replace(start=start)
    return (
        first._replace(start=start) if first.beyond == "unused" and then.beyond != "wrap" else None
    )
