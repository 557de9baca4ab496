"""Runs a plan, once every rank has room for it, and hands over its results."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..contract.errors import OutOfMemory
from ..contract.ir import Var
from ..contract.ops.calls import Consume
from ..contract.plan import Plan
from ..devices.base import Device
from ..parts.queue import working_bytes
from ..runtime.checkpoints import Schedule
from ..runtime.executable import Executable
from ..runtime.executor import Executor
from ..runtime.frame import Frame, Piece, bytes_needed, unflatten
from ..runtime.persistent_frames import PersistentFrame, can_persist, persistent_bytes
from ..runtime.ports import Ports, ring_bytes
from ..runtime.prepared import PreparedMatrix
from ..runtime.store import Rank
from ..runtime.worker import Runtime
from .prepare import rebuild


class Memory(NamedTuple):
    frame: Frame
    ports: Ports | None
    nbytes: int


def run(
    rank: Rank[Runtime],
    plan: Plan,
    keys: Mapping[int, str],
    schedule: Schedule | None,
    fetch: Sequence[int],
    *given: Any,
) -> dict[int, Piece]:
    """Keeps the outputs that have a key, and returns those to `fetch`, by their positions.

    Each input is given as the rank's part of a host array, a kept value's key, or a function.
    """
    runtime, gang, transport = rank
    assert transport
    gang.activity.switch("copy")
    inputs = _Inputs(runtime, plan, given)
    frame, ports, nbytes = _load_on_every_rank(rank, plan, inputs)
    runtime.reserve(inputs.matrices.values(), nbytes)
    runtime.metrics.bytes_in += inputs.host_bytes + frame.executable.scalar_bytes
    _note_share(rank, frame, inputs)
    wanted = [plan.outputs[position] for position in fetch]
    executor = Executor(frame, ports, runtime.device, runtime.streams, gang, transport, schedule)
    try:
        gang.activity.switch("compute")
        with ports.open() if ports else nullcontext():
            executor.run(wanted)
    finally:
        gang.activity.switch("copy")
        gang.inbox.publish(None)

    runtime.metrics.working_bytes -= nbytes
    for position, key in keys.items():
        runtime.arrays[key] = frame.kept(plan.outputs[position])
    fetched = frame.fetched(wanted)
    runtime.metrics.bytes_out += sum([array.nbytes for array in fetched])
    pieces = dict(zip(fetch, map(frame.piece, wanted, fetched), strict=True))
    if isinstance(frame, PersistentFrame):
        runtime.frames.put(frame)
    return pieces


class _Inputs:
    """What a run was given, with each key replaced by its value."""

    def __init__(self, runtime: Runtime, plan: Plan, given: Sequence[Any]) -> None:
        self.values = list(given)
        self.loose = [False] * len(given)
        """Marks the arrays that are in their own shape, and not resident."""
        self.matrices: dict[int, PreparedMatrix] = {}
        self.host_bytes = 0
        for at in plan.other_inputs:
            if plan.inputs[at].partition:
                self.values[at] = self.matrices[at] = runtime.cache.get(given[at])
                continue
            value = given[at]
            value = runtime.snapshots.get(value, value) if isinstance(value, str) else value
            self.values[at] = runtime.arrays[value] if isinstance(value, str) else value
            self.loose[at] = isinstance(value, (np.ndarray, runtime.device.xp.ndarray))
            self.host_bytes += value.nbytes if isinstance(value, np.ndarray) else 0


def _note_share(rank: Rank[Runtime], frame: Frame, inputs: _Inputs) -> None:
    executable, reading, metrics = frame.executable, rank.gang.activity.reading, rank.store.metrics
    entries = sum([matrix.entries for matrix in inputs.matrices.values()])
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
    with runtime.device.lock, runtime.device.active():
        return unflatten(runtime.on_host(key), var, rank)


def _load_on_every_rank(rank: Rank[Runtime], plan: Plan, inputs: _Inputs) -> Memory:
    """No rank launches anything unless all have their matrices and their memory."""
    matrices = inputs.matrices
    if rank.gang.size == 1 and all(matrix.parts for matrix in matrices.values()):
        return _load(rank, plan, inputs)
    while True:
        evicted = {position for position, matrix in matrices.items() if not matrix.parts}
        memory = refusal = None
        try:
            memory = None if evicted else _load(rank, plan, inputs)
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


def _load(rank: Rank[Runtime], plan: Plan, inputs: _Inputs) -> Memory:
    """Compiles the plan's kernels, allocates its frame, and copies the inputs in."""
    runtime, gang, pinned = rank.store, rank.gang, list(inputs.matrices.values())
    device, transfers = runtime.device, runtime.transfers
    executable = _executable(rank, plan, inputs)
    routes = partial(runtime.route, gang.rank)

    def with_ports(frame: Frame) -> Memory:
        return Memory(frame, Ports(frame, device, transfers, gang) if plan.ports else None, needed)

    def standing() -> Memory:
        frame = idle or PersistentFrame(executable, device, transfers, routes)
        frame.load(inputs.values, inputs.loose)
        return with_ports(frame)

    def passing() -> Memory:
        given = inputs.values, inputs.loose
        return with_ports(Frame.around(executable, device, transfers, gang.rank, routes, *given))

    idle, for_calls = runtime.frames.take(executable), _call_bytes(plan, gang.rank, device)
    needed = persistent_bytes(executable) + for_calls
    if gang.size == 1 and can_persist(executable) and runtime.has_room(needed):
        return runtime.obtain("the plan", needed, standing, pinned)
    idle, needed = None, bytes_needed(executable, gang.rank, inputs.loose) + for_calls
    return runtime.allocate("the plan", needed, passing, pinned)


def _executable(rank: Rank[Runtime], plan: Plan, inputs: _Inputs) -> Executable:
    runtime, number = rank.store, rank.gang.rank

    def build() -> Executable:
        living = runtime.cache.builds()
        runtime.executables.discard(lambda key: not living.issuperset(key[2:]))
        runtime.frames.keep_only(runtime.executables.values())
        with rank.gang.activity.spending("compile"):
            return Executable(plan, runtime.device, number, inputs.matrices)

    builds = [matrix.built for matrix in inputs.matrices.values()]
    return runtime.executables.get((plan.key, number, *builds), build)


def _call_bytes(plan: Plan, rank: int, device: Device) -> int:
    """For the rings of its feeds and taps, and the largest of its queues."""
    if not plan.calls:
        return 0
    queues = [
        working_bytes(call.op.recipe, call.args[1].nbytes(rank) // 8, device)
        + sum(var.nbytes(rank) for var in call.results)
        for call in plan.calls
        if isinstance(call.op, Consume)
    ]
    return ring_bytes(plan, rank) + max(queues, default=0)
