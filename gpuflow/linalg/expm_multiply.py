"""The action of the matrix exponential, at one time or on a grid. `taylor` has the method."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpuflow_workers.contract.errors import InputError

from ..array.array import Array
from ..array.loops import loop
from ..array.sync import sync_in
from ..trace.tracing import current_trace, deferred
from .arguments import delivered, finite, refuse, require_callable, whole
from .operators import as_square, product_dtype
from .taylor import Exponential

Callback = Callable[[Any, Any], Any]


def expm_multiply(
    A: Any,
    B: Any,
    start: Any = None,
    stop: Any = None,
    num: int | None = None,
    endpoint: bool | None = None,
    traceA: Any = None,
    *,
    callback: Callback | None = None,
) -> Any:
    """`exp(A) B` for a vector or an `(n, k)` array B, in B's kind, as SciPy's `expm_multiply`.

    With `start` and `stop`, it is `exp(t A) B` for each t of
    `np.linspace(start, stop, num, endpoint)`, stacked along a first axis. `A` is a matrix, a
    function or an operator. The method is Al-Mohy and Higham's truncated Taylor series. It takes
    about 5 products for each unit of `|t A|`, after A is shifted by its mean eigenvalue.

    Differences from SciPy:

    - The step length comes from 9 products with a fixed random vector, so no transpose is needed. A
      step is halved if its series does not converge, or loses its digits to cancellation.
    - Without `traceA` the trace is estimated, for a matrix too, with no warning. That takes 1 more
      product, or 10 if the series needs several steps.
    - An overflow, a NaN, or a norm that needs over 10^7 steps raises `gf.InputError`.
    - A grid of times is walked outwards from 0, so a falling grid is as accurate as a rising one.
      Each point takes a series of its own, where SciPy shares one among close points. `num` may be
      1, and `start` and `stop` must be plain numbers.
    - Single precision stays single on a grid too. A sparse B is made dense for the computation.
    - `callback(t, state)` is called after each of the method's own steps.

    >>> gf.linalg.expm_multiply(np.array([[0, 1], [0, 0]]), [1, 2]).round(6)
    array([3., 2.])
    """
    require_callable(callback)
    gridded = any(given is not None for given in (start, stop, num, endpoint))
    times = _grid(start, stop, num, endpoint) if gridded else None
    with deferred():
        results = [_action(A, B, times, traceA, callback)]
    (result,), _ = delivered("expm", results, [], like=B)
    if times is None:
        return type(B)(result) if issparse(B) and not current_trace() else result
    if np.ndim(B) == 1:
        return result
    rows, columns = np.shape(B)
    return result.reshape(len(times), columns, rows).transpose(0, 2, 1)


def _grid(start: Any, stop: Any, num: Any, endpoint: Any) -> np.ndarray:
    for name, value in (("start", start), ("stop", stop)):
        if isinstance(value, Array):
            raise refuse(f"a gf.Array as {name}", "give a number, or pass t * A and no grid")
        if not isinstance(np.asarray(value)[()], Real) or not np.isfinite(value):
            raise InputError(f"a time grid needs a finite real number as {name}, not {value!r}")
    num = whole(50 if num is None else num, "num", least=1)
    return np.linspace(float(start), float(stop), num, endpoint is None or bool(endpoint))


def _action(A: Any, given: Any, times: Any, trace: Any, callback: Callback | None) -> Any:
    """Builds the result. On a grid, that has a row for each time and each of B's columns."""
    B = finite(given.toarray() if issparse(given) else given, "B")
    if B.ndim not in (1, 2):
        raise InputError(f"B must be a vector or an (n, k) array, not {B.shape or 'a scalar'}")
    if trace is not None and (trace := finite(trace, "traceA")).shape:
        raise InputError(f"traceA must be one number, but has shape {trace.shape}")
    A = as_square(A, "A", len(B))
    B = B.astype(product_dtype(A, B.dtype))
    if not B.size:
        rows = int(np.prod(B.shape[1:]))
        return B if times is None else np.zeros_like(B, shape=(len(times) * rows, len(B)))
    exponential = Exponential(A, B.dtype, trace, 1.0 if times is None else float(abs(times).max()))
    if times is None:
        one = sync_in(np.float64(1))
        return exponential.advanced(B, one, one, callback)
    return _on_a_grid(exponential, B, times, callback)


def _on_a_grid(exponential: Exponential, B: Any, times: Any, callback: Callback | None) -> Any:
    """Visits the times outwards from 0 on each side, since a step back magnifies what decayed."""
    order = np.lexsort((abs(times), times < 0))
    visited = times[order]
    before = np.concatenate([[0], visited[:-1]])
    before[(visited < 0) & (before > 0)] = 0
    places, arrivals, departures = map(sync_in, (order, visited, before))
    width = B.shape[1] if B.ndim == 2 else 1

    def visit(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        i, F, stack = state
        F = np.where(departures[i] == 0, B, F)
        F = exponential.advanced(F, arrivals[i] - departures[i], arrivals[i], callback)
        return i + 1, F, _stored(stack, places[i] * width, F)

    first = np.int64(0), B, np.zeros_like(B, shape=(len(B), len(times) * width))
    return loop(visit, first, steps=len(times))[2].T


def _stored(stack: Any, first: Any, F: Any) -> Any:
    if F.ndim == 1:
        return stack.at[:, first].set(F)

    def store(state: tuple[Any, Any]) -> tuple[Any, Any]:
        j, stack = state
        return j + 1, stack.at[:, first + j].set(F[:, j])

    return loop(store, (np.int64(0), stack), steps=F.shape[1])[1]
