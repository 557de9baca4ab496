"""A direct solve on the first worker's host, refined on the devices."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import OutOfMemory
from gpuflow_workers.contract.ops.calls import Host

from ..array.array import as_value
from ..array.loops import call_node
from ..array.sync import on_host, sync_in
from ..engine.engine import current_backend
from ..sparse.matrix import Matrix
from ..trace.tracing import outside_loops
from ..trace.values import Type, Value, function_leaf
from . import superlu
from .info import RUNNING, SINGULAR
from .krylov import Given, run, solver_of
from .operators import Operator, inexact
from .system import Attempt, System, Valley, norm

_QUICK_ENTRIES = 300_000
"""Factors with this many entries take some milliseconds."""
_MODEST_ENTRIES = 3e7
_MOST_ENTRIES = 1e9
"""SuperLU counts the entries in 32 bits."""
_ROOM = 4
"""The memory that an entry of the factors may take while they grow, in values."""
_LEAST_FILL = 8


class Inverse(Operator):
    """A matrix's inverse, by SuperLU.

    The factors last as long as it does in this process, and for one sync point on a cluster.
    """

    def __init__(self, solver: Value, is_wary: Any, rows: Any, *entries: Any) -> None:
        """`rows` is any vector of the matrix's length, and only gives the shape."""

        def solve(b: Any) -> Any:
            b = b.astype(np.result_type(b.dtype, entries[0].dtype))
            args = [solver, *map(as_value, (is_wary, b, *entries))]
            return call_node(Host(), args, [Type(b.shape, b.dtype)])[0]

        dtype = entries[0].dtype
        super().__init__(rows.shape * 2, solve, blocks=True, dtype=dtype, name="the inverse")
        self._made_of = Inverse, solver, is_wary, rows, *entries


class Factorization:
    """A constant matrix's LU factorization, with estimates of its cost.

    It does not keep the `Matrix` alive, and computes nothing until it is used.
    """

    def __init__(self, A: Matrix, is_symmetric: bool) -> None:
        with outside_loops():
            self._entries = A.data.astype(inexact(A.dtype)), *A.coords
            self._diagonal, self._is_symmetric = A.diagonal(), is_symmetric
            self._solver = function_leaf(superlu.Factors(is_symmetric))
        self._estimates: dict[float, float] = {}

    def is_quick(self) -> bool:
        rows = len(self._diagonal)
        if rows * rows <= _QUICK_ENTRIES or len(self._entries[0]) > _QUICK_ENTRIES:
            return rows * rows <= _QUICK_ENTRIES
        return self._estimate(0, partial(superlu.envelope, rows)) <= _QUICK_ENTRIES

    def is_modest(self) -> bool:
        """Whether the factors are small enough to repay the many solves of an eigenproblem."""
        return self._fill(_MODEST_ENTRIES) <= _MODEST_ENTRIES

    def _fill(self, most: float) -> float:
        """Estimates the entries of the factors. Any answer up to `most` only means "few enough"."""
        rows, least = len(self._diagonal), _LEAST_FILL * len(self._entries[0])
        if rows * rows <= most or least > most:
            return rows * rows if rows * rows <= most else least
        return self._estimate(most, partial(superlu.fill, rows, self._is_symmetric, most))

    def inverse(self, is_wary: bool = False) -> Inverse:
        """The inverse, if its factors fit. With `is_wary`, nearly singular counts as singular."""
        size = _ROOM * np.result_type(self._entries[0].dtype, float).itemsize
        most = min(_spare_memory() / size, _MOST_ENTRIES)
        if (fill := self._fill(most)) > most:
            raise OutOfMemory(
                f"a direct solve would take {fill * size / 2**20:,.0f} MiB or more on one worker, "
                f"and may take {most * size / 2**20:,.0f}"
            )
        return Inverse(self._solver, sync_in(np.bool_(is_wary)), self._diagonal, *self._entries)

    def _estimate(self, most: float, function: Any) -> float:
        if most not in self._estimates:
            with outside_loops():
                self._estimates[most] = float(on_host(function, *self._entries, like=0.0))
        return self._estimates[most]


def _spare_memory() -> float:
    """The host memory that the factors may take. A CPU worker's budget limits that too."""
    backend = current_backend()
    budget = backend.budget if backend.device == "cpu" else None
    return min(backend.first_host_memory, budget or np.inf)


def direct(given: Given) -> tuple[Any, Any]:
    """Solves with an `Inverse` as M. Each iteration is a step of iterative refinement."""
    return run("direct", _SOLVER, given)


class _Step(NamedTuple):
    x: Any
    iterations: Any
    fault: Any
    valley: Valley


def _step(system: System, start: Attempt, *_: Any) -> _Step:
    change, iterations = system.precondition(start.r), start.iterations + (start.reason == RUNNING)
    is_singular = ~change.any(axis=0) | ~np.isfinite(change).all(axis=0)
    x = start.x + np.where(is_singular | (start.reason != RUNNING), 0, change)
    system.report(x, norm(system.b - system.times(x)))
    valley = Valley(start.residual, start.iterations, start.residual)
    return _Step(x, iterations, np.where(is_singular, SINGULAR, RUNNING), valley)


_SOLVER = solver_of(_step, columns=True, rescaled=False)
