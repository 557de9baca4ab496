"""The sync points: where data moves between the host and the devices."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.contract.ops.calls import Host
from gpuflow_workers.contract.splits import Split

from ..engine.data import Resident
from ..engine.engine import backend_of, current_backend
from ..ir.outline import as_text
from ..lines import is_the_users
from ..split import Explicit
from ..trace import build, trees
from ..trace.evaluate import describe, evaluate, sync_point
from ..trace.tracing import current_condition, current_trace, forbid_traced, outside_loops
from ..trace.values import Watched, function_leaf
from .array import Array, as_array, as_value
from .likes import Likes
from .loops import call_node

if TYPE_CHECKING:
    from ..observe.drawing import Drawing


def sync_in(host: Any, *, split: Explicit | None = None) -> Array:
    """Makes a `gf.Array` of the values that a NumPy, CuPy, DLPack or Dask array has now.

    The values reach the devices by the time a sync point needs them. A Dask array goes from worker
    to worker. Without `split`, the rows are divided among the workers to suit the matrix that they
    meet. With `split`, `host` may also be a `gf.Array` to redistribute.

    >>> 2 * gf.sync_in(np.ones(3))
    <gpuflow.Array float64[3], pending>
    """
    array = host if isinstance(host, Array) else Array(as_value(host))
    if split is None:
        return array
    if not array.shape:
        raise InputError("a scalar has no rows to split")
    return Array(build.resplit(as_value(array), current_backend().resolved(split, len(array))))


def known(*arrays: Array) -> list[Any] | None:
    """Fetches arrays, even while a loop is traced.

    Returns None if any depends on a loop's state.
    """
    values = list(map(as_value, arrays))
    if any(value.trace for value in values):
        return None
    with outside_loops():
        return [host[()] for host in evaluate(values, fetch=True)]


def fetch(wanted: Sequence[Any], kept: Sequence[Any] = ()) -> list[Any]:
    """Fetches the `wanted` arrays and persists the `kept` ones, in one sync point."""
    hosts = evaluate(list(map(as_value, wanted)), True, list(map(as_value, kept)))
    return [host[()] for host in hosts]


def known_ends(x: Array) -> list[Any] | None:
    """Fetches an array's minimum and maximum, as `known` does. A host array needs no job."""
    host = as_value(x).data
    return [host.min(), host.max()] if isinstance(host, np.ndarray) else known(x.min(), x.max())


def computed(x: Array, split: Split) -> Any:
    """Returns a vector's data for a recipe to use: on the host, or on the devices in this split."""
    value = as_value(x)
    forbid_traced([value])
    is_own = isinstance(value.data, Resident)  # and not a part of a stored matrix
    if not (isinstance(value.data, np.ndarray) or (is_own and len(split.sizes) == 1)):
        value = build.resplit(value if is_own else build.view(value, (0,), x.shape), split)
        with outside_loops():
            evaluate([value], fetch=False)
    return value.data


def sync_out(*arrays: Any, wait: bool = True) -> Any:
    """Computes the arrays together. Returns one NumPy array for one, and a tuple for several.

    A loop's state, such as a dict of arrays, comes back in its own form.

    With `wait=False` it returns a `concurrent.futures.Future` of the result at once:

    - Futures run in the order asked. Anything that needs the devices waits for all of them, in a
      future's callback too. That includes making a matrix, its transpose or its diagonal, and
      slicing a long array.
    - `cancel()` stops the work even after it has begun, and so does Ctrl-C in `result()`.
    - The end of a script waits for the futures. So does closing the engine, unless an exception is
      leaving its `with` block.
    - The error of a future whose result nobody asks for goes to the `gpuflow` logger.

    >>> x = gf.arange(3)
    >>> gf.sync_out(x + 1, x * x)
    (array([1, 2, 3]), array([0, 1, 4]))
    >>> gf.sync_out(-x, wait=False).result()
    array([ 0, -1, -2])
    """
    given = [_part_by_part(x) for x in arrays]
    held = trees.leaves(given)
    wanted = list(map(as_value, held))
    run = sync_point(wanted, is_future=not wait)

    def fetch() -> Any:
        values = [host[()] for host in run(True)]
        results = trees.rebuild(given, values)
        return results[0] if len(given) == 1 else tuple(results)

    return fetch() if wait else current_backend().sync_order.submit(fetch)


def _part_by_part(given: Any) -> Any:
    """Makes an array of each part of a loop's state, but one array of a list of plain numbers."""
    parts = trees.leaves(given)
    if any(isinstance(part, Array) for part in parts):
        return trees.rebuild(given, map(as_array, parts))
    return as_array(given)


def persist(*arrays: Array) -> None:
    """Computes the arrays together, and leaves them on the devices."""
    evaluate(list(map(as_value, arrays)), fetch=False)


