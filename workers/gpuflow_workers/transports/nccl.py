"""Exchanges over NCCL, from device to device, inside replayed graphs."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..contract.errors import Unreachable
from ..devices.base import Device, Event
from .base import Message, Transport
from .gang import Gang
from .nccl_ffi import Handle, NcclError, unique_id

_SPIN_SECONDS = 0.002
_NAP_SECONDS = 0.0001
_ABORT_SECONDS = 10
_TELLING_SECONDS = 5
"""A peer that fails or dies breaks its links too, and the scheduler will say more than NCCL can."""
_CURE = "start the workers with NCCL_DEBUG=WARN to see why, or set gpuflow.transport to comms"


class NCCLCommunicator:
    """Outlives a gang, because making one takes seconds. An aborted one is never used again."""

    def __init__(self, device: Device, gang: Gang) -> None:
        self._device = device
        self._handle = Handle()
        self._lock = threading.Lock()
        self._aborting: threading.Thread | None = None
        # Registering each capture's buffers with the network can hang NCCL (its issue 2389).
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        # Only collectives use NVLink SHARP, yet NCCL fails to start if it cannot be set up.
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        try:
            with device.active():
                self._connect(gang)
        except BaseException as error:
            self.abort()  # or NCCL would wait for a lost peer for ever
            if isinstance(error, NcclError):
                raise Unreachable(f"NCCL cannot join the workers: {error}; {_CURE}") from error
            raise

    def _connect(self, gang: Gang) -> None:
        identity = gang.broadcast(unique_id() if gang.rank == 0 else None)
        self._handle.join(identity, gang.size, gang.rank)
        _poll(self._handle.is_ready, gang)
        self._warm_up(gang)

    def _warm_up(self, gang: Gang) -> None:
        """Two ranks connect on their first message, which must come before any capture."""
        stream = self._device.new_stream()
        with stream:
            self._scratch = self._device.empty(2 * gang.size, "int64")  # an abort must not free it
        at = self._device.address(self._scratch)
        sends = [Message(peer, at + 16 * peer, 8) for peer in range(gang.size)]
        receives = [Message(peer, at + 16 * peer + 8, 8) for peer in range(gang.size)]
        self._handle.exchange(sends, receives, stream.ptr)
        _poll(lambda: self._handle.is_ready() and stream.done, gang)
        del self._scratch

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message], stream: Any) -> None:
        """Returns once the kernel is queued. That waits for no peer, since all are connected."""
        with self._lock:
            if not self._aborting:
                self._handle.exchange(sends, receives, stream.ptr)
                while not self._handle.is_ready():
                    os.sched_yield()

    def fault(self) -> str:
        """The error of a broken link, or "". NCCL must be asked, since its kernels just wait."""
        with self._lock:
            try:
                if not self._aborting:
                    self._handle.is_ready()
            except NcclError as error:
                return str(error)
        return ""

    def abort(self) -> None:
        """Frees the stream at once. NCCL's call returns only when its graphs are dropped."""
        if not self._aborting:
            self._aborting = threading.Thread(target=self._abort, daemon=True)
            self._aborting.start()

    def _abort(self) -> None:
        with self._lock:
            handle, self._handle = self._handle, Handle()
        with self._device.active():
            handle.abort()

    def close(self) -> None:
        self.abort()
        assert self._aborting
        self._aborting.join(_ABORT_SECONDS)


class NCCLTransport(Transport):
    capturable = True
    is_in_step = True

    def __init__(self, communicator: NCCLCommunicator, gang: Gang) -> None:
        self._communicator = communicator
        self._gang = gang
        gang.inbox.on_abort(communicator.abort)

    def start(self, sends: Sequence[Message], receives: Sequence[Message], stream: Any) -> None:
        try:
            self._communicator.exchange(sends, receives, stream)
        except NcclError as error:
            raise Unreachable(f"NCCL cannot reach a worker: {error}") from error
        self._gang.inbox.raise_if_aborted()

    def waited(self) -> None:
        return None

    def wait(self, event: Event) -> None:
        fault = self._communicator.fault
        _poll(lambda: event.done or bool(fault()), self._gang)
        if not event.done:
            deadline = time.monotonic() + _TELLING_SECONDS
            _poll(lambda: time.monotonic() > deadline, self._gang)
            raise Unreachable(f"NCCL has lost a link between the workers: {fault()}; {_CURE}")


def _poll(done: Callable[[], bool], gang: Gang) -> None:
    start = time.monotonic()
    while not done():
        gang.inbox.raise_if_aborted()
        waited = time.monotonic() - start
        if waited > gang.timeout:
            raise gang.timed_out("its peers over NCCL")
        time.sleep(0 if waited < _SPIN_SECONDS else _NAP_SECONDS)
    # An abort ends the waiting kernels too, with their work undone.
    gang.inbox.raise_if_aborted()
