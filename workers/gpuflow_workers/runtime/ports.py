"""A rank's ends of its feeds and taps: rings of buffers between the loop and the client.

The client's threads fill a feed's buffers and empty a tap's, on the transfer streams, while the
loop runs. The loop only copies on the device, and waits if its ring is empty or full.

Items and taps travel between the client and the ranks as jobs do. A rank ends only when the client
has asked for the tap after its last one, which shows that the last was dealt with.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..contract.ir import Var
from ..contract.ops.calls import Tap
from ..contract.pieces import FeedEnded, Piece, unflatten
from ..contract.plan import HostCall, Plan
from ..devices.base import Device, Event
from ..parts.transfers import Transfers
from ..transports.gang import Gang
from .frame import Frame

RING = 3


class Tapped(NamedTuple):
    port: int
    pieces: list[Piece | None]
    """Only rank 0 sends what is replicated."""


@dataclass
class _Slot:
    arrays: list[Any]
    copies: list[Event]
    """The events of the latest copies to or from it."""

    def settle(self) -> None:
        for copy in self.copies:
            copy.synchronize()


def ring_bytes(plan: Plan) -> int:
    carried = (var for call in plan.ports.values() for var in call.carried)
    return RING * sum(plan.sizes.count(var) * var.dtype.itemsize for var in carried)


class Ports:
    def __init__(self, frame: Frame, device: Device, transfers: Transfers, gang: Gang) -> None:
        self._frame, self._device, self._transfers, self._gang = frame, device, transfers, gang
        self._calls = frame.executable.plan.ports
        self._changed = threading.Condition()
        self._free = {
            port: deque(self._new_slot(call.carried) for _ in range(RING))
            for port, call in self._calls.items()
        }
        self._fed: dict[int, deque[_Slot | None]] = {port: deque() for port in self._calls}
        self._tapped: deque[tuple[int, _Slot]] = deque()
        self._client_waits = not any(isinstance(call.op, Tap) for call in self._calls.values())
        self._closed = False
        self.passed = dict.fromkeys(self._calls, 0)
        """How many items and taps the loop has taken or given at each port."""
        self._wanted: int | None = None
        """The feed whose item the loop is waiting for."""

    def _new_slot(self, variables: Sequence[Var]) -> _Slot:
        device, sizes = self._device, self._frame.executable.sizes
        arrays = [device.empty(sizes.count(var), var.dtype) for var in variables]
        return _Slot(arrays, [device.mark(device.stream)])

    @contextmanager
    def open(self) -> Iterator[None]:
        """Serves the client while the loop runs. The inbox outlives this, so it holds it weakly."""
        inbox, close = self._gang.inbox, weakref.WeakMethod(self._close)
        inbox.on_abort(lambda: (method := close()) and method())
        inbox.publish(self)
        try:
            yield
        finally:
            inbox.publish(None)
            self._close()
            # An item that was read ahead in vain may still be on its way into a ring.
            for slot in filter(None, chain(*self._fed.values())):
                slot.settle()

    def _close(self) -> None:
        with self._changed:
            self._closed = True
            self._notify()

    def _notify(self) -> None:
        metrics, is_open = self._device.metrics, not self._closed
        metrics.feed_items = is_open * sum(slot is not None for slot in chain(*self._fed.values()))
        metrics.tap_items = is_open * len(self._tapped)
        self._changed.notify_all()

    # The client's side. Once the run is over, however it ended, these do nothing.

    def await_demand(self, port: int) -> bool:
        """Waits until the loop needs an item that it has not been given."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or (self._wanted == port and not self._fed[port])
            )
            return not self._closed

    def put(self, port: int, item: Sequence[Any] | None) -> bool:
        """Takes the rank's rows of a feed's next item, or None for its end."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or item is None or self._free[port])
            if self._closed:
                return False
            slot = None if item is None else self._free[port].popleft()
        if slot and item is not None:
            slot.settle()
            for target, rows in zip(slot.arrays, item, strict=True):
                slot.copies += self._transfers.start_sending(target, rows.ravel())
        with self._changed:
            if not self._closed:
                self._fed[port].append(slot)
                self._notify()
                return True
        if slot:
            slot.settle()
        return False

    def take(self) -> Tapped | None:
        """The next tap. Asking for it also says that the one before has been dealt with."""
        with self._changed:
            self._client_waits = True
            self._notify()
            self._changed.wait_for(lambda: self._closed or self._tapped)
            if self._closed:
                return None
            self._client_waits = False
            port, slot = self._tapped.popleft()
        slot.settle()
        if self._gang.inbox.is_aborted:  # an abort ends NCCL's kernels with their work undone
            return None
        pieces = list(map(self._piece, self._calls[port].carried, slot.arrays))
        with self._changed:
            self._free[port].append(slot)
            self._notify()
        return Tapped(port, pieces)

    def _piece(self, var: Var, array: Any) -> Piece | None:
        if self._gang.rank and not var.split:
            return None
        host = np.empty(array.shape, array.dtype)
        self._transfers.fetch(host, array)
        self._device.metrics.bytes_out += host.nbytes
        return self._frame.piece(var, unflatten(host, self._frame.typed(var), self._gang.rank))

    # The loop's side.

    def receive(self, call: HostCall) -> None:
        device, frame, port = self._device, self._frame, self._port(call)
        with self._changed:
            self._wanted = port
            self._changed.notify_all()
            self._await(lambda: self._fed[port], "feed")
            slot, self._wanted = self._fed[port].popleft(), None
        if slot is None:
            raise FeedEnded(port)
        self.passed[port] += 1
        for copy in slot.copies:
            device.stream.wait_event(copy)
        for var, array in zip(call.results, slot.arrays, strict=True):
            if len(var.shape) < 2:
                device.copy(frame.address(var), device.address(array), array.nbytes)
            else:  # it came row by row, and a device transposes faster than a host
                target = frame.view(var)
                target[...] = array.reshape(target.shape)
            device.metrics.bytes_in += array.nbytes
        slot.copies = [device.mark(device.stream)]
        with self._changed:
            self._free[port].append(slot)
            self._notify()

    def send(self, call: HostCall) -> None:
        device, port = self._device, self._port(call)
        self._await(lambda: self._free[port], "tap")
        slot = self._free[port].popleft()
        self.passed[port] += 1
        for var, array in zip(call.carried, slot.arrays, strict=True):
            device.copy(device.address(array), self._frame.address(var), array.nbytes)
        slot.copies = [device.mark(device.stream)]
        with self._changed:
            self._tapped.append((port, slot))
            self._notify()

    def flush(self) -> None:
        """Waits until the client has dealt with every tap."""
        self._await(lambda: self._client_waits and not self._tapped, "tap")

    def _port(self, call: HostCall) -> int:
        return self._frame.executable.plan.buffer_of[call.args[0].id]

    def _await(self, ready: Callable[[], Any], whom: str) -> None:
        gang = self._gang
        patience = min(gang.timeout, threading.TIMEOUT_MAX)
        with self._changed:
            while not (self._closed or ready()):
                with gang.activity.spending(whom):
                    if not self._changed.wait(patience):
                        raise gang.timed_out(f"a {whom}")
        gang.inbox.raise_if_aborted()
