"""`gf.loop` and `gf.scan`: a step is traced, and becomes the body of one node."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any, cast

import numpy as np

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.contract.ir import Op
from gpuflow_workers.contract.ops.gathers import Put
from gpuflow_workers.support.seeds import Key

from ..engine.ports import FeedSource, TapSink
from ..ir.program import Loop
from ..trace import build, trees
from ..trace.evaluate import evaluate
from ..trace.tracing import (
    Trace,
    current_condition,
    current_streams,
    current_trace,
    only_if,
    retracing,
    tracing,
)
from ..trace.values import (
    Node,
    Type,
    Value,
    ancestry,
    apply,
    engine_of,
    flatten,
    input_var,
    pending_results,
)
from . import indexing
from .array import Array, as_array, as_operand, as_value, hold
from .gauges import implied_gauges
from .promotion import result_type
from .purity import difference

Step = Callable[[Any], Any]
MOST_STEPS = 1 << 62
_latest_readers: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
"""The latest pending loop that reads each iterator, by the iterator's id."""


def loop(step: Step, state: Any, *, steps: Any, until: Step | None = None) -> Any:
    """Repeats a pure `step` on the devices, and returns the last state.

    The result is that of `for _ in range(steps): if until(state): break; state = step(state)`.
    Reaching `steps` before `until` holds is not an error. `steps` may be a `gf.Array`, and loops
    may nest.

    The state is an array, a Python scalar, or a tuple, named tuple, list or dict of them. A step
    must keep its shapes. If a step would widen a dtype, as from integer to float, the state is
    widened before the loop starts. A Python scalar in the state follows NumPy's arithmetic, so an
    integer has 64 bits, and cannot be raised to a negative integer power.

    `step` and `until` are traced: they are called a few times with placeholders, not once for each
    iteration, so they cannot ask for values. They are refused if two traces differ.

    A step may use arrays from outside the loop. Whatever it computes from those alone is computed
    once, before the loop, except for calls of `gf.on_host` and `gf.map_blocks`.

    >>> int(gf.loop(lambda x: 2 * x, 1, steps=50, until=lambda x: x > 100))
    128
    """
    is_trusted = _is_ours(step) and _is_ours(until)
    return _counted_loop(lambda count, state: step(state), state, steps, until, is_trusted)[1]


def scan(
    step: Callable[[Any, Any], Any],
    state: Any,
    xs: Any = None,
    *,
    steps: Any = None,
    until: Step | None = None,
) -> tuple[Any, Any]:
    """A `gf.loop` that collects a result from each step. Returns the last state and the results.

    `step(state, x)` returns `(state, y)`. `x` is the next row of `xs`, or None if there is no `xs`.
    `y` is an array, a tuple or dict of them, or None, and these are stacked along a new first
    axis.

    With `until`, or a `gf.Array` for `steps`, the stack is trimmed to the steps that ran. Its shape
    is then unknown beforehand, so such a scan runs at once, and cannot be inside another loop.

    >>> total, before = gf.scan(lambda total, x: (total + x, total), 0, np.array([1, 2, 3]))
    >>> int(total), before.compute()
    (6, array([0, 1, 3]))
    """
    rows = [as_value(x) for x in trees.leaves(xs)]
    steps, capacity = _scan_length(rows, steps)

    def row(count: Array) -> Any:
        taken = (indexing.take(x, as_value(count), 0, steps=True) for x in rows)
        return trees.rebuild(xs, map(Array, taken))

    def stacking(count: Array, both: tuple[Any, Any]) -> tuple[Any, Any]:
        state, y = _pair(step(both[0], row(count)))
        pairs = zip(trees.leaves(both[1]), trees.leaves(y), strict=True)
        return state, trees.rebuild(y, (_stacked(ys, count, item) for ys, item in pairs))

    # Keep each y alive, or the in-place updates that made it would be reported as dropped.
    ys_seen: list[Any] = []

    def trial(old: Any) -> Any:
        new, y = _pair(step(old, row(count)))
        ys_seen.append(y)
        return _checked(old, new)

    with tracing() as trace:
        count = _parameter(as_array(0), trace)
        _promote(trial, state, tuple)
    y = ys_seen[-1]
    empty = trees.rebuild(y, (_empty_stack(item, capacity) for item in trees.leaves(y)))
    is_trusted = _is_ours(step) and _is_ours(until)
    stop = until and (lambda both: until(both[0]))
    count, (state, ys) = _counted_loop(stacking, (state, empty), steps, stop, is_trusted)
    if trees.leaves(ys) and (until or isinstance(steps, Array)):
        ys = _trimmed(ys, count)
    return state, ys


def call_node(op: Op, args: Sequence[Value], types: Sequence[Type]) -> list[Array]:
    """Adds a node that runs user code. It can fail, so it is never hoisted out of its loop.

    Under `only_if` it runs only when it is wanted, and otherwise gives zeros.
    """
    if not current_condition():
        return hold(apply(op, args, types, current_trace()))
    zeros = [Array(build.full(shape, 0, dtype)) for shape, dtype in types]
    # A one-step loop runs only if the condition holds, so the node need not test it.
    return loop(lambda _: call_node(op, args, types), zeros, steps=1)


