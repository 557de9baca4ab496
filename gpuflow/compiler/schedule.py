"""Cuts steps into segments, spreads independent ones over streams, and sizes replayed runs."""

from collections.abc import Sequence
from itertools import groupby

from gpuflow_workers.contract.ir import Halo, Product
from gpuflow_workers.contract.plan import (
    Block,
    DeviceStep,
    HostCall,
    Placed,
    Repeat,
    Segment,
    Transfer,
    steps_of,
)

from .buffers import Buffers
from .fuse import FusedLoop, Step

_STREAMS = 4
_HALO_STREAM = _STREAMS
_TRANSPORT = -1
"""Stands for a buffer that every transfer writes, so all ranks run them in one order."""

# A run should outlast the host's turn between runs. A longer one wastes launches when it ends.
_RUN_SECONDS = 500e-6
_LONGEST_RUN = 32
_BYTES_PER_SECOND = 3e12
_KERNEL_SECONDS = 3e-6
_TRANSFER_SECONDS = 20e-6


def schedule(steps: Sequence[Step], buffers: Buffers, ranks: int) -> Block:
    block: list[Segment | HostCall | Repeat] = []
    for on_device, run in groupby(steps, lambda step: isinstance(step, DeviceStep)):
        if on_device:
            block.append(_segment([s for s in run if isinstance(s, DeviceStep)], buffers))
            continue
        for step in run:
            assert isinstance(step, HostCall | FusedLoop)
            block.append(step if isinstance(step, HostCall) else _repeat(step, buffers, ranks))
    return tuple(block)


def _segment(steps: list[DeviceStep], buffers: Buffers) -> Segment:
    """A step follows its latest predecessor on that one's stream, unless another already has."""
    placed: list[Placed] = []
    accesses: list[tuple[set[int], set[int]]] = []
    last_on: dict[int, int] = {}
    for index, step in enumerate(steps):
        reads, writes = ({buffers.of[var.id] for var in side} for side in (step.reads, step.writes))
        if isinstance(step, Transfer):
            writes.add(_TRANSPORT)
        before = [i for i, (r, w) in enumerate(accesses) if w & (reads | writes) or r & writes]
        # A kernel can start beside its halo if it overwrites nothing that the transfer touches.
        halos = [i for i in before if _brings_halo(steps[i], step)]
        beside = next((i for i in reversed(halos) if not writes & set().union(*accesses[i])), None)
        before = [i for i in before if i != beside]
        open_ended = [placed[i].stream for i in before if last_on.get(placed[i].stream) == i]
        if _brings_halo(step):
            stream = _HALO_STREAM
        elif open_ended:
            stream = open_ended[-1]
        else:
            stream = (
                len(last_on) if len(last_on) < _STREAMS else min(last_on, key=last_on.__getitem__)
            )
        latest = {placed[i].stream: i for i in before if placed[i].stream != stream}
        placed.append(Placed(step, stream, tuple(latest.values()), beside))
        accesses.append((reads, writes))
        if stream != _HALO_STREAM:
            last_on[stream] = index
    return Segment(tuple(placed))


def _brings_halo(step: DeviceStep, reader: DeviceStep | None = None) -> bool:
    halos = (equation.result for equation in step.equations if isinstance(equation.op, Halo))
    return any(reader is None or halo in reader.reads for halo in halos)


def _repeat(loop: FusedLoop, buffers: Buffers, ranks: int) -> Repeat:
    body = schedule(loop.steps, buffers, ranks)
    op = loop.equation.op
    inputs = op.body.inputs
    swaps = tuple(buffers.swaps[var.id] for var in inputs if var.id in buffers.swaps)
    seconds = sum(_seconds(step, ranks) for step in steps_of(body))
    pairs = max(1, min(int(_RUN_SECONDS / max(seconds, _KERNEL_SECONDS)), _LONGEST_RUN) // 2)
    state, captured = inputs[: op.carried], inputs[op.carried :]
    gauges = dict(zip(op.gauges, state[1:], strict=False))
    return Repeat(body, state[0], swaps, 2 * pairs, op.path, state, captured, gauges, seconds)


def _seconds(step: DeviceStep, ranks: int) -> float:
    """A rough guess, for a GPU. It affects no result."""
    if isinstance(step, Transfer):
        return _TRANSFER_SECONDS
    nbytes = sum(var.size * var.dtype.itemsize for var in step.reads + step.writes if var.split)
    for equation in step.equations:
        if isinstance(equation.op, Product) and (partition := equation.args[0].partition):
            nbytes += 8 * partition.nnz * ("inner" in equation.op.parts)
    return _KERNEL_SECONDS + nbytes / ranks / _BYTES_PER_SECOND
