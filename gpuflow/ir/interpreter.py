"""Runs a program with NumPy and SciPy: the `reference` device, and the oracle of the tests."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuflow_workers.contract.ir import Equation, Kind

from .program import Loop, Program


def interpret(
    program: Program, inputs: Sequence[Any], poll: Callable[[], object] = tuple
) -> list[np.ndarray]:
    """Runs a program. An input that is a pattern has CSR's `indptr`, `indices` and `shape`.

    `poll` is called before each iteration, and can end the run by raising.
    """
    values = {var.id: value for var, value in zip(program.inputs, inputs, strict=True)}
    for equation in program.equations:
        op, args = equation.op, [values[arg.id] for arg in equation.args]
        if isinstance(op, Loop):
            results = args[: op.carried]
            while results[0]:
                poll()
                results = interpret(op.body, [*results, *args[op.carried :]], poll)
        elif op.kind is Kind.FUSED:
            results = [_evaluated(equation, args)]
        else:
            results = op.interpret(equation, args)
        values.update(zip((var.id for var in equation.results), results, strict=True))
    return [values[var.id] for var in program.outputs]


def _evaluated(equation: Equation, args: list[Any]) -> np.ndarray:
    """Evaluates a fused operation. Like a device, it does not warn of overflow or of NaN."""
    result = equation.result
    with np.errstate(all="ignore"):
        value = np.asarray(equation.op.interpret(equation, args), result.dtype)
    # Most of a solver's equations are scalar, and `broadcast_to` would take most of the time.
    return value if value.shape == result.shape else np.broadcast_to(value, result.shape)
