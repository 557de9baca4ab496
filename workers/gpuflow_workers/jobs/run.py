"""Runs a plan, once every rank has room for it, and hands over its results."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from math import inf
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.analyses import Analysis
from ..contract.errors import OutOfMemory
from ..contract.ir import Var
from ..contract.ops.sorts import Sort
from ..contract.pieces import Piece, unflatten
from ..contract.plan import Plan
from ..devices.base import Device
from ..language.operations import Consume
from ..parts.queue import working_bytes
from ..runtime.analyser import Analyser
from ..runtime.checkpoints import Checkpoints, Schedule
from ..runtime.emitted import Emitted
from ..runtime.evictable import Analysed
from ..runtime.executable import Executable
from ..runtime.executor import Executor
from ..runtime.frame import Frame, bytes_needed
from ..runtime.persistent_frames import PersistentFrame, can_persist, persistent_bytes
from ..runtime.ports import Ports, ring_bytes
from ..runtime.store import Rank
from ..runtime.worker import Runtime
from ..transports.votes import ballots

_SORTING_COPIES = 3
"""A sort holds this many copies of each value and its index at once."""


class LoadedPlan(NamedTuple):
    frame: Frame
    ports: Ports | None
    nbytes: int
    analysed: Mapping[Analysis, Analysed]
    """The kernels hold their addresses, so these must outlive the run."""


def run(
    rank: Rank[Runtime],
    plan: Plan,
    keys: Mapping[int, str],
    schedule: Schedule | None,
    fetch: Sequence[int],
    *given: Any,
) -> dict[int, Piece]:
    """Runs a plan, keeps the outputs that have a key, and returns those to `fetch`.

    Each input is given as the rank's part of a host array, a kept value's key, or a function.
    """
    runtime, gang, transport = rank
    assert transport
    gang.activity.switch("copy")
    frame, ports, nbytes, analysed = _load_on_every_rank(rank, plan, given)
    runtime.metrics.working_bytes += nbytes  # its host calls may use this engine too
    _note_share(rank, frame.executable, analysed)
    wanted = [plan.outputs[position] for position in fetch]
    saving = schedule and Checkpoints(schedule, rank, frame, ports)
    executor = Executor(frame, ports, runtime.device, runtime.streams, gang, transport, saving)
    try:
        gang.activity.switch("compute")
        with ports.open() if ports else nullcontext():
            executor.run(wanted)
    finally:
        gang.activity.switch("copy")
        gang.inbox.publish(None)
    runtime.metrics.working_bytes -= nbytes
    frame.executable.has_run = True
    for position, key in keys.items():
        runtime.arrays[key] = frame.kept(plan.outputs[position])
    fetched = frame.fetched(wanted)
    runtime.metrics.bytes_out += sum([array.nbytes for array in fetched])
    pieces = dict(zip(fetch, map(frame.piece, wanted, fetched), strict=True))
    if isinstance(frame, PersistentFrame):
        runtime.frames.put(frame)
    return pieces


def describe(rank: Rank[Runtime], plan: Plan, *given: Any) -> list[tuple[Any, ...]]:
    """Runs a plan's analyses. For each, returns its rows sent, received and made, and formats."""
    analyser, found = Analyser(rank), []
    for via in plan.analyses:
        analysed = analyser.needed(analyser.request(via, plan, given))
        formats = {name: part.description for name, part in analysed.parts.items()}
        facts = analysed.facts
        found.append((facts.sent.total, facts.received.total, facts.made, formats))
    return found


def locate(rank: Rank[Runtime], key: str) -> tuple[int, int]:
    """The address and the bytes of the rank's part of a resident array."""
    array = rank.store.fix_in_place(key)
    return rank.store.device.address(array), array.nbytes


def read(runtime: Runtime, key: str, var: Var, rank: int) -> np.ndarray:
    """A rank's part of a resident array, outside any gang."""
    with runtime.device.lock, runtime.device.active():
        return unflatten(runtime.on_host(key, rank), var, rank)


def read_block(runtime: Runtime, key: str) -> csr_array:
    """A copy of a rank's rows of a matrix, outside any gang, which a Dask task may change."""
    with runtime.device.lock, runtime.device.active():
        return runtime.rows(key).copy()


def _note_share(
    rank: Rank[Runtime], executable: Executable, analysed: Mapping[Analysis, Analysed]
) -> None:
    reading, metrics = rank.gang.activity.reading, rank.store.metrics
    entries = sum([each.entries for each in analysed.values()])
    share = executable.rows, entries, executable.halo_bytes
    reading.rows, reading.entries, reading.halo_bytes = share
    if entries or executable.plan.has_loops:
        metrics.rows, metrics.entries, metrics.halo_bytes = share


