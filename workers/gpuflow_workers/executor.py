"""Runs a plan on one rank."""

from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from .codegen.source import Buffer, LibraryCall, Routine
from .devices.base import Device, Event, Recording
from .executable import KEPT_GRAPHS, Executable
from .frame import Frame
from .gang import Gang
from .host_calls import call_on_host
from .ir import Var
from .lru import Recent
from .messages import messages
from .plan import Block, HostCall, Repeat, Segment, Transfer
from .streams import StreamPool
from .transports.base import Transport


class Executor:
    def __init__(
        self,
        executable: Executable,
        frame: Frame,
        device: Device,
        streams: StreamPool,
        gang: Gang,
        transport: Transport,
    ) -> None:
        self._executable = executable
        self._frame = frame
        self._device = device
        self._metrics = device.metrics
        self._streams = streams
        self._gang = gang
        self._transport = transport
        self._limits = device.pinned(2, np.int64)
        self._limit = frame.addresses[executable.limit.index]
        # NCCL's abort waits for the graphs that hold its calls, so those end with the gang.
        self._graphs: Recent[Recording] = (
            Recent(KEPT_GRAPHS) if gang.size > 1 else executable.graphs
        )
        self._capturing = False
        self._travelling: object = None
        """The stream of a transfer that has started and not finished."""

    def run(self) -> None:
        try:
            self._block(self._executable.plan.body, repeated=False)
            self._drain()
        except BaseException as error:
            self._gang.inbox.abort(error)
            self._streams.wait_all()  # the frame must outlive the kernels that use it
            raise
        finally:
            del self._graphs

    def _block(self, block: Block, repeated: bool) -> None:
        capturable = self._transport.capturable
        for item in block:
            match item:
                case Segment() if repeated and item.is_capturable(capturable):
                    self._replay(item, 1, partial(self._segment, item))
                case Segment():
                    self._segment(item)
                case HostCall():
                    self._host_call(item)
                case Repeat((Segment() as segment,)) if item.is_replayable(capturable):
                    self._replay_loop(item, segment)
                case Repeat():
                    self._drive_loop(item)

    def _segment(self, segment: Segment, limit: int = 0, position: int = 0) -> None:
        """Queues the steps on their streams, which fork from stream 0 and join it again."""
        streams = self._streams
        side_streams = sorted({placed.stream for placed in segment.steps} - {0})
        awaited = {index for placed in segment.steps for index in (*placed.after, placed.beside)}
        for stream in side_streams:
            streams.follow(stream, streams.record(0))
        events: dict[int, Event] = {}
        for index, placed in enumerate(segment.steps):
            step, stream = placed.step, streams[placed.stream]
            if placed.beside is None:
                self._finish_transfer()
            for earlier in placed.after:
                streams.follow(placed.stream, events[earlier])
            if isinstance(step, Transfer):
                gang = self._gang
                self._transport.start(*messages(step, self._frame, gang.rank, gang.size), stream)
                self._travelling = stream
            else:
                early, late = self._executable.launches(step)
                self._launch(early, stream, limit, position)
                if placed.beside is not None:
                    self._finish_transfer()
                    streams.follow(placed.stream, events[placed.beside])
                self._launch(late, stream, limit, position)
            if index in awaited:
                events[index] = streams.record(placed.stream)
        self._finish_transfer()
        for stream in side_streams:
            streams.follow(0, streams.record(stream))

    def _finish_transfer(self) -> None:
        if self._travelling is not None:
            self._transport.finish(self._travelling)
            self._travelling = None

    def _launch(
        self, routines: list[Routine | LibraryCall], stream: object, limit: int, position: int
    ) -> None:
        addresses = self._frame.addresses
        for routine in routines:
            known = [addresses[a.index] if isinstance(a, Buffer) else a for a in routine.arguments]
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
        """Keeps one run queued behind the one that it waits for, so the device never idles.

        Every rank sees the same limits, and so launches the same number of runs.
        """
        device, executable, length = self._device, self._executable, loop.run_length

        def one_run() -> None:
            for position in range(length):
                self._segment(segment, self._limit, position)
                self._frame.swap(loop.swaps)
            device.launch(executable.advance, [self._limit, length], device.stream)

        def launch_run(run: int) -> Event:
            self._replay(segment, length, one_run)
            device.copy(self._limits.ctypes.data + 8 * (run % 2), self._limit, 8)
            return self._streams.record(0)

        device.launch(
            executable.enter, [self._limit, 0, self._frame.address(loop.go)], device.stream
        )
        ended = launch_run(0)
        for run in count():
            waited, ended = ended, launch_run(run + 1)
            self._transport.wait(waited)
            limit = int(self._limits[run % 2])
            self._metrics.iterations += length + min(limit, 0)
            if limit <= 0:
                break
        if limit % 2:
            self._frame.swap(loop.swaps)

    def _drive_loop(self, loop: Repeat) -> None:
        innermost = not any(isinstance(item, Repeat) for item in loop.body)
        while self._is_true(loop.go):
            self._block(loop.body, repeated=True)
            self._frame.swap(loop.swaps)
            self._metrics.iterations += innermost

    def _host_call(self, call: HostCall) -> None:
        self._drain()
        if call.status and self._frame.read([call.status])[0]:
            values = [np.zeros(var.shape, var.dtype) for var in call.results]
        elif self._gang.rank:
            values = self._gang.broadcast(None)
        else:
            args = self._frame.read(call.args)
            self._metrics.bytes_out += sum(arg.nbytes for arg in args)
            values = call_on_host(self._frame[call.function], args, call.results)
            self._gang.broadcast(values)
        for var, value in zip(call.results, values, strict=True):
            self._frame.write(var, value)
            self._metrics.bytes_in += value.nbytes

    def _is_true(self, flag: Var) -> bool:
        self._drain()
        return bool(self._frame.read([flag])[0])

    def _drain(self) -> None:
        self._transport.wait(self._streams.record(0))
        self._gang.inbox.raise_if_aborted()
