"""How a value on the workers can be made again, without keeping its parents' memory there."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.ops.calls import Call

from ..compiler.resume import sliced
from ..ir.program import Loop, Program
from .data import Chunked, Entries, Held, OfStored, PatternData, Resident

MOST_STEPS, _MOST_DEPTH = 8, 100
"""From a source or a stored matrix, and in all. They bound the work of a recovery."""
_KEPT_FOR_A_BYTE, _ALWAYS_KEPT = 16, 1 << 16
"""Bound the bytes of sources that an array keeps: a small result must not hold a large input."""


@dataclass(eq=False)
class Source:
    """Data in this process that a recipe reads."""

    data: Any
    nbytes: int


@dataclass(eq=False)
class Step:
    recipe: Callable[..., Held]
    parents: tuple[Any, ...]
    """The recipe's arguments: a value on the workers as its step, a `Source` by weak reference."""
    steps: int
    depth: int
    living: Callable[[], Held | None]
    likeness: tuple[Any, ...]

    def resolved(self) -> list[Any]:
        """The parents, with the data of sources, or with `_GONE`."""
        return [
            getattr(p(), "data", _GONE) if isinstance(p, weakref.ref) else p for p in self.parents
        ]

    @property
    def is_whole(self) -> bool:
        pending, seen = [self], {self}
        while pending:
            for parent in pending.pop().resolved():
                if parent is _GONE:
                    return False
                if isinstance(parent, Step) and parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
        return True


_GONE = object()


class Lineage(NamedTuple):
    step: Step
    kept: tuple[Source, ...] = ()
    """Any other source lasts as long as some value keeps it."""


def has_source(held: Held) -> bool:
    return bool(held.lineage and held.lineage.step.is_whole)


def likeness(held: Held) -> tuple[Any, ...]:
    return held.shape, held.dtype, held.fingerprint


def lineage_of(made: Held, recipe: Callable[..., Held], parents: Sequence[Any]) -> Lineage | None:
    """The recipe must hold no value of the workers, or that would never be freed."""
    ancestors = [parent.lineage for parent in parents if isinstance(parent, Held)]
    if not all(ancestors):
        return None
    steps = 1 + max((each.step.steps for each in ancestors if each), default=0)
    depth = 1 + max((each.step.depth for each in ancestors if each), default=0)
    if steps > MOST_STEPS or depth > _MOST_DEPTH:
        return None
    steps = steps if isinstance(made, Resident) else 1
    own: list[Source] = []

    def link(parent: Any) -> Any:
        if isinstance(parent, Held) and parent.lineage:
            return parent.lineage.step
        if not (nbytes := _nbytes(parent)):
            return parent
        own.append(Source(parent, nbytes))
        return weakref.ref(own[-1])

    step = Step(recipe, tuple(map(link, parents)), steps, depth, weakref.ref(made), likeness(made))
    kept = [*own, *dict.fromkeys(source for each in ancestors if each for source in each.kept)]
    if isinstance(made, Resident):
        most = _ALWAYS_KEPT + _KEPT_FOR_A_BYTE * prod(made.shape) * made.dtype.itemsize
        kept.sort(key=lambda source: source.nbytes)
        del kept[sum(total <= most for total in accumulate(each.nbytes for each in kept)) :]
    return Lineage(step, tuple(kept)) if set(own) <= set(kept) else None


def _nbytes(source: Any) -> int:
    if isinstance(source, list | tuple):
        return sum(map(_nbytes, source))
    if issparse(source):
        return source.nnz * (source.dtype.itemsize + 4)
    if isinstance(source, Chunked):
        return source.array.nbytes
    return source.nbytes if isinstance(source, np.ndarray) else 0


def repeatable_parts(program: Program) -> list[tuple[Program, list[int]] | None]:
    """For each output, the program that makes it, and the positions of that one's inputs.

    A loop or a host function has none: on other workers, it might end far from where it did.
    """
    unrepeatable: set[Var] = set()
    for equation in program.equations:
        if isinstance(equation.op, Loop | Call) or not unrepeatable.isdisjoint(equation.args):
            unrepeatable.update(equation.results)
    positions = {var: position for position, var in enumerate(program.inputs)}
    parts = (
        sliced(program, [var]) if var.shape and var not in unrepeatable else None
        for var in program.outputs
    )
    return [(part, [positions[var] for var in part.inputs]) if part else None for part in parts]


def descend(
    array: Resident, program: Program, inputs: Sequence[Any], run: Callable[..., Any]
) -> None:
    """Gives an array the lineage of a program's one output. `run` is its engine's."""
    if not program.equations and isinstance(same := inputs[0], Resident):
        array.origin, array.lineage = same.origin, same.lineage
        return
    views = {
        position: (weakref.ref(given), getattr(given, "name", None))
        for position, given in enumerate(inputs)
        if isinstance(given, OfStored)
    }
    parents = [given.stored if isinstance(given, OfStored) else given for given in inputs]
    array.lineage = lineage_of(array, partial(_computed, run, program, views), parents)


def _computed(
    run: Callable[..., Any], program: Program, views: dict[int, Any], *parents: Any
) -> Any:
    """A pattern that is still held need not be partitioned a second time."""
    inputs = list(parents)
    for at, (living, name) in views.items():
        inputs[at] = living() or (Entries(parents[at], name) if name else PatternData(parents[at]))
    return run(program, inputs, set())[0][0]
