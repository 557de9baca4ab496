"""Cuts steps into segments, spreads independent ones over streams, and guesses a loop's cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from gpuflow_workers.contract.analyses import Formatted
from gpuflow_workers.contract.generic import collected
from gpuflow_workers.contract.ops.products import RowProduct
from gpuflow_workers.contract.ops.transfers import TransferOp
from gpuflow_workers.contract.plan import (
    Block,
    DeviceStep,
    HostCall,
    Kernel,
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
"""A pseudo-buffer that every transfer writes, so that all ranks run transfers in one order."""

_KERNEL_SECONDS = 3e-6
_TRANSFER_SECONDS = 20e-6


def schedule(steps: Sequence[Step], buffers: Buffers) -> Block:
    block: list[Segment | HostCall | Repeat] = []
    for on_device, run in groupby(steps, lambda step: isinstance(step, DeviceStep)):
        if on_device:
            block.append(_segment([s for s in run if isinstance(s, DeviceStep)], buffers))
            continue
        for step in run:
            assert isinstance(step, HostCall | FusedLoop)
            block.append(step if isinstance(step, HostCall) else _repeat(step, buffers))
    return tuple(block)


def _segment(steps: list[DeviceStep], buffers: Buffers) -> Segment:
    """Gives each step a stream: its latest predecessor's, unless another step has taken that."""
    placed: list[Placed] = []
    accesses: list[tuple[set[int], set[int]]] = []
    last_on: dict[int, int] = {}
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        reads, writes = ({buffers.of[var.id] for var in side} for side in (step.reads, step.writes))
        if isinstance(step, Transfer):
            writes.add(_TRANSPORT)
        written = {writer[buffer] for buffer in reads | writes if buffer in writer}
        before = sorted(written.union(*(readers.pop(buffer, ()) for buffer in writes)))
        writer.update(dict.fromkeys(writes, index))
        for buffer in reads - writes:
            readers[buffer].append(index)
        # A kernel can start beside its halo if it overwrites nothing that the transfer touches.
        halos = [i for i in before if isinstance(step, Kernel) and _brings_halo(steps[i], step)]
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
    halos = (e.result for e in step.equations if isinstance(e.op, TransferOp) and e.op.brings_halo)
    return any(reader is None or halo in reader.reads for halo in halos)


def _repeat(loop: FusedLoop, buffers: Buffers) -> Repeat:
    body = schedule(loop.steps, buffers)
    op, steps = loop.loop, list(steps_of(body))
    inputs = op.body.inputs
    swaps = tuple(buffers.swaps[var.id] for var in inputs if var.id in buffers.swaps)
    state, captured = inputs[: op.carried], inputs[op.carried + op.hoisted :]
    gauges = dict(zip(op.gauges, state[1:], strict=False))
    waits = (_TRANSFER_SECONDS if isinstance(s, Transfer) else _KERNEL_SECONDS for s in steps)
    traffic = collected(nbytes for step in steps for nbytes in _traffic(step))
    latency = max(sum(waits), _KERNEL_SECONDS)
    return Repeat(body, state[0], swaps, op.path, state, captured, gauges, latency, traffic)


def _traffic(step: DeviceStep) -> Iterator[int]:
    """Estimates the bytes that a step moves. The estimate affects no result."""
    if not isinstance(step, Transfer):
        yield from (var.size * var.dtype.itemsize for var in step.reads + step.writes if var.split)
    for equation in step.equations:
        if isinstance(op := equation.op, RowProduct) and isinstance(op.via, Formatted):
            yield 8 * op.via.rows.partition.entries.total
