"""Compares two traces of a step. They differ if it has Python state, which a loop would freeze."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpuflow_workers.contract.ir import Op
from gpuflow_workers.contract.ops.transfers import Resplit

from ..closures import Closure
from ..engine.data import Chunked, Entries, PatternData, Resident
from ..engine.ports import FeedSource, TapSink
from ..ir.program import Loop
from ..trace.evaluate import Raises, evaluate
from ..trace.tracing import deferred, outside_loops
from ..trace.values import Value, entries_of
from .array import Array

_ARRAYS = np.ndarray, Resident, Entries, Chunked


def difference(
    first: Sequence[Value], second: Sequence[Value], parameters: Iterable[tuple[Value, Value]]
) -> str | None:
    """Describes how two traces' graphs differ, or returns None if they mean the same."""
    if len(first) != len(second):
        return "other taps, feeds or checks"
    seen, pending = set(parameters), list(zip(first, second, strict=True))
    nodes, on_devices = set(), []
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return "an array of another shape or dtype"
        if a.node and b.node:
            if a.index != b.index or len(a.node.args) != len(b.node.args):
                return "other operations"
            if (a.node, b.node) not in nodes and _meaning(a.node.op) != _meaning(b.node.op):
                return "other operations"
            nodes.add((a.node, b.node))
            pending += zip(a.node.args, b.node.args, strict=True)
        elif a.trace or b.trace:
            return "other operations"
        elif _is_array(a) and _is_array(b) and not type(a.data) is type(b.data) is np.ndarray:
            on_devices.append(pair)
        elif isinstance(a.data, PatternData) and isinstance(b.data, PatternData):
            if a.data.stored.entries.total != b.data.stored.entries.total:
                return "a matrix of other entries"
            if a.data.stored is not b.data.stored:
                on_devices += [(entries_of(a, n), entries_of(b, n)) for n in ("rows", "indices")]
        elif found := _of_leaves(a.data, b.data):
            return found
    for (a, _), is_equal in zip(on_devices, _are_equal(on_devices), strict=True):
        if not is_equal:
            is_matrix = isinstance(a.data, Entries)
            return "a matrix of other entries" if is_matrix else "an array of other values"
    return None


def _meaning(op: Op) -> Any:
    """The operation without its splits: a matrix that a step makes has new ones at each trace."""
    if not isinstance(op, Loop):
        return Resplit if isinstance(op, Resplit) else op
    equations = [
        (_meaning(each.op), [arg.id for arg in each.args], each.results)
        for each in op.body.equations
    ]
    return equations, [var.id for var in op.body.outputs]


def _is_array(value: Value) -> bool:
    return bool(value.node) or isinstance(value.data, _ARRAYS)


def _of_leaves(a: Any, b: Any) -> str | None:
    match a, b:
        case np.ndarray(), np.ndarray() if a.tobytes() != b.tobytes():
            return "an array of other values" if a.shape else f"{b} in place of {a}"
        case Raises(), Raises() if repr(a.error) != repr(b.error):
            return f"{b.error!r} in place of {a.error!r}"
        case TapSink(), TapSink():
            return _of_leaves(a.closure, b.closure)
        case Closure(), Closure() if repr(a.numbers) != repr(b.numbers):
            return "a function whose outer variables hold other numbers"
        case FeedSource(), FeedSource() if a.origin != b.origin:
            return "another feed"
    return None if type(a) is type(b) else "other operations"


def _are_equal(pairs: Sequence[tuple[Value, Value]]) -> list[Any]:
    """Compares pairs of arrays on the devices. A NaN equals a NaN."""
    if not pairs:
        return []
    with outside_loops():
        with deferred():
            arrays = [(Array(a), Array(b)) for a, b in pairs]
            answers = [((a == b) | ((a != a) & (b != b))).all() for a, b in arrays]
        return evaluate([answer._value for answer in answers], fetch=True)
