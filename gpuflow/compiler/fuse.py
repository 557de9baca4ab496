"""Gathers the equations of each stage into kernels and one transfer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from gpuflow_workers.contract.ir import Equation, Kind, Var
from gpuflow_workers.contract.ops.calls import Call
from gpuflow_workers.contract.ops.products import needs_halo
from gpuflow_workers.contract.ops.reductions import Finish, Reduce
from gpuflow_workers.contract.plan import DeviceStep, HostCall, Kernel, Standalone, Transfer

from ..ir.program import Loop, Program
from .builder import fresh
from .pair_reductions import paired
from .stages import STAGE_CAPACITY, fits_head, time_equations
from .timing import Phase


@dataclass(frozen=True)
class FusedLoop:
    equation: Equation
    steps: list["Step"]

    @property
    def loop(self) -> Loop:
        assert isinstance(self.equation.op, Loop)
        return self.equation.op

    @property
    def equations(self) -> tuple[Equation, ...]:
        return (self.equation,)

    @property
    def reads(self) -> tuple[Var, ...]:
        return self.equation.args

    @property
    def writes(self) -> tuple[Var, ...]:
        return self.equation.results


Step = DeviceStep | HostCall | FusedLoop
Stage = dict[Phase, list[Equation]]


def fuse(program: Program, halt: Var | None = None) -> list[Step]:
    stages: dict[int, Stage] = defaultdict(lambda: defaultdict(list))
    for equation, (stage, phase) in zip(program.equations, time_equations(program), strict=True):
        stages[stage][phase].append(equation)

    for earlier, later in pairwise(sorted(stages)):
        _hand_over(stages[earlier], stages[later])

    # Backwards, so that each kernel knows which of its results are read later.
    steps: list[Step] = []
    needed = {var.id for var in program.outputs}
    for _, phases in sorted(stages.items(), reverse=True):
        needed.update(_args(phases[Phase.AFTER]))
        kernels = _kernels(phases, needed)
        needed.update(var.id for kernel in kernels for var in kernel.reads)
        kernels = [_with_stores(kernel, needed, kernel is kernels[-1], halt) for kernel in kernels]
        steps += reversed([*kernels, *_other_steps(phases[Phase.AFTER])])
    return steps[::-1]


def _hand_over(stage: Stage, following: Stage) -> None:
    """Moves a stage's scalar work to the head of the next, if a sweep follows at once.

    Each block of the next sweep then finishes the reductions for itself, which is faster than
    electing this sweep's last block to do it. A sweep with a halo takes two launches, and so
    finishes its own reductions.
    """
    sweep, tail = stage[Phase.SWEEP], stage[Phase.TAIL]
    crossing = [equation for equation in sweep if equation.crosses_rows]
    own_heads = _feeding(stage[Phase.HEAD], _args(sweep))
    moved = [*(e for e in stage[Phase.HEAD] if e not in own_heads), *tail]
    if (
        stage[Phase.AFTER]
        or not following[Phase.SWEEP]
        or any(equation.lines for equation in (*crossing, *following[Phase.SWEEP]))
        or (crossing and any(map(needs_halo, sweep)))
        or any(equation.result.shape for equation in crossing)
        or not all(map(fits_head, tail))
        or len(crossing) + len(moved) + len(following[Phase.HEAD]) > STAGE_CAPACITY
    ):
        return
    for equation in crossing:
        assert equation.rows and isinstance(equation.op, Reduce)
        partials = replace(fresh(equation.result), dtype=equation.accumulator, per_block=True)
        sweep[sweep.index(equation)] = replace(equation, results=(partials,))
        finish = Finish(equation.op.combine, equation.rows.split)
        moved.insert(0, Equation(finish, (partials,), equation.results))
    following[Phase.HEAD][:0] = moved
    stage[Phase.HEAD], stage[Phase.TAIL] = list(own_heads), []


def _args(equations: Iterable[Equation]) -> set[int]:
    return {var.id for equation in equations for var in equation.args}


def _kernels(stage: Stage, needed: set[int]) -> list[Kernel]:
    """Makes a kernel for each domain.

    The last gets the tail, and the scalars that are needed later.
    """
    sweeps: dict[object, list[Equation]] = defaultdict(list)
    partners = paired(stage[Phase.SWEEP])
    for equation in stage[Phase.SWEEP]:
        assert equation.rows
        result = equation.result
        key = partners.get(result, result) if equation.is_tiled else equation.domain
        sweeps[key].append(equation)
    ordered = sorted(sweeps.values(), key=lambda sweep: any(e.crosses_rows for e in sweep))
    heads = stage[Phase.HEAD]
    kernels = [Kernel(_feeding(heads, _args(sweep)), tuple(sweep), (), ()) for sweep in ordered]

    needed_later = {equation.result.id for equation in heads if equation.result.id in needed}
    for_tail = _feeding(heads, needed_later | _args(stage[Phase.TAIL]))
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
    transfers = tuple(e for e in equations if e.op.kind is Kind.TRANSFER)
    steps: list[Step] = [Standalone(e) for e in equations if e.op.kind is Kind.STANDALONE]
    steps += [Transfer(transfers)] if transfers else []
    for equation in equations:
        match equation.op:
            case Call() as op:
                args = list(equation.args)
                status = args.pop() if op.guarded else None
                steps.append(HostCall(op, status, tuple(args), equation.results))
            case Loop(body):
                steps.append(FusedLoop(equation, fuse(body, halt=body.outputs[0])))
    return steps
