"""Holds back reductions that no one needs yet, so that they share a later reduction's exchange."""

from collections import defaultdict
from collections.abc import Sequence

from gpuflow_workers.contract.ops.transfers import AllGather

from ..ir.program import Program
from .timing import Phase, Time


def delayed_gathers(program: Program, times: Sequence[Time]) -> dict[int, int]:
    """By an equation's position, the stage that its gather waits for. It adds no stage."""
    by_stage = defaultdict(list)
    for index, equation in enumerate(program.equations):
        if isinstance(equation.op, AllGather):
            by_stage[times[index].stage].append(index)
    if len(by_stage) < 2:
        return {}
    needed = _needed_by(program, times)
    delays: dict[int, int] = {}
    kept, *earlier = sorted(by_stage, reverse=True)
    for stage in earlier:
        if all(needed[program.equations[index].result.id] > kept for index in by_stage[stage]):
            delays.update(dict.fromkeys(by_stage[stage], kept))
        else:
            kept = stage
    return delays


def _needed_by(program: Program, times: Sequence[Time]) -> dict[int, int]:
    """By variable, the last stage in which it may be made.

    Replicated work can move to any stage, and elementwise work to that of a kernel that reads it.
    """
    end = max(time.stage for time in times)
    needed: dict[int, int] = defaultdict(lambda: end)
    pinned = {var.id for var in program.outputs}
    for equation, (stage, phase) in reversed(list(zip(program.equations, times, strict=True))):
        row_wise = phase == Phase.SWEEP and not (equation.gathers or equation.is_tiled)
        if phase in (Phase.HEAD, Phase.TAIL):
            stage = max(stage, needed[equation.result.id] - (phase == Phase.TAIL))
        elif row_wise and not equation.crosses_rows and equation.result.id not in pinned:
            stage = max(stage, needed[equation.result.id])
        for var in equation.args:
            needed[var.id] = min(needed[var.id], stage)
            if not row_wise:
                pinned.add(var.id)
    return needed
