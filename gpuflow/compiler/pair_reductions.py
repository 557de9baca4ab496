"""Pairs wide reductions over one array, such as `V.T @ u` and `V.T @ w`, to read it once."""

from collections import Counter
from collections.abc import Sequence

from gpuflow_workers.contract.ir import Equation, Var

from ..ir.program import Program
from .timing import Time


def paired(equations: Sequence[Equation]) -> dict[Var, Var]:
    """Maps the second result of each pair to the first, on which it does not depend."""
    counts = Counter(_likeness(equation) for equation in equations if equation.is_tiled)
    if max(counts.values(), default=0) < 2:
        return {}
    waiting: dict[object, Var] = {}
    needs: dict[Var, set[Var]] = {}
    """The unpaired reductions that each variable depends on."""
    pairs = {}
    for equation in equations:
        needed = {first for arg in equation.args for first in needs.get(arg, ())}
        needed.intersection_update(waiting.values())
        if equation.is_tiled:
            key, result = _likeness(equation), equation.result
            counts[key] -= 1
            if (first := waiting.pop(key, None)) and first not in needed:
                pairs[result] = first
            elif counts[key]:
                waiting[key] = result
                needed.add(result)
        if needed:
            needs.update(dict.fromkeys(equation.results, needed))
    return pairs


def delayed_pairs(program: Program, times: Sequence[Time]) -> dict[int, int]:
    """The stage that each reduction waits for to meet its partner, by its position."""
    position = {e.result: index for index, e in enumerate(program.equations) if e.is_tiled}
    delays = {}
    for pair in paired(program.equations).items():
        early, late = sorted((position[var] for var in pair), key=times.__getitem__)
        if times[early].stage < times[late].stage:
            delays[early] = times[late].stage
    return delays


def _likeness(equation: Equation) -> object:
    op, result = equation.op, equation.result
    limits = equation.args[len(equation.args) - len(op.limited) :]
    return op, equation.rows, result.shape, result.dtype, equation.args[0], limits