@dataclass(frozen=True)
class _Body:
    trace: Trace
    parameters: list[Array]
    results: list[Value]
    effects: list[Value]
    gauges: dict[str, Value]

    @property
    def roots(self) -> list[Value]:
        return [*self.results, *self.effects, *self.gauges.values()]


def _is_ours(function: Any) -> bool:
    """Whether a step is gpuflow's own.

    Those are pure, and tracing them twice would slow every solve.
    """
    return function is None or str(getattr(function, "__module__", "")).startswith("gpuflow.")


def _counted_loop(
    step: Callable[[Array, Any], Any], state: Any, steps: Any, until: Step | None, is_trusted: bool
) -> tuple[Array, Any]:
    """Builds a loop whose step also gets the count.

    Returns the last count and state. The condition is computed at the end of a step, where it fuses
    with the step's work.
    """
    plain_steps = max(0, int(steps)) if isinstance(steps, Integral) else None
    steps = as_array(min(steps, MOST_STEPS) if type(steps) is int else steps)
    if steps.shape or steps.dtype.kind != "i":
        raise InputError(f"steps must be one whole number, not {steps.dtype}{list(steps.shape)}")
    outer = current_trace()

    def go(count: Array, state: Any) -> Array:
        running = count < steps
        if condition := current_condition():
            running = running & Array(condition)
        if until is None:
            return running
        with only_if(as_value(running)):  # after the last step, Python would not call it
            has_ended = _condition(until(state))
        if (trace := current_trace()) and trace is not outer:
            trace.gauges = trace.gauges or implied_gauges(as_value(has_ended))
        return running & ~has_ended

    def body(carried: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        _, count, old = carried
        trace = current_trace()
        assert trace
        trace.count = count._value
        new = _checked(old, step(count, old))
        count = count + 1
        return go(count, new), count, new

    start: Any = (np.True_, Array(build.scalar(0, np.int64)), state)
    stream = cache(current_streams().next_key)
    with retracing():
        start, traced = _promote(body, start, stream)
        if not is_trusted:
            _require_same(traced, _promote(body, start, stream)[1])
    start = (go(*start[1:]), *start[1:])
    if not outer:
        traced.gauges["most_steps" if until else "steps"] = as_value(steps)
    ends = _loop_node(trees.leaves(start), traced, plain_steps, bool(until or current_condition()))
    _, count, state = trees.rebuild(start, ends)
    return count, state


def _promote(step: Step, state: Any, stream: Callable[[], Key]) -> tuple[Any, _Body]:
    """Traces `step` until the state's dtypes stop widening."""
    arrays = list(map(as_array, trees.leaves(state)))
    while True:
        with tracing(stream) as trace:
            parameters = [_parameter(array, trace) for array in arrays]
            results = list(map(as_array, trees.leaves(step(trees.rebuild(state, parameters)))))
            widened = [_widened(*pair) for pair in zip(arrays, results, strict=True)]
            if all(new is old for new, old in zip(widened, arrays, strict=True)):
                values = [as_value(r, a.dtype) for r, a in zip(results, arrays, strict=True)]
                return trees.rebuild(state, arrays), _Body(
                    trace, parameters, values, trace.effects, trace.gauges
                )
        arrays = widened


def _require_same(first: _Body, second: _Body) -> None:
    pairs = zip(first.parameters, second.parameters, strict=True)
    if found := difference(first.roots, second.roots, ((a._own, b._own) for a, b in pairs)):
        raise Error(
            f"the step of the loop at {first.trace.origin} is not pure: called a second time, it "
            f"used {found}. A step is traced and then repeated on the devices, so its plain Python "
            "does not run again. Keep a counter in the state, take items with gf.feed or gf.scan, "
            "and draw numbers with gf.random; make what should not change before the loop"
        )


def _parameter(like: Array, trace: Trace) -> Array:
    return Array(Value(like.shape, like.dtype, engine_of([like._value]), trace=trace), like._weak)


def _widened(old: Array, new: Array) -> Array:
    dtype, weak = result_type(as_operand(old), as_operand(new)), old._weak and new._weak
    return old if (dtype, weak) == (old.dtype, old._weak) else Array(as_value(old, dtype), weak)


def _checked(old: Any, new: Any) -> Any:
    if trees.outline(old) != trees.outline(new):
        wanted, given = (repr(trees.outline(x)).replace("Ellipsis", "array") for x in (old, new))
        raise InputError(f"the step must return a state like the one it got: {wanted}, not {given}")
    arrays = list(map(as_array, trees.leaves(new)))
    for before, after in zip(trees.leaves(old), arrays, strict=True):
        if before.shape != after.shape:
            raise InputError(f"the step changes a shape from {before.shape} to {after.shape}")
    return trees.rebuild(old, arrays)


def _condition(answer: Any) -> Array:
    answer = as_array(answer)
    if answer.shape:
        raise InputError(f"until must give one truth value, not shape {answer.shape}; use all()")
    return answer.astype(bool)


def _loop_node(
    start: list[Array], body: _Body, steps: int | None, may_end_early: bool
) -> list[Array]:
    """Adds the `Loop` node. Values that the body uses from outside become further arguments.

    The gauges join the state after its condition and its count.
    """
    gauges = body.gauges
    state = [
        (a._value, p._own, r) for a, p, r in zip(start, body.parameters, body.results, strict=True)
    ]
    state[2:2] = [_carried(value, body.trace) for value in gauges.values()]
    firsts, parameters, results = map(list, zip(*state, strict=True))
    used = ancestry(results + body.effects, lambda value: value.trace is body.trace)
    captured = [value for value in used if value.trace is not body.trace]
    inputs = {value: input_var(i, value) for i, value in enumerate(parameters + captured)}
    nodes = (value.node for value in used if value.node and value.trace is body.trace)
    op = Loop(flatten(inputs, nodes, results), ("count", *gauges))
    outer = current_trace()
    ports = [value.data for value in captured if isinstance(value.data, (TapSink, FeedSource))]
    shared = [
        port for port in ports if isinstance(port, FeedSource) and port.is_shared and not outer
    ]
    for source in shared:
        firsts[0] = _after_earlier_reader(firsts[0], source)
    ends = apply(op, firsts + captured, [(value.shape, value.dtype) for value in firsts], outer)
    del ends[2 : 2 + len(gauges)]
    if outer and body.effects:
        outer.effects.append(ends[0])
    for port in ports:
        if isinstance(port, FeedSource):
            port.repeat(steps, may_end_early)
        if not outer:
            port.expect_a_run()
    for source in shared:
        _latest_readers[id(source.iterable)] = cast(Node, ends[0].node)
    return hold(ends, [array._weak for array in start])


def _after_earlier_reader(go: Value, source: FeedSource) -> Value:
    """Makes a loop's condition depend on any pending loop that must read its iterator first."""
    node = _latest_readers.get(id(source.iterable))
    if not (node and (results := pending_results(node))) or results[0].engine is not go.engine:
        return go
    if any(isinstance(arg.data, FeedSource) and arg.data.is_spent for arg in node.args):
        return go  # the earlier loop has failed
    if (still_going := node.results[0]()) is None:
        still_going = Value((), go.dtype, go.engine, node, depth=results[0].depth)
        node.results[0] = weakref.ref(still_going)
    return build.elementwise("greater", [go, still_going], bool)


def _carried(gauge: Value, trace: Trace) -> tuple[Value, Value, Value]:
    """Returns a gauge's initial value, its parameter in the body, and its next value."""
    parameter = Value((), gauge.dtype, gauge.engine, trace=trace)
    if gauge.trace is trace:
        return build.scalar(0, gauge.dtype), parameter, gauge
    return gauge, parameter, parameter


def _scan_length(rows: list[Value], steps: Any) -> tuple[Any, int]:
    """Returns the number of steps to run, and an upper bound on it."""
    lengths = {x.shape[0] if x.shape else None for x in rows}
    if len(lengths) > 1 or None in lengths:
        raise InputError(f"xs must have equally many rows, not shapes {[x.shape for x in rows]}")
    available = lengths.pop() if lengths else None
    if steps is None or isinstance(steps, Array):
        if available is None:
            raise InputError("gf.scan needs xs or a plain number of steps, to make room for the ys")
        if steps is None:
            return available, available
        too_many = InputError(f"steps is more than the {available} rows of xs")
        return Array(
            build.check(as_value(steps <= available), as_value(steps), too_many)
        ), available
    if available is not None and steps > available:
        raise InputError(f"steps is {steps}, but xs has only {available} rows")
    return steps, max(steps, 0)


def _pair(returned: Any) -> tuple[Any, Any]:
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise InputError("the step of gf.scan must return (state, y)")
    return returned


def _empty_stack(y: Any, capacity: int) -> Array:
    y = as_array(y)
    return Array(build.full((capacity, *y.shape), 0, y.dtype))


def _stacked(ys: Array, count: Array, y: Any) -> Array:
    args = [as_value(ys), as_value(count), as_value(y, ys.dtype)]
    return Array(build.node(Put(0, steps=True), args, ys.shape, ys.dtype))


def _trimmed(ys: Any, count: Array) -> Any:
    if current_trace():
        raise InputError(
            "inside another loop, shapes are fixed, so gf.scan cannot trim its ys to the steps "
            "run; drop until=, or fill an array with .at[i].set() in a gf.loop"
        )
    (run,) = evaluate([as_value(count)], fetch=True)
    kept = (indexing.get(as_value(y), (slice(int(run)),)) for y in trees.leaves(ys))
    return trees.rebuild(ys, map(Array, kept))
