"""A sync point: runs the ancestors of some values, and turns those still held into leaves."""

from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.ops.products import PLAIN_CSR, Product
from gpuflow_workers.support.lru import LRUCache

from ..closures import Closure
from ..engine.backend import Backend
from ..engine.data import Chunked, Resident
from ..engine.engine import backend_of
from ..engine.ports import FeedSource, TapSink
from ..ir.outline import Entry
from ..ir.program import CheckFailed, Program
from ..ir.subprograms import with_constants
from .tracing import forbid_in_trace
from .values import Node, Value, ancestry, engine_of, flatten, input_var, pending_results, structure

_ARRAYS = np.ndarray, Chunked, Resident
_KEPT_PROGRAMS = 128


@dataclass(frozen=True)
class Raises:
    """The data of a check's leaf. On the device it is a code: the leaf's position, plus 1."""

    error: BaseException


class _Complete(NamedTuple):
    program: Program
    constants: list[Any]
    """The data of its last inputs, which are its subprograms' own."""
    sent: list[Any]
    """The constants in the form that an engine takes."""


_programs: LRUCache[_Complete] = LRUCache(_KEPT_PROGRAMS)


def evaluate(wanted: Sequence[Value], fetch: bool, kept: Sequence[Value] = ()) -> list[Any]:
    """Returns the host arrays if `fetch`, and otherwise leaves the values on the devices.

    The `kept` values are computed in the same run, and always stay on the devices.
    """
    return sync_point(wanted, kept=kept)(fetch)


def sync_point(
    wanted: Sequence[Value], is_future: bool = False, kept: Sequence[Value] = ()
) -> Callable[[bool], list[Any]]:
    """The work of `evaluate`, which another thread may do while this one goes on."""
    backend = ready_backend(wanted)
    return partial(_evaluate, backend, wanted, kept, _dropped_assertions(backend), is_future)


def _dropped_assertions(backend: Backend) -> list[Value]:
    """Takes the checks whose results nobody can ask for any more, and forgets those that ran."""
    dropped = []
    for _ in range(len(backend.assertions)):
        assertion, results = entry = backend.assertions.popleft()
        if all(result.is_dropped for result in results):
            dropped.append(assertion)
        elif not any(result.is_used for result in results):
            backend.assertions.append(entry)
    return dropped


def checkpoint(value: Value) -> None:
    """Computes a value, of which a cluster's client then keeps a copy."""
    evaluate([value], fetch=False)
    if (backend := ready_backend([value])).client:
        with backend.sync_order.take():
            (host,) = evaluate([value], fetch=True)
            if isinstance(value.data, Resident):
                backend.remember(value.data, host)


def ready_backend(wanted: Sequence[Value]) -> Backend:
    """The current backend. Raises if a sync point is not allowed here."""
    forbid_in_trace()
    backend = backend_of(engine_of(wanted))
    backend.sync_order.forbid_in_port_thread()
    return backend


def _evaluate(
    backend: Backend,
    wanted: Sequence[Value],
    kept: Sequence[Value],
    assertions: Sequence[Value],
    is_future: bool,
    fetch: bool,
) -> list[Any]:
    with backend.sync_order.take():
        _begin(ancestors := ancestry([*assertions, *wanted, *kept]), is_future)
        if (runs := _earlier_runs(ancestors)) or assertions:
            ancestors.clear()
            _run_in_turn(backend, runs)
        if assertions:
            _run(backend, assertions)
        missing = [v for v in wanted if not _is_ready(v, fetch)]
        hosts = {v: v.data.copy() for v in wanted if fetch and isinstance(v.data, np.ndarray)}
        if pending := missing + [v for v in kept if not v.layout]:
            if len(pending) < len(wanted) + len(kept):
                ancestors.clear()
            hosts = _run(backend, pending, len(set(missing)) * fetch, ancestors) | hosts
    return [hosts[value] for value in wanted] if fetch else []


def _is_ready(value: Value, fetch: bool) -> bool:
    return isinstance(value.data, np.ndarray) if fetch else bool(value.layout)


def _begin(ancestors: Iterable[Value], is_future: bool) -> None:
    """Readies the users' functions and feeds."""
    for value in ancestors:
        if value.dtype.kind == "O" and isinstance(value.data, (Closure, TapSink, FeedSource)):
            value.data.begin(is_future)


