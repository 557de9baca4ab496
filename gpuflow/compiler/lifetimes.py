"""When each variable's memory is first written and last read, finely enough to update in place.

A moment is a step's position and a tick within it. Within a sweep, ticks follow one thread's
work on its row. What other threads may read (a product's operand, anything replicated) stays in
use until every block is known to be done.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

from gpuflow_workers.contract.ir import Equation, Var
from gpuflow_workers.contract.plan import Kernel, Standalone

from ..ir.program import Program
from .fuse import FusedLoop, Step

Moment = tuple[float, int]
Access = tuple[Var, int]
"""A variable and a tick. Writes have even ticks and reads odd ones."""


@dataclass
class Lifetime:
    var: Var
    start: Moment
    end: Moment

    def overlaps(self, other: "Lifetime") -> bool:
        return self.start <= other.end and other.start <= self.end


def lifetimes(program: Program, steps: Sequence[Step]) -> dict[int, Lifetime]:
    lives = {var.id: Lifetime(var, (-1, 0), (-1, 0)) for var in program.inputs}
    for position, step in enumerate(steps):
        for var, tick in sorted(_accesses(step), key=lambda access: access[1]):
            moment = (position, tick)
            lives.setdefault(var.id, Lifetime(var, moment, moment)).end = moment
    for var in program.outputs:
        lives[var.id].end = (inf, 0)
    return lives


def _accesses(step: Step) -> Iterator[Access]:
    match step:
        case Kernel():
            in_registers = {e.result.id for e in step.equations if e.in_registers}
            stored = {var.id for var in step.stored}
            for var, tick in _kernel_accesses(step):
                if var.id not in in_registers or (tick % 2 == 0 and var.id in stored):
                    yield var, tick
            return
        case FusedLoop(equation):
            yield from ((var, -1) for var in equation.args[: step.loop.carried])
            reads, writes = equation.args[step.loop.carried :], equation.results
        case Standalone(equation):
            yield from _reads(equation, 0)
            reads, writes = (), equation.results
        case _:
            reads, writes = step.reads, step.writes
    yield from ((var, 0) for var in writes)
    yield from ((var, 1) for var in reads)


def _kernel_accesses(kernel: Kernel) -> Iterator[Access]:
    row_end = 2 * len(kernel.sweep) + 2
    sweep_end = row_end + 1
    tail_end = sweep_end + 2 * len(kernel.tail) + 3
    shared_end = sweep_end if kernel.tail_waits else tail_end + 1
    for equation in kernel.head:
        yield from ((var, shared_end) for var in equation.args)
        yield equation.result, tail_end
    for number, equation in enumerate(kernel.sweep, 1):
        for var, tick in _reads(equation, 2 * number):
            yield var, tick if _is_own(equation, var) else shared_end
        if equation.result.per_block:
            yield equation.result, row_end
        elif equation.crosses_rows:
            yield equation.result, tail_end if equation.in_registers else sweep_end + 1
        else:
            yield equation.result, row_end if equation.in_registers else 2 * number
    for number, equation in enumerate(kernel.tail, 1):
        tick = sweep_end + 1 + 2 * number
        yield from _reads(equation, tick)
        yield equation.result, tail_end if equation.in_registers else tick


def _is_own(equation: Equation, var: Var) -> bool:
    """Whether a thread reads only the part of an operand that it would write itself."""
    if not var.split or equation.gathers:
        return False
    if not (lines := equation.lines):
        return True
    each = tuple(None if extent == 1 else axis for axis, extent in enumerate(lines.shape))
    return equation.reads_along(var) == {each}


def _reads(equation: Equation, write: int) -> Iterator[Access]:
    """An equation's reads. An operand that it updates in place is read just before the write."""
    for position, var in enumerate(equation.args):
        yield var, write - 1 if position < equation.op.updates(equation) else write + 1
