"""Runs a plan on one rank.

On one rank, a plan's first execution launches its kernels one by one on one stream, since a graph
might be used only once. A loop is captured if it goes on past its first few iterations.

A graph is reused when a later execution's buffers have the same addresses. A graph with NCCL calls
ends with its gang, because aborting a communicator waits for such graphs.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..codegen.costs import label
from ..codegen.ctext.source import Code, Routine
from ..contract.errors import WorkerLost
from ..contract.ir import Var
from ..contract.plan import (
    Block,
    DeviceStep,
    HostCall,
    Placed,
    Repeat,
    Segment,
    Transfer,
    run_length,
)
from ..devices.base import Device, Event, Recording
from ..devices.replay import first_runs, runs
from ..language.faults import raise_fault
from ..parts.streams import StreamPool
from ..support.lru import LRUCache
from ..transports.base import Transport
from ..transports.gang import Gang
from .checkpoints import Checkpoints
from .emitted import Launched
from .executable import KEPT_GRAPHS
from .frame import Frame
from .gauges import enter_loop, leave_loop, read_gauges
from .host_steps import HostSteps
from .messages import Route
from .ports import Ports
from .timeline import EARLY_END, END, LATE_START, START, Sampler, Stamps


class Executor:
    def __init__(
        self,
        frame: Frame,
        ports: Ports | None,
        device: Device,
        streams: StreamPool,
        gang: Gang,
        transport: Transport,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._executable = executable = frame.executable
        self._ports = ports
        self._frame = frame
        self._device = device
        self._metrics = device.metrics
        self._streams = streams
        self._gang = gang
        self._transport = transport
        self._activity = gang.activity
        self._limit = frame.addresses[executable.emitted.limit.index]
        stamps = (
            frame.addresses[executable.emitted.stamps.index] if executable.emitted.stamps else 0
        )
        self._sampler = sampler = Sampler(
            device, transport, gang.activity, stamps, executable.seconds
        )
        before = transport.waited() or 0
        gang.activity.exchanges_waited = lambda: (
            sampler.waited if (waited := transport.waited()) is None else waited - before
        )
        # NCCL's abort waits for the graphs that hold its calls, so those end with the gang.
        self._graphs: LRUCache[Recording] = (
            LRUCache(KEPT_GRAPHS) if gang.size > 1 else executable.graphs
        )
        self._capturing = False
        self._checkpoints = checkpoints
        self._loops: list[Repeat] = []
        """The running loops, from the outermost."""
        self._is_new = gang.size == 1 and not executable.has_run
        """Whether graphs might be used only once. Several ranks would need a vote to know that."""
        self._entered: set[int] = set()
        """The ids of the loops that have begun."""

    def run(self, wanted: Sequence[Var]) -> None:
        """Runs the plan. The `wanted` outputs will be fetched to the host."""
        stop_word = self._executable.emitted.stop_word
        try:
            with stop_word.armed(self._gang.inbox.on_abort) if stop_word else nullcontext():
                self._run_and_flush(wanted)
        except BaseException as error:
            self._gang.inbox.abort(error)
            self._streams.wait_all()  # the frame must outlive the kernels that use it
            raise
        finally:
            del self._graphs

    def _run_and_flush(self, wanted: Sequence[Var]) -> None:
        """Runs the plan's body. Taps that have fired are delivered even if the run then fails."""
        try:
            self._block(self._executable.plan.body, repeated=self._frame.has_run)
            self._frame.send_off(wanted)
            self._drain()
            self._sampler.collect()
        except Exception as error:
            if self._ports and not isinstance(error, WorkerLost):
                self._ports.flush()
            raise
        if self._ports:
            self._ports.flush()

    def _block(self, block: Block, repeated: bool, stamps: Stamps | None = None) -> None:
        capturable = self._transport.capturable
        for item in block:
            match item:
                case Segment():
                    launches = partial(self._segment, item, stamps=stamps)
                    if repeated and item.is_capturable(capturable):
                        self._replay(self._key(item, 1, stamps), launches)
                    else:
                        launches()
                    self._activity.reading.bytes_moved += self._executable.traffic[id(item)]
                case HostCall():
                    self._host_call(item, stamps)
                case Repeat():
                    self._loop(item)

    def _host_call(self, call: HostCall, stamps: Stamps | None) -> None:
        if stamps:
            stamps.take(call, START, self._device.stream)
        with self._device.named(label(call)):
            self._host_steps().perform(call)
        if stamps:
            stamps.take(call, END, self._device.stream)

    def _host_steps(self) -> HostSteps:
        """A new `HostSteps` each time, since a kept one's callbacks would be a reference cycle."""
        frame, ports = self._frame, self._ports
        steps = self._drain, self._scalar, bool(self._loops)
        return HostSteps(frame, ports, self._device, self._gang, self._transport, *steps)

    def _segment(
        self, segment: Segment, limit: int = 0, position: int = 0, stamps: Stamps | None = None
    ) -> None:
        # Outside a graph, the events between streams would only slow the host.
        is_in_turn = not segment.side_streams or (self._is_new and not self._capturing)
        if is_in_turn and not (stamps or segment.has_transfers):
            emitted, stream = self._executable.emitted, self._device.stream
            words = self._frame.addresses + self._executable.words
            for placed in segment.steps:
                step = id(placed.step)
                with emitted.ranges[step]:
                    self._launch(emitted.launches[step][1], words, stream, limit, position)
        else:
            self._on_streams(segment, limit, position, stamps)

    def _on_streams(
        self, segment: Segment, limit: int, position: int, stamps: Stamps | None
    ) -> None:
        """Queues the steps on their streams, which fork from stream 0 and join it again."""
        pool, steps, emitted = self._streams, segment.steps, self._executable.emitted
        side_streams, awaited = segment.side_streams, segment.awaited
        pool.grow(max(side_streams, default=0) + 1)
        # A CPU's side streams are threads, which on its one core would only get in the way.
        streams = list(pool) if self._device.threads > 1 else [self._device.stream] * len(pool)
        words = self._frame.addresses + self._executable.words
        for side in side_streams:
            pool.follow(side, pool.record(0))
        events: dict[int, Event] = {}
        travelling: list[int] = []

        def stamp(placed: Placed, which: int) -> None:
            if stamps:
                stamps.take(placed, which, streams[placed.stream], limit, position)

        def end(index: int) -> None:
            stamp(steps[index], END)
            if index in awaited:
                events[index] = pool.mark(steps[index].stream)

        def finish_transfer() -> None:
            placed = steps[travelling[0]]
            self._finish_transfer(placed.step, streams[placed.stream])
            end(travelling.pop())

        for index, placed in enumerate(steps):
            step, stream = placed.step, streams[placed.stream]
            if travelling and placed.beside not in travelling:
                finish_transfer()
            for earlier in placed.after:
                stream.wait_event(events[earlier])
            if stamps:
                stamp(placed, START)
            with emitted.ranges[id(step)]:
                if isinstance(step, Transfer):
                    self._start_transfer(step, stream)
                    travelling.append(index)
                    continue
                early, late = emitted.launches[id(step)]
                if early:
                    self._launch(early, words, stream, limit, position)
                if placed.beside is not None:
                    stamp(placed, EARLY_END)
                    if travelling:
                        finish_transfer()
                    stream.wait_event(events[placed.beside])
                    stamp(placed, LATE_START)
                self._launch(late, words, stream, limit, position)
            if stamps or index in awaited:
                end(index)
        if travelling:
            finish_transfer()
        for side in side_streams:
            pool.follow(0, pool.record(side))

    def _route(self, transfer: DeviceStep) -> Route:
        return self._executable.words[self._executable.emitted.routes[id(transfer)]]

    def _start_transfer(self, transfer: Transfer, stream: Any) -> None:
        (sent, received), addresses = self._route(transfer), self._frame.addresses
        sent.copy(self._device, addresses, stream, is_sent=True)
        self._transport.start(sent.messages(addresses), received.messages(addresses), stream)

    def _finish_transfer(self, transfer: DeviceStep, stream: Any) -> None:
        self._transport.finish(stream)
        received = self._route(transfer).received
        received.copy(self._device, self._frame.addresses, stream, is_sent=False)

    def _launch(
        self, launches: list[Launched], words: list[Any], stream: Any, limit: int, position: int
    ) -> None:
        for what, pick in launches:
            arguments = list(pick(words))
            if isinstance(what, Code):
                routine = Routine(what, (), arguments[0], arguments[1])
                arguments[:2] = limit, position
                self._device.launch(routine, arguments, stream)
            else:
                what(arguments[2:], stream)
        self._metrics.launches += 0 if self._capturing else len(launches)

    def _key(self, segment: Segment, iterations: int, stamps: Stamps | None) -> Hashable:
        """A graph's key. A graph holds only addresses, so those tell whether it can be reused."""
        addresses = self._executable.emitted.named[id(segment)](self._frame.addresses)
        return id(segment), iterations, stamps and stamps.address, addresses

    def _replay(self, key: Hashable, launches: Callable[[], None]) -> None:
        def capture() -> Recording:
            self._metrics.graphs_captured += 1
            self._capturing = True
            graph = self._device.record(launches)
            self._capturing = False
            return graph

        self._gang.inbox.raise_if_aborted()
        self._graphs.get(key, capture).launch(self._device.stream)
        self._metrics.graphs_replayed += 1

    def _loop(self, loop: Repeat) -> None:
        self._loops.append(loop)
        enter_loop(self._loops, self._activity)
        with self._device.named("loop"):
            match loop.body:
                case (Segment() as segment,) if loop.is_replayable(self._transport.capturable):
                    self._replay_loop(loop, segment)
                case _:
                    self._drive_loop(loop)
        leave_loop(self._loops, self._activity)
        self._loops.pop()

    def _replay_loop(self, loop: Repeat, segment: Segment) -> None:
        """Replays a loop in runs.

        Every rank sees the same limits, and so launches the same runs.
        """
        frame, checkpoints = self._frame, self._checkpoints
        history = {} if frame.iterations is None else frame.iterations
        usual = run_length(self._executable.seconds[id(loop)])
        coming = runs(usual, history.get(id(loop)))
        if self._is_new and id(loop) not in self._entered:
            coming = chain(first_runs(usual, len(segment.steps)), coming)
            self._entered.add(id(loop))
        queued: deque[tuple[int, int]] = deque()
        """The length of each run that is under way, and the number of its report."""
        history[id(loop)], is_vote_due, holds_back = 0, False, False
        self._enter(loop)
        while True:
            while not is_vote_due and len(queued) < 2 - holds_back:
                length, holds_back, is_direct = next(coming)
                self._queue_run(loop, segment, length, is_direct)
                queued.append((length, self._frame.reports.ask()))
            iterations, has_ended = self._await_run(loop, segment, *queued.popleft())
            history[id(loop)] += iterations
            if has_ended:
                return
            if checkpoints:
                is_vote_due = is_vote_due or checkpoints.count_turn()
                if is_vote_due and not queued:
                    checkpoints.vote(self._loops, self._drain)
                    is_vote_due = False

    def _enter(self, loop: Repeat) -> None:
        device, arguments = self._device, (self._limit, 0, self._frame.address(loop.go))
        launch = partial(device.launch, self._executable.emitted.enter, arguments, device.stream)
        if self._frame.has_run:
            self._replay(arguments, launch)
        else:
            launch()

    def _queue_run(self, loop: Repeat, segment: Segment, length: int, is_direct: bool) -> None:
        device, stamps = self._device, self._sampler.turn(loop, length)

        def launches() -> None:
            for position in range(length):
                # The first iteration of a new graph waits for the other ranks to capture theirs.
                self._segment(segment, self._limit, position, stamps if position == 1 else None)
                self._frame.swap(loop.swaps)
            device.launch(self._executable.emitted.advance, [self._limit, length], device.stream)

        if is_direct:
            launches()
        else:
            self._replay(self._key(segment, length, stamps), launches)
        if stamps:
            self._sampler.fetch(stamps)

    def _await_run(
        self, loop: Repeat, segment: Segment, length: int, report: int
    ) -> tuple[int, bool]:
        """Waits for a run. Returns how many iterations ran, and whether the loop has ended."""
        cells = self._frame.reports.get(report, self._transport.wait)
        limit = cells.item((self._limit - self._frame.first_cell) // 8)
        if limit <= 0 and limit % 2:
            self._frame.swap(loop.swaps)
        iterations = length + min(limit, 0)
        self._activity.reading.bytes_moved += iterations * self._executable.traffic[id(segment)]
        self._count(iterations, cells, is_innermost=True)
        self._raise_any_failure(cells)
        return iterations, limit <= 0

    def _drive_loop(self, loop: Repeat) -> None:
        is_innermost = not any(isinstance(item, Repeat) for item in loop.body)
        self._count(0, cells := self._read_cells(), is_innermost)
        while self._frame.number(cells, loop.go):
            if self._checkpoints and self._checkpoints.count_turn():
                self._checkpoints.vote(self._loops, self._drain)
            stamps = self._sampler.turn(loop, 1) if is_innermost else None
            self._block(loop.body, not self._is_new or id(loop) in self._entered, stamps)
            self._entered.add(id(loop))
            if stamps:
                self._sampler.fetch(stamps)
            self._frame.swap(loop.swaps)
            self._count(1, cells := self._read_cells(), is_innermost)

    def _count(self, iterations: int, cells: np.ndarray, is_innermost: bool) -> None:
        self._metrics.iterations += iterations * is_innermost
        self._activity.reading.iterations += iterations * is_innermost
        read_gauges(self._loops, iterations, self._frame, cells, self._activity)

    def _scalar(self, var: Var) -> Any:
        return self._frame.scalar(self._read_cells(), var)

    def _read_cells(self) -> np.ndarray:
        """All the scalars, once the queued work has ended. A later call overwrites them."""
        cells = self._frame.reports.get(self._frame.reports.ask(), self._transport.wait)
        self._raise_any_failure(cells)
        return cells

    def _drain(self) -> None:
        self._transport.wait(self._streams.record(0))
        self._gang.inbox.raise_if_aborted()
        if self._executable.emitted.fault:
            self._read_cells()

    def _raise_any_failure(self, cells: np.ndarray) -> None:
        self._gang.inbox.raise_if_aborted()
        if faults := self._executable.emitted.fault:
            words = cells[(self._frame.addresses[faults.index] - self._frame.first_cell) // 8 :]
            if words[0]:
                self._transport.wait(self._streams.record(0))  # for a run that is still queued
                raise_fault(words, self._executable.emitted.checked)
