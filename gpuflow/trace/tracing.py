"""The loops whose steps are being traced, and the errors for crossing their edge."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from gpuflow_workers.contract.errors import Error
from gpuflow_workers.support.seeds import PROCESS, Key, Streams

from ..lines import user_line


@dataclass(eq=False)
class Trace:
    depth: int
    origin: str
    is_open: bool = True
    effects: list[Any] = field(default_factory=list)
    """Values that the step must make even if its state does not use them."""
    gauges: dict[str, Any] = field(default_factory=dict)
    """By name, the values that show how far the loop has come."""
    outer: "Trace | None" = None
    count: Any = None
    """The value that counts the loop's steps."""
    streams: Streams = field(default_factory=Streams)
    watched: list[Any] = field(default_factory=list)
    """Each `Watched` result of the step. One that outlives the trace counts as used."""


_innermost: ContextVar[Trace | None] = ContextVar("trace", default=None)
_condition: ContextVar[Any] = ContextVar("condition", default=None)
_deferred: ContextVar[bool] = ContextVar("deferred", default=False)
_kept: ContextVar[list[Any] | None] = ContextVar("kept", default=None)
making_template: ContextVar[bool] = ContextVar("making_template", default=False)
"""Set while a function is traced once for all engines, so that its constants stay on the host."""


def current_trace() -> Trace | None:
    return _innermost.get()


def current_streams() -> Streams:
    trace = current_trace()
    return trace.streams if trace else PROCESS


@contextmanager
def tracing(stream: Callable[[], Key] = tuple) -> Iterator[Trace]:
    """Traces a step. `stream` names the loop's random stream, and is the same for each trace."""
    outer = current_trace()
    depth = outer.depth + 1 if outer else 1
    trace = Trace(depth, user_line(), outer=outer, streams=Streams(stream))
    token = _innermost.set(trace)
    try:
        with only_if(None):
            yield trace
    finally:
        trace.is_open = False
        for result in trace.watched:
            result.is_used |= not result.is_dropped
        # A cycle through these would keep arrays alive.
        trace.effects, trace.gauges, trace.count, trace.watched = [], {}, None, []
        _innermost.reset(token)


@contextmanager
def retracing() -> Iterator[None]:
    """Encloses all the traces of a step, which then share `kept_between_traces`."""
    token = _kept.set(kept_between_traces())
    try:
        yield
    finally:
        _kept.reset(token)


def kept_between_traces() -> list[Any]:
    """A list for costly work that each trace would repeat. Outside a loop it is always new."""
    kept = _kept.get()
    return [] if kept is None else kept


@contextmanager
def only_if(condition: Any) -> Iterator[None]:
    """Checks, loops and host calls made inside take effect only if a scalar value is true."""
    token = _condition.set(condition)
    try:
        yield
    finally:
        _condition.reset(token)


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, no array is computed for being deep, so that a long program can run as one gang.

    >>> with gf.deferred():
    ...     total = sum(gf.arange(3) for _ in range(40))
    >>> total
    <gpuflow.Array int64[3], pending>
    """
    token = _deferred.set(True)
    try:
        yield
    finally:
        _deferred.reset(token)


def is_deferred() -> bool:
    return _deferred.get() or current_trace() is not None


def current_condition() -> Any:
    return _condition.get()


def forbid_in_trace() -> None:
    if trace := current_trace():
        raise Error(
            f"{user_line()} needs a value on the host, inside the loop at {trace.origin}, whose "
            "step is traced once and has no values. Choose with np.where, stop with until=, "
            "call NumPy code with gf.on_host, watch with gf.tap, or move this line out of the loop."
            " A SciPy matrix needs gf.csr first, and a NumPy array that is indexed gf.sync_in."
            " For SciPy's softmax and logsumexp, use gf.special"
        )


@contextmanager
def back_in(trace: Trace | None, condition: Any) -> Iterator[None]:
    """Returns to the trace of an enclosing step, or with None leaves all the loops."""
    token = _innermost.set(trace)
    try:
        with only_if(condition):
            yield
    finally:
        _innermost.reset(token)


def outside_loops() -> AbstractContextManager[None]:
    """Allows a sync point for values that depend on no loop's state."""
    return back_in(None, None)


def forbid_traced(values: Iterable[Any]) -> None:
    for value in values:
        forbid_escaped(value.trace)
        if value.trace:
            forbid_in_trace()


def forbid_escaped(trace: Trace | None) -> None:
    if trace and not trace.is_open:
        raise Error(
            f"{user_line()} uses a value from inside the loop at {trace.origin}, where it only "
            "stood for each step's value. Return it in the state, or collect it with gf.scan"
        )
