"""The sync points: where data moves between the host and the devices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuflow_workers.errors import Error, InputError
from gpuflow_workers.ir import Layout

from ..engine.engine import current_engine
from ..ir.program import Host
from ..split import Block, GBlock
from . import build, trees
from .array import Array, as_array, as_value, hold
from .evaluate import describe, evaluate
from .hosts import snapshot, supported
from .loops import loop
from .tracing import current_condition, current_trace
from .values import Type, apply, leaf


def sync_in(host: Any, *, split: Block | GBlock | None = None) -> Array:
    """An array with the values that `host` has now. They travel when they are first needed.

    Without `split`, the rows are split as the matrix that they meet needs them.
    """
    if isinstance(host, Array) and split is None:
        return host
    values = snapshot(host)
    layout = None
    if split is not None:
        if not values.shape:
            raise InputError("a scalar has no rows to split")
        layout = Layout(0, split.resolve(len(values), current_engine().workers))
    return Array(leaf(values, values.shape, values.dtype, layout))


def sync_out(*arrays: Any) -> Any:
    """Runs what the arrays need, together. Returns one NumPy array for one, and else a tuple."""
    values = [host[()] for host in evaluate(list(map(as_value, arrays)), fetch=True)]
    return values[0] if len(values) == 1 else tuple(values)


def persist(*arrays: Array) -> None:
    """Computes the arrays together, and leaves them on the devices."""
    evaluate(list(map(as_value, arrays)), fetch=False)


def explain(*arrays: Any) -> None:
    """Prints the plan that `sync_out(*arrays)` would run. It only prepares the matrices."""
    print(describe(list(map(as_value, trees.leaves(arrays)))))


def check(ok: Any, value: Any, error: BaseException | type[BaseException] | str) -> Any:
    """Returns `value`. A sync point that needs it raises `error` if `ok` was not all true.

    `value` may be a tuple or a dict of arrays. In a loop, a failed check ends the loop.
    """
    if isinstance(error, str):
        error = Error(error)
    elif isinstance(error, type):
        error = error()
    if not isinstance(error, BaseException):
        raise InputError(f"error must be an exception or a message, not {error!r}")
    condition = as_value(ok)
    arrays = map(as_array, trees.leaves(value))
    return trees.rebuild(
        value, (Array(build.check(condition, x._value, error), x._weak) for x in arrays)
    )


def on_host(fn: Callable[..., Any], *arrays: Any, like: Any) -> Any:
    """Calls a pure function of whole NumPy arrays, on the first worker, as a node of the graph.

    `like` has the shape and dtype of the result, or is a tuple of such for several results.
    """
    if not callable(fn):
        raise InputError(f"gf.on_host needs a function, not {fn!r}")
    several = isinstance(like, tuple | list)
    types = list(map(_type_of, like if several else [like]))
    if not types:
        raise InputError("like= declares no result, and a pure function has no other effect")
    if current_condition():  # a loop heeds it, and the call in its step need not
        zeros = [Array(build.full(shape, 0, dtype)) for shape, dtype in types]
        once = loop(lambda _: list(on_host(fn, *arrays, like=zeros)), zeros, steps=1)
        return tuple(once) if several else once[0]
    args = [leaf(fn, (), np.dtype(object)), *map(as_value, arrays)]
    results = hold(apply(Host(), args, types, current_trace()), [False] * len(types))
    return tuple(results) if several else results[0]


def _type_of(like: Any) -> Type:
    like = like if hasattr(like, "shape") else np.asarray(like)
    if len(like.shape) > 2:
        raise InputError(f"an array has at most 2 dimensions, but like has shape {like.shape}")
    return tuple(like.shape), supported(like.dtype)
