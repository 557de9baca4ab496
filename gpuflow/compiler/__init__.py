"""From a program to a plan, by named passes. No pass knows a solver."""

import uuid
from collections.abc import Callable
from functools import partial

from gpuflow_workers.contract.plan import Plan

from ..ir.checker import check
from ..ir.program import Program
from .buffers import assign_buffers
from .cache_hints import mark_uncached
from .checks import thread_checks
from .exchange import insert_exchanges
from .fuse import fuse
from .merge import merge
from .place import place
from .schedule import schedule
from .simplify import simplify
from .state import isolate_state


def compile_program(program: Program, ranks: int) -> Plan:
    """If the program has checks, the plan has one more output: the code of the first to fail."""
    passes: dict[str, Callable[[Program], Program]] = {
        "simplify": simplify,
        "checks": thread_checks,
        "place": partial(place, ranks=ranks),
        "exchange": partial(insert_exchanges, ranks=ranks),
        "state": isolate_state,
    }
    check(program, "tracing")
    for name, run in passes.items():
        program = run(program)
        check(program, name)
    steps = merge(fuse(program))
    buffers = assign_buffers(program, steps)
    body = schedule(mark_uncached(steps, buffers), buffers, ranks)
    return Plan(
        uuid.uuid4().hex, program.inputs, program.outputs, body, tuple(buffers.types), buffers.of
    )
