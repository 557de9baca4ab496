"""Carries a gang's short messages through shared memory, in microseconds and not milliseconds."""

from collections.abc import Sequence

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

    def exchange(self, outgoing: dict[int, bytes], sources: Sequence[int]) -> list[bytes]:
        """Each message has its length before it. Long ones go by the gang's post."""
        framed = {}
        for peer, data in outgoing.items():
            if len(data) <= _LONGEST:
                framed[peer] = np.frombuffer(np.int64(len(data)).tobytes() + data, np.uint8)
            else:
                framed[peer] = np.array([_BY_POST], np.int64)
                self._gang.send(peer, data)
        lengths = {peer: np.empty(1, np.int64) for peer in sources}
        self._move(framed, lengths)
        short = {peer: np.empty(n, np.uint8) for peer, (n,) in lengths.items() if n != _BY_POST}
        self._move({}, short)
        return [short[p].tobytes() if p in short else self._gang.receive(p) for p in sources]

    def _move(self, sent: dict[int, np.ndarray], received: dict[int, np.ndarray]) -> None:
        if not (sent or received):
            return
        sends, receives = (
            [Message(peer, array.ctypes.data, array.nbytes) for peer, array in arrays.items()]
            for arrays in (sent, received)
        )
        stream = self._device.stream
        with self._gang.activity.spending("peer"):
            self._transport.start(sends, receives, stream)
            self._transport.finish(stream)
            self._transport.wait(self._device.mark(stream))
