"""What a plan's steps are called, and how many bytes they move, for those who watch."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import mul

from ..contract.analyses import Analysis
from ..contract.ir import Var
from ..contract.ops.products import RowProduct
from ..contract.plan import DeviceStep, HostCall, Kernel, Merged, Plan, Transfer, segments_of
from ..contract.sizes import SIZES, Late, Sizes, count_of, rows_in


def label(step: DeviceStep | HostCall) -> str:
    if isinstance(step, HostCall):
        return step.op.name
    if isinstance(step, Merged):
        return f"{len(step.members)} merged"
    equations = step.sweep if isinstance(step, Kernel) else step.equations
    words = [word for equation in equations if (word := equation.op.word(equation))]
    if (
        isinstance(step, Kernel)
        and any(var.split for var in step.stored)
        and "product" not in words
    ):
        words.insert(0, "update")
    return " + ".join(dict.fromkeys(words)) or "scalars"


def traffic(steps: Iterable[DeviceStep]) -> Late:
    """The least that steps read and write of split arrays and matrices: each of them once."""
    shares: Counter[Var] = Counter()
    matrices: Counter[Analysis] = Counter()
    for step in steps:
        for member in step.members if isinstance(step, Merged) else [step]:
            if not isinstance(member, Transfer):
                shares.update(_shares(member))
                matrices.update(e.op.via for e in member.equations if isinstance(e.op, RowProduct))
    reads = (Late(_read_bytes, SIZES, via) for via in matrices)
    return Late(_weighted_sum, (1, *matrices.values()), _nbytes(shares), *reads)


def _read_bytes(sizes: Sizes, via: Analysis) -> int:
    return sizes.analysed[via].read_bytes


def _weighted_sum(weights: tuple[float, ...], *numbers: int) -> int:
    return int(sum(map(mul, weights, numbers)))


def _shares(step: DeviceStep) -> dict[Var, float]:
    shares = dict.fromkeys(step.reads + step.writes, 0.0)
    read = set(step.reads)
    for equation in step.equations:
        for var in (*read.intersection(equation.args), *shares.keys() & equation.results):
            shares[var] = max(shares[var], equation.op.share(equation, var))
    return shares


def _nbytes(shares: "dict[Var, float] | Counter[Var]") -> Late:
    """Arrays of one type are counted together, since this is worked out for each new size."""
    types: dict[object, Var] = {}
    totals: dict[Var, float] = defaultdict(float)
    for var, share in shares.items():
        if var.split:
            totals[types.setdefault((var.shape, var.layout), var)] += share * var.dtype.itemsize
    return Late(_weighted_sum, tuple(totals.values()), *map(count_of, totals))


def most_rows(plan: Plan) -> Late:
    """The most rows on a rank. If there are products only they count, or entries would too."""
    steps = (placed.step for segment in segments_of(plan.body) for placed in segment.steps)
    products = [e.result for step in steps for e in step.equations if e.op.word(e) == "product"]
    splits = {var.split for var in products or plan.buffers if var.split}
    return Late(max, 0, 0, *map(rows_in, splits))


def halo_bytes(plan: Plan) -> Late:
    """What a rank receives in the segment in which that is most, as a rule an iteration."""
    each = []
    for segment in segments_of(plan.body):
        equations = (e for placed in segment.steps for e in placed.step.equations)
        if halos := {e.result: 1.0 for e in equations if e.op.word(e) == "halo"}:
            each.append(_nbytes(halos))
    return Late(max, 0, 0, *each)
