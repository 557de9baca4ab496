"""Compares two traces of a step. They differ if it has Python state, which a loop would freeze."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpuflow_workers.contract.ir import Op
from gpuflow_workers.jobs import matrices

from ..closures import Closure
from ..engine.data import Chunked, MatrixData, Resident
from ..engine.engine import current_backend
from ..engine.ports import Sink, Source
from ..ir.program import Loop, Resplit
from ..trace.evaluate import Raises, evaluate
from ..trace.tracing import deferred, outside_loops
from ..trace.values import Value
from .array import Array

_ARRAYS = np.ndarray, Resident, Chunked


def difference(
    first: Sequence[Value], second: Sequence[Value], parameters: Iterable[tuple[Value, Value]]
) -> str | None:
    """In words, how the graphs of two traces' results differ. None if they mean the same."""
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
        elif found := _of_leaves(a.data, b.data):
            return found
    return None if _are_equal(on_devices) else "an array of other values"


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
        case MatrixData(), MatrixData() if a.stored is not b.stored and _hash(a) != _hash(b):
            return "a matrix of other entries"
        case Raises(), Raises() if repr(a.error) != repr(b.error):
            return f"{b.error!r} in place of {a.error!r}"
        case Sink(), Sink():
            return _of_leaves(a.closure, b.closure)
        case Closure(), Closure() if repr(a.numbers) != repr(b.numbers):
            return "a function whose outer variables hold other numbers"
        case Source(), Source() if a.origin != b.origin:
            return "another feed"
    return None if type(a) is type(b) else "other operations"


def _hash(matrix: MatrixData) -> int:
    return sum(current_backend().ask_about(matrix.stored, matrices.hashed)) % 2**64


def _are_equal(pairs: Sequence[tuple[Value, Value]]) -> bool:
    """For arrays that are not both on the host. A NaN equals a NaN."""
    if not pairs:
        return True
    with outside_loops():
        with deferred():
            arrays = [(Array(a), Array(b)) for a, b in pairs]
            answers = [((a == b) | ((a != a) & (b != b))).all() for a, b in arrays]
        return all(evaluate([answer._value for answer in answers], fetch=True))
