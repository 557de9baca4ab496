"""The checker's rules for the passes that follow `fuse`, whose results are steps."""

from collections import defaultdict
from collections.abc import Sequence

from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.plan import Block, HostCall, Kernel, Merged, segments_of

from ..ir.checker import InvalidProgram, faults, refuse
from ..ir.program import Program
from .buffers import Buffers
from .fuse import FusedLoop, Step


def check_steps(
    program: Program, steps: Sequence[Step], stage: str, buffers: Buffers | None = None
) -> None:
    """Checks that each step finds what it reads in memory.

    Without `buffers`, every variable has memory of its own.
    """

    def place(var: Var) -> int:
        return buffers.of[var.id] if buffers else var.id

    held = {place(var): var.id for var in program.inputs}
    aliases = {var.id for var in program.inputs}  # a loop may capture one array twice
    first = dict(held)

    def is_held(var: Var) -> bool:
        holder = held.get(place(var))
        return holder == var.id or (var.id in aliases and holder == first[place(var)])

    for step in steps:
        equations = () if isinstance(step, HostCall) else step.equations
        if not all(map(is_held, step.reads)):
            refuse(stage, "a step reads what is not in memory", equations)
        if isinstance(step, FusedLoop):
            check_steps(step.loop.body, step.steps, stage, buffers)
        for equation in equations if stage == "fuse" else ():
            if fault := next(faults(equation, is_placed=True), None):
                refuse(stage, fault, [equation])
        held.update({place(var): var.id for var in _in_order_of_writing(step)})
    if not all(map(is_held, program.outputs)):
        raise InvalidProgram(f"after {stage}, an output is not in memory")


def _in_order_of_writing(step: Step) -> Sequence[Var]:
    if isinstance(step, Merged):
        return [var for member in step.members for var in _in_order_of_writing(member)]
    if not isinstance(step, Kernel):
        return step.writes
    last = {equation.result.id for equation in step.equations if equation.in_registers}
    return sorted(step.stored, key=lambda var: var.id in last)


def check_schedule(block: Block, buffers: Buffers) -> None:
    """Checks that steps which share a buffer are ordered, unless both only read it."""
    for segment in segments_of(block):
        clocks: list[dict[int, int]] = []
        """For each step, by stream, the last step that is sure to have ended when it ends."""
        last_on: dict[int, int] = {}
        writer: dict[int, list[int]] = defaultdict(list)
        readers: dict[int, list[int]] = defaultdict(list)
        for index, placed in enumerate(segment.steps):
            clock: dict[int, int] = {}
            for earlier in (last_on.get(placed.stream), placed.beside, *placed.after):
                for stream, ended in () if earlier is None else clocks[earlier].items():
                    clock[stream] = max(ended, clock.get(stream, -1))
            step = placed.step
            reads, writes = ({buffers.of[v.id] for v in side} for side in (step.reads, step.writes))
            before = [i for b in reads | writes for i in writer[b]]
            before += [i for b in writes for i in readers[b]]
            if any(clock.get(segment.steps[i].stream, -1) < i for i in before):
                refuse("schedule", "a step does not wait for its buffers", step.equations)
            for buffer in reads:
                readers[buffer].append(index)
            for buffer in writes:
                writer[buffer], readers[buffer] = [index], []
            clocks.append(clock | {placed.stream: index})
            last_on[placed.stream] = index
