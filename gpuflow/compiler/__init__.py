"""Turns a program into a plan by named passes, none of which knows about solvers."""

import uuid
from collections.abc import Callable, Mapping
from functools import partial

from gpuflow_workers.contract.analyses import PatternType
from gpuflow_workers.contract.ir import REGISTER_WIDTH
from gpuflow_workers.contract.plan import Plan
from gpuflow_workers.support.host_memory import without_collecting

from ..ir.checker import check
from ..ir.program import Program
from .buffers import assign_buffers
from .cache_hints import mark_uncached
from .checks import thread_checks
from .fuse import fuse
from .hoist import hoist
from .index_maps import push_index_maps
from .lines import assign_lines
from .merge import merge
from .orders import choose_orders
from .place import place
from .schedule import schedule
from .simplify import simplify
from .state import isolate_state
from .verify import check_schedule, check_steps


@without_collecting()
def compile_program(
    program: Program, patterns: Mapping[int, PatternType], ranks: int, narrow: int = REGISTER_WIDTH
) -> Plan:
    """Compiles a program that `generalize` has made. `patterns` is keyed by input position.

    `narrow` is the most values in a row of a narrow array; see `orders`. If the program has checks,
    the plan has one more output: the code of the first to fail.
    """
    passes: dict[str, Callable[[Program], Program]] = {
        "simplify": simplify,
        "checks": thread_checks,
        "index maps": push_index_maps,
        "place": partial(place, patterns=patterns, ranks=ranks, narrow=narrow),
        "hoist": hoist,
        "state": isolate_state,
        "orders": partial(choose_orders, given=program.inputs, narrow=narrow),
        "lines": partial(assign_lines, narrow=narrow),
    }
    check(program, "tracing", is_placed := False)
    for name, run in passes.items():
        program = run(program)
        check(program, name, is_placed := is_placed or name == "place")
    check_steps(program, steps := fuse(program), "fuse")
    check_steps(program, steps := merge(steps, ranks), "merge")
    check_steps(program, steps, "buffers", buffers := assign_buffers(program, steps))
    check_steps(program, steps := mark_uncached(steps, buffers), "cache hints", buffers)
    check_schedule(body := schedule(steps, buffers), buffers)
    return Plan(
        uuid.uuid4().hex, program.inputs, program.outputs, body, tuple(buffers.types), buffers.of
    )
