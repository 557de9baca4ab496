"""The steps of a plan that the host drives, on one rank."""

from collections.abc import Callable
from math import inf
from typing import Any

from ..contract.host_calls import call_on_blocks, call_on_host
from ..contract.ir import Var
from ..contract.ops.calls import Feed, Host, MapBlocks, Tap
from ..contract.ops.sorts import Sort
from ..contract.plan import HostCall
from ..devices.base import Device, Event
from ..language.operations import Consume
from ..language.units import Recipe
from ..parts.queue import OrderedQueue, Share, capacity_for
from ..primitives.communicator import Budget, Communicator
from ..primitives.sorting import sorted_together
from ..transports.base import Transport
from ..transports.gang import Gang
from .frame import Frame
from .ports import Ports


class HostSteps:
    def __init__(
        self,
        frame: Frame,
        ports: Ports | None,
        device: Device,
        gang: Gang,
        transport: Transport,
        drain: Callable[[], None],
        scalar: Callable[[Var], Any],
        is_in_loop: bool,
    ) -> None:
        self._frame, self._ports, self._device, self._gang = frame, ports, device, gang
        self._drain, self._scalar = drain, scalar
        self._metrics, self._activity = device.metrics, gang.activity
        self._is_in_loop, self._transport = is_in_loop, transport

    def perform(self, call: HostCall) -> None:
        """Performs a host call. After a failed check it only zeroes the results."""
        if call.status and self._scalar(call.status):
            for var in call.results:
                self._frame.clear(var)
            return
        match call.op:
            case Feed():
                assert self._ports
                self._ports.receive(call)
            case Tap(conditional):
                self._tap(call, conditional)
            case Host():
                self._on_host(call)
            case MapBlocks() as op:
                self._map_blocks(call, op)
            case Sort() as op:
                self._sort(call, op)
            case Consume() as op:
                self._consume(call, op)

    def _tap(self, call: HostCall, conditional: bool) -> None:
        if (
            self._frame.executable.emitted.checked
        ):  # the user must not see what follows a kernel's fault
            self._drain()
        if not conditional or self._scalar(call.args[1]):
            assert self._ports
            self._ports.send(call)

    def _on_host(self, call: HostCall) -> None:
        self._drain()
        if self._gang.rank:
            values = self._gang.broadcast(None)
        else:
            args, results = self._frame.read(call.args[1:]), [*map(self._frame.typed, call.results)]
            self._metrics.bytes_out += sum(arg.nbytes for arg in args)
            with self._activity.spending("host"):
                values = call_on_host(self._frame[call.args[0]], args, results)
            self._gang.broadcast(values)
        for var, value in zip(call.results, values, strict=True):
            self._frame.write(var, value)
            self._metrics.bytes_in += value.nbytes

    def _map_blocks(self, call: HostCall, op: MapBlocks) -> None:
        frame, (function, *args) = self._frame, call.args
        targets = list(map(frame.view, call.results))
        if len(targets[0]):
            self._drain()
            copy = frame.copy_of if op.keeps_order else lambda var: frame.view(var).copy()
            blocks = [copy(v) if v.shape else self._scalar(v) for v in args]
            with self._activity.spending("host"):
                call_on_blocks(frame[function], blocks, targets, self._device.xp)

    def _sort(self, call: HostCall, op: Sort) -> None:
        frame, (x,), (result,) = self._frame, call.args, call.results
        own, split = frame.view(x), frame.typed(x).split
        if split and x.axis == op.axis and self._gang.size > 1:
            self._drain()
            comm = Communicator(self._device, inf, self._gang, self._transport, Budget())
            frame.view(result)[...] = sorted_together(comm, own, split)[op.gives_order]
        elif own.size:
            frame.view(result)[...] = op.of(own, self._device.xp)

    def _consume(self, call: HostCall, op: Consume) -> None:
        frame, (seed, ids, *args) = self._frame, call.args
        fields, shared = op.operands([frame.view(v) if v.shape else self._scalar(v) for v in args])
        hooks = self._wait, self._note_queue, self._gang.inbox.on_abort
        share = Share(int(self._scalar(seed)), frame[ids], *hooks)
        if id(call) not in (queues := frame.executable.queues):
            queues[id(call)] = self._queue(op.recipe)
        queue = queues[id(call)]
        if not self._is_in_loop:
            self._activity.begin_steps()
        self._metrics.queue_capacity = capacity_for(op.recipe, len(share.ids), self._device)
        try:
            done = queue.consume(fields, *shared, share=share)
        finally:
            self._metrics.queue_units = self._metrics.queue_capacity = 0
        for name, result in zip(op.written, call.results, strict=True):
            frame.view(result)[...] = done[name]
        self._metrics.unit_rounds += queue.stats.rounds
        self._metrics.unit_runs += queue.stats.runs

    def _queue(self, recipe: Recipe) -> OrderedQueue:
        """A new queue. Each run brings its seed, so 0 only keeps it from drawing the script's."""
        return OrderedQueue(
            recipe.step,
            scratch={name: (length, dtype) for name, length, dtype in recipe.scratch},
            capacity=recipe.capacity,
            steps_per_round=recipe.steps_per_round,
            max_steps=recipe.max_steps,
            seed=0,
            device=self._device,
        )

    def _note_queue(self, resident: int, finished: int, units: int) -> None:
        self._metrics.queue_units = resident
        if not self._is_in_loop:
            self._activity.reach(finished, units)

    def _wait(self, event: Event) -> None:
        event.synchronize()
        self._gang.inbox.raise_if_aborted()
