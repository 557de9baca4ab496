"""How a value on the workers can be made again, without keeping its parents on the devices."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from gpuflow_workers.contract.host_calls import PickledFunction
from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.ops.calls import Call

from ..compiler.resume import sliced
from ..ir.program import Program
from .data import Backup, Chunked, Entries, Held, OfStored, PatternData, Resident, Results, Stored

_MADE = Resident, Stored, Results
_LEAST_SOURCE = 1 << 10
"""Data smaller than this is not counted, since it weighs no more than its step."""


@dataclass(eq=False)
class Source:
    """The size of the data that a step reads, in this process or in a backup."""

    nbytes: int
    reader: Callable[[], Held | None]
    """The value that the step made. While that lives, its descendants cost no more memory."""


@dataclass(eq=False)
class Step:
    recipe: Callable[..., Held]
    parents: tuple[Any, ...]
    """The recipe's arguments, with each value on the devices replaced by its step."""
    living: Callable[[], Held | None]
    likeness: tuple[Any, ...]
    is_matrix: bool
    sources: frozenset[Source]
    """Its own source and its ancestors'."""
    seconds: float
    length: int
    has_loops: bool
    """These three describe the longest chain that ends here. An array's starts after any matrix."""

    @property
    def ancestors(self) -> list["Step"]:
        return [parent for parent in self.parents if isinstance(parent, Step)]


def likeness(held: Held) -> tuple[Any, ...]:
    return held.shape, held.dtype, held.fingerprint


def lineage_of(
    made: Held,
    recipe: Callable[..., Held],
    parents: Sequence[Any],
    seconds: float = 0,
    has_loops: bool = False,
) -> Step | None:
    """The step that makes a value again, or None if a parent has no lineage.

    The recipe must hold no value of the devices, or that would never be freed.
    """
    linked = tuple(p.lineage if isinstance(p, _MADE) else p for p in parents)
    if any(isinstance(p, _MADE) and not p.lineage for p in parents):
        return None
    ancestors, living = [p for p in linked if isinstance(p, Step)], weakref.ref(made)
    own = sum(nbytes_of(parent) for parent in linked if not isinstance(parent, Step))
    sources = frozenset([Source(own, living)] if own >= _LEAST_SOURCE else [])
    sources = sources.union(*(each.sources for each in ancestors))
    is_matrix = isinstance(made, Stored)
    chain = [each for each in ancestors if is_matrix or not each.is_matrix]
    # A backup would not beat reading it again.
    seconds = 0 if is_matrix and not ancestors else seconds
    seconds += max([each.seconds for each in chain], default=0)
    length = 1 + max([each.length for each in chain], default=0)
    has_loops = has_loops or (not is_matrix and any(each.has_loops for each in chain))
    facts = likeness(made), is_matrix, sources, seconds, length, has_loops
    return Step(recipe, linked, living, *facts)


def nbytes_of(data: Any) -> int:
    if isinstance(data, np.ndarray | PickledFunction | Backup):
        return data.nbytes
    if isinstance(data, list | tuple):
        return sum(map(nbytes_of, data))
    if isinstance(data, Stored):
        return data.entries.total * (data.dtype.itemsize + 4) + 4 * data.shape[0]
    if isinstance(data, Held):
        return prod(data.shape) * data.dtype.itemsize
    if issparse(data):
        return data.nnz * (data.dtype.itemsize + 4)
    return data.array.nbytes if isinstance(data, Chunked) else 0


class Recipe(NamedTuple):
    """The part of a program that makes one of its outputs."""

    program: Program
    inputs: list[int]
    """The positions of its inputs among the whole program's."""
    has_loops: bool
    """A host function or a queue counts as a loop."""


def recipes_of(program: Program) -> list[Recipe | None]:
    """A recipe for each output, or None for a scalar or if it needs a feed or a tap."""
    positions = {var: position for position, var in enumerate(program.inputs)}

    def recipe(var: Var) -> Recipe | None:
        part = sliced(program, [var])
        ops = [equation.op for equation in part.equations]
        if any(op.has_effect for op in ops):
            return None
        has_loops = part.has_loops or any(isinstance(op, Call) for op in ops)
        return Recipe(part, [positions[each] for each in part.inputs], has_loops)

    return [recipe(var) if var.shape else None for var in program.outputs]


def descend(
    array: Resident, recipe: Recipe, inputs: Sequence[Any], run: Callable[..., Any], seconds: float
) -> None:
    """Gives an array its lineage. `inputs` are the whole program's, and `run` is its engine's."""
    inputs = [inputs[position] for position in recipe.inputs]
    if not recipe.program.equations and isinstance(same := inputs[0], Resident):
        array.origin, array.lineage = same.origin, same.lineage
        return
    views = {
        position: (weakref.ref(given), getattr(given, "name", None))
        for position, given in enumerate(inputs)
        if isinstance(given, OfStored)
    }
    parents = [given.stored if isinstance(given, OfStored) else given for given in inputs]
    again = partial(_computed, run, recipe.program, views)
    array.lineage = lineage_of(array, again, parents, seconds, recipe.has_loops)


def _computed(
    run: Callable[..., Any], program: Program, views: dict[int, Any], *parents: Any
) -> Any:
    """Runs a recipe again. It reuses a pattern that is still alive, with its partition."""
    inputs = list(parents)
    for at, (living, name) in views.items():
        inputs[at] = living() or (Entries(parents[at], name) if name else PatternData(parents[at]))
    return run(program, inputs, set())[0][0]