def explain(*arrays: Any) -> None:
    """Prints the plan that `sync_out(*arrays)` would run. It only prepares what that needs.

    The plan shows partitions, formats, kernels, streams, and exchanges with their bytes. A notebook
    shows it as HTML instead.

    >>> with gf.Engine(device="cpu"):
    ...     gf.explain(gf.arange(3).sum())
    plan for 1 rank(s), ...
    """
    entries = describe(list(map(as_value, trees.leaves(arrays))))
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        from ..observe.plan import display_plan

        display_plan(entries)
    else:
        print(as_text(entries))


def visualize(
    *arrays: Any,
    filename: str | os.PathLike[str] | None = None,
    collapse: bool = True,
    rankdir: str = "TB",
    max_nodes: int = 300,
) -> "Drawing":
    """Draws what `sync_out(*arrays)` would run, with its sync points. It computes nothing.

    It needs the `plot` extra, and Graphviz's program `dot` for anything but a .dot file. A notebook
    shows the result, whose `source` is its DOT text.

    - `filename` ends in .svg, .png, .pdf or .dot. The file is written whole or not at all.
    - `collapse` merges elementwise expressions, scalar arithmetic and Python's scalars into a few
      nodes. If it is false, each operation has its own node.
    - `rankdir` is Graphviz's direction: "LR" draws from left to right.
    - A drawing of more than `max_nodes` nodes raises `gf.Error` before it is laid out. So does any
      graph of over 50,000 operations.

    Orange nodes are sync points: sync in, feed, tap, `on_host` and sync out. Green ones are
    matrices and arrays that are on the workers already. Blue is work on arrays, grey is work on
    scalars, and purple is your own kernel or function of each worker's rows. A frame is a loop: its
    state is white, and a dashed arrow brings an array's next value.

    Only pending work is drawn, so build a long program inside `gf.deferred()` to see all of it. A
    solver outside a loop runs when it is called, and is not drawn. Nodes are not kernels:
    `gf.explain` shows what is fused.

    >>> gf.visualize(gf.arange(3).sum()).source.split()[0]
    'digraph'
    """
    from ..observe.drawing import draw

    given = trees.leaves(arrays)
    if not given or not all(isinstance(x, Array) for x in given):
        raise InputError(
            "gf.visualize draws gpuflow arrays, such as A @ x; name a file by filename="
        )
    return draw(list(map(as_value, given)), filename, collapse, rankdir, max_nodes)


def check(ok: Any, value: Any, error: BaseException | type[BaseException] | str) -> Any:
    """Asserts on the device that `ok` is all true, and returns `value`.

    If it is not, a sync point that needs the result raises `error`, which is an exception or a
    message. `value` may be an array, a tuple or a dict of arrays, or None.

    In a loop's step the check is made whether or not you use its result, and a failure ends the
    loop. Outside a loop, the next sync point makes a check whose result was dropped.

    >>> x = gf.arange(3)
    >>> gf.check(x > 0, 1 / x, ValueError("x has a zero")).compute()
    Traceback (most recent call last):
    ValueError: x has a zero
    """
    if isinstance(error, str):
        error = Error(error)
    elif isinstance(error, type):
        error = error()
    if not isinstance(error, BaseException):
        raise InputError(f"error must be an exception or a message, not {error!r}")
    condition, arrays = as_value(ok), list(map(as_array, trees.leaves(value)))
    # gpuflow's own checks guard their results, and must not keep a dropped solve alive.
    is_assertion, trace = is_the_users(sys._getframe(1).f_globals), current_trace()
    assertion = build.check(condition, build.scalar(True, bool), error) if is_assertion else None
    if assertion and trace:
        trace.effects.append(assertion)
        return trees.rebuild(value, arrays)
    results = [build.check(condition, x._value, error) for x in arrays]
    if assertion and not current_condition():
        backend_of(assertion.engine).assertions.append((assertion, list(map(Watched, results))))
    return trees.rebuild(value, (Array(r, x._weak) for r, x in zip(results, arrays, strict=True)))


def on_host(fn: Callable[..., Any], *arrays: Any, like: Any) -> Any:
    """Calls a pure function of whole NumPy arrays, on the first worker, as a node of the graph.

    `like` is an array with the result's shape and dtype, or a tuple of arrays for several results.
    The function gets its own copies of the arrays. It runs at the sync point, but sees its outer
    variables as they are now.

    With no cluster, the function may use the engine itself, within the memory that the running plan
    leaves free. A `gf.sync_out` there waits even with `wait=False`.

    >>> x = gf.sync_in([3, 1, 2])
    >>> gf.on_host(np.sort, x, like=x).compute()
    array([1, 2, 3])
    """
    if not callable(fn):
        raise InputError(f"gf.on_host needs a function, not {fn!r}")
    likes, args = Likes(like), [function_leaf(fn), *map(as_value, arrays)]
    return likes.arranged(call_node(Host(), args, likes.types))
