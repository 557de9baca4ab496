"""What a plan's steps are called, and how many bytes they move, for those who watch."""

from collections.abc import Callable

from ..contract.ir import Equation, Gather, Halo, Product, Put, Reduce, Shadow, Shift, Take, Var
from ..contract.ops.calls import Consume, Feed, Host, MapBlocks, Tap
from ..contract.plan import (
    DeviceStep,
    HostCall,
    Kernel,
    Merged,
    Plan,
    Transfer,
    UserKernel,
    segments_of,
)

HOST_STEPS = {
    Feed: ("feed", "feed"),
    Tap: ("tap", "tap"),
    Host: ("host", "on_host"),
    MapBlocks: ("host", "map_blocks"),
    Consume: ("compute", "queue"),
}
"""What the time of each counts as, and its label."""
_EXCHANGES = {Halo: "halo", Shadow: "halo", Gather: "all-gather"}


def label(step: DeviceStep | HostCall) -> str:
    match step:
        case HostCall(op):
            return HOST_STEPS[type(op)][1]
        case UserKernel(equation):
            return equation.op.function.name
        case Merged(members):
            return f"{len(members)} merged"
        case Transfer(equations):
            words = [_EXCHANGES.get(type(equation.op), "redistribute") for equation in equations]
        case Kernel(_, sweep):
            words = list(filter(None, map(_word, sweep)))
            if any(var.split for var in step.stored) and "product" not in words:
                words.insert(0, "update")
    return " + ".join(dict.fromkeys(words)) or "scalars"


def _word(equation: Equation) -> str:
    match equation.op:
        case Product(parts):
            return "pack" if parts == ("pack",) else "product"
        case Shift():
            return "shift"
        case Reduce(_, function) if equation.crosses_rows:
            return "reduce" if function == "copy" else "dot"
    return ""


def traffic(step: DeviceStep, rank: int, part_bytes: Callable[[Var, str], int]) -> int:
    """The least that a step reads and writes of split arrays and matrices: each of them once.

    Of a traced number of columns it counts half of the most, which is their mean in a basis.
    """
    if isinstance(step, Transfer):
        return 0
    if isinstance(step, Merged):
        return sum(traffic(member, rank, part_bytes) for member in step.members)
    shares = dict.fromkeys(step.reads, 0.0) | dict.fromkeys(step.writes, 1.0)
    read, matrices = set(step.reads), 0
    for equation in step.equations:
        op = equation.op
        for var in read.intersection(equation.args):
            shares[var] = max(shares[var], _share(equation, var))
        if isinstance(op, Put) and op.axis != equation.result.axis:
            shares[equation.result] = 1 / max(1, equation.result.shape[op.axis])
        if isinstance(op, Product):
            matrices += sum(part_bytes(equation.args[0], part) for part in op.parts)
    return matrices + int(sum(v.nbytes(rank) * share for v, share in shares.items() if v.split))


def _share(equation: Equation, var: Var) -> float:
    op, is_first = equation.op, var == equation.args[0]
    if isinstance(op, Put) and is_first:
        return 0
    if isinstance(op, Take) and is_first and op.axis != var.axis:
        return equation.result.size / max(1, var.size)
    return 0.5 if isinstance(op, Reduce) and op.limits and var.width > 1 else 1


def most_rows(plan: Plan, rank: int) -> int:
    return max((var.split.sizes[rank] for var in plan.buffers if var.split), default=0)


def halo_bytes(plan: Plan, rank: int) -> int:
    """What a rank receives in the segment in which that is most, as a rule an iteration."""

    def received(step: DeviceStep) -> int:
        return sum(e.result.nbytes(rank) for e in step.equations if isinstance(e.op, Halo | Shadow))

    each = (sum(received(p.step) for p in segment.steps) for segment in segments_of(plan.body))
    return max(each, default=0)
