"""Carries a gang's short messages through shared memory, in microseconds and not milliseconds."""

import numpy as np

from ..devices.base import Device
from .base import Message
from .gang import Gang
from .shared import SharedSegment, SharedTransport

RING_BYTES = 1 << 12
_LONGEST = RING_BYTES // 4
"""Ranks may all send before any receives, so a ring must hold a few messages."""
_BY_POST = -1


class Shortcut:
    """It has rings of its own, so it may be used while an exchange is under way."""

    def __init__(self, segment: SharedSegment, device: Device, gang: Gang) -> None:
        self._transport = SharedTransport(segment, device, gang)
        self._device, self._gang = device, gang

    def send(self, peer: int, data: bytes) -> None:
        is_short = len(data) <= _LONGEST
        header = np.int64(len(data) if is_short else _BY_POST).tobytes()
        self._move(peer, np.frombuffer(header + data * is_short, np.uint8), is_sent=True)
        if not is_short:
            self._gang.send(peer, data)

    def receive(self, peer: int) -> bytes:
        with self._gang.activity.spending("peer"):
            self._move(peer, length := np.empty(1, np.int64), is_sent=False)
        if length[0] == _BY_POST:
            return self._gang.receive(peer)
        self._move(peer, data := np.empty(length[0], np.uint8), is_sent=False)
        return data.tobytes()

    def _move(self, peer: int, array: np.ndarray, is_sent: bool) -> None:
        device, messages = self._device, [Message(peer, array.ctypes.data, array.nbytes)]
        self._transport.start(messages * is_sent, messages * (not is_sent), device.stream)
        self._transport.finish(device.stream)
        self._transport.wait(device.mark(device.stream))
