"""`gf.watch`: scalars that a loop carries only so that its progress can be shown."""

from typing import Any

import numpy as np

from gpuflow_workers.errors import Error, InputError
from gpuflow_workers.ir import Map

from ..lines import user_line
from . import build
from .array import as_value
from .tracing import current_condition, current_trace
from .values import Value

_SMALLER_SIDE = {"less": 0, "less_equal": 0, "greater": 1, "greater_equal": 1}


def watch(residual: Any, target: Any = None) -> None:
    """In a loop's step, draws a real number as the job's residual, which is to fall to `target`.

    It shows in the dashboard, in progress bars and in `engine.stats()`. Unlike a tap it is only
    sampled, and does not slow the loop. Of an array it takes the largest.

    A loop whose `until` is a comparison such as `norm < tol` is watched without it.
    """
    if current_condition() or not current_trace():
        raise Error(f"{user_line()}: call gf.watch inside a loop's step")
    gauge(residual, target)


def gauge(residual: Any, target: Any = None, most_iterations: Any = None) -> None:
    trace = current_trace()
    assert trace
    trace.gauges = {"residual": _largest(residual, "residual")}
    if target is not None:
        trace.gauges["target"] = _largest(target, "target")
    if most_iterations is not None:
        trace.gauges["most_iterations"] = as_value(most_iterations, np.dtype(np.int64))


def _largest(given: Any, name: str) -> Value:
    value = as_value(given)
    if value.dtype.kind not in "if":
        raise InputError(f"a watched {name} must be real, not {value.dtype}; take abs() of it")
    if 0 in value.shape:
        return build.scalar(0, value.dtype)
    return build.reduce("maximum", value, range(len(value.shape)), False) if value.shape else value


def implied_gauges(until: Value) -> dict[str, Value]:
    """Those of a condition such as `norm < tol`, alone or beside others with `|` or `&`."""
    node = until.node
    if not (node and until.trace is current_trace() and isinstance(node.op, Map)):
        return {}
    if node.op.function.removeprefix("bitwise_").removeprefix("logical_") in ("or", "and", "copy"):
        return next(filter(None, map(implied_gauges, node.args)), {})
    side = _SMALLER_SIDE.get(node.op.function)
    if side is None or any(arg.shape or arg.dtype.kind not in "if" for arg in node.args):
        return {}
    residual, target = node.args[side], node.args[1 - side]
    is_residual = residual.trace is until.trace and residual.dtype.kind == "f"
    return {"residual": residual, "target": target} if is_residual else {}
