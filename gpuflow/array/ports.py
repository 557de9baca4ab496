"""`gf.feed` and `gf.tap`: sync in and sync out inside a loop."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.contract.ir import Op
from gpuflow_workers.contract.ops.calls import Feed, Tap

from ..closures import Closure
from ..engine.ports import FeedSource, TapSink
from ..lines import user_line
from ..trace import trees
from ..trace.evaluate import evaluate
from ..trace.tracing import current_condition, current_trace
from ..trace.values import Type, Value, apply, leaf
from .array import Array, as_array, as_value, hold
from .likes import Likes


def feed(iterable: Iterable[Any], *, like: Any) -> Any:
    """In a loop's step, the next item of `iterable`.

    `like` has an item's shape and dtype, or is a tuple of such if items are tuples. A thread of
    this process reads the iterable while the loop runs, and takes only the items that it uses.

    >>> items = iter([1.0, 2.0, 4.0])
    >>> float(gf.loop(lambda total: total + gf.feed(items, like=total), 0.0, steps=3))
    7.0
    """
    if not current_trace():
        raise Error(f"{user_line()}: call gf.feed inside a loop's step, where it gives each item")
    if isinstance(iterable, Array):
        raise InputError("a gpuflow array is on the devices already; give it to gf.scan as xs")
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise InputError(f"gf.feed needs an iterable, not {iterable!r}")
    likes = Likes(like)
    source = FeedSource(iterable, likes.types, user_line())
    return likes.arranged(hold(_effect(Feed(), source, [], likes.types)))


def tap(fn: Callable[..., Any], *arrays: Any, when: Any = None) -> None:
    """In a loop's step, has this process call `fn` on the arrays as NumPy, while the loop goes on.

    An argument may be a tuple or a dict of arrays, as a loop's state may. Calls come in order, on a
    thread of their own, and all before the sync point returns. If `when` is given, only steps in
    which it is true make one. Outside a loop, `fn` is called at once.

    >>> def double(x):
    ...     gf.tap(print, x, when=x > 1)
    ...     return 2 * x
    >>> x = gf.loop(double, 1, steps=3).persist()
    2
    4
    """
    if not callable(fn):
        raise InputError(f"gf.tap needs a function, not {fn!r}")
    condition = [] if when is None else [as_value(as_array(when).astype(bool))]
    if condition and condition[0].shape:
        raise InputError(f"when must be one truth value, not shape {condition[0].shape}")
    values, outline = list(map(as_value, trees.leaves(arrays))), trees.outline(arrays)

    arrange = partial(trees.rebuild, outline)
    if current_trace() or current_condition():
        sink = TapSink(Closure(fn, copy_objects=False), arrange, user_line())
        _effect(Tap(bool(condition)), sink, [*condition, *values], [Type((), np.dtype(bool))])
    elif all(evaluate(condition, fetch=True)):
        fn(*arrange(host[()] for host in evaluate(values, fetch=True)))


def _effect(
    op: Op, port: FeedSource | TapSink, args: list[Value], types: list[Type]
) -> list[Value]:
    """Its loop keeps it, whether or not anything uses its results."""
    trace = current_trace()
    if current_condition() or not trace:
        raise Error(f"{port.origin}: until= only tests the state; feed and tap in the step")
    results = apply(op, [leaf(port, (), np.dtype(object)), *args], types, trace)
    trace.effects.append(results[0])
    return results
