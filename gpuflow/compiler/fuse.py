"""Gathers the equations of each stage into kernels and one transfer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gpuflow_workers.ir import Equation, Var
from gpuflow_workers.plan import HostCall, Kernel, Transfer

from ..ir.program import Host, Loop, Program
from .stages import TRANSFERS, Phase, time_equations


@dataclass(frozen=True)
class FusedLoop:
    equation: Equation
    steps: list["Step"]


Step = Kernel | Transfer | HostCall | FusedLoop
Stage = dict[Phase, list[Equation]]


def fuse(program: Program, halt: Var | None = None) -> list[Step]:
    stages: dict[int, Stage] = defaultdict(lambda: defaultdict(list))
    for equation, (stage, phase) in zip(program.equations, time_equations(program), strict=True):
        stages[stage][phase].append(equation)

    # Backwards, so that each kernel knows which of its results are read later.
    steps: list[Step] = []
    needed = {var.id for var in program.outputs}
    for _, phases in sorted(stages.items(), reverse=True):
        needed.update(_args(phases[Phase.AFTER]))
        kernels = _kernels(phases, needed)
        needed.update(var.id for kernel in kernels for var in kernel.reads)
        kernels = [_with_stores(kernel, needed, kernel is kernels[-1], halt) for kernel in kernels]
        steps[:0] = [*kernels, *_other_steps(phases[Phase.AFTER])]
    return steps


def _args(equations: Iterable[Equation]) -> set[int]:
    return {var.id for equation in equations for var in equation.args}


def _kernels(stage: Stage, needed: set[int]) -> list[Kernel]:
    """A kernel for each split. The last has the tail, and keeps the scalars needed later."""
    sweeps: dict[object, list[Equation]] = defaultdict(list)
    for equation in stage[Phase.SWEEP]:
        assert equation.rows
        sweeps[equation.result if equation.is_tiled else equation.rows.split].append(equation)
    ordered = sorted(sweeps.values(), key=lambda sweep: any(e.crosses_rows for e in sweep))
    heads = stage[Phase.HEAD]
    kernels = [Kernel(_feeding(heads, _args(sweep)), tuple(sweep), (), ()) for sweep in ordered]

    for_tail = _feeding(heads, needed | _args(stage[Phase.TAIL]))
    if for_tail or stage[Phase.TAIL]:
        last = kernels.pop() if kernels else Kernel((), (), (), ())
        tail = (*(e for e in for_tail if e not in last.head), *stage[Phase.TAIL])
        kernels.append(replace(last, tail=tail))
    return kernels


def _feeding(heads: Sequence[Equation], wanted: set[int]) -> tuple[Equation, ...]:
    chosen, wanted = [], set(wanted)
    for equation in reversed(heads):
        if equation.result.id in wanted:
            chosen.append(equation)
            wanted |= _args([equation])
    return tuple(reversed(chosen))


def _with_stores(kernel: Kernel, needed: set[int], is_last: bool, halt: Var | None) -> Kernel:
    own = kernel.equations if is_last else kernel.sweep
    stored = tuple(e.result for e in own if e.result.id in needed or not e.in_registers)
    return replace(kernel, stored=stored, halt=halt if halt in stored else None)


def _other_steps(equations: list[Equation]) -> list[Step]:
    transfers = tuple(e for e in equations if isinstance(e.op, TRANSFERS))
    steps: list[Step] = [Transfer(transfers)] if transfers else []
    for equation in equations:
        match equation.op:
            case Host(guarded):
                function, *args = equation.args
                status = args.pop() if guarded else None
                steps.append(HostCall(function, status, tuple(args), equation.results))
            case Loop(body):
                steps.append(FusedLoop(equation, fuse(body, halt=body.outputs[0])))
    return steps
