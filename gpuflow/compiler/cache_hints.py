"""Marks the vectors that need no place in a GPU's cache, so that the others stay there.

What one kernel of a loop leaves in the cache, the next can read without touching memory.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.plan import DeviceStep, Kernel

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
    firsts = {spare: first_of_pair for first_of_pair, spare in buffers.swaps.values()}

    def first_of_pair(var: Var) -> int:
        return firsts.get(buffers.of[var.id], buffers.of[var.id])

    users = Counter(
        buffer for step in steps for buffer in set(map(first_of_pair, step.reads + step.writes))
    )
    lasting, marked = {*loop.loop.body.inputs, *loop.loop.body.outputs}, []
    for step in reversed(steps):
        if isinstance(step, Kernel):
            rewritten = set(map(first_of_pair, step.writes))
            gathered = {var for e in step.equations if e.gathers for var in e.args}
            # A vector is uncached if no other step touches it, or if it is a temporary that this
            # step is the last to read.
            uncached = frozenset(
                var
                for var in step.reads + step.writes
                if var.split and len(var.shape) == 1 and var not in gathered
                if users[first_of_pair(var)] == 1
                or (var not in lasting and first_of_pair(var) not in rewritten)
            )
            step = replace(step, uncached=uncached)
        lasting.update(step.reads)
        marked.append(step)
    return replace(loop, steps=[*reversed(marked)])
