"""Runs a plan on one rank."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .checkpoints import Checkpoints, Schedule
from .codegen.source import LibraryCall, Routine
from .devices.base import Device, Event, Recording
from .errors import WorkerLost
from .executable import KEPT_GRAPHS
from .frame import Frame
from .gang import Gang
from .host_steps import HostSteps
from .ir import Var
from .kernels.faults import raise_fault
from .lru import Recent
from .messages import messages
from .plan import Block, HostCall, Repeat, Segment, Transfer
from .ports import Ports
from .replay import Reports
from .streams import StreamPool
from .transports.base import Transport


class Executor:
    def __init__(
        self,
        frame: Frame,
        ports: Ports,
        device: Device,
        streams: StreamPool,
        gang: Gang,
        transport: Transport,
        schedule: Schedule | None,
    ) -> None:
        self._executable = executable = frame.executable
        self._ports = ports
        self._frame = frame
        self._device = device
        self._metrics = device.metrics
        self._streams = streams
        self._gang = gang
        self._transport = transport
        self._limits = Reports(device, 1, transport.wait)
        self._cell = device.pinned(1, np.complex128)
        self._limit = frame.addresses[executable.limit.index]
        # NCCL's abort waits for the graphs that hold its calls, so those end with the gang.
        self._graphs: Recent[Recording] = (
            Recent(KEPT_GRAPHS) if gang.size > 1 else executable.graphs
        )
        self._capturing = False
        self._checkpoints = schedule and Checkpoints(schedule, frame, device, gang, transport)
        self._loops: list[Repeat] = []
        """Those that are running, from the outermost."""

    def run(self) -> None:
        try:
            self._run_and_flush()
        except BaseException as error:
            self._gang.inbox.abort(error)
            self._streams.wait_all()  # the frame must outlive the kernels that use it
            raise
        finally:
            del self._graphs

    def _run_and_flush(self) -> None:
        """Taps that have fired arrive even if the run then fails."""
        try:
            self._block(self._executable.plan.body, repeated=False)
            self._drain()
        except Exception as error:
            if not isinstance(error, WorkerLost):
                self._ports.flush()
            raise
        self._ports.flush()

    def _block(self, block: Block, repeated: bool) -> None:
        capturable = self._transport.capturable
        for item in block:
            match item:
                case Segment() if repeated and item.is_capturable(capturable):
                    self._replay(item, 1, partial(self._segment, item))
                case Segment():
                    self._segment(item)
                case HostCall():
                    self._host_steps().perform(item)
                case Repeat((Segment() as segment,)) if item.is_replayable(capturable):
                    self._replay_loop(item, segment)
                case Repeat():
                    self._drive_loop(item)

    def _host_steps(self) -> HostSteps:
        """Not kept, since a cycle through its callbacks would keep the frame's memory."""
        frame, ports = self._frame, self._ports
        return HostSteps(frame, ports, self._device, self._gang, self._drain, self._scalar)

    def _segment(self, segment: Segment, limit: int = 0, position: int = 0) -> None:
        """Queues the steps on their streams, which fork from stream 0 and join it again."""
        streams, steps = self._streams, segment.steps
        side_streams = sorted({placed.stream for placed in steps} - {0})
        streams.grow(max(side_streams, default=0) + 1)
        awaited = {index for placed in steps for index in (*placed.after, placed.beside)}
        for stream in side_streams:
            streams.follow(stream, streams.record(0))
        events: dict[int, Event] = {}
        travelling: list[int] = []

        def end(index: int) -> None:
            if index in awaited:
                events[index] = streams.mark(steps[index].stream)

        def finish_transfer() -> None:
            if travelling:
                self._transport.finish(streams[steps[travelling[0]].stream])
                end(travelling.pop())

        for index, placed in enumerate(steps):
            step, stream = placed.step, streams[placed.stream]
            if placed.beside not in travelling:
                finish_transfer()
            for earlier in placed.after:
                streams.follow(placed.stream, events[earlier])
            if isinstance(step, Transfer):
                gang = self._gang
                self._transport.start(*messages(step, self._frame, gang.rank, gang.size), stream)
                travelling.append(index)
                continue
            early, late = self._executable.launches(step)
            self._launch(early, stream, limit, position)
            if placed.beside is not None:
                finish_transfer()
                streams.follow(placed.stream, events[placed.beside])
            self._launch(late, stream, limit, position)
            end(index)
        finish_transfer()
        for stream in side_streams:
            streams.follow(0, streams.record(stream))

    def _launch(
        self, routines: list[Routine | LibraryCall], stream: object, limit: int, position: int
    ) -> None:
        addresses = self._frame.addresses
        for routine in routines:
            known = routine.resolved(addresses)
            if isinstance(routine, LibraryCall):
                routine.function(known, stream)
            else:
                self._device.launch(routine, [limit, position, *known], stream)
            self._metrics.launches += not self._capturing

    def _replay(self, segment: Segment, iterations: int, launches: Callable[[], None]) -> None:
        """Launches a graph. It holds nothing but addresses, so they tell whether it is current."""

        def capture() -> Recording:
            self._metrics.graphs_captured += 1
            self._capturing = True
            graph = self._device.record(launches)
            self._capturing = False
            return graph

        addresses = [self._frame.addresses[b] for b in self._executable.buffers_named(segment)]
        self._gang.inbox.raise_if_aborted()
        self._graphs.get((id(segment), iterations, *addresses), capture).launch(self._device.stream)
        self._metrics.graphs_replayed += 1

    def _replay_loop(self, loop: Repeat, segment: Segment) -> None:
        """Every rank sees the same limits, and so launches the same number of runs."""
        device, executable, length = self._device, self._executable, loop.run_length
        checkpoints = self._checkpoints

        def one_run() -> None:
            for position in range(length):
                self._segment(segment, self._limit, position)
                self._frame.swap(loop.swaps)
            device.launch(executable.advance, [self._limit, length], device.stream)

        device.launch(
            executable.enter, [self._limit, 0, self._frame.address(loop.go)], device.stream
        )
        run = partial(self._replay, segment, length, one_run)

        def counted(limit: int) -> int:
            self._metrics.iterations += length + min(int(limit), 0)
            self._raise_fault()
            return limit

        while True:
            for (limit,) in self._limits.after_each(run, self._limit):
                if counted(limit) <= 0 or (checkpoints and checkpoints.count_turn()):
                    break
            # One more run is queued, and the loop may end within it.
            if limit <= 0 or (limit := counted(self._word(self._limit, np.int64))) <= 0:
                break
            assert checkpoints
            checkpoints.vote([*self._loops, loop], self._drain)
        if limit % 2:
            self._frame.swap(loop.swaps)

    def _drive_loop(self, loop: Repeat) -> None:
        innermost = not any(isinstance(item, Repeat) for item in loop.body)
        self._loops.append(loop)
        while self._scalar(loop.go):
            if self._checkpoints and self._checkpoints.count_turn():
                self._checkpoints.vote(self._loops, self._drain)
            self._block(loop.body, repeated=True)
            self._frame.swap(loop.swaps)
            self._metrics.iterations += innermost
        self._loops.pop()

    def _scalar(self, var: Var) -> Any:
        return self._word(self._frame.address(var), var.dtype)

    def _word(self, address: int, dtype: DTypeLike) -> Any:
        cell = self._cell.view(dtype)
        self._device.copy(cell.ctypes.data, address, cell.itemsize)
        self._drain()
        return cell[0]

    def _drain(self) -> None:
        self._transport.wait(self._streams.record(0))
        self._gang.inbox.raise_if_aborted()
        self._raise_fault()

    def _raise_fault(self) -> None:
        if faults := self._executable.faults:
            self._transport.wait(self._streams.record(0))
            words = self._device.to_host(self._frame.objects[faults.index])
            raise_fault(words, self._executable.checked)
