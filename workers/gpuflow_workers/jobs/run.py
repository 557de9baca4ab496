"""Runs a plan, once every rank has room for it, and hands over its results."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..calls import Consume
from ..checkpoints import Schedule
from ..errors import OutOfMemory
from ..executable import Executable
from ..executor import Executor
from ..frame import Frame, Piece, bytes_needed, unflatten
from ..ir import Var
from ..plan import Plan, calls_of
from ..ports import Ports, ring_bytes
from ..prepared import PreparedMatrix
from ..queue import working_bytes
from ..runtime import Runtime
from ..store import Rank
from .prepare import rebuild


class Outcome(NamedTuple):
    pieces: list[Piece]
    fed: dict[int, int]
    """By port, how many items the loop took."""


def run(
    rank: Rank[Runtime],
    plan: Plan,
    keys: Sequence[str | None],
    schedule: Schedule | None,
    fetch: Sequence[int],
    *given: Any,
) -> Outcome:
    """Keeps the outputs that have a key, and returns those to `fetch`.

    Each input is given as the rank's part of a host array, a kept value's key, or a function.
    """
    runtime, gang, transport = rank
    assert transport
    gang.activity.switch("copy")
    given = tuple(runtime.snapshots.get(x, x) if isinstance(x, str) else x for x in given)
    inputs = [_bound(runtime, *pair) for pair in zip(plan.inputs, given, strict=True)]
    arrays = np.ndarray, runtime.device.xp.ndarray
    loose = [isinstance(x, arrays) for x in given]
    frame, ports = _agreed_memory(rank, plan, inputs, loose)
    runtime.metrics.bytes_in += sum(x.nbytes for x in given if isinstance(x, np.ndarray))
    _note_share(rank, frame, inputs)
    with ports.open(), gang.activity.spending("compute"):
        Executor(frame, ports, runtime.device, runtime.streams, gang, transport, schedule).run()

    runtime.metrics.working_bytes = 0
    for var, key in zip(plan.outputs, keys, strict=True):
        if key:
            runtime.arrays[key] = frame[var]
    wanted = [plan.outputs[position] for position in fetch]
    fetched = frame.read(wanted)
    runtime.metrics.bytes_out += sum(array.nbytes for array in fetched)
    return Outcome(list(map(frame.piece, wanted, fetched)), ports.used)


def _note_share(rank: Rank[Runtime], frame: Frame, inputs: list[Any]) -> None:
    executable, reading, metrics = frame.executable, rank.gang.activity.reading, rank.store.metrics
    entries = sum(x.entries for x in inputs if isinstance(x, PreparedMatrix))
    share = executable.rows, entries, executable.halo_bytes
    reading.rows, reading.entries, reading.halo_bytes = share
    if entries or executable.stamps:
        metrics.rows, metrics.entries, metrics.halo_bytes = share


def locate(rank: Rank[Runtime], key: str) -> tuple[int, int]:
    """The address and the bytes of the rank's part of a resident array."""
    array = rank.store.arrays[key]
    return rank.store.device.address(array), array.nbytes


def read(runtime: Runtime, key: str, var: Var, rank: int) -> np.ndarray:
    """A rank's part of a resident array, outside any gang."""
    with runtime.exclusive():
        return unflatten(runtime.on_host(key), var, rank)


def _bound(runtime: Runtime, var: Var, given: Any) -> Any:
    if var.partition:
        return runtime.cache.get(given)
    return runtime.arrays[given] if isinstance(given, str) else given


def _agreed_memory(
    rank: Rank[Runtime], plan: Plan, inputs: list[Any], loose: list[bool]
) -> tuple[Frame, Ports]:
    """No rank launches anything unless all have their matrices and their memory."""
    matrices = {i: x for i, x in enumerate(inputs) if isinstance(x, PreparedMatrix)}
    while True:
        evicted = {position for position, matrix in matrices.items() if not matrix.parts}
        memory = refusal = None
        try:
            memory = None if evicted else _memory(rank, plan, inputs, loose, matrices)
        except OutOfMemory as error:
            refusal = str(error)
        anywhere, refusals = zip(*rank.gang.all_gather((evicted, refusal)), strict=True)
        for message in filter(None, refusals):
            raise OutOfMemory(message)
        if memory and not any(anywhere):
            return memory
        del memory
        for position in sorted(set().union(*anywhere)):
            with rank.gang.activity.spending("prepare"):
                rebuild(rank, matrices[position], list(matrices.values()))


def _memory(
    rank: Rank[Runtime],
    plan: Plan,
    inputs: list[Any],
    loose: list[bool],
    matrices: dict[int, PreparedMatrix],
) -> tuple[Frame, Ports]:
    runtime, number = rank.store, rank.gang.rank

    def build() -> Executable:
        living = runtime.cache.builds()
        runtime.executables.discard(lambda key: not living.issuperset(key[2:]))
        with rank.gang.activity.spending("compile"):
            return Executable(plan, runtime.device, number, matrices)

    builds = (matrix.built for matrix in matrices.values())
    executable = runtime.executables.get((plan.key, number, *builds), build)
    device, transfers, routes = runtime.device, runtime.transfers, partial(runtime.route, number)

    def make() -> tuple[Frame, Ports]:
        frame = Frame(executable, device, transfers, number, inputs, loose, routes)
        return frame, Ports(frame, device, transfers, rank.gang)

    queues = [
        working_bytes(call.op.recipe, call.args[1].nbytes(number) // 8, device)
        + sum(var.nbytes(number) for var in call.results)
        for call in calls_of(plan.body)
        if isinstance(call.op, Consume)
    ]
    needed = bytes_needed(executable, number, loose) + ring_bytes(plan, number)
    needed += max(queues, default=0)
    memory = runtime.allocate("the plan", needed, make, list(matrices.values()))
    runtime.metrics.working_bytes = needed
    return memory
