"""Marks the vectors that need no place in a GPU's cache, so that the others stay there.

What one kernel of a loop leaves in the cache, the next can read without touching memory.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.plan import DeviceStep, Kernel

from ..ir.program import Program
from .buffers import Buffers
from .fuse import FusedLoop, Step


def mark_uncached(steps: Sequence[Step], buffers: Buffers) -> list[Step]:
    return [_marked(step, buffers) if isinstance(step, FusedLoop) else step for step in steps]


def _marked(loop: FusedLoop, buffers: Buffers) -> FusedLoop:
    steps = [step for step in loop.steps if isinstance(step, DeviceStep)]
    if len(steps) < len(loop.steps):
        return replace(loop, steps=mark_uncached(loop.steps, buffers))
    if sum(isinstance(step, Kernel) and bool(step.sweep) for step in steps) < 2:
        return loop
    body = loop.equation.op.body
    marked: list[Step] = [
        replace(step, uncached=_uncached(at, steps, body, buffers))
        if isinstance(step, Kernel)
        else step
        for at, step in enumerate(steps)
    ]
    return replace(loop, steps=marked)


def _uncached(at: int, steps: list[DeviceStep], body: Program, buffers: Buffers) -> frozenset[Var]:
    """Those that no other step touches, and temporaries that this one is the last to read."""
    own, homes = steps[at], {spare: home for home, spare in buffers.swaps.values()}

    def home(var: Var) -> int:
        return homes.get(buffers.of[var.id], buffers.of[var.id])

    shared = {home(var) for step in steps if step is not own for var in step.reads + step.writes}
    lasting = {*body.inputs, *body.outputs, *(v for step in steps[at + 1 :] for v in step.reads)}
    rewritten = set(map(home, own.writes))
    gathered = {var for equation in own.equations if equation.gathers for var in equation.args}
    return frozenset(
        var
        for var in own.reads + own.writes
        if var.split and len(var.shape) == 1 and var not in gathered
        if home(var) not in shared or (var not in lasting and home(var) not in rewritten)
    )
