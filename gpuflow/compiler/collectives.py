"""Holds back reductions that no one needs yet, so that they share a later reduction's exchange."""

from collections import defaultdict
from collections.abc import Sequence

from gpuflow_workers.contract.ops.transfers import AllGather

from ..ir.program import Program
from .timing import Phase, Time


def delayed_gathers(program: Program, times: Sequence[Time]) -> dict[int, int]:
    """The later stage that each all-gather can wait for, by its position. No stage is added."""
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
        results = (program.equations[index].result for index in by_stage[stage])
        if all(needed[var.id].stage > kept for var in results):
            delays.update(dict.fromkeys(by_stage[stage], kept))
        else:
            kept = stage
    return delays


def _needed_by(program: Program, times: Sequence[Time]) -> dict[int, Time]:
    """The latest time at which each variable may be computed, by its id.

    Replicated work can move to any stage, and elementwise work to that of a kernel that reads it.
    """
    end = Time(max(time.stage for time in times), Phase.AFTER)
    needed: dict[int, Time] = defaultdict(lambda: end)
    pinned = {var.id for var in program.outputs}
    for equation, time in reversed(list(zip(program.equations, times, strict=True))):
        row_wise = time.phase == Phase.SWEEP and not (equation.gathers or equation.is_tiled)
        if time.phase == Phase.HEAD:
            time = max(time, needed[equation.result.id])
        elif time.phase == Phase.TAIL:
            stage, phase = needed[equation.result.id]
            time = max(time, Time(stage - (phase < Phase.TAIL), Phase.TAIL))
        elif row_wise and not equation.crosses_rows and equation.result.id not in pinned:
            time = max(time, Time(needed[equation.result.id].stage, Phase.SWEEP))
        for var in equation.args:
            needed[var.id] = min(needed[var.id], time)
            if not row_wise:
                pinned.add(var.id)
    return needed