def _load_on_every_rank(rank: Rank[Runtime], plan: Plan, given: Sequence[Any]) -> LoadedPlan:
    """Loads a plan. No rank launches anything until all have their analyses and their memory."""
    (runtime, gang, transport), analyser = rank, Analyser(rank)
    assert transport
    requests = [analyser.request(via, plan, given) for via in plan.analyses]
    found = [runtime.evictable.get(request.key) for request in requests]
    runtime.metrics.matrix_hits += sum(bool(each and each.caches) for each in found)
    while True:
        missing = {at for at, analysed in enumerate(found) if not analysed}
        loaded = refusal = None
        try:
            if not missing:
                analysed: Any = dict(zip(plan.analyses, found, strict=True))
                loaded = _load(rank, plan, given, analysed)
        except OutOfMemory as error:
            refusal = str(error)
        if loaded and gang.size == 1:
            return loaded
        if ballots(runtime.device, gang, transport, [bool(loaded)]).all():
            assert loaded
            return loaded
        anywhere, refusals = zip(*gang.all_gather((missing, refusal)), strict=True)
        for message in filter(None, refusals):
            raise OutOfMemory(message)
        del loaded
        for at in sorted(set().union(*anywhere)):
            found[at] = analyser.build(requests[at])


def _inputs(rank: Rank[Runtime], plan: Plan, given: Sequence[Any]) -> tuple[list[Any], list[bool]]:
    """The inputs with keys replaced by values, and which are *loose*, in their own shape."""
    runtime, values, loose = rank.store, list(given), [False] * len(given)
    for at in plan.other_inputs:
        value = given[at]
        if not plan.inputs[at].is_array:
            continue
        if at in plan.unread:
            values[at] = None
        elif not isinstance(value, str):
            loose[at] = True
        elif snapshot := runtime.snapshots.get(value):
            runtime.evictable.use(snapshot)
            values[at], loose[at] = snapshot.nearest, True
        else:
            values[at] = runtime.on_device(runtime.held_as(value, rank.gang.rank))
        if loose[at] and isinstance(values[at], np.ndarray):
            runtime.metrics.bytes_in += values[at].nbytes
    return values, loose


def _load(
    rank: Rank[Runtime],
    plan: Plan,
    given: Sequence[Any],
    analysed: Mapping[Analysis, Analysed],
) -> LoadedPlan:
    """Compiles the plan's kernels, allocates its frame, and copies the inputs in."""
    runtime, gang = rank.store, rank.gang
    device, transfers = runtime.device, runtime.transfers
    executable = _executable(rank, plan, analysed)
    values, loose = _inputs(rank, plan, given)
    runtime.metrics.bytes_in += executable.emitted.scalars.nbytes

    def loaded(frame: Frame) -> LoadedPlan:
        ports = Ports(frame, device, transfers, gang) if plan.ports else None
        return LoadedPlan(frame, ports, needed, analysed)

    def persistent() -> LoadedPlan:
        frame = idle or PersistentFrame(executable, device, transfers, runtime.orders)
        frame.load(values, loose)
        return loaded(frame)

    def passing() -> LoadedPlan:
        return loaded(Frame.around(executable, device, transfers, runtime.orders, values, loose))

    idle, for_calls = runtime.frames.take(executable), _call_bytes(executable.plan, device)
    if gang.size == 1 and can_persist(executable):
        needed = persistent_bytes(executable) + for_calls
        if runtime.has_room(needed):
            return runtime.obtain("the plan", needed, persistent)
    idle, needed = None, bytes_needed(executable, gang.rank, loose) + for_calls
    return runtime.allocate("the plan", needed, passing)


def _executable(
    rank: Rank[Runtime], plan: Plan, analysed: Mapping[Analysis, Analysed]
) -> Executable:
    runtime, number = rank.store, rank.gang.rank

    def bind() -> Executable:
        _forget_the_dead(runtime)
        sizes = plan.sizes.on_rank(number, {via: each.facts for via, each in analysed.items()})
        signatures = [each.signature for each in analysed.values()]
        variants = runtime.emitted.get((plan.key, *signatures), list)
        emitted = next((variant for variant in variants if variant.serves(sizes)), None)
        if not emitted:
            with rank.gang.activity.spending("compile"):
                variants.append(emitted := Emitted(plan, runtime.device, sizes, analysed))
            runtime.evictable.changed(inf)  # cuSPARSE takes its workspaces now
        return Executable(emitted, plan, sizes)

    serials = [each.serial for each in analysed.values()]
    return runtime.executables.get((plan.key, plan.sizes, number, *serials), bind)


def _forget_the_dead(runtime: Runtime) -> None:
    """Drops the graphs and frames of matrices that are gone, which would only hold memory."""
    if runtime.evictable.has_lost_some:
        runtime.evictable.has_lost_some = False
        living = {analysed.serial for _, analysed in runtime.evictable.items()}
        runtime.executables.discard(lambda key: not living.issuperset(key[3:]))
        runtime.frames.keep_only(runtime.executables.values())


def _call_bytes(plan: Plan, device: Device) -> int:
    """The bytes for a plan's feed and tap rings, and for the largest of its queues and sorts."""
    if not plan.calls:
        return 0
    queues = [
        working_bytes(call.op.recipe, plan.sizes.count(call.args[1]), device)
        + sum(plan.sizes.count(var) * var.dtype.itemsize for var in call.results)
        for call in plan.calls
        if isinstance(call.op, Consume)
    ]
    sorted_ = (call.args[0] for call in plan.calls if isinstance(call.op, Sort))
    sorts = [_SORTING_COPIES * plan.sizes.count(x) * (x.dtype.itemsize + 8) for x in sorted_]
    return ring_bytes(plan) + max(queues + sorts, default=0)
