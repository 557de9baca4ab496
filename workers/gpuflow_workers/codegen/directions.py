"""Which way a loop's kernels sweep. One that starts where the last ended finds its rows cached."""

from collections.abc import Iterator
from enum import Enum

from ..plan import Kernel, Plan, Segment, loops_of, steps_of


class Direction(Enum):
    """Each has the condition, in C, for going backwards."""

    FORWARDS = "0"
    BACKWARDS = "1"
    TO_AND_FRO = "position & 1"


def directions(plan: Plan) -> Iterator[tuple[int, Direction]]:
    """By the id of a kernel. One with a reduction keeps its direction, and so its bits."""
    for loop in loops_of(plan.body):
        steps = steps_of(tuple(item for item in loop.body if isinstance(item, Segment)))
        kernels = [step for step in steps if isinstance(step, Kernel) and step.sweep]
        if len(kernels) == 1 and not any(e.crosses_rows for e in kernels[0].sweep):
            yield id(kernels[0]), Direction.TO_AND_FRO
        is_backwards = True
        for kernel in kernels:
            is_backwards = kernel.sweep[0].is_tiled or not is_backwards
            if is_backwards:
                yield id(kernel), Direction.BACKWARDS
