"""Serves a running gang's feeds and taps from the client: a thread a feed, and one for the taps."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from gpuflow_workers.contract.errors import WorkerLost
from gpuflow_workers.contract.pieces import FeedEnded
from gpuflow_workers.contract.plan import Plan
from gpuflow_workers.devices.base import Device
from gpuflow_workers.runtime.checkpoints import Saved
from gpuflow_workers.support.arrays import is_cupy

from .backend import Backend
from .pieces import divided, joined
from .ports import End, Feeding, Tapping

Ask = Callable[[list[tuple[Any, ...]]], list[Any]]
"""Sends each rank's `Ports` its request, a method's name and arguments, and gives the answers."""


class PortThreads:
    def __init__(
        self, backend: Backend, plan: Plan, inputs: Sequence[Any], ends: Mapping[Any, End]
    ) -> None:
        self._backend, self._ranks = backend, backend.ranks
        self.ends = ports = {port: ends[inputs[port]] for port in plan.ports}
        self.has_ports = bool(ports)
        self._variables = {
            port: [*map(plan.sizes.var, call.carried)] for port, call in plan.ports.items()
        }
        self._feeds = {port: end for port, end in ports.items() if isinstance(end, Feeding)}
        self._endings: dict[int, Exception] = {}
        """The error that ended each feed. It is raised only if the loop asks for another item."""
        self._failures: list[BaseException] = []
        self._is_over = False
        self._firing = threading.Lock()
        self._tap_error: BaseException | None = None
        self.on_checkpoint: Callable[[list[Saved]], None] | None = None
        """Takes each rank's part of a checkpoint, on a cluster."""

    @property
    def failure(self) -> BaseException | None:
        return self._failures[0] if self._failures else None

    def start(self, ask: Ask, abort: Callable[[], None], device: Device | None = None) -> None:
        """Starts the threads. `device` is the gang's, if that is in this process."""

        def serve(work: Callable[..., None], *args: Any) -> None:
            self._backend.sync_order.mark_as_port_thread()
            try:
                with device.selected() if device else nullcontext():  # a thread starts on GPU 0
                    work(ask, *args)
            except BaseException as error:
                if not self._is_over:
                    self._failures.append(error)
                    abort()

        work: list[tuple[Any, ...]] = [(self._feed, port, device) for port in self._feeds]
        work += [(self._tap,)] * (len(self._feeds) < len(self.ends))
        for args in work:
            # A daemon, since a feed may be waiting for an item that the loop will never need.
            threading.Thread(target=serve, args=args, name="gpuflow-port", daemon=True).start()

    def _feed(self, ask: Ask, port: int, device: Device | None) -> None:
        feeding = self._feeds[port]
        for number in feeding.numbers():
            is_wanted = feeding.reads_ahead or all(ask([("await_demand", port)] * self._ranks))
            if self._is_over or not is_wanted:
                return
            try:
                item = feeding.item(number)
            except Exception as error:
                self._endings[port] = error
                ask([("put", port, None)] * self._ranks)
                return
            item = [
                x.get() if is_cupy(x) and not (device and device.can_read(x)) else x for x in item
            ]
            pairs = zip(item, self._variables[port], strict=True)
            by_rank = zip(*(divided(x, var, self._ranks) for x, var in pairs), strict=True)
            if self._is_over or not all(ask([("put", port, rows) for rows in by_rank])):
                return

    def _tap(self, ask: Ask) -> None:
        taps = {at: end.in_order() for at, end in self.ends.items() if isinstance(end, Tapping)}
        while all(parts := ask([("take",)] * self._ranks)):
            port = parts[0].port
            by_variable = zip(*(part.pieces for part in parts), strict=True)
            pairs = zip(by_variable, self._variables[port], strict=True)
            arrays = [joined([p for p in own if p], var)[()] for own, var in pairs]
            with self._firing:
                if self._is_over:
                    return
                try:
                    taps[port](*arrays)
                except BaseException as error:
                    self._tap_error = error
                    raise
            del arrays, parts

    def settle(self) -> None:
        """Waits for any tap that is firing, and raises its error, before another gang goes on."""
        with self._firing:
            error, self._tap_error = self._tap_error, None
        if error:
            raise error

    def finish(self) -> None:
        self._is_over = True

    def raise_cause_of(self, error: BaseException) -> None:
        """Ends the threads after a gang's failure, and raises their error if that caused it."""
        self._is_over = True
        if isinstance(error, FeedEnded):
            raise self._endings.pop(error.port) from None
        if self._failures and isinstance(error, Exception) and not isinstance(error, WorkerLost):
            raise self._failures.pop(0) from None
