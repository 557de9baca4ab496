"""Interprets the operations that run users' code, by calling that code as it is."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.host_calls import call_on_blocks, call_on_host
from gpuflow_workers.contract.ir import Equation
from gpuflow_workers.contract.ops.calls import Consume, Feed, Host, Launch, MapBlocks, Tap, as_seen
from gpuflow_workers.devices.local import is_cupy
from gpuflow_workers.language.units import never_ends

from ..kernels.unit import Unit


def interpret_call(equation: Equation, args: list[Any]) -> list[np.ndarray]:
    match equation.op:
        case Launch() as op:
            return _launch(op, args, len(equation.results))
        case Consume() as op:
            done = _consume(op, int(args[0]), args[2:])
            return [
                done[n].astype(v.dtype) for n, v in zip(op.written, equation.results, strict=True)
            ]
        case Feed():
            return [x.get() if is_cupy(x) else x.copy() for x in next(args[0])]
        case Tap(conditional):
            if not conditional or args[1]:
                args[0](*(x.copy()[()] for x in args[1 + conditional :]))
            return [np.zeros((), bool)]
        case Host():
            return call_on_host(args[0], [x.copy() for x in args[1:]], equation.results)
        case MapBlocks():
            results = [np.zeros(var.shape, var.dtype) for var in equation.results]
            if len(results[0]):
                call_on_blocks(args[0], [x.copy()[()] for x in args[1:]], results, np)
            return results
    raise AssertionError(f"{equation.op} is not a call")


@np.errstate(all="ignore")
def _launch(op: Launch, args: list[Any], outs: int) -> list[np.ndarray]:
    results = [x.copy() for x in args[-outs:]]
    seen = list(map(as_seen, args[:-outs], op.types[1:]))
    for row in range(len(results[0])):
        op.oracle.function(row, *seen, *results)
    return results


@np.errstate(all="ignore")
def _consume(op: Consume, seed: int, args: list[Any]) -> dict[str, np.ndarray]:
    fields, shared = op.operands(args)
    scratch = {name: (length, dtype) for name, length, dtype in op.recipe.scratch}
    for number in range(len(args[0])):
        unit = Unit(fields, number, scratch=scratch, seed=seed)
        if all(op.oracle.function(unit, *shared) for _ in range(op.recipe.max_steps)):
            raise never_ends(number, op.recipe.max_steps)
    return fields
