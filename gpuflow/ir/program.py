"""A program is a list of equations. It adds three operations to those that workers run.

Programs hold no values and compare by structure, so a program is the key of its plan.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gpuflow_workers.contract.ir import Equation, Op, Var
from gpuflow_workers.contract.ops.calls import Feed, Tap
from gpuflow_workers.contract.splits import Split


@dataclass(frozen=True)
class Program:
    inputs: tuple[Var, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Var, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.equations, self.outputs))

    def walk(self) -> Iterator[Equation]:
        """Every equation, those of a loop's body before the loop."""
        for equation in self.equations:
            if isinstance(equation.op, Loop):
                yield from equation.op.body.walk()
            yield equation


@dataclass(frozen=True)
class Loop(Op):
    """`while state[0]: state = body(*state, *captured)`. The arguments are the body's inputs."""

    body: Program
    gauges: tuple[str, ...] = ()
    """Names for the scalars that follow the condition in the state, which tell of its progress."""
    path: tuple[int, ...] = ()
    """In a resumable program, the position of each loop around it, and then its own."""

    @property
    def carried(self) -> int:
        return len(self.body.outputs)


@dataclass(frozen=True)
class Check(Op):
    """Of `(ok, value, code)`: gives `value`, and fails the run with `code` unless `ok`."""


@dataclass(frozen=True)
class Resplit(Op):
    """Its operand, with the first axis in this split."""

    split: Split


def has_effect(op: Op) -> bool:
    """Whether it takes from a feed or fires a tap, so that it must run once, and in its turn."""
    if isinstance(op, Loop):
        return any(has_effect(equation.op) for equation in op.body.equations)
    return isinstance(op, Feed | Tap)


class CheckFailed(Exception):
    def __init__(self, code: int) -> None:
        self.code = code
