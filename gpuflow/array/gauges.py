"""`gf.watch`: scalars that a loop carries only so that its progress can be shown."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.contract.ops.elementwise import Map, identity

from ..lines import user_line
from ..trace import build
from ..trace.tracing import current_condition, current_trace
from ..trace.values import Value
from .array import as_value

_SMALLER_SIDE = {"less": 0, "less_equal": 0, "greater": 1, "greater_equal": 1}


def watch(residual: Any, target: Any = None) -> None:
    """In a loop's step, draws a real number as the job's residual, which is to fall to `target`.

    It shows in the dashboard, in progress bars and in `engine.stats()`. Unlike a tap it never
    stops the loop, but each step computes it. Of an array it takes the largest.

    A loop whose `until` is a comparison such as `norm < tol` is watched without it.

    >>> def halve(x):
    ...     gf.watch(abs(x), target=0.1)
    ...     return x / 2
    >>> float(gf.loop(halve, 1.0, steps=4))
    0.0625
    """
    if current_condition() or not (trace := current_trace()):
        raise Error(f"{user_line()}: call gf.watch inside a loop's step")
    gauge(residual)
    if target is not None:
        trace.gauges["stated_target"] = _largest(target, "target")


def gauge(residual: Any, target: Any = None, most_iterations: Any = None) -> None:
    """Like `watch`, but the loop is known to end once this residual reaches this target."""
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
    """The residual and target of a condition that has one comparison such as `norm < tol`.

    The comparison may be combined with others by `|` and `&`.
    """
    found = list(_comparisons(until))
    return dict(zip(("residual", "target"), found[0], strict=True)) if len(found) == 1 else {}


def _comparisons(condition: Value) -> Iterator[tuple[Value, Value]]:
    node = condition.node
    if not (node and condition.trace is current_trace() and isinstance(node.op, Map)):
        return
    function = node.op.function.removeprefix("bitwise_").removeprefix("logical_")
    if function in ("or", "and", "copy"):
        for arg in node.args:
            yield from _comparisons(arg)
    elif function in _SMALLER_SIDE and all(not x.shape and x.dtype.kind in "if" for x in node.args):
        side = _SMALLER_SIDE[function]
        if node.args[side].dtype.kind == "f" and _is_computed_in_step(node.args[side]):
            yield node.args[side], node.args[1 - side]


def _is_computed_in_step(value: Value) -> bool:
    """Whether the step computes the value. A constant that the state carries does not count."""
    while value.node and value.node.op == identity(0):
        (value,) = value.node.args
    return bool(value.node) and value.trace is current_trace()
