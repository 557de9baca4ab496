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
    """In a loop's step, gives the next item of `iterable`.

    Items are NumPy arrays, CuPy arrays or numbers. `like` is an array with an item's shape and
    dtype, or a tuple of arrays if the items are tuples. A thread of this process reads the iterable
    while the loop runs, and a generator may fill one buffer again and again.

    - A list or an array is copied when `gf.loop` returns, so you may refill it. A read-only or
      memory-mapped array is not copied.
    - An iterator is read when the loop runs. Loops that share one take its items in the order that
      they were built. A generator expression, `zip` or the like is refused if a variable or an
      array that it reads has changed by then.
    - If `steps` is a number and there is no `until`, an iterator is read up to four items ahead,
      and no further than `steps`. A loop that fails or is cancelled has used up those items too.
    - If the loop may end early, an item is read only when the loop asks for it, so the iterator
      goes on where the loop stopped. Reading then does not overlap the loop's work.
    - If the iterable ends too soon, raises, or gives an item of another shape, the sync point
      raises when the loop reaches that item. Earlier taps have been called. The loop cannot be run
      again on the same iterator.

    A feed is refused outside a loop or in `until`, and so are two feeds of one iterator in one
    loop. The iterable cannot contain a sync point, since the engine is waiting for it.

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
    """In a loop's step, calls `fn` in this process with the arrays as NumPy, as the loop goes on.

    An argument may also be a tuple or a dict of arrays. With `when`, only the steps in which that
    is true make a call. Outside a loop, `fn` is called at once.

    - Taps are called on a thread of their own, in the order written, and all before the sync point
      returns. None is called after `until` holds or a check fails.
    - If `fn` raises, the loop stops, and the sync point raises that error.
    - A loop whose result is never synced never runs, and a tap in it warns of that.
    - A loop that two sync points need runs once. If the first fails or is cancelled, the second
      starts the loop again, and skips the calls that were already made.
    - `fn` sees its outer variables with the values that they had when you handed it over. It shares
      the objects in them, and the variables that it assigns, so that it can report.

    A tap is refused in `until`. `fn` cannot contain a sync point, since the engine is waiting for
    it.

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
    """Adds a feed or a tap to the current loop, which keeps it even if its results are unused."""
    trace = current_trace()
    if current_condition() or not trace:
        raise Error(f"{port.origin}: until= only tests the state; feed and tap in the step")
    results = apply(op, [leaf(port, (), np.dtype(object)), *args], types, trace)
    trace.effects.append(results[0])
    return results