def _earlier_runs(ancestors: Collection[Value]) -> list[list[Value]]:
    """The ancestors that get runs of their own, in order.

    Each loop that feeds or taps gets a run. So two can share an iterator, and a later failure does
    not lose what one has done. The run keeps every result that a pending array needs, since it must
    not be repeated. Values that go first share a run, unless one is made from another.
    """
    firsts = {v: None for v in ancestors if v.goes_first and (v.node or (v.shape and not v.layout))}
    if not firsts and not any(v.node.op.has_effect for v in ancestors if v.node):
        return []
    runs = [[value for value in firsts if not value.node]]
    waiting, dependent = set(runs[0]), set()
    for node in _nodes(ancestors):
        if any(arg in waiting or arg.node in dependent for arg in node.args):
            dependent.add(node)
        results = pending_results(node)
        if node.op.has_effect:
            runs += results, []
            waiting, dependent = set(), set()
        elif results := [value for value in results if value in firsts]:
            if node in dependent:
                runs.append([])
                waiting, dependent = set(), set()
            runs[-1] += results
            waiting.update(results)
    return list(filter(None, runs))


def _run_in_turn(backend: Backend, runs: list[list[Value]]) -> None:
    """Does the runs in order, and drops each from the list so that its memory can be freed."""
    runs.reverse()
    while runs:
        _run(backend, runs.pop())


def _nodes(values: Iterable[Value]) -> list[Node]:
    """The values' nodes, in the order in which they were made."""
    return sorted({value.node for value in values if value.node}, key=attrgetter("order"))


def _run(
    backend: Backend, wanted: Sequence[Value], fetched: int = 0, ancestors: Collection[Value] = ()
) -> dict[Value, Any]:
    """Computes values, and fetches the first `fetched`. Pass `ancestors` if they are known."""
    (program, constants, sent), inputs, outputs = _program(
        backend, wanted, ancestors or ancestry(wanted)
    )
    try:
        results = backend.run(program, _as_data(inputs) + sent, set(range(fetched)))
    except CheckFailed as failure:
        error = [*inputs, *constants][failure.code - 1].error
        if failure.code > len(inputs):  # an error that was raised twice would keep both tracebacks
            error = copy(error)
        backend.fail(error)
        raise error from None
    hosts = {}
    for value, (kept, hosts[value]) in zip(outputs, results, strict=True):
        value.data, value.node, value.depth = kept, None, 0
    return hosts


def describe(wanted: Sequence[Value]) -> list[Entry]:
    backend = ready_backend(wanted)
    with backend.sync_order.take():
        runs = _earlier_runs(ancestry(wanted))
        if not any(node.op.has_effect for run in runs for node in _nodes(run)):
            for run in runs:
                _begin(ancestry(run), is_future=False)
            _run_in_turn(backend, runs)
        (program, _, sent), inputs, _ = _program(backend, wanted, ancestry(wanted))
        return backend.explain(program, _as_data(inputs) + sent)


def _program(
    backend: Backend, wanted: Sequence[Value], ancestors: Collection[Value]
) -> tuple[_Complete, list[Any], list[Value]]:
    """A sync point's program, its leaves' data, and its outputs, with the wanted ones first."""
    inputs = [value for value in ancestors if value.node is None]
    backend.require([value.data for value in inputs])
    nodes = _nodes(ancestors)
    use_formats(nodes)
    computed = [value for node in nodes for value in pending_results(node)]
    unplaced = [v for v in inputs if v.shape and isinstance(v.data, _ARRAYS) and not v.layout]
    outputs = list(dict.fromkeys([*wanted, *[v for v in computed + unplaced if v.is_held]]))

    def write() -> _Complete:
        variables = {value: input_var(i, value, value.layout) for i, value in enumerate(inputs)}
        program, constants = with_constants(flatten(variables, nodes, outputs))
        return _Complete(program, constants, _as_data(constants, len(inputs)))

    program = _programs.get(structure(inputs, nodes, outputs), write)
    return program, [value.data for value in inputs], outputs


def use_formats(nodes: Iterable[Node]) -> None:
    """Gives products any format that was asked for after them, so a second call has this plan."""
    for node in nodes:
        if type(op := node.op) is Product and op.format == PLAIN_CSR and node.args[1].goes_first:
            node.op = replace(op, format="auto")


def _as_data(inputs: Sequence[Any], first: int = 0) -> list[Any]:
    return [
        np.array(position + 1, np.int32)
        if type(data) is Raises
        else data.function
        if type(data) is Closure
        else data
        for position, data in enumerate(inputs, first)
    ]
