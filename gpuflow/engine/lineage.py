"""How a value on the workers can be made again, without keeping its parents' memory there."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpuflow_workers.calls import Call
from gpuflow_workers.ir import Var

from ..compiler.resume import sliced
from ..ir.program import Loop, Program
from .data import Held

MOST_STEPS = 8
"""From a source. It bounds the work of a recovery, and the host arrays kept for one."""


@dataclass(eq=False)
class Lineage:
    recipe: Callable[..., Held]
    parents: tuple[Any, ...]
    """The recipe's arguments, with a lineage for each that is on the workers."""
    steps: int
    living: Callable[[], Held | None]
    likeness: tuple[Any, ...]


def likeness(held: Held) -> tuple[Any, ...]:
    return held.shape, held.dtype, held.fingerprint


def lineage_of(made: Held, recipe: Callable[..., Held], parents: Sequence[Any]) -> Lineage | None:
    """The recipe must hold no value of the workers, or that would never be freed."""
    ancestors = [parent.lineage for parent in parents if isinstance(parent, Held)]
    steps = 1 + max((each.steps if each else MOST_STEPS for each in ancestors), default=0)
    if steps > MOST_STEPS:
        return None
    kept = tuple(parent.lineage if isinstance(parent, Held) else parent for parent in parents)
    return Lineage(recipe, kept, steps, weakref.ref(made), likeness(made))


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
