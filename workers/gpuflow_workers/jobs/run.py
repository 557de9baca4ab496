"""Runs a plan, once every rank has room for it, and hands over its results."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import OutOfMemory
from ..executable import Executable
from ..executor import Executor
from ..frame import Frame, bytes_needed, unflatten
from ..ir import Var
from ..plan import Plan
from ..prepared import PreparedMatrix
from ..runtime import Runtime
from ..store import Rank
from .prepare import rebuild


class Piece(NamedTuple):
    """A rank's part of a result, with the ids of its rows if their split has an order."""

    values: np.ndarray
    ids: np.ndarray | None


def run(
    rank: Rank[Runtime], plan: Plan, keys: Sequence[str | None], fetch: Sequence[int], *given: Any
) -> list[Piece]:
    """Keeps the outputs that have a key, and returns those to `fetch`.

    Each input is given as the rank's part of a host array, a resident value's key, or a function.
    """
    runtime, gang, transport = rank
    assert transport
    inputs = [_bound(runtime, *pair) for pair in zip(plan.inputs, given, strict=True)]
    frame = _agreed_frame(rank, plan, inputs, [isinstance(x, np.ndarray) for x in given])
    Executor(frame.executable, frame, runtime.device, runtime.streams, gang, transport).run()

    for var, key in zip(plan.outputs, keys, strict=True):
        if key:
            runtime.arrays[key] = frame[var]
    wanted = [plan.outputs[position] for position in fetch]
    fetched = frame.read(wanted)
    runtime.metrics.bytes_in += sum(x.nbytes for x in given if isinstance(x, np.ndarray))
    runtime.metrics.bytes_out += sum(array.nbytes for array in fetched)
    return [
        Piece(values, frame.route(var.split).ids if var.split and var.split.order else None)
        for var, values in zip(wanted, fetched, strict=True)
    ]


def read(runtime: Runtime, key: str, var: Var, rank: int) -> np.ndarray:
    """A rank's part of a resident array, outside any gang."""
    with runtime.exclusive():
        return unflatten(runtime.on_host(key), var, rank)


def _bound(runtime: Runtime, var: Var, given: Any) -> Any:
    if var.partition:
        return runtime.cache.get(given)
    return runtime.arrays[given] if isinstance(given, str) else given


def _agreed_frame(rank: Rank[Runtime], plan: Plan, inputs: list[Any], hosts: list[bool]) -> Frame:
    """No rank launches anything unless all have their matrices and their memory."""
    matrices = {i: x for i, x in enumerate(inputs) if isinstance(x, PreparedMatrix)}
    while True:
        evicted = {position for position, matrix in matrices.items() if not matrix.parts}
        frame = refusal = None
        try:
            frame = None if evicted else _frame(rank, plan, inputs, hosts, matrices)
        except OutOfMemory as error:
            refusal = str(error)
        anywhere, refusals = zip(*rank.gang.all_gather((evicted, refusal)), strict=True)
        for message in filter(None, refusals):
            raise OutOfMemory(message)
        if frame and not any(anywhere):
            return frame
        del frame
        for position in sorted(set().union(*anywhere)):
            rebuild(rank, matrices[position], list(matrices.values()))


def _frame(
    rank: Rank[Runtime],
    plan: Plan,
    inputs: list[Any],
    hosts: list[bool],
    matrices: dict[int, PreparedMatrix],
) -> Frame:
    runtime, number = rank.store, rank.gang.rank
    executable = runtime.executables.get(
        (plan.key, number, *(matrix.built for matrix in matrices.values())),
        lambda: Executable(plan, runtime.device, number, matrices),
    )
    routes = partial(runtime.route, number)
    make = partial(Frame, executable, runtime.device, number, inputs, hosts, routes)
    needed = bytes_needed(executable, number, hosts)
    return runtime.allocate("the plan", needed, make, list(matrices.values()))
